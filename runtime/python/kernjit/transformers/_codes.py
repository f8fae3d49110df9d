"""Between values and FP8 codes while a model loads. It is plain PyTorch, and so needs no compiler."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._checkpoint import Format
from ._layers import FP8, placeholder
from ._tensors import widened


def _block(format: Format, shape: Sequence[int]) -> tuple[int, int]:
    if isinstance(format.block, str):
        return shape[0] if format.block == "tensor" else 1, shape[1]
    return format.block


def _tiles(matrix: Tensor, format: Format) -> Tensor:
    """[blocks down, rows, blocks across, columns], in float32."""
    rows, columns = _block(format, matrix.shape)
    padded = functional.pad(matrix.float(), (0, -matrix.shape[1] % columns, 0, -len(matrix) % rows))
    return padded.reshape(len(padded) // rows, rows, -1, columns)


def _matrix(tiles: Tensor, shape: Sequence[int]) -> Tensor:
    return tiles.flatten(2).flatten(0, 1)[: shape[0], : shape[1]].contiguous()


def quantized(weight: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    tiles = _tiles(weight, format)
    scale = tiles.abs().amax((1, 3), keepdim=True).clamp(min=1e-12) / torch.finfo(FP8).max
    return _matrix((tiles / scale).to(FP8), weight.shape), scale.view(format.scale_shape(weight.shape))


def dequantized(codes: Tensor, scale: Tensor, format: Format) -> Tensor:
    tiles = _tiles(codes, format)
    return _matrix(tiles * widened(scale).view(len(tiles), 1, -1, 1), codes.shape)


def expect_codes(module: Any, format: Format) -> None:
    """Readies a module that stays in 16 bits for `dequantize`. Its weight's dtype holds the codes exactly."""
    setattr(module, f"weight{format.scale_suffix}", placeholder(format.scale_shape(module.weight.shape)))


def dequantize(name: str, module: Any, format: Format) -> None:
    weight, scale = module.weight, module._parameters.pop(f"weight{format.scale_suffix}")
    if weight.is_meta:
        raise ValueError(f"the device map offloads {name}, which has to be dequantized: keep it on a GPU")
    weight.data = dequantized(weight.data, scale.data, format).to(weight.dtype)
