"""From the tensors that a checkpoint stores for a 4-bit matrix to the weights that the kernels take."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ._checkpoint import Format
from .ops import Packed4, pack4


def _zeros(words: Tensor, rows: int) -> Tensor:
    """Each int32 holds those of eight rows, with the first in its lowest bits."""
    nibbles = torch.stack([(words >> shift & 15).to(torch.uint8) for shift in range(0, 32, 4)], -2)
    return nibbles.flatten(-3, -2)[..., :rows, :].contiguous()


def pack_stored(
    format: Format, stored: Mapping[str, Tensor], arrange: Callable[[Tensor], Tensor] | None = None
) -> Packed4:
    """`stored` has the tensors of `format.tensors`, by their roles.

    `arrange` may reorder the rows. It gets each of `pack4`'s tensors, as [..., N, columns].
    """
    assert format.codes != "e4m3"
    home = stored["codes"].device
    # On a GPU if there is one, since its host may have no compiler for the cpu target.
    if home.type == "cpu" and torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9):
        stored = {role: tensor.cuda() for role, tensor in stored.items()}
    scales = stored["scale"]
    parts = [stored["codes"].view(torch.uint8).view(*scales.shape[:-1], -1), scales]
    if format.zeros:
        parts.append(_zeros(stored["zeros"], scales.shape[-2]))
    codes, scales, *zeros = map(arrange, parts) if arrange else parts
    packed = pack4(codes, scales, format.codes, *zeros)
    return packed._replace(q=packed.q.to(home), scale=packed.scale.to(home))
