"""Paged caches to attend to, and attention in float64."""

import math

import torch

import kernjit
from support import E4M3, randn

PROMISED = 6e-3


def paged(device, lengths, dtype=E4M3, page=16, heads=2, channels=64, per="tensor", shuffle=False):
    """The keywords that describe a cache which kv_write has filled. Its pages are in no order."""
    columns = max(lengths) // page + 1
    blocks, x = len(lengths) * columns, 16 // dtype.itemsize
    shapes = [(page, heads, channels)] * 2
    if shuffle:
        shapes = [(heads, channels // x, page, x), (heads, page // x, channels, x)]
    cache = {
        name: torch.zeros(blocks, *shape, dtype=dtype, device=device)
        for name, shape in zip(("k_cache", "v_cache"), shapes, strict=True)
    }
    if dtype.itemsize == 1:
        shape = {"tensor": (1,), "head": (heads,), "token_head": (blocks, page, heads)}[per]
        cache |= {name: (torch.rand(shape) / 50 + 0.01).to(device) for name in ("k_scale", "v_scale")}
    k, v = randn(device, 2, blocks * page, heads, channels)
    kernjit.kv_write(k, v, slots=torch.arange(blocks * page, device=device), **cache)
    table = torch.randperm(blocks).view(-1, columns).to(device, torch.int32)
    return {
        **cache,
        "block_table": table,
        "seq_lens": torch.tensor(lengths, dtype=torch.int32, device=device),
    }


def starts_of(device, rows):
    return torch.tensor([0, *rows], device=device).cumsum(0, dtype=torch.int32)


def attention64(q, cache, q_starts=None, logits=lambda s, q_pos, kv_pos: s.where(kv_pos <= q_pos, -math.inf)):
    """The result and the lse. `logits` makes them from the scaled products, [rows, heads, keys]."""
    lengths = cache["seq_lens"].tolist()
    keys, values = kernjit.kv_gather(**cache, length=max(lengths), dtype=torch.float32)
    values = keys if values is None else values
    starts = range(len(lengths) + 1) if q_starts is None else q_starts.tolist()
    q, outs, lses = q.cpu().double(), [], []
    for s, length in enumerate(lengths):
        rows = q[starts[s] : starts[s + 1]]
        group = q.shape[1] // keys.shape[2]
        k, v = (x[s, :length].cpu().double().repeat_interleave(group, 1) for x in (keys, values))
        products = torch.einsum("ihd,jhd->ihj", rows, k) / math.sqrt(q.shape[2])
        scores = logits(
            products, torch.arange(length - len(rows), length)[:, None, None], torch.arange(length)
        )
        outs.append(torch.einsum("ihj,jhd->ihd", scores.softmax(-1).nan_to_num(), v))
        lses.append(scores.logsumexp(-1))
    return torch.cat(outs), torch.cat(lses)
