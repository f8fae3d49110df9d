"""Experts. vLLM loads the weights, runs shared experts and reduces across ranks."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, FusedMoeWeightScaleSupported

from .._checkpoint import Format
from .._gate_order import gate_first
from ..compat._vllm_moe import EPILOGUES
from ..ops import moe
from ._matrices import Place, merge_static_scales
from ._methods import KernjitMethod
from ._routing import Routing, routing_of
from ._warm_up import warm_up


def _clamped_swiglu(limit: float, alpha: float, beta: float) -> str:
    gate, up = f"min(gate, {limit:.9g})", f"clamp(up, {-limit:.9g}, {limit:.9g})"
    if (alpha, beta) == (1, 0):
        return f"silu({gate}) * {up}"
    return f"{gate} * sigmoid({alpha:.9g} * {gate}) * ({up} + {beta:.9g})"


def _epilogue(config: Any) -> str | None:
    activation, limit = config.activation.value, config.swiglu_limit
    alpha, beta = 1 if config.swiglu_alpha is None else config.swiglu_alpha, config.swiglu_beta or 0
    if (limit, alpha, beta) == (None, 1, 0):
        return _clamped_swiglu(7, 1.702, 1) if activation == "swigluoai" else EPILOGUES.get(activation)
    is_clamped = activation == "swigluoai_uninterleave" or (activation, alpha, beta) == ("silu", 1, 0)
    return _clamped_swiglu(limit, alpha, beta) if is_clamped and limit is not None else None


def _obstacle(layer: Any) -> str | None:
    config = layer.moe_config
    if _epilogue(config) is None:
        given = {key: getattr(config, key) for key in ("swiglu_limit", "swiglu_alpha", "swiglu_beta")}
        keys = "".join(f", {key}={value}" for key, value in given.items() if value is not None)
        return f"it has no epilogue for the activation {config.activation.value!r}{keys}"
    if layer.apply_router_weight_on_input and config.experts_per_token != 1:
        return "its routing weights apply to the input, and a token has several experts"
    if config.is_lora_enabled:
        return "LoRA on experts needs vLLM's kernels. Leave the experts out of --lora-target-modules"
    if config.moe_backend != "auto":
        return f"--moe-backend asks for {config.moe_backend!r}"
    if config.moe_parallel_config.use_all2all_kernels and not config.use_ag_rs_all2all_kernels:
        return "its all-to-all needs vLLM's kernels. Use --all2all-backend allgather_reducescatter"
    return None


def _without_up(load: Callable[..., bool | None]) -> Callable[..., bool | None]:
    """Gate and up have one input, and one slot for its scale.

    vLLM's reload finishes a layer by a count of loaded elements. If both filled that slot, it would finish
    early and drop the last scales.
    """

    @functools.wraps(load)
    def loader(
        param: Tensor, loaded_weight: Tensor, weight_name: str, shard_id: str, *rest: Any, **keywords: Any
    ) -> bool | None:
        return shard_id != "w3" and load(param, loaded_weight, weight_name, shard_id, *rest, **keywords)

    return loader


class KernjitMoEMethod(KernjitMethod, FusedMoEMethodBase):
    def __init__(self, stock: Any, formats: Sequence[Format], prefix: str, quantizes: bool = False) -> None:
        super().__init__(stock.moe)
        self.weight_dtype = getattr(stock, "weight_dtype", "")  # gpt-oss chooses how to load by it.
        # Where tensor parallelism cuts a block, vLLM's loader repeats its scale over smaller blocks.
        self.weight_scale_refine = getattr(stock, "weight_scale_refine", None)
        if self.weight_scale_refine is not None:
            rows, columns = stock.moe_block_shape
            cut = {"block": (rows, columns), "columns": columns}
            formats = [
                each if isinstance(each.block, str) else dataclasses.replace(each, **cut) for each in formats
            ]
        self.adopt(stock, formats, prefix, quantizes)
        self.vllm_config = get_current_vllm_config()
        self.routing: Routing | None = None

    def maybe_roundup_sizes(self, hidden: int, width: int, *others: Any) -> tuple[int, int]:
        """Ranks share out whole groups of gpt-oss's codes, and the last one's rest is zeros."""
        hidden, width = super().maybe_roundup_sizes(hidden, width, *others)
        return hidden, width + -width % 32 if self.formats[0].layout == "gpt_oss" else width

    def create_weights(self, layer: Any, **keywords: Any) -> None:
        if obstacle := _obstacle(layer):
            raise ValueError(f"kernjit cannot serve {self.prefix}: {obstacle}")
        self.create_stock_weights(layer, **keywords)
        self.epilogue = _epilogue(self.moe)
        self.arrange = gate_first if self.moe.activation.value == "swigluoai" else None
        experts, hidden = keywords["num_experts"], keywords["hidden_size"]
        halves = [keywords["intermediate_size_per_partition"]] * self.moe.w13_num_shards
        first = Place(self.prefix, "w13_weight", (experts, sum(halves), hidden), halves, self.arrange)
        second = Place(self.prefix, "w2_weight", (experts, hidden, halves[0]), [hidden])
        self.w1 = self.find(layer, first, self.formats)
        self.format = self.w1.format
        self.w2 = self.find(layer, second, [self.format])
        # ModelOpt's methods omit these, since the loader knows them by their classes' names.
        for matrix in first.name, second.name:
            if self.format.block == "tensor":
                getattr(layer, f"{matrix}_scale").quant_method = FusedMoeWeightScaleSupported.TENSOR.value
            elif self.format.layout == "modelopt":
                getattr(layer, f"{matrix}_scale").quant_method = FusedMoeWeightScaleSupported.GROUP.value
                getattr(layer, f"{matrix}_scale_2").quant_method = FusedMoeWeightScaleSupported.TENSOR.value
        if getattr(layer, "w13_input_scale", None) is not None:
            layer.w13_input_scale.weight_loader = _without_up(layer.w13_input_scale.weight_loader)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.w1.finish(layer) and self.arrange is not None and self.moe.has_bias:
            layer.w13_bias.data.copy_(self.arrange(layer.w13_bias.data))
        self.w2.finish(layer)
        if self.format.static_scale:
            merge_static_scales(layer, "w13_input_scale", self.prefix)
            merge_static_scales(layer, "w2_input_scale", self.prefix)
        x = torch.empty(2, self.moe.hidden_dim, dtype=layer.params_dtype, device="meta")
        choices = torch.empty(2, self.moe.experts_per_token, device="meta")
        self.routing = routing_of(layer, self.vllm_config)

        def forward() -> None:
            self.apply(layer, x, choices, choices)
            if self.routing is not None:
                for dtype in x.dtype, torch.float32:
                    self.routing(torch.empty(2, self.moe.num_experts, dtype=dtype))

        warm_up(self.w2.of(layer).q.device, forward)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read one."""

    @property
    def is_monolithic(self) -> bool:
        """Whether vLLM hands over the logits, and leaves routing to this method."""
        return self.routing is not None

    def apply_monolithic(
        self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: object = None
    ) -> Tensor:
        assert self.routing is not None
        ids, weights = self.routing(router_logits)
        return self.apply(layer, x, weights, ids)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        """The caller runs the shared experts, since this method has no `moe_kernel` to overlap them with."""
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        static = self.format.static_scale
        return moe(  # Routers differ in dtypes and layouts, and only one spec is warm.
            x.contiguous(),
            self.w1.of(layer),
            self.w2.of(layer),
            topk_ids.int().contiguous(),
            topk_weights.float().contiguous(),
            recipe=self.format.recipe,
            epilogue=self.epilogue,
            expert_map=layer.expert_map,
            w1_bias=getattr(layer, "w13_bias", None),
            w2_bias=getattr(layer, "w2_bias", None),
            x_scale=layer.w13_input_scale if static else None,
            h_scale=layer.w2_input_scale if static else None,
            batch_invariant=self.batch_invariant,
        )
