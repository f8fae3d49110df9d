"""The rowwise functions of FBGEMM, and of its successor MSLK."""

import math
from types import EllipsisType

import torch
from torch import Tensor

from ..ops import Quantized, gemm, quantize
from ..ops._gate import admit
from ..ops._scales import broadcast_shape

_FLOOR = 1e-12  # What MSLK takes eps_opt=None for.


def _moved(q: Tensor, scale: Tensor, device: torch.device | None) -> tuple[Tensor, Tensor]:
    return (q, scale) if device is None else (q.to(device), scale.to(device))


def quantize_fp8_row(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | None = None,
    align_rows_to: int | None = None,
    eps_opt: float | None | EllipsisType = ...,
) -> tuple[Tensor, Tensor]:
    """FBGEMM's; or MSLK's, which divides by the scale, if `eps_opt` is given. `use_triton` has no effect."""
    admit(a=a, scale_ub=scale_ub, zero_start_index_M=zero_start_index_M)
    counts = zero_start_index_M
    if counts is not None:
        if counts.numel() != math.prod(a.shape[:-2]):
            raise ValueError(
                f"zero_start_index_M has shape {list(counts.shape)}: expected {list(a.shape[:-2])}, "
                "a count for each matrix of a"
            )
        counts = counts.reshape(a.shape[:-2])
    floor = _FLOOR if eps_opt is None else eps_opt
    if floor is not ... and not floor > 0:
        raise ValueError(f"eps_opt is {eps_opt}: expected a number above 0, or None")
    # As one matrix, every batch size and sequence length shares a kernel.
    flatten = counts is None and a.dim() > 2 and a.is_contiguous()
    result = quantize(
        a.flatten(0, -2) if flatten else a,
        "fbgemm_row" if floor is ... else {"preset": "mslk_row", "amax_floor": floor},
        pad_to=1 if align_rows_to is None else align_rows_to,
        scale_ub=scale_ub,
        row_counts=counts,
    )
    q, scale = result.q.view(*a.shape[:-1], result.q.shape[-1]), result.scale.view(a.shape[:-1])
    return _moved(q, scale, output_device)


def triton_quantize_fp8_row(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    align_rows_to: int | None = None,
    eps_opt: float | None | EllipsisType = ...,
) -> tuple[Tensor, Tensor]:
    """FBGEMM's; or MSLK's, if `eps_opt` is given."""
    return quantize_fp8_row(a, scale_ub, zero_start_index_M, align_rows_to=align_rows_to, eps_opt=eps_opt)


def _rowwise(codes: Tensor, name: str, scale: Tensor) -> Quantized:
    """The originals read one scale for each row from memory, whatever the shape."""
    if scale.numel() == math.prod(codes.shape[:-1]):
        return Quantized(codes, scale.reshape(codes.shape[:-1]))
    return Quantized(codes, scale.reshape(*broadcast_shape(name, scale.shape, codes.shape, "row"), 1))


def f8f8bf16_rowwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    """FBGEMM's: [..., K] by [N, K]."""
    admit(XQ=XQ, WQ=WQ, x_scale=x_scale, w_scale=w_scale)
    a = _rowwise(XQ.unsqueeze(0).flatten(0, -2), "x_scale", x_scale)
    out = gemm(a, _rowwise(WQ, "w_scale", w_scale), bias, fast_accum=use_fast_accum)
    return out.view(*XQ.shape[:-1], WQ.shape[0])


def f8f8bf16_rowwise_batched(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
    output: Tensor | None = None,
) -> Tensor:
    """FBGEMM's: [B, M, K] by [B, N, K]."""
    admit(XQ=XQ, WQ=WQ, x_scale=x_scale, w_scale=w_scale, output=output)
    a, b = _rowwise(XQ, "x_scale", x_scale), _rowwise(WQ, "w_scale", w_scale)
    return gemm(a, b, bias, out=output, fast_accum=use_fast_accum)


def f8f8bf16_rowwise_grouped_stacked(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    """FBGEMM's: runs of `M_sizes` rows of [M, K], each by its matrix of [G, N, K]."""
    admit(XQ=XQ, WQ=WQ, x_scale=x_scale, w_scale=w_scale, M_sizes=M_sizes)
    return gemm(_rowwise(XQ, "x_scale", x_scale), _rowwise(WQ, "w_scale", w_scale), group_sizes=M_sizes)
