"""A layer's weight in FP8, and products with it."""

from typing import Any

import torch
from torch import Tensor

from ..ops import Quantized, gemm
from ..ops._custom_op import CustomOp, dispatch
from ._cast import PAD, cast

_LARGEST_E4M3 = 448.0


def fitted(multiplier: Tensor, weight_amax: Tensor) -> Tensor:
    """The weight may have grown since the step that chose its multiplier, and must not saturate."""
    return torch.minimum(multiplier, torch.div(_LARGEST_E4M3, weight_amax))


def quantize_weight(weight: Tensor, preset: str, multiplier: Tensor | None, transpose: bool) -> Quantized:
    whole = cast(weight, preset, "e4m3", multiplier, pad_rows=transpose, transpose=transpose)
    if whole.transposed is None or (whole.q.shape[0], whole.transposed.q.shape[0]) == weight.shape:
        return whole
    # Rows of padding would become columns of the product. They change no block's scale.
    rows, columns = weight.shape
    transposed = whole.transposed._replace(q=whole.transposed.q[:columns])
    return whole._replace(q=whole.q[:rows], transposed=transposed)


def transposed(weight: Quantized, columns: int) -> Quantized:
    """What `transpose` would have given, for scales that cover square blocks or the tensor."""
    codes = weight.q.view(torch.uint8)[:, :columns].T
    q = torch.nn.functional.pad(codes, (0, -codes.shape[1] % PAD)).contiguous().view(weight.q.dtype)
    if isinstance(weight.block, str):
        return Quantized(q, weight.scale, weight.block)
    return Quantized(q, weight.scale[:, : -(-columns // weight.block[1])].T, weight.block)


def _product(
    q: Tensor,
    scale: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    multiplier: Tensor | None,
    dtype: torch.dtype,
    preset: str,
    _after: Tensor | None = None,
) -> Tensor:
    b = quantize_weight(weight, preset, multiplier, False)
    a = Quantized(q, scale, b.block if isinstance(b.block, str) else (1, b.block[1]), b.layout)
    return gemm(a, b, bias, dtype=dtype)


def _fake_product(q: Tensor, scale: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return q.new_empty((q.shape[0], weight.shape[0]), dtype=others[2])


# One op, or torch.compile could make the backward pass's copy of the weight early, and hold it until then.
_product_op = CustomOp(
    "weight_product",
    "(Tensor q, Tensor scale, Tensor weight, Tensor? bias, Tensor? multiplier, ScalarType dtype, str preset, "
    "Tensor? after) -> Tensor",
    _product,
    _fake_product,
)


def product(
    a: Quantized,
    weight: Tensor,
    bias: Tensor | None,
    multiplier: Tensor | None,
    preset: str,
    dtype: torch.dtype,
    after: Tensor | None = None,
) -> Tensor:
    """a · weightᵀ + bias, with the weight as it is now. Compiled code makes `after` first."""
    return dispatch(_product, _product_op, a.q, a.scale, weight, bias, multiplier, dtype, preset, after)
