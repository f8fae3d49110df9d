"""MSLK's functions for scales by tensor, block and group, and its dequantizers. It has them from FBGEMM."""

import torch
from torch import Tensor

from ..ops import Quantized, amax, dequantize, gemm, quantize
from ..ops._gate import admit
from ._blocks import (
    expect_dtype,
    expect_gemm_block,
    expect_positive,
    expect_rank,
    expect_shape,
    grid_shape,
    in_blocks,
)
from ._fbgemm import _FLOOR, _moved, _rowwise

_LARGEST = 448.0
_X_GROUP, _W_BLOCK = (1, 128), (128, 128)  # Of the groupwise GEMMs.


def _matrix(name: str, x: Tensor) -> Tensor:
    """All axes but the last count as rows, so a block may span two batches."""
    if x.dim() == 0:
        raise ValueError(f"{name} has shape []: expected [..., K]")
    return x.unsqueeze(0).flatten(0, -2)


def _quantize(x: Tensor, block: tuple[int, int], scale_ub: Tensor | None) -> tuple[Tensor, Tensor]:
    result = quantize(_matrix("x", x), {"preset": "fbgemm_row", "block": block}, scale_ub=scale_ub)
    return result.q.view(x.shape), result.scale


def _places(name: str, sizes: Tensor, rows: int, columns: int, device: torch.device) -> Tensor:
    """Where MSLK keeps each scale of [rows, columns]: one run of rows after another, each column by column.

    Rows past the last run form one more, so that any sizes give a permutation.
    """
    expect_dtype(name, sizes, torch.int32, torch.int64)
    if sizes.device != device:
        raise ValueError(f"{name} is on {sizes.device}: expected {device}")
    ends = sizes.flatten().clamp(0, rows).cumsum(0).clamp(max=rows)
    bounds = torch.cat([ends.new_zeros(1), ends, ends.new_full([1], rows)])
    row = torch.arange(rows, device=device)
    run = torch.searchsorted(ends, row, right=True)
    start, length = bounds[run], bounds.diff()[run]
    return (start * columns + row - start + torch.arange(columns, device=device)[:, None] * length).mT


def quantize_fp8_block(
    x: Tensor,
    block_m: int = 256,
    block_k: int = 256,
    scale_ub: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | None = None,
    k_major: bool = True,
) -> tuple[Tensor, Tensor]:
    """MSLK's. Without `k_major` the scales are transposed. `use_triton` has no effect."""
    admit(x=x, scale_ub=scale_ub)
    expect_positive(block_m=block_m, block_k=block_k)
    q, scale = _quantize(x, (block_m, block_k), scale_ub)
    return _moved(q, scale if k_major else scale.mT.contiguous(), output_device)


def triton_quantize_fp8_block(
    x: Tensor, block_m: int = 256, block_k: int = 256, scale_ub: Tensor | None = None, k_major: bool = True
) -> tuple[Tensor, Tensor]:
    """MSLK's."""
    return quantize_fp8_block(x, block_m, block_k, scale_ub, k_major=k_major)


def quantize_fp8_group(
    x: Tensor,
    group_size: int = 128,
    scale_ub: Tensor | None = None,
    m_sizes: Tensor | None = None,
    k_major: bool = True,
    use_triton: bool = True,
    output_device: torch.device | None = None,
) -> tuple[Tensor, Tensor]:
    """MSLK's. Without `k_major` the scales are transposed. `use_triton` has no effect.

    With `m_sizes` they lie in memory as `f8f8bf16_groupwise_grouped` reads them, and `k_major` only sets
    their shape.
    """
    admit(x=x, scale_ub=scale_ub, m_sizes=m_sizes)
    expect_positive(group_size=group_size)
    if m_sizes is not None and (width := _matrix("x", x).shape[1]) % group_size != 0:
        raise ValueError(f"x has {width} columns: with m_sizes, group_size {group_size} must divide them")
    q, scale = _quantize(x, (1, group_size), scale_ub)
    if m_sizes is not None:
        rows, columns = scale.shape
        places = _places("m_sizes", m_sizes, rows, columns, x.device)
        scale = scale.new_empty(rows * columns).index_put_((places,), scale)
        scale = scale.view((rows, columns) if k_major else (columns, rows))
    elif not k_major:
        scale = scale.mT.contiguous()
    return _moved(q, scale, output_device)


