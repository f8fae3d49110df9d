"""FlashAttention's attention over a KV cache."""

from typing import Any

import torch
from torch import Tensor

from ..ops import attention, kv_write
from ..ops._gate import admit


class _Batch:
    """The rows of q, which is [batch, rows, heads, D], or [rows, heads, D] with `starts`."""

    def __init__(self, q: Tensor, starts: Tensor | None) -> None:
        if q.dim() != (4 if starts is None else 3):
            raise ValueError(
                f"q has shape {list(q.shape)}: expected [batch, rows, heads, D], or with cu_seqlens_q "
                "[rows, heads, D]"
            )
        self.size = q.shape[0] if starts is None else starts.shape[0] - 1
        self.q = q.flatten(0, 1) if starts is None else q
        if starts is None and q.shape[1] != 1:
            starts = torch.arange(self.size + 1, dtype=torch.int32, device=q.device) * q.shape[1]
        self.starts = starts

    def for_each_row(self, name: str, values: Tensor, heads: int) -> Tensor:
        """From [batch, heads] to the rows and heads of q."""
        if values.shape != (self.size, heads):
            raise ValueError(f"{name} has shape {list(values.shape)}: expected [{self.size}, {heads}]")
        if self.starts is not None:
            rows = torch.arange(self.q.shape[0], dtype=self.starts.dtype, device=values.device)
            values = values[torch.searchsorted(self.starts[1:-1], rows, right=True)]
        return values.repeat_interleave(self.q.shape[1] // heads, 1)


def _rope(cos: Tensor, sin: Tensor, interleaved: bool, positions: Tensor) -> dict[str, Any]:
    """Keywords of kv_write. Its table has both halves in a row, so only the rows in use are joined."""
    rows = positions.flatten().clamp(0, cos.shape[0] - 1)
    return {
        "cos_sin": torch.cat([cos[rows], sin[rows]], 1),
        "positions": torch.arange(rows.shape[0], device=rows.device),
        "rope": {"style": "gptj" if interleaved else "neox"},
    }


def _slots(table: Tensor, page: int, positions: Tensor) -> Tensor:
    columns = positions // page
    inside = columns.clamp(0, table.shape[1] - 1)
    return (table.gather(1, inside).long() * page + positions % page).where(columns == inside, -1).flatten()


def _split_descale(
    batch: _Batch, name: str, descale: Tensor | None, heads: int
) -> tuple[Tensor, Tensor | None]:
    """Into a scale of the cache, and a factor for each row and head where the sequences' may differ."""
    if (
        descale is not None
        and descale.shape == (batch.size, heads)
        and (batch.size == 1 or not descale.stride(0))
    ):
        return (descale[0] if descale.stride(1) else descale[0, :1]), None
    one = torch.ones(1, dtype=torch.float32, device=batch.q.device)
    return one, None if descale is None else batch.for_each_row(name, descale, heads)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    attention_chunk: int = 0,
    qv: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    max_seqlen_q: int | None = None,
    scheduler_metadata: Tensor | None = None,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    """FlashAttention-2's arguments, and those of FlashAttention-3 as keywords.

    `k` and `v` are first stored after the `cache_seqlens` tokens that each sequence has. `num_splits` and the
    last four keywords have no effect.
    """
    refused = {
        "cache_leftpad": cache_leftpad,
        "qv": qv,
        "cu_seqlens_k_new": cu_seqlens_k_new,
        "rotary_seqlens": rotary_seqlens,
    }
    for name, given in refused.items():
        if given is not None:
            raise ValueError(f"{name} is not supported")
    if block_table is not None and page_table is not None:
        raise ValueError("give either block_table or page_table")
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("k goes with v, and rotary_cos with rotary_sin")
    if k is None and rotary_cos is not None:
        raise ValueError("rotary_cos and rotary_sin need k and v")
    admit(q=q, k_cache=k_cache, v_cache=v_cache, k=k, v=v, block_table=block_table, page_table=page_table)
    if k_cache.dim() != 4:
        raise ValueError(f"k_cache has shape {list(k_cache.shape)}: expected [blocks, page size, heads, D]")

    _, page, kv_heads, _ = k_cache.shape
    quantized = k_cache.itemsize == 1
    batch = _Batch(q.bfloat16() if q.itemsize == 1 else q, cu_seqlens_q)
    table = page_table if block_table is None else block_table
    if table is None:  # Each row of the cache is then one long page.
        pages = batch.size if cache_batch_idx is None else k_cache.shape[0]
        table = torch.arange(pages, dtype=torch.int32, device=q.device)[:, None]
    if cache_batch_idx is not None:
        table = table[cache_batch_idx]
    if isinstance(cache_seqlens, Tensor):
        lengths = cache_seqlens
    else:
        lengths = table.new_full(
            (batch.size,), table.shape[1] * page if cache_seqlens is None else cache_seqlens
        )
    left, right = window_size[0], 0 if causal else window_size[1]

    rows = batch.q
    if k is not None and v is not None:
        if cache_seqlens is None or cu_seqlens_q is not None or quantized:
            raise ValueError(
                "k and v need cache_seqlens, a 16-bit cache and no cu_seqlens_q: use kernjit.kv_write"
            )
        if k.dim() != 4 or k.shape[0] != batch.size:
            raise ValueError(f"k has shape {list(k.shape)}: expected [{batch.size}, new tokens, heads, D]")
        positions = lengths[:, None] + torch.arange(k.shape[1], device=q.device)
        rope: dict[str, Any] = {}
        if rotary_cos is not None and rotary_sin is not None:
            rope = _rope(rotary_cos, rotary_sin, rotary_interleaved, positions)
            # With no mask, every query is turned as the first one is. Slots of -1 store nothing.
            step = int(left >= 0 or right >= 0 or attention_chunk > 0)
            at = lengths[:, None] + step * torch.arange(q.shape[1], device=q.device)
            turn = _rope(rotary_cos, rotary_sin, rotary_interleaved, at)
            nowhere, rows = torch.full_like(at, -1).flatten(), torch.empty_like(rows)
            kv_write(batch.q[:, :kv_heads], None, k_cache, None, nowhere, q=batch.q, q_out=rows, **turn)
        kv_write(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, _slots(table, page, positions), **rope)
        lengths = lengths + k.shape[1]

    score, inputs = "s", {}
    k_scale = v_scale = v_factor = None
    if quantized:
        k_scale, k_factor = _split_descale(batch, "k_descale", k_descale, kv_heads)
        v_scale, v_factor = _split_descale(batch, "v_descale", v_descale, kv_heads)
        q_factor = None
        if q_descale is not None:
            q_scale, q_factor = _split_descale(batch, "q_descale", q_descale, kv_heads)
            k_scale = k_scale * q_scale
        inputs = {name: x for name, x in (("q_factor", q_factor), ("k_factor", k_factor)) if x is not None}
        score = " * ".join([score, *inputs])
    if softcap > 0:
        score = f"{softcap} * tanh({score} / {softcap})"
    if alibi_slopes is not None:
        score += " - slope * abs(q_pos - kv_pos)"
        by_head = alibi_slopes.dim() == 1
        inputs["slope"] = (
            alibi_slopes if by_head else batch.for_each_row("alibi_slopes", alibi_slopes, q.shape[-2])
        )
    masks = [f"(kv_pos <= q_pos + {right})"] if right > 0 else []
    if attention_chunk > 0:
        masks.append(f"(floor(q_pos / {attention_chunk}) == floor(kv_pos / {attention_chunk}))")

    result = attention(
        rows,
        k_cache,
        v_cache,
        table,
        lengths,
        batch.starts,
        k_scale,
        v_scale,
        softmax_scale=softmax_scale,
        causal=right == 0,
        window=left + 1 if 0 <= left < 1 << 30 else None,
        score=score,
        mask=" * ".join(masks) or None,
        inputs=inputs,
        return_lse=return_softmax_lse,
    )
    out: Tensor = result[0] if return_softmax_lse else result
    if v_factor is not None:
        out.mul_(v_factor[..., None])
    out = out.unflatten(0, q.shape[:-2])
    return (out, result[1].unflatten(0, q.shape[:-2]).mT.contiguous()) if return_softmax_lse else out
