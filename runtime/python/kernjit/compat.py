"""Other libraries' functions, with their arguments and results, so that switching is one changed import."""

import torch
from torch import Tensor

from .ops import Quantized, gemm, kv_write, quantize

__all__ = [
    "bmm_fp8",
    "f8f8bf16_rowwise",
    "f8f8bf16_rowwise_batched",
    "f8f8bf16_rowwise_grouped_stacked",
    "fused_qk_norm_rope_cache_pts_quant_shuffle",
    "per_token_group_quant_fp8",
    "quantize_fp8_row",
    "reshape_and_cache_flash",
]


def quantize_fp8_row(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | None = None,
    align_rows_to: int | None = None,
) -> tuple[Tensor, Tensor]:
    """FBGEMM's. `use_triton` has no effect."""
    counts = None if zero_start_index_M is None else zero_start_index_M.reshape(a.shape[:-2])
    # As one matrix, every batch size and sequence length shares a kernel.
    flatten = counts is None and a.dim() > 2 and a.is_contiguous()
    result = quantize(
        a.flatten(0, -2) if flatten else a,
        "fbgemm_row",
        pad_to=1 if align_rows_to is None else align_rows_to,
        scale_ub=None if scale_ub is None else scale_ub.reshape(1),
        row_counts=counts,
    )
    q, scale = result.q.view(*a.shape[:-1], result.q.shape[-1]), result.scale.view(a.shape[:-1])
    return (q, scale) if output_device is None else (q.to(output_device), scale.to(output_device))


def _rowwise(codes: Tensor, scale: Tensor) -> Quantized:
    return Quantized(codes, scale.reshape(codes.shape[:-1]))


def f8f8bf16_rowwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    """FBGEMM's: [..., K] by [N, K]."""
    out = gemm(_rowwise(XQ.flatten(0, -2), x_scale), _rowwise(WQ, w_scale), bias, fast_accum=use_fast_accum)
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
    return gemm(_rowwise(XQ, x_scale), _rowwise(WQ, w_scale), bias, out=output, fast_accum=use_fast_accum)


