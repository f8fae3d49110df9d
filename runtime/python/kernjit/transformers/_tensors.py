"""Holds a tensor against what a format's row says of it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._checkpoint import Stored, in_whole_words


def like(role: str, name: str, tensor: Tensor) -> Stored:
    return Stored(role, [name], [tensor.dtype], [tuple(tensor.shape)])


def widened(scale: Tensor) -> Tensor:
    """A byte is an exponent."""
    return (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()


def as_held(scale: Tensor, stored: Stored) -> Tensor:
    """In the usual one of its shapes, and in float32 unless it is usually bytes."""
    if stored.dtypes[0] == torch.uint8:  # Transformers widens e8m0 to float32, exactly.
        exponents = scale if scale.itemsize == 1 else scale.to(torch.float8_e8m0fnu)
        return in_whole_words(exponents.view(torch.uint8))
    shape = stored.shapes[0]
    if scale.numel() != math.prod(shape):  # Gate and up share it.
        scale = scale.reshape(-1, 1, 1).expand(shape)
    return widened(scale).reshape(shape).contiguous()


def holds_values(tensor: Tensor) -> bool:
    """And not codes."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def described(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')} {list(shape)}"


def misfit(key: str, tensor: Tensor, stored: Stored) -> str | None:
    """What is wrong with it, as the object of "the checkpoint has"."""
    if stored.role == "blank":
        return f"{key}, which is not all zeros" if tensor.float().any() else None
    if tensor.dtype not in stored.dtypes or tensor.shape not in stored.shapes:
        dtype = tensor.dtype if tensor.dtype in stored.dtypes else stored.dtypes[0]
        found, expected = described(tensor.dtype, tensor.shape), described(dtype, stored.shapes[0])
        return f"{key} as {found}, where {expected} is expected"
    if stored.role not in ("scale", "factor", "divisor", "input_scale") or tensor.is_meta:
        return None
    values = tensor if holds_values(tensor) else widened(tensor)
    if not values.isfinite().all():
        return f"NaN or infinity in {key}"
    divides = {"input_scale": values.max, "divisor": values.min}.get(stored.role)
    if divides and not 0 < 1 / divides().float() < math.inf:
        return f"{key}, which is not above 0, or too near it to divide by"
    return None
