"""Keeps the FP8 copy of each weight until the weight changes.

The copies are looked up inside a custom op, so that compiled graphs share them too.
"""

import weakref
from collections.abc import MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..ops import Quantized, gemm, quantize
from ..ops._call import dispatch

# FP8 rows of a multiple of this length are on the GEMM's fast path. Any axis may become the summed one.
PAD = 16


class _Copy(NamedTuple):
    state: tuple[Any, ...]
    quantized: Quantized


# By storage, which a weight shares with the aliases that autograd saves; then by place in it and use.
_copies: MutableMapping[torch.UntypedStorage, dict[tuple[Any, ...], _Copy]] = weakref.WeakKeyDictionary()
_trained: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
# Trained weights that a CUDA graph has seen. Its replays may update them, and leave no trace on the host.
_replayed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def forget(weight: Tensor) -> None:
    if hasattr(weight, "to_local"):
        _copies.clear()  # A sharded weight's copies are of the gathered one, which it does not lead to.
    else:
        _copies.pop(weight.untyped_storage(), None)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def forget_trained(*_: Any) -> None:
    """Drops the copies of all weights that require a gradient.

    Fused optimizers leave the version counter as it was. Others hold only master copies or shards of the
    weights, so their lists of parameters do not tell which weights change.
    """
    while _trained:
        _copies.pop(_trained.pop(), None)


register_optimizer_step_post_hook(forget_trained)


def _quantize(weight: Tensor, preset: str, multiplier: Tensor | None, transpose: bool) -> Quantized:
    whole = quantize(
        weight,
        preset,
        pad_to=PAD,
        pad_rows_to=PAD if transpose else 1,
        transpose=transpose,
        multiplier=multiplier,
    )
    # Rows of padding would become columns of the product. They change no block's scale.
    rows, columns = weight.shape
    transposed = whole.transposed and whole.transposed._replace(q=whole.transposed.q[:columns])
    return whole._replace(q=whole.q[:rows], transposed=transposed)


def _cached(weight: Tensor, preset: str, multiplier: Tensor | None, transpose: bool) -> Quantized:
    copies = _copies.setdefault(weight.untyped_storage(), {})
    # Nothing would order another stream's use of a copy after the kernel that writes it.
    stream = weight.is_cuda and torch._C._cuda_getCurrentRawStream(weight.get_device())
    key = (weight.storage_offset(), preset, stream, multiplier is not None and multiplier.data_ptr())
    state = (
        weight._version,
        weight.data_ptr(),
        weight.shape,
        weight.stride(),
        weight.dtype,
        multiplier is not None and multiplier._version,
    )
    copy = copies.get(key)
    if copy is None or copy.state != state or (transpose and copy.quantized.transposed is None):
        copy = copies[key] = _Copy(state, _quantize(weight, preset, multiplier, transpose))
    return copy.quantized


def _product(
    q: Tensor,
    scale: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    multiplier: Tensor | None,
    dtype: torch.dtype,
    backward: bool,
    preset: str,
    training: bool,
    keep: bool,
    trained: bool,
) -> Tensor:
    # A CUDA graph must see the weights of each replay, and an inference tensor has no version counter.
    capturing = weight.is_cuda and torch.cuda.is_current_stream_capturing()
    if capturing and trained:
        _replayed.add(weight.untyped_storage())
    if keep and not capturing and not weight.is_inference() and weight.untyped_storage() not in _replayed:
        b = _cached(weight, preset, multiplier, training or backward)
        if trained:
            _trained.add(weight.untyped_storage())
    else:
        b = _quantize(weight, preset, multiplier, backward)
    a = Quantized(q, scale, b.block if isinstance(b.block, str) else (1, b.block[1]), b.layout)
    return gemm(a, b.transposed if backward and b.transposed else b, bias, dtype=dtype)


# The copies outlive a call, which the memory pool of torch.compile's CUDA graphs does not allow.
_OPTIONS: dict[str, Any] = (
    {"tags": [torch.Tag.cudagraph_unsafe]} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
)
_product_op = torch.library.custom_op("kernjit::weight_product", _product, mutates_args=(), **_OPTIONS)


@_product_op.register_fake
def _fake_product(q: Tensor, scale: Tensor, weight: Tensor, *others: Any) -> Tensor:
    dtype, backward = others[2:4]
    return q.new_empty((q.shape[0], weight.shape[1 if backward else 0]), dtype=dtype)


class Use(NamedTuple):
    """How one call of a layer uses its weight."""

    preset: str
    training: bool  # A backward pass may follow, so the transposed copy is made in the same read.
    keep: bool  # The weight is a parameter, and no temporary.
    trained: bool  # It requires a gradient, so any optimizer may change it.


def product(
    a: Quantized,
    weight: Tensor,
    bias: Tensor | None,
    multiplier: Tensor | None,
    use: Use,
    dtype: torch.dtype,
    *,
    backward: bool = False,
) -> Tensor:
    """a · weightᵀ + bias, or `backward` a · weight."""
    return dispatch(_product, _product_op, a.q, a.scale, weight, bias, multiplier, dtype, backward, *use)
