"""An attention backend, on `kv_write` and `attention`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.utils import is_weights_pre_processed
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    MultipleOf,
)

from ..ops import attention, kv_write
from . import BACKEND
from ._warm_up import warm_up, warm_up_at_first_use

# vLLM allocates these caches as bytes.
_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@dataclass
class Batch:
    """Views of the runner's own buffers, so a captured graph sees each new batch."""

    block_table: Tensor
    seq_lens: Tensor
    q_starts: Tensor
    only_decodes: bool


class KernjitBuilder(AttentionMetadataBuilder):
    _cudagraph_support: ClassVar[Any] = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        common, config = common_attn_metadata, self.vllm_config
        if common.causal is not True:
            raise ValueError("this model's attention is not causal: choose another --attention-backend")
        may_grow = config.speculative_config is not None  # A graph of decodes may be replayed on drafts.
        count = common.num_reqs
        return Batch(
            common.block_table_tensor[:count],
            common.seq_lens[:count],
            common.query_start_loc[: count + 1],
            common.max_query_len == 1 and not may_grow,
        )

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        """A Batch holds nothing that is derived from lengths."""


class KernjitAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self.keys: dict[str, Any] = {
            "softmax_scale": self.scale,
            "window": sliding_window,
            "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
        }
        score = f"{logits_soft_cap:.9g} * tanh(s / {logits_soft_cap:.9g})" if logits_soft_cap else "s"
        if alibi_slopes is not None:
            score += " + slope * (kv_pos - q_pos)"
            self.keys["inputs"] = {"slope": torch.tensor(alibi_slopes, dtype=torch.float32)}
        if score != "s":
            self.keys["score"] = score
        self._warm_strides: tuple[int, ...] = ()
        warm_up_at_first_use()

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """vLLM calls this after each reload too. The kernel's sinks are float32, at an address that graphs hold."""
        if self.sinks is None:
            return
        if self.sinks.is_meta and is_weights_pre_processed():  # vLLM gave the model new ones, and not this.
            raise ValueError("kernjit's attention cannot take sinks from pre-processed weights")
        self.keys.setdefault("sinks", torch.empty_like(self.sinks, dtype=torch.float32)).copy_(self.sinks)

    def _caches(self, layer: Any, kv_cache: Tensor) -> dict[str, Any]:
        """From [blocks, heads, tokens, the channels of K and then of V], with any strides."""
        if kv_cache.stride() != self._warm_strides:
            self._warm_strides = kv_cache.stride()
            warm_up(kv_cache.device, lambda: self.rehearse(layer, kv_cache))
        scales = {}
        if self.kv_cache_dtype in _FP8:
            kv_cache = kv_cache.view(_FP8[self.kv_cache_dtype])
            scales = {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        k, v = kv_cache.transpose(1, 2).split([self.head_size, layer.head_size_v], -1)
        return {"k_cache": k, "v_cache": v, **scales}

    def rehearse(self, layer: Any, kv_cache: Tensor) -> None:
        """Every kind of call that a batch can lead to. A key or a value may be a view of a projection."""

        def rows(heads: int, channels: int, pitch: int = 1) -> Tensor:
            return torch.empty(2, pitch * heads, channels, dtype=layer.dtype)[:, :heads]

        for k_pitch, v_pitch in (1, 1), (1, 4), (4, 4):
            k, v = (
                rows(self.num_kv_heads, self.head_size, k_pitch),
                rows(self.num_kv_heads, layer.head_size_v, v_pitch),
            )
            self.do_kv_cache_update(layer, k, v, kv_cache, torch.empty(2, dtype=torch.int64))
        q, out = rows(self.num_heads, self.head_size), rows(self.num_heads, layer.head_size_v)
        table, lengths, starts = (torch.empty(shape, dtype=torch.int32) for shape in ([2, 2], [2], [3]))
        for only_decodes in False, True:
            self.forward(layer, q, k, v, kv_cache, Batch(table, lengths, starts, only_decodes), out)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor, **fused: Any
    ) -> None:
        """`fused` are further keywords of `kv_write`. Rows past the slots are a graph's padding."""
        if len(slot_mapping) < len(key):
            key, value = key[: len(slot_mapping)], value[: len(slot_mapping)]
            fused |= {name: fused[name][: len(key)] for name in ("q", "q_out", "positions") if name in fused}
        kv_write(key, value, slots=slot_mapping[: len(key)], **self._caches(layer, kv_cache), **fused)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # vLLM measures its memory, and has no cache yet.
            return output.zero_()
        batch = attn_metadata
        has_one_row_each = batch.only_decodes and len(query) == len(batch.seq_lens)
        attention(
            query.contiguous(),
            block_table=batch.block_table,
            seq_lens=batch.seq_lens,
            q_starts=None if has_one_row_each else batch.q_starts,
            out=output,
            **self._caches(layer, kv_cache),
            **self.keys,
        )
        return output


class KernjitBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *_FP8]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return BACKEND

    @staticmethod
    def get_impl_cls() -> type[KernjitAttention]:
        return KernjitAttention

    @staticmethod
    def get_builder_cls() -> type[KernjitBuilder]:
        return KernjitBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.to_int() >= 89)

    @classmethod
    def _yes(cls) -> bool:
        return True

    supports_sink = supports_sliding_window = supports_batch_invariance = _yes
    supports_per_head_quant_scales = _yes
