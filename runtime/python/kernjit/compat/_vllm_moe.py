"""vLLM's mixture-of-experts layer, for FP8 weights."""

from typing import Any

from torch import Tensor

from ..ops import Quantized, moe
from ..ops._gate import admit

EPILOGUES = {
    "silu": "silu(gate) * up",
    "gelu": "gelu(gate) * up",
    "gelu_tanh": "gelu_tanh(gate) * up",
    "silu_no_mul": "silu(y)",
    "gelu_no_mul": "gelu(y)",
    "gelu_tanh_no_mul": "gelu_tanh(y)",
    "relu2_no_mul": "relu(y) * relu(y)",
}


def _recipe(config: Any) -> str | dict[str, Any]:
    if config.block_shape is not None:
        return {"preset": "vllm_group", "block": (1, config.block_shape[1])}
    if (config.a1_scale is None) != (config.a2_scale is None):
        raise ValueError("quant_config has only one of a1_scale and a2_scale: expected both or neither")
    if config.a1_scale is not None:
        return "static"
    return "mslk_row" if config.per_act_token_quant else {"preset": "vllm_group", "block": "tensor"}


def _weight(codes: Tensor, scale: Tensor, config: Any) -> Quantized:
    if config.block_shape is not None:
        return Quantized(codes, scale, tuple(config.block_shape))
    return Quantized(codes, scale[:, None, None] if scale.dim() == 1 else scale)


def fused_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Any = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    quant_config: Any = None,
) -> Tensor:
    """vLLM's. `activation` is its MoEActivation or that one's name, and `quant_config` its FusedMoEQuantConfig."""
    if quant_config is None or not quant_config.use_fp8_w8a8:
        raise ValueError("quant_config must be one for FP8 weights and activations (use_fp8_w8a8)")
    if apply_router_weight_on_input:
        raise ValueError(
            "apply_router_weight_on_input is not supported: weights apply to the experts' outputs"
        )
    name = getattr(activation, "value", activation)
    if name not in EPILOGUES:
        raise ValueError(
            f"activation is {name!r}: expected one of {', '.join(EPILOGUES)}, or kernjit.moe with an epilogue"
        )
    admit(w1_scale=quant_config.w1_scale, w2_scale=quant_config.w2_scale)
    recipe = _recipe(quant_config)
    return moe(
        hidden_states,
        _weight(w1, quant_config.w1_scale, quant_config),
        _weight(w2, quant_config.w2_scale, quant_config),
        topk_ids,
        topk_weights,
        recipe=recipe,
        epilogue=EPILOGUES[name],
        expert_map=expert_map,
        w1_bias=quant_config.w1_bias,
        w2_bias=quant_config.w2_bias,
        x_scale=quant_config.a1_scale if recipe == "static" else None,
        h_scale=quant_config.a2_scale if recipe == "static" else None,
    )