def triton_quantize_fp8_group(
    x: Tensor,
    group_size: int = 128,
    scale_ub: Tensor | None = None,
    m_sizes: Tensor | None = None,
    k_major: bool = True,
) -> tuple[Tensor, Tensor]:
    """MSLK's."""
    return quantize_fp8_group(x, group_size, scale_ub, m_sizes, k_major)


def quantize_fp8_tensor(a: Tensor, use_triton: bool = True) -> tuple[Tensor, Tensor]:
    """MSLK's, with the arithmetic of its Triton kernel whatever `use_triton` says."""
    admit(a=a)
    matrix = _matrix("a", torch.atleast_1d(a))
    # No rule both divides for the scale and multiplies by its reciprocal. Nor does PyTorch divide by a
    # number on a GPU: it takes a tensor.
    largest = amax(matrix).clamp(min=_FLOOR)
    scale = largest / torch.full_like(largest, _LARGEST)
    return quantize(matrix, "static", scale=scale).q.view(a.shape), scale.view(())


def triton_quantize_fp8_tensor(a: Tensor) -> tuple[Tensor, Tensor]:
    """MSLK's."""
    return quantize_fp8_tensor(a)


def dequantize_fp8_row(xq: Tensor, x_scale: Tensor) -> Tensor:
    """MSLK's: to bfloat16."""
    admit(xq=xq, x_scale=x_scale)
    return dequantize(_rowwise(_matrix("xq", xq), "x_scale", x_scale)).view(xq.shape)


def dequantize_fp8_block(xq: Tensor, x_scale: Tensor, block_m: int = 256, block_k: int = 256) -> Tensor:
    """MSLK's: a matrix to bfloat16."""
    admit(xq=xq, x_scale=x_scale)
    expect_rank("xq", xq, 2)
    expect_positive(block_m=block_m, block_k=block_k)
    return dequantize(in_blocks(xq, "x_scale", x_scale, (block_m, block_k)))


def _expect_e4m3(**codes: Tensor) -> None:
    """The originals would read the bytes of another format as e4m3, or refuse them."""
    for name, tensor in codes.items():
        expect_dtype(name, tensor, torch.float8_e4m3fn)


def f8f8bf16_tensorwise(XQ: Tensor, WQ: Tensor, scale: float | Tensor, use_fast_accum: bool = True) -> Tensor:
    """MSLK's: [..., K] by [N, K], times `scale`. A tensor on the codes' device is not read back."""
    admit(XQ=XQ, WQ=WQ)
    _expect_e4m3(XQ=XQ, WQ=WQ)
    x, w = _matrix("XQ", XQ), _matrix("WQ", WQ)
    one = torch.ones(1, dtype=torch.float32, device=x.device)
    if isinstance(scale, Tensor):
        admit(scale=scale)
        if scale.numel() != 1:
            raise ValueError(f"scale has shape {list(scale.shape)}: expected one value")
        scale = scale.reshape(())  # In this shape it may be on the CPU, and have any dtype.
    out = gemm(Quantized(x, one * scale, "tensor"), Quantized(w, one, "tensor"), fast_accum=use_fast_accum)
    return out.view(*XQ.shape[:-1], w.shape[0])


def _blockwise(tensors: dict[str, Tensor], sides: dict[str, int], dtype: torch.dtype | None = None) -> Tensor:
    """Both codes and then both scales, and the blocks' M, N and K, under the caller's names for errors."""
    (x_name, x), (w_name, w), x_scale, w_scale = tensors.items()
    (m_name, m), (n_name, n), (k_name, k) = sides.items()
    admit(**tensors)
    _expect_e4m3(**{x_name: x, w_name: w})
    expect_rank(w_name, w, 2)
    expect_positive(**{m_name: m, n_name: n})
    expect_gemm_block(k_name, m, k)
    a, b = in_blocks(_matrix(x_name, x), *x_scale, (m, k)), in_blocks(w, *w_scale, (n, k))
    return gemm(a, b, dtype=dtype).view(*x.shape[:-1], w.shape[0])


