"""Whether a model can generate over a paged cache, as it is at the moment."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import DynamicCache, masking_utils

from .. import _native
from ..ops._attention import FAST_HEAD_SIZES
from ._attention import FusedAttention
from ._blocks import FusedBlock
from ._cache_format import CacheFormat
from ._layers import Experts
from ._paged import PagedCache
from ._patches import first_changed, is_stock

_MASKS = ("create_causal_mask", "create_sliding_window_causal_mask")


class Paging:
    """It holds the model's children and not the model, which a cycle would keep in memory."""

    def __init__(self, model: Any, format: CacheFormat) -> None:
        self.format = format
        self._children: Mapping[str, Any] = model._modules
        self._source = type(model).__module__
        family, decoder = type(model).__name__.removesuffix("ForCausalLM"), self._children.get("model")
        is_causal_lm = type(decoder).__name__ in (f"{family}Model", f"{family}TextModel")
        self.is_known = is_causal_lm and any(
            isinstance(each, FusedBlock) for each in getattr(decoder, "layers", ())
        )

    @property
    def _config(self) -> Any:
        return self._children["model"].config

    @property
    def _blocks(self) -> Any:
        return self._children["model"].layers

    @property
    def _like(self) -> torch.Tensor:
        weight: torch.Tensor = self._blocks[0].input_layernorm.weight
        return weight

    def _windows(self) -> list[int | None]:
        return [getattr(layer, "sliding_window", None) for layer in DynamicCache(config=self._config).layers]

    def why_never(self) -> str | None:
        """What the architecture and the loaded layers stand against."""
        if not self.is_known:
            return "the model is no causal language model with fused blocks"
        blocks = self._blocks
        for index, block in enumerate(blocks):
            if not isinstance(block, FusedBlock) or not isinstance(block.self_attn, FusedAttention):
                return f"the attention of block {index} is not fused"
        if self._like.dtype == torch.float32:
            return "the model is in float32"
        if not all(block.self_attn.is_causal for block in blocks):
            return "its attention is not causal"
        if [block.self_attn.window for block in blocks] != self._windows():
            return "its config and its attention disagree about the windows"
        return None

    def _why_slow(self) -> str | None:
        device, size = self._like.device, self._blocks[0].self_attn.head_dim
        if device.type != "cuda" or self.format.is_fp8:
            return None
        target = _native.device_target(device.index)
        if target == "sm_90a" and size in FAST_HEAD_SIZES:
            return None
        return f"attention has no fast kernel for heads of {size} on {target}"

    def _first_unfused(self) -> str | None:
        for index, block in enumerate(self._blocks):
            if isinstance(block, FusedBlock) and not (
                block.is_fused() and block.self_attn.layer_idx == index
            ):
                return f"a part of block {index}"
        return None

    def _why_patched(self) -> str | None:
        if not all(block.self_attn.can_page() for block in self._blocks):
            return "its RoPE or its attention function is not Transformers' own"
        source, kind = sys.modules[self._source], self._config._attn_implementation
        masks = [getattr(source, name) for name in _MASKS if hasattr(source, name)]
        masks.append(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS.get(kind))
        if not all(map(is_stock, masks)) or not getattr(self._config, "is_causal", True):
            return "its masks are not Transformers' causal ones"
        return None

    def why_not(self) -> str | None:
        if self.is_known and (name := first_changed(self._children) or self._first_unfused()):
            return f"{name} is hooked, patched or replaced"
        return self.why_never() or self._why_patched() or self._why_slow()

    def can_capture(self) -> bool:
        """Dynamic RoPE and Transformers' own experts read tensors on the host."""
        kinds = str(self._children["model"].rotary_emb.rope_type)  # One, or a dict of them.
        if "dynamic" in kinds or "longrope" in kinds:
            return False
        return all(isinstance(getattr(block.mlp, "experts", None), Experts | None) for block in self._blocks)

    def new_cache(self, prompts: Sequence[int]) -> PagedCache:
        heads = self._config.num_key_value_heads, self._blocks[0].self_attn.head_dim
        return PagedCache(self._windows(), heads, self.format, prompts, self._like)

    def rehearse(self) -> None:
        """As `Layer.rehearse`."""
        cache = self.new_cache([2, 2])
        cache.reserve(4)
        for step, rows in (cache.prefill(), 4), (cache.decode(), 2):
            for block in self._blocks:
                block.rehearse_paged(step, rows)
        cache.move_into(DynamicCache(config=self._config), 3)

    def __str__(self) -> str:
        if reason := self.why_not():
            return f"Transformers' own cache, since {reason}"
        dtype = "FP8" if self.format.is_fp8 else str(self._like.dtype).removeprefix("torch.")
        scales = " under the checkpoint's scales" if self.format.scales else ""
        graph = " and a CUDA graph" if self._like.is_cuda and self.can_capture() else ""
        return f"a paged {dtype} cache{scales}{graph}"
