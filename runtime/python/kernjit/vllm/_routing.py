"""`route` in place of those of vLLM's routers that compute the same."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ..ops import route

Routing = Callable[[Tensor], tuple[Tensor, Tensor]]  # From logits to ids and weights.


def _is_plain(router: Any) -> bool:
    """A subclass may route in any way."""
    if type(router) not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        return False
    experts, groups = router.global_num_experts, getattr(router, "num_expert_group", 1)
    return (
        router.scoring_func in ("softmax", "sigmoid")
        and router.bias_vl is getattr(router, "_hash_indices_table", None) is None
        and not getattr(router, "num_fused_shared_experts", 0)
        and experts > groups  # Otherwise vLLM ignores the groups, and some of the other settings.
        and experts % groups == 0
    )


def routing_of(layer: Any, vllm_config: Any) -> Routing | None:
    runner = vllm_config.compilation_config.static_forward_context.get(layer.layer_name)
    if type(runner) is not MoERunner or not _is_plain(router := runner.router):
        return None
    if vllm_config.aux_output_config.enable_return_routed_experts:  # vLLM's router records its choices.
        return None
    keys = {
        "scoring": router.scoring_func,
        "renormalize": bool(router.renormalize),
        "groups": getattr(router, "num_expert_group", 1),
        "top_groups": getattr(router, "topk_group", 1),
        "scale": float(getattr(router, "routed_scaling_factor", 1)),
    }
    captured = {0, *(vllm_config.compilation_config.cudagraph_capture_sizes or ())}
    padded = {size for size in captured if size - 1 not in captured}  # Smaller batches replay these graphs.

    def routing(logits: Tensor) -> tuple[Tensor, Tensor]:
        bias, tokens = getattr(router, "e_score_correction_bias", None), len(logits)
        ids, weights = route(logits.contiguous(), router.top_k, bias=bias, **keys)
        if tokens in padded and (padding := get_moe_padding_mask(tokens)) is not None:
            ids.masked_fill_(padding[:, None], -1)  # Or padding would load the weights of further experts.
        return ids, weights

    return routing
