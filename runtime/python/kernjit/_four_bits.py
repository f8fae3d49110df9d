"""From the tensors that a checkpoint stores for a 4-bit matrix to the weights that the kernels take."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ._checkpoint import Format
from .ops import Packed4, pack4

ByRole = Mapping[str, Tensor]  # The tensors of `Format.tensors`.
_ONES = 0x11111111  # In each four bits of an int32.


def fullest(format: Format) -> Format:
    """With every tensor that a module in this format may have. AWQ and GPTQ store zeros even if all are 8."""
    if format.codes != "int4":
        return format
    return dataclasses.replace(format, zeros=format.zeros or bool(format.is_bare), reordered=True)


def _groups(format: Format, depth: int, device: torch.device) -> Tensor:
    return torch.arange(depth, device=device) // (format.group or depth)


def _is_in_order(format: Format, order: Tensor) -> bool:
    """compressed-tensors has -1 throughout for that."""
    return order.dim() == 1 and bool(
        (order == _groups(format, len(order), order.device)).all() or (order == -1).all()
    )


def _is_symmetric(format: Format, zeros: Tensor) -> bool:
    """Version 1 of GPTQ stores 7 for 8, but some of its writers forget to."""
    stored = (7, 8) if format.layout == "gptq" else (8,)
    return any(bool((zeros.contiguous().view(torch.uint8) == 0x11 * each).all()) for each in stored)


def as_found(format: Format, parts: Sequence[ByRole]) -> Format:
    """The format that these matrices really have. Its tool's readers also believe tensors over the config."""
    if format.codes != "int4":
        return format
    zeros, orders = ([part[role] for part in parts if role in part] for role in ("zeros", "order"))
    return dataclasses.replace(
        format,
        zeros=format.zeros or not all(_is_symmetric(format, each) for each in zeros),
        reordered=not all(_is_in_order(format, each) for each in orders) if orders else format.reordered,
    )


def has_whole_groups(format: Format, order: Tensor) -> bool:
    return torch.equal(order.sort().values.long(), _groups(format, len(order), order.device))


def column_order(stored: ByRole) -> Tensor:
    """The packed weights of a `reordered` format multiply `x[..., column_order(stored)]`, and not `x`."""
    return stored["order"].argsort(stable=True).int()


def rows_in(format: Format, codes: Tensor) -> int:
    """N, of a single matrix."""
    return codes.shape[1] * (8 if format.layout == "awq" else 1) if format.is_bare else len(codes)


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.mT.clone(memory_format=torch.contiguous_format)  # Axes of extent 1 too.


def _split(words: Tensor) -> Tensor:
    """A byte for each four bits of the last axis, from the lowest."""
    pairs = words.view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def _paired(nibbles: Tensor) -> Tensor:
    return torch.bitwise_or(nibbles[..., 0::2], nibbles[..., 1::2] << 4)


def _by_row(format: Format, words: Tensor) -> Tensor:
    """[..., N, columns] of bytes, from [..., columns, N / 8] of int32."""
    nibbles = _split(words)
    if format.layout == "awq":  # A word has the four even rows, and then the four odd ones.
        nibbles = nibbles.unflatten(-1, (-1, 2, 4)).mT.flatten(-3)
    return nibbles.mT


def _codes(format: Format, stored: ByRole) -> Tensor:
    words = stored["codes"]
    if format.layout == "awq":
        codes = _paired(_by_row(format, words))
    elif format.codes == "int4":
        codes = (_transposed(words) if format.is_bare else words).view(torch.uint8)
    else:
        codes = words.view(*stored["scale"].shape[:-1], -1)
    return _paired(_split(codes).index_select(-1, column_order(stored))) if format.reordered else codes


def _zeros(format: Format, words: Tensor) -> Tensor:
    if format.layout == "gptq":  # Its writer took 1 from each by whole words, so a 0 borrowed from the next.
        words = words + _ONES
    return _by_row(format, words if format.is_bare else _transposed(words))


def _tensor_scales(stored: ByRole, rows: Sequence[int]) -> Tensor:
    """[..., N, 1]. Matrices that were joined, such as gate and up, each have one for an equal run of rows."""
    scales = stored["factor"].float() if "factor" in stored else 1 / stored["divisor"].float()
    scales = scales.reshape(*rows[:-1], -1, 1)
    return scales.repeat_interleave(rows[-1] // scales.shape[-2], -2)


def pack_stored(format: Format, stored: ByRole, arrange: Callable[[Tensor], Tensor] | None = None) -> Packed4:
    """`arrange` may reorder the rows. It gets each of `pack4`'s tensors, as [..., N, columns].

    If the format is `reordered`, the tokens must follow `column_order`.
    """
    assert format.codes != "e4m3"
    home = stored["codes"].device
    # On a GPU if there is one, since its host may have no compiler for the cpu target.
    if home.type == "cpu" and torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9):
        stored = {role: tensor.cuda() for role, tensor in stored.items()}
    scales = _transposed(stored["scale"]) if format.is_bare else stored["scale"]
    parts = [_codes(format, stored), scales, *([_zeros(format, stored["zeros"])] if format.zeros else [])]
    parts = [part[..., : scales.shape[-2], :].contiguous() for part in parts]  # Words may pad the rows.
    codes, scales, *zeros = map(arrange, parts) if arrange else parts
    if format.codes == "nvfp4":  # `pack4` takes one for a matrix, but its result has a factor for each row.
        factors = _tensor_scales(stored, scales.shape[:-1])
        packed = pack4(codes, scales, "nvfp4", tensor_scale=factors.new_ones(codes.shape[:-2].numel()))
        packed.scale.mul_((arrange(factors) if arrange else factors)[..., 0])
    else:
        packed = pack4(codes, scales, format.codes, *zeros)
    return packed._replace(q=packed.q.to(home), scale=packed.scale.to(home))
