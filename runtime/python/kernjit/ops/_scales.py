"""Scales as checkpoints and engines hold them, brought to the float32 and the shapes that kernels take.

A change of shape is a view. A change of dtype is a copy on every call, since no kept one is sure to be fresh.
Weights' e8m0 scales for blocks of 32 are read in place, where their rows allow it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import _native
from .._runtime import to_json
from ._spec import SpecBuilder

_NARROW = ("torch.bfloat16", "torch.float16", "torch.float8_e8m0fnu")


def _shape_of_block_scales(codes: Sequence[int], block: Sequence[int], layout: str) -> list[int]:
    recipe = {"rule": "multiplier", "block": block, "scale_layout": layout}
    spec = {"op": "quantize", "x": {"dtype": "f32", "shape": codes}, "recipe": recipe}
    return next(shape for name, _, shape in _native.output_shapes(to_json(spec), {}) if name == "scale")


def widen(builder: SpecBuilder, operand: str) -> None:
    dtype = builder.tensors[operand].dtype
    if dtype == torch.uint8:  # As files hold e8m0.
        builder.convert(operand, lambda scale, _: scale.view(torch.float8_e8m0fnu).float())
    elif str(dtype) in _NARROW:
        builder.convert(operand, lambda scale, _: scale.float())


def as_vector(builder: SpecBuilder, operand: str) -> None:
    """Drops the axes of extent 1 from a scale that has at most one other."""
    scale = builder.tensors[operand]
    if scale is None:
        return
    widen(builder, operand)
    if scale.dim() != 1 and sum(extent != 1 for extent in scale.shape) <= 1:
        builder.convert(operand, lambda scale, _: scale.view(-1))


def broadcast_shape(name: str, scale: Sequence[int], codes: Sequence[int], block: str) -> list[int]:
    """The shape in which a "row" or "tensor" scale broadcasts to the rows of its codes."""
    scale, rows = list(scale), list(codes[:-1]) or [1]
    found = f"{name} has shape {scale}"
    if math.prod(scale) == 1:
        return [1] * len(rows)
    shape = scale
    if len(scale) == len(codes) > 1 and scale[-1] == 1:
        shape = scale[:-1]
    elif len(scale) == len(codes) > 1 and scale[-2] == 1:
        shape = [*scale[:-2], scale[-1]]
    elif len(scale) == len(rows) - 1:
        shape = [*scale, 1]
    fits = len(shape) == len(rows) and all(n in (1, wanted) for n, wanted in zip(shape, rows, strict=True))
    if not fits or (block == "tensor" and shape[-1] != 1):
        each = f"{rows} for each row, " if block == "row" else ""
        each += f"{[*rows[:-1], 1, 1]} for each matrix, " if len(rows) > 1 else ""
        raise ValueError(
            f'{found}: with the block "{block}", expected {each}{"or " if each else ""}one value. '
            "For blocks of scales, give the Quantized its block=(rows, columns)"
        )
    if block == "row" and shape != rows and shape[-1] == 1 and len(scale) < len(codes):
        if math.prod(shape) == rows[-1]:
            raise ValueError(
                f"{found}, which could be one value for each matrix or for each row: give it the shape "
                f"{[*shape, 1]} or {[*[1] * (len(rows) - 1), rows[-1], 1]}"
            )
    elif scale != rows and len(scale) > 1 and scale[-2] == 1 and scale[-1] == codes[-1] != 1:
        raise ValueError(
            f"{found}, which could be one value for each row or for each column: for rows, give it the shape "
            f"{[*shape, 1]}"
        )
    return shape


def fit_as_exponents(scale: torch.Tensor | None, codes: torch.Tensor, block: Any, layout: Any) -> bool:
    """Whether a kernel can read these scales of weights as e8m0."""
    if scale is None or scale.dtype not in (torch.uint8, torch.float8_e8m0fnu) or scale.dim() != codes.dim():
        return False
    in_words = scale.stride()[-1:] == (1,) and math.gcd(scale.data_ptr(), *scale.stride()[:-1]) % 4 == 0
    return in_words and isinstance(block, list) and block[1:] == [32] and layout == "plain"


def exponents(builder: SpecBuilder, operand: str, block: Any) -> None:
    builder.convert(operand, lambda scale, _: scale.view(torch.uint8))
    builder.spec[operand] = {"block": block}
    builder.data(operand, strides=builder.tensors[operand].stride())


def grid(builder: SpecBuilder, operand: str, codes: str, block: Any, layout: str) -> None:
    """Describes the scale of a Quantized."""
    widen(builder, operand)
    found, data = tuple(builder.tensors[operand].shape), builder.tensors[codes].shape
    rows = tuple(data[:-1]) or (1,)
    if block in ("row", "tensor") and found != (rows if block == "row" else (1,)):
        shape = broadcast_shape(operand, found, data, block)
        # A single token keeps the kernel that more of them have.
        if math.prod(shape) == 1 and (block == "tensor" or math.prod(rows) != 1):
            block, shape, rows = "tensor", [1], (1,)
        else:
            block = "row"
        if tuple(shape) != found:
            builder.convert(operand, lambda scale, _: scale.view(shape))
        if tuple(shape) != rows:
            builder.convert(operand, lambda scale, _: scale.expand(rows))
    elif isinstance(block, list) and len(found) != max(len(data), 2):
        shape = _shape_of_block_scales(data, block, layout)
        # Such as [rows, 1, columns, 1], which broadcasts over the codes when they are viewed as blocks.
        if len(found) != len(shape) and [n for n in found if n != 1] == [n for n in shape if n != 1]:
            builder.convert(operand, lambda scale, _: scale.view(shape))
    builder.spec[operand] = {"block": block, "layout": layout}
    builder.small(operand)