def f8f8bf16_rowwise_grouped_stacked(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    """FBGEMM's: runs of `M_sizes` rows of [M, K], each by its matrix of [G, N, K]."""
    return gemm(_rowwise(XQ, x_scale), _rowwise(WQ, w_scale), group_sizes=M_sizes)


def _per_matrix(codes: Tensor, scale: Tensor) -> Quantized:
    if scale.numel() == 1:
        return Quantized(codes, scale.reshape(1), "tensor")
    return Quantized(codes, scale.reshape(-1, 1).expand(codes.shape[:-1]))


def bmm_fp8(
    A: Tensor, B: Tensor, A_scale: Tensor, B_scale: Tensor, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """FlashInfer's and SGLang's: [b, m, k] by a column-major [b, k, n]. A scale may also be one per batch."""
    return gemm(_per_matrix(A, A_scale), _per_matrix(B.mT, B_scale), dtype=dtype, out=out)


def per_token_group_quant_fp8(
    x: Tensor,
    group_size: int,
    eps: float = 1e-10,
    dtype: torch.dtype | None = None,
    column_major_scales: bool = False,
    tma_aligned_scales: bool = False,
    out_q: Tensor | None = None,
    use_ue8m0: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """vLLM's. There, `use_ue8m0=None` asks vLLM's settings; here it means False."""
    if group_size < 1 or x.shape[-1] % group_size != 0:
        raise ValueError(f"x has {x.shape[-1]} columns, which group_size {group_size} does not divide")
    recipe = {
        "preset": "vllm_group",
        "block": (1, group_size),
        "amax_floor": eps,
        "format": (dtype or torch.float8_e4m3fn) if out_q is None else out_q.dtype,
        "pow2": bool(use_ue8m0),
        "scale_layout": "gemm" if column_major_scales else "plain",
    }
    # As one matrix, every batch size and sequence length shares a kernel.
    flatten = x.dim() > 2 and x.is_contiguous() and not column_major_scales
    q, scale = quantize(x.flatten(0, -2) if flatten else x, recipe)[:2]
    if flatten:
        q, scale = q.view(x.shape), scale.unflatten(0, x.shape[:-1])
    if column_major_scales:
        scale = scale[..., : x.shape[-2]]
        scale = (scale if tma_aligned_scales else scale.contiguous()).mT
    return q if out_q is None else out_q.copy_(q), scale


_KV_CACHE_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    """vLLM's. Its FP8 caches are uint8, and under CUDA graphs `key` may have more tokens than there are slots."""
    key, value = key[: slot_mapping.shape[0]], value[: slot_mapping.shape[0]]
    if kv_cache_dtype in ("auto", "float16", "bfloat16"):
        kv_write(key, value, key_cache, value_cache, slot_mapping)
        return
    if kv_cache_dtype not in _KV_CACHE_DTYPES:
        raise ValueError(
            f"kv_cache_dtype is {kv_cache_dtype!r}: expected auto, float16, bfloat16, fp8, fp8_e4m3 or fp8_e5m2"
        )
    if key_cache.element_size() != 1:
        raise ValueError(f"kv_cache_dtype is {kv_cache_dtype!r}, and key_cache is {key_cache.dtype}")
    dtype = _KV_CACHE_DTYPES[kv_cache_dtype]
    key_cache, value_cache = key_cache.view(dtype), value_cache.view(dtype)
    kv_write(
        key,
        value,
        key_cache,
        value_cache,
        slot_mapping,
        k_scale=k_scale.reshape(-1),
        v_scale=v_scale.reshape(-1),
    )


def _device_scale(scale: Tensor, cache: Tensor) -> Tensor | None:
    """aiter reads its scales on the host, so callers may keep them there."""
    return scale.reshape(1).to(cache.device, torch.float32) if cache.element_size() == 1 else None


def fused_qk_norm_rope_cache_pts_quant_shuffle(
    qkv: Tensor,
    qw: Tensor,
    kw: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    num_tokens: int,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_size: int,
    is_neox_style: bool,
    eps: float,
    q_out: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    per_tensor_k_scale: Tensor,
    per_tensor_v_scale: Tensor,
    k_out: Tensor | None,
    v_out: Tensor | None,
    return_kv: bool,
    use_shuffle_layout: bool,
    block_size: int,
    x: int,
    rotary_dim: int = 0,
) -> None:
    """aiter's. As there, the integers give the tensors their shapes."""

    def by_head(tensor: Tensor, heads: int) -> Tensor:
        return tensor.view(tensor.numel() // (heads * head_size), heads, head_size)[:num_tokens]

    heads = [num_heads_q, num_heads_k, num_heads_v]
    q, k, v = by_head(qkv, sum(heads)).split(heads, dim=1)
    if use_shuffle_layout:
        if x * k_cache.element_size() != 16:
            raise ValueError(
                f"x is {x}: a shuffled cache of {k_cache.dtype} has {16 // k_cache.element_size()}"
            )
        k_cache = k_cache.view(-1, num_heads_k, head_size // x, block_size, x)
        v_cache = v_cache.view(-1, num_heads_v, block_size // x, head_size, x)
    else:
        slots = (-1, block_size) if k_cache.dim() == 4 and block_size else (-1,)
        k_cache = k_cache.view(*slots, num_heads_k, head_size)
        v_cache = v_cache.view(*slots, num_heads_v, head_size)
    kv_write(
        k,
        v,
        k_cache,
        v_cache,
        slot_mapping[:num_tokens],
        q=q,
        k_scale=_device_scale(per_tensor_k_scale, k_cache),
        v_scale=_device_scale(per_tensor_v_scale, v_cache),
        q_weight=qw,
        k_weight=kw,
        norm={"eps": eps},
        cos_sin=cos_sin.view(-1, rotary_dim or head_size),
        positions=positions[:num_tokens],
        rope={"style": "neox" if is_neox_style else "gptj"},
        q_out=by_head(q_out, num_heads_q),
        k_out=by_head(k_out, num_heads_k) if return_kv and k_out is not None else None,
        v_out=by_head(v_out, num_heads_v) if return_kv and v_out is not None else None,
    )
