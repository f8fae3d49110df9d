"""FP8 experts. vLLM loads the weights, routes, runs shared experts and reduces across ranks."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, FusedMoeWeightScaleSupported
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

from .._checkpoint import Format
from ..compat._vllm_moe import EPILOGUES
from ..ops import moe
from ._loading import Matrix, merge_static_scales, warm_up


def _obstacle(layer: Any) -> str | None:
    config = layer.moe_config
    activation = config.activation.value
    if activation not in EPILOGUES:
        return f"its activation is {activation!r}: expected one of {', '.join(EPILOGUES)}"
    if config.swiglu_limit is not None and activation != "silu":
        return f"it has a swiglu_limit with the activation {activation!r}"
    if config.swiglu_alpha not in (None, 1) or config.swiglu_beta not in (None, 0):
        return "it has a swiglu_alpha or a swiglu_beta"
    if layer.apply_router_weight_on_input and config.experts_per_token != 1:
        return "its routing weights apply to the input, and a token has several experts"
    if config.is_lora_enabled:
        return "LoRA on experts needs vLLM's kernels. Leave the experts out of --lora-target-modules"
    if config.moe_backend != "auto":
        return f"--moe-backend asks for {config.moe_backend!r}"
    if config.moe_parallel_config.use_all2all_kernels and not config.use_ag_rs_all2all_kernels:
        return "its all-to-all needs vLLM's kernels. Use --all2all-backend allgather_reducescatter"
    return None


def _epilogue(config: Any) -> str:
    if config.swiglu_limit is None:
        return EPILOGUES[config.activation.value]
    limit = float(config.swiglu_limit)
    return f"silu(min(gate, {limit})) * clamp(up, {-limit}, {limit})"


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


class KernjitMoEMethod(FusedMoEMethodBase):
    def __init__(self, stock: FusedMoEMethodBase, formats: Sequence[Format], prefix: str) -> None:
        super().__init__(stock.moe)
        # Where tensor parallelism cuts a block, vLLM's loader repeats its scale over smaller blocks.
        self.weight_scale_refine = getattr(stock, "weight_scale_refine", None)
        if self.weight_scale_refine is not None:
            rows, columns = stock.moe_block_shape
            cut = {"block": (rows, columns), "columns": columns}
            formats = [
                each if isinstance(each.block, str) else dataclasses.replace(each, **cut) for each in formats
            ]
        self.stock, self.formats, self.prefix = stock, formats, prefix
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    def create_weights(self, layer: Any, **keywords: Any) -> None:
        if obstacle := _obstacle(layer):
            raise ValueError(f"kernjit cannot serve {self.prefix}: {obstacle}")
        with skip_checkpoint_backend_selection():
            self.stock.create_weights(layer, **keywords)
        self.epilogue = _epilogue(self.moe)
        halves = [keywords["intermediate_size_per_partition"]] * self.moe.w13_num_shards
        self.w1 = Matrix.find(layer, self.prefix, "w13_weight", self.formats, halves)
        self.format = self.w1.format
        self.w2 = Matrix.find(layer, self.prefix, "w2_weight", [self.format], [keywords["hidden_size"]])
        if self.format.block == "tensor":  # ModelOpt's method omits this: the loader knows it by its name.
            for matrix in self.w1, self.w2:
                getattr(layer, matrix.scale).quant_method = FusedMoeWeightScaleSupported.TENSOR.value
        if self.format.static_scale:
            layer.w13_input_scale.weight_loader = _without_up(layer.w13_input_scale.weight_loader)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.w1.finish(layer)
        self.w2.finish(layer)
        if self.format.static_scale:
            merge_static_scales(layer, "w13_input_scale", self.prefix)
            merge_static_scales(layer, "w2_input_scale", self.prefix)
        x = torch.empty(2, self.moe.hidden_dim, dtype=layer.params_dtype, device="meta")
        choices = torch.empty(2, self.moe.experts_per_token, device="meta")
        warm_up(layer.w2_weight.device, lambda: self.apply(layer, x, choices, choices))

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read one."""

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
