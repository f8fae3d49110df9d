"""Times kernjit.attention beside FlashAttention-3, in one run on a GPU. It takes that rival from vLLM.

python tools/bench/attention.py [decode] [prefill]
"""

import argparse
import functools
from typing import Any

import torch
from torch import Tensor
from vllm.vllm_flash_attn import flash_attn_varlen_func

import kernjit
from timers import Work, gpu_seconds, graphed, medians, randn, run_suites

PAGE, ROTATION_BYTES, FEWEST_CALLS, SCALE = 16, 200e6, 12, 0.02
DTYPES = (torch.float8_e4m3fn, torch.bfloat16)


class Batch:
    """Sequences on shuffled pages, in enough copies of the cache that L2 does not serve them."""

    def __init__(
        self,
        dtype: torch.dtype,
        lengths: list[int],
        queries: int = 1,
        heads: tuple[int, int, int] = (32, 8, 128),
    ) -> None:
        self.lengths, self.queries = lengths, queries
        self.scale = SCALE if dtype.itemsize == 1 else 1.0
        pages = [length // PAGE for length in lengths]
        cache = (randn(sum(pages), 2, PAGE, *heads[1:]) / self.scale).to(dtype)
        self.caches = [cache.clone().unbind(1) for _ in range(int(ROTATION_BYTES / cache.nbytes) + 1)]
        blocks = torch.randperm(sum(pages), dtype=torch.int32).split(pages)
        self.table = torch.nn.utils.rnn.pad_sequence(list(blocks), batch_first=True).cuda()
        self.seq_lens = torch.tensor(lengths, dtype=torch.int32).cuda()
        self.starts = torch.arange(len(lengths) + 1, dtype=torch.int32).cuda() * queries
        self.q = randn(len(lengths) * queries, heads[0], heads[2])
        self.cast_q = self.q.to(dtype)  # The rival needs it, and is not charged for it.
        self.ones = torch.ones(len(lengths), heads[1]).cuda()
        self.scales = self.ones * self.scale

    def ours(self, k: Tensor, v: Tensor) -> Any:
        scale = self.scales[0, :1] if k.itemsize == 1 else None
        starts = self.starts if self.queries > 1 else None
        return kernjit.attention(self.q, k, v, self.table, self.seq_lens, starts, scale, scale)

    def rival(self, k: Tensor, v: Tensor) -> Any:
        scales = {"q_descale": self.ones, "k_descale": self.scales, "v_descale": self.scales}
        return flash_attn_varlen_func(
            self.cast_q,
            k,
            v,
            max_seqlen_q=self.queries,
            cu_seqlens_q=self.starts,
            max_seqlen_k=max(self.lengths),
            seqused_k=self.seq_lens,
            block_table=self.table,
            causal=True,
            fa_version=3,
            **(scales if k.itemsize == 1 else {}),
        )

    def error(self, out: Tensor) -> float:
        """Of the last row, against float64."""
        blocks = self.table[-1, : self.lengths[-1] // PAGE]
        k, v = (cache[blocks].flatten(0, 1).double() * self.scale for cache in self.caches[0])
        q = self.q[-1].double().view(k.shape[1], -1, k.shape[2])
        weights = (torch.einsum("hgd,nhd->hgn", q, k) / k.shape[2] ** 0.5).softmax(-1)
        want = torch.einsum("hgn,nhd->hgd", weights, v).flatten(0, 1)
        return float((out[-1] - want).norm() / want.norm())


def compare(name: str, batch: Batch) -> None:
    caches = batch.caches * -(-FEWEST_CALLS // len(batch.caches))

    def rotation(attend: Any) -> Work:
        return graphed(lambda: [attend(k, v) is None for k, v in caches])

    sides = {"kernjit": batch.ours, "FlashAttention-3": batch.rival}
    timer = functools.partial(gpu_seconds, calls=2)
    times = medians({side: rotation(attend) for side, attend in sides.items()}, timer, 7)
    cells = [
        f"{side} {times[side] / len(caches) * 1e6:7.1f} µs, error {batch.error(attend(*caches[0])):.0e}"
        for side, attend in sides.items()
    ]
    print(f"{name:32}", *cells, f"ratio {times['FlashAttention-3'] / times['kernjit']:.2f}", sep=" | ")


def decode(_: argparse.Namespace) -> None:
    for dtype in DTYPES:
        for count, length in (
            (1, 1024),
            (1, 8192),
            (1, 65536),
            (16, 1024),
            (16, 8192),
            (64, 4096),
            (256, 1024),
        ):
            compare(f"{dtype} {count}x{length}", Batch(dtype, [length] * count))
        compare(f"{dtype} uneven", Batch(dtype, [32768] + [512] * 63))
        compare(f"{dtype} heads 8/1", Batch(dtype, [4096] * 64, heads=(8, 1, 128)))
        compare(f"{dtype} 4 queries", Batch(dtype, [8192] * 16, queries=4))


def prefill(_: argparse.Namespace) -> None:
    for dtype in DTYPES:
        for tokens in 4096, 16384:
            compare(f"{dtype} {tokens}", Batch(dtype, [tokens], queries=tokens))


if __name__ == "__main__":
    run_suites(argparse.ArgumentParser(description=__doc__), decode, prefill)
