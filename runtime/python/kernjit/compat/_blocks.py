"""Checks for the libraries that pass codes and their block scales as bare tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops import Quantized

_GEMM_COLUMNS = 32


def expect_shape(name: str, tensor: Tensor, shape: Sequence[int], reason: str) -> None:
    if list(tensor.shape) != list(shape):
        raise ValueError(f"{name} has shape {list(tensor.shape)}: expected {list(shape)}, {reason}")


def expect_rank(name: str, tensor: Tensor, *ranks: int) -> None:
    if tensor.dim() not in ranks:
        wanted = " or ".join(str(rank) for rank in ranks)
        raise ValueError(f"{name} has shape {list(tensor.shape)}: expected {wanted} axes")


def expect_dtype(name: str, tensor: Tensor, *dtypes: torch.dtype) -> None:
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} is {tensor.dtype}: expected {' or '.join(str(dtype) for dtype in dtypes)}")


def expect_positive(**numbers: int) -> None:
    for name, number in numbers.items():
        if number < 1:
            raise ValueError(f"{name} is {number}: expected at least 1")


def expect_gemm_block(name: str, rows: int, columns: int) -> None:
    if rows < 1 or columns < 1 or columns % _GEMM_COLUMNS != 0:
        raise ValueError(
            f"{name} gives blocks of {rows} x {columns}: a GEMM needs at least one row, "
            f"and a multiple of {_GEMM_COLUMNS} along K"
        )


def grid_shape(codes: Sequence[int], block: tuple[int, int]) -> list[int]:
    """Of the scales, for codes of this shape."""
    return [*codes[:-2], (codes[-2] + block[0] - 1) // block[0], (codes[-1] + block[1] - 1) // block[1]]


def in_blocks(codes: Tensor, name: str, scale: Tensor, block: tuple[int, int]) -> Quantized:
    wanted = grid_shape(codes.shape, block)
    if list(scale.shape) != wanted:
        expect_shape(name, scale, wanted, f"for {list(codes.shape)} in blocks of {block[0]} x {block[1]}")
    return Quantized(codes, scale, block)
