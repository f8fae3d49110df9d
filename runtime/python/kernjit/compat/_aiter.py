"""aiter's fused norm, RoPE and cache store."""

import math
from typing import Any

import torch
from torch import Tensor

from ..ops import kv_write
from ..ops._gate import admit


def _ends_with(tensor: Tensor, *shape: int) -> bool:
    """Whether its last axes are these, apart or merged into one. A flat tensor contradicts no shape."""
    return tensor.dim() < 2 or tensor.shape[-len(shape) :] == shape or tensor.shape[-1] == math.prod(shape)


def _viewed(
    name: str, tensor: Tensor, shape: tuple[int, ...], agrees: bool, rows: int | None = None
) -> Tensor:
    """As [rows, *shape], or as all the rows that it holds."""
    width, least = math.prod(shape), rows or 0
    if not agrees or width < 1 or tensor.numel() % width != 0 or tensor.numel() < least * width:
        wanted = ", ".join(str(extent) for extent in ("n" if rows is None else rows, *shape))
        raise ValueError(f"{name} has shape {list(tensor.shape)}: the integers given make it [{wanted}]")
    try:
        return tensor.view(tensor.numel() // width, *shape)[:rows]
    except RuntimeError as error:
        raise ValueError(
            f"{name} has strides {list(tensor.stride())}: expected a contiguous tensor"
        ) from error


def _shaped(name: str, tensor: Tensor, *shape: int, rows: int | None = None) -> Tensor:
    return _viewed(name, tensor, shape, _ends_with(tensor, *shape), rows)


def _cache(
    name: str, cache: Tensor, block_size: int, token: tuple[int, int], shuffled: tuple[int, ...] = ()
) -> Tensor:
    """aiter's callers allocate a shuffled cache in the plain one's shape too. Any other order is a mistake."""
    is_paged = block_size > 0 and cache.dim() == 4
    agrees = _ends_with(cache, block_size, *token) or (not is_paged and _ends_with(cache, *token))
    if shuffled:
        return _viewed(name, cache, shuffled, agrees or _ends_with(cache, *shuffled))
    return _viewed(name, cache, (block_size, *token) if is_paged else token, agrees)


def _device_scale(name: str, scale: Tensor, cache: Tensor) -> Tensor | None:
    """aiter reads its scales on the host, so callers may keep them there."""
    if cache.element_size() != 1:
        return None
    admit(**{name: scale})
    if scale.numel() != 1:
        raise ValueError(f"{name} has shape {list(scale.shape)}: expected one value")
    return scale.to(cache.device, scale.dtype if scale.dtype == torch.uint8 else torch.float32)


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
    v_norm: bool = False,
) -> None:
    """aiter's. As there, the integers give the tensors their shapes. One that contradicts them is refused.

    `v_norm` is an RMSNorm with no weight. A `k_out` of qkv's dtype gets k as it was before quantization.
    """
    if not return_kv:
        k_out = v_out = None
    admit(qkv=qkv, qw=qw, kw=kw, cos_sin=cos_sin, positions=positions, slot_mapping=slot_mapping)
    admit(q_out=q_out, k_cache=k_cache, v_cache=v_cache, k_out=k_out, v_out=v_out)

    unquantized = None
    if k_out is not None:
        k_out = _shaped("k_out", k_out, num_heads_k, head_size, rows=num_tokens)
        if k_out.dtype == qkv.dtype != k_cache.dtype and k_out.element_size() == 2:
            unquantized, k_out = k_out, None
    if v_out is not None:
        v_out = _shaped("v_out", v_out, num_heads_v, head_size, rows=num_tokens)
    heads = [num_heads_q, num_heads_k, num_heads_v]
    q, k, v = _shaped("qkv", qkv, sum(heads), head_size, rows=num_tokens).split(heads, dim=1)
    if v_norm:
        v = torch.nn.functional.rms_norm(v.float(), [head_size], eps=eps).to(v.dtype)
    k_order: tuple[int, ...] = ()
    v_order: tuple[int, ...] = ()
    if use_shuffle_layout:
        if x * k_cache.element_size() != 16:
            raise ValueError(
                f"x is {x}: a shuffled cache of {k_cache.dtype} has {16 // k_cache.element_size()}"
            )
        if block_size % x != 0 or head_size % x != 0:
            raise ValueError(
                f"block_size is {block_size} and head_size {head_size}: x, {x}, must divide both"
            )
        k_order = (num_heads_k, head_size // x, block_size, x)
        v_order = (num_heads_v, block_size // x, head_size, x)
    k_cache = _cache("k_cache", k_cache, block_size, (num_heads_k, head_size), k_order)
    v_cache = _cache("v_cache", v_cache, block_size, (num_heads_v, head_size), v_order)
    slots = slot_mapping[:num_tokens]
    norm_and_rope: dict[str, Any] = {
        "k_weight": kw,
        "norm": {"eps": eps},
        "cos_sin": _shaped("cos_sin", cos_sin, rotary_dim or head_size),
        "positions": positions[:num_tokens],
        "rope": {"style": "neox" if is_neox_style else "gptj"},
    }
    kv_write(
        k,
        v,
        k_cache,
        v_cache,
        slots,
        q=q,
        k_scale=_device_scale("per_tensor_k_scale", per_tensor_k_scale, k_cache),
        v_scale=_device_scale("per_tensor_v_scale", per_tensor_v_scale, v_cache),
        q_weight=qw,
        q_out=_shaped("q_out", q_out, num_heads_q, head_size, rows=num_tokens),
        k_out=k_out,
        v_out=v_out,
        scale_rule="divisor" if k_cache.element_size() == 1 else None,
        **norm_and_rope,
    )
    if unquantized is not None:  # It serves as a second cache, with a slot for each token.
        rows = torch.arange(num_tokens, device=slots.device).masked_fill(slots < 0, -1)
        kv_write(k, None, unquantized, None, rows, **norm_and_rope)
