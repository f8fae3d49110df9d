"""vLLM's group quantizer and cache store."""

import torch
from torch import Tensor

from ..ops import kv_write, quantize
from ..ops._gate import admit

_LEAST_UE8M0_SCALE = 1e-10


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
    admit(x=x, out_q=out_q)
    if x.dim() < (2 if column_major_scales else 1):
        raise ValueError(f"x has shape {list(x.shape)}: expected [..., tokens, columns]")
    if group_size < 1 or x.shape[-1] % group_size != 0:
        raise ValueError(f"x has {x.shape[-1]} columns, which group_size {group_size} does not divide")
    if out_q is not None and out_q.shape != x.shape:
        raise ValueError(f"out_q has shape {list(out_q.shape)}: expected that of x, {list(x.shape)}")
    format = (dtype or torch.float8_e4m3fn) if out_q is None else out_q.dtype
    if format not in (torch.float8_e4m3fn, torch.float8_e5m2):
        name = "dtype" if out_q is None else "out_q"
        raise ValueError(f"{name} is {format}: expected torch.float8_e4m3fn or torch.float8_e5m2")
    recipe = {
        "preset": "vllm_group",
        "block": (1, group_size),
        "amax_floor": max(eps, _LEAST_UE8M0_SCALE * torch.finfo(format).max) if use_ue8m0 else eps,
        "format": format,
        "pow2": bool(use_ue8m0),
        "scale_layout": "gemm" if column_major_scales else "plain",
    }
    # As one matrix, every batch size and sequence length shares a kernel.
    flatten = x.dim() > 2 and x.is_contiguous() and not column_major_scales
    q, scale = quantize(x.flatten(0, -2) if flatten else x, recipe)[:2]
    if column_major_scales:
        scale = scale[..., : x.shape[-2]]
        scale = (scale if tma_aligned_scales else scale.contiguous()).mT
    elif x.dim() != 2:
        q, scale = q.view(x.shape), scale.view(*x.shape[:-1], scale.shape[-1])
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
    admit(key=key, value=value, key_cache=key_cache, value_cache=value_cache, slot_mapping=slot_mapping)
    quantized = kv_cache_dtype in _KV_CACHE_DTYPES
    if not quantized and kv_cache_dtype not in ("auto", "float16", "bfloat16"):
        raise ValueError(
            f"kv_cache_dtype is {kv_cache_dtype!r}: expected auto, float16, bfloat16, fp8, fp8_e4m3 or fp8_e5m2"
        )
    for name, cache in ("key_cache", key_cache), ("value_cache", value_cache):
        if cache.dim() > 4:  # kv_write would take it for a shuffled one.
            raise ValueError(f"{name} has shape {list(cache.shape)}: expected [blocks, block size, heads, D]")
        if quantized != (cache.element_size() == 1):
            wanted = "uint8 or FP8" if quantized else "16 bits"
            raise ValueError(f"{name} is {cache.dtype}: kv_cache_dtype {kv_cache_dtype!r} needs {wanted}")
    key, value = key[: slot_mapping.shape[0]], value[: slot_mapping.shape[0]]
    if not quantized:
        kv_write(key, value, key_cache, value_cache, slot_mapping)
        return
    admit(k_scale=k_scale, v_scale=v_scale)
    dtype = _KV_CACHE_DTYPES[kv_cache_dtype]
    kv_write(
        key,
        value,
        key_cache.view(dtype),
        value_cache.view(dtype),
        slot_mapping,
        k_scale=k_scale.reshape(-1),
        v_scale=v_scale.reshape(-1),
        scale_rule="divisor",
    )