def f8f8bf16_blockwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    block_m: int = 128,
    block_n: int = 128,
    block_k: int = 128,
) -> Tensor:
    """MSLK's: [..., K] by [N, K], with the scales of `quantize_fp8_block`."""
    return _blockwise(
        {"XQ": XQ, "WQ": WQ, "x_scale": x_scale, "w_scale": w_scale},
        {"block_m": block_m, "block_n": block_n, "block_k": block_k},
    )


def matmul_fp8_block(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    scale_block_m: int = 256,
    scale_block_n: int = 256,
    scale_block_k: int = 256,
    dot_out_dtype: torch.dtype | None = None,
    allow_tf32: bool = True,
    fp8_fast_accum: bool = True,
) -> Tensor:
    """MSLK's Triton form of `f8f8bf16_blockwise`. Sums are always float32: `dot_out_dtype` is the result's."""
    return _blockwise(
        {"a": a, "b": b, "a_scale": a_scale, "b_scale": b_scale},
        {"scale_block_m": scale_block_m, "scale_block_n": scale_block_n, "scale_block_k": scale_block_k},
        dot_out_dtype,
    )


def _expect_contiguous(name: str, scale: Tensor) -> None:
    """The groupwise GEMMs read their scales' memory and ignore the strides."""
    if not scale.is_contiguous():
        raise ValueError(f"{name} has strides {list(scale.stride())}: expected a contiguous tensor")


def _with_transposed_scales(codes: Tensor, name: str, scale: Tensor, block: tuple[int, int]) -> Quantized:
    *batches, rows, columns = grid_shape(codes.shape, block)
    expect_shape(name, scale, [*batches, columns, rows], "as k_major=False gives it")
    _expect_contiguous(name, scale)
    return Quantized(codes, scale.mT, block)


def f8f8bf16_groupwise(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    """MSLK's: [..., K] in groups of 128 by [N, K] in blocks of 128 x 128, both quantized with k_major=False."""
    admit(XQ=XQ, WQ=WQ, x_scale=x_scale, w_scale=w_scale)
    _expect_e4m3(XQ=XQ, WQ=WQ)
    expect_rank("WQ", WQ, 2)
    x = _with_transposed_scales(_matrix("XQ", XQ), "x_scale", x_scale, _X_GROUP)
    w = _with_transposed_scales(WQ, "w_scale", w_scale, _W_BLOCK)
    return gemm(x, w).view(*XQ.shape[:-1], WQ.shape[0])


def f8f8bf16_groupwise_grouped(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    """MSLK's: runs of `M_sizes` rows of [M, K], each by its matrix of [G, N, K].

    `x_scale` is what `quantize_fp8_group` gives with these `m_sizes`.
    """
    admit(XQ=XQ, WQ=WQ, x_scale=x_scale, w_scale=w_scale, M_sizes=M_sizes)
    _expect_e4m3(XQ=XQ, WQ=WQ)
    expect_rank("XQ", XQ, 2)
    expect_rank("WQ", WQ, 3)
    expect_shape("M_sizes", M_sizes, WQ.shape[:1], "a size for each matrix of WQ")
    rows, columns = grid_shape(XQ.shape, _X_GROUP)
    if list(x_scale.shape) != [columns, rows]:
        expect_shape("x_scale", x_scale, [rows, columns], "from quantize_fp8_group with m_sizes")
    _expect_contiguous("x_scale", x_scale)
    w = _with_transposed_scales(WQ, "w_scale", w_scale, _W_BLOCK)
    scale = x_scale.flatten()[_places("M_sizes", M_sizes, rows, columns, x_scale.device).mT].mT
    return gemm(Quantized(XQ, scale, _X_GROUP), w, group_sizes=M_sizes)
