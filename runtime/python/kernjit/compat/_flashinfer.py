"""The batched product of FlashInfer and SGLang."""

import math

import torch
from torch import Tensor

from ..ops import Quantized, gemm
from ..ops._gate import admit


def _per_matrix(codes: Tensor, name: str, scale: Tensor) -> Quantized:
    if scale.numel() != 1:
        batches, rows = math.prod(codes.shape[:-2]), codes.shape[-2]
        # Without all three axes, as many values as there are rows might be a scale for each row.
        if scale.numel() != batches or scale.shape[0] != batches or (scale.dim() != 3 and batches == rows):
            raise ValueError(
                f"{name} has shape {list(scale.shape)}: expected one value, or [{batches}, 1, 1] for one in "
                "each batch. kernjit.gemm takes a scale for each row"
            )
    return Quantized(codes, scale.reshape(-1), "tensor")


def bmm_fp8(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    dtype: torch.dtype,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """[b, m, k] by a column-major [b, k, n]. A scale may also be one per batch. `backend` has no effect."""
    admit(A=A, B=B, A_scale=A_scale, B_scale=B_scale)
    if A.dim() not in (2, 3) or B.dim() != A.dim():
        raise ValueError(
            f"A has shape {list(A.shape)} and B {list(B.shape)}: expected [b, m, k] and [b, k, n]"
        )
    return gemm(
        _per_matrix(A, "A_scale", A_scale), _per_matrix(B.mT, "B_scale", B_scale), dtype=dtype, out=out
    )
