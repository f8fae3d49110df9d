"""Small random FP8 checkpoints in each format, quantized in plain PyTorch, and what they stand for."""

import json
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

from support import E4M3

STATIC_SCALE = 0.03
_ROUTER = ["model.layers.1.mlp.gate"]


class Kind(NamedTuple):
    config: dict
    weights: object  # What shares a scale: "tensor", "row" or (rows, columns).
    inputs: object  # "static", "row" or a number of columns.
    scale: str = "weight_scale"


def _fp8(scheme="dynamic", **keys):
    return {"quant_method": "fp8", "activation_scheme": scheme, "modules_to_not_convert": _ROUTER, **keys}


def _compressed(weights, inputs):
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {"targets": ["Linear"], "weights": fp8 | weights, "input_activations": fp8 | inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", r"re:.*\.gate$"],
    }


_BLOCKS = (128, 128)
_TENSOR = {"strategy": "tensor"}
_MODELOPT = {"quant_algo": "FP8", "exclude_modules": ["lm_head", "*.mlp.gate"]}
_FP8_BLOCK = _fp8(weight_block_size=_BLOCKS)
KINDS = {
    "fp8_block": Kind(_FP8_BLOCK, _BLOCKS, 128, "weight_scale_inv"),
    "fp8_ue8m0": Kind(_FP8_BLOCK | {"scale_fmt": "ue8m0"}, _BLOCKS, 128, "weight_scale_inv"),
    "fp8_dynamic": Kind(_fp8(), "tensor", "row"),
    "fp8_static": Kind(_fp8("static"), "tensor", "static"),
    "compressed_channel": Kind(
        _compressed({"strategy": "channel"}, {"strategy": "token", "dynamic": True}), "row", "row"
    ),
    "compressed_block": Kind(
        _compressed(
            {"strategy": "block", "block_structure": _BLOCKS},
            {"strategy": "group", "group_size": 128, "dynamic": True},
        ),
        _BLOCKS,
        128,
    ),
    "compressed_dynamic": Kind(_compressed(_TENSOR, _TENSOR | {"dynamic": True}), "tensor", "row"),
    "compressed_static": Kind(_compressed(_TENSOR, _TENSOR), "tensor", "static"),
    "modelopt": Kind({"quant_method": "modelopt", **_MODELOPT}, "tensor", "static"),
    "modelopt_nested": Kind(
        {"producer": {"name": "modelopt"}, "quantization": _MODELOPT}, "tensor", "static"
    ),
    "fbgemm": Kind(
        {"quant_method": "fbgemm_fp8", "modules_to_not_convert": [], "activation_scale_ub": 3.0},
        "row",
        "row",
    ),
}

_SIZES = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "initializer_range": 0.04,
    "pad_token_id": 0,
    "eos_token_id": 0,
    "tie_word_embeddings": False,
}
_EXPERTS = {"moe_intermediate_size": 256, "num_experts_per_tok": 2, "norm_topk_prob": True}
_FAMILIES = {  # With experts, layer 0 has an MLP and layer 1 has the experts.
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "mlp_only_layers": [0]},
    "glm4_moe": _EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1, "attention_bias": True},
    "deepseek_v3": {"kv_lora_rank": 128, "q_lora_rank": 128, "head_dim": 64, "first_k_dense_replace": 2},
}


def quantized(x, block, pow2=False):
    """The codes, the scales as a checkpoint holds them, and the values that those give."""
    rows, columns = {"tensor": x.shape, "row": (1, x.shape[1])}.get(block, block)
    blocks = torch.nn.functional.pad(x.float(), (0, 0, 0, -len(x) % rows))
    blocks = blocks.view(len(blocks) // rows, rows, -1, columns)
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    scale = scale.log2().ceil().exp2() if pow2 else scale
    codes = (blocks / scale).to(E4M3)
    stored = scale.view(()) if block == "tensor" else scale[:, 0, :, 0]
    codes, values = (y.view(-1, x.shape[1])[: len(x)] for y in (codes, codes.double() * scale))
    return codes, stored.contiguous(), values


def as_quantized(x, kind):
    """Activations, with the rounding that this kind of checkpoint gives them."""
    if kind.inputs == "static":
        scale = torch.tensor(STATIC_SCALE)
        return (x.float() * (1 / scale)).clamp(-448, 448).to(E4M3).double() * scale
    if bound := kind.config.get("activation_scale_ub"):  # FBGEMM multiplies where the others divide.
        multiplier = torch.tensor(448.0) / x.float().abs().amax(1, keepdim=True).clamp(max=bound)
        return (x.float() * multiplier).clamp(-448, 448).to(E4M3).double() / multiplier
    return quantized(x, "row" if kind.inputs == "row" else (1, kind.inputs), "scale_fmt" in kind.config)[2]


def write(folder, kind, family="qwen3_moe", **sizes):
    """Writes `folder`, and its dequantized twin in `folder / "twin"`. Gives the twin's tensors in float64."""
    config = transformers.AutoConfig.for_model(family, **_SIZES | _FAMILIES.get(family, {}) | sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        folder / "twin"
    )
    stored, values = load_file(folder / "twin/model.safetensors"), {}
    for name, tensor in list(stored.items()):
        if name.endswith("_proj.bias"):
            stored[name] = tensor = torch.randn_like(tensor) / 4
        values[name] = tensor.double()
        if "_proj" in name and tensor.dim() == 2:
            # Or all scales would be alike, and a wrong one would not show.
            gains = 0.5 + torch.rand(-(len(tensor) // -128), 1).repeat_interleave(128, 0)[: len(tensor)]
            layer = name.removesuffix("weight")
            stored[name], stored[layer + kind.scale], values[name] = quantized(tensor * gains, kind.weights)
            if kind.inputs == "static":
                stored[layer + "input_scale"] = torch.tensor(STATIC_SCALE)
    save_file(stored, folder / "model.safetensors")
    save_file({name: value.float() for name, value in values.items()}, folder / "twin/model.safetensors")
    config = json.loads((folder / "twin/config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": kind.config}))
    return values


def twin_logits(folder, tokens):
    twin = transformers.AutoModelForCausalLM.from_pretrained(folder / "twin", dtype=torch.float32)
    with torch.no_grad():
        return twin(tokens[None]).logits[0]


def typical_error(logits, expected):
    """FP8 activations can tip a token's choice of experts, so this is the median token's."""
    return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()
