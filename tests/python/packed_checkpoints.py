"""Small random 4-bit checkpoints, stored as gpt-oss, compressed-tensors, AWQ and GPTQ store theirs."""

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from models import checkpoint, rewrite

# The sizes are no multiples of 128, as gpt-oss's are not.
GPT_OSS = {"hidden_size": 192, "intermediate_size": 320, "num_local_experts": 3, "num_experts_per_tok": 3}
# Kimi K2's architecture, and the modules that it keeps in 16 bits.
KIMI = {
    "num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 3, "num_experts_per_tok": 3,
    "n_group": 1, "topk_group": 1, "moe_intermediate_size": 96, "q_lora_rank": 32, "kv_lora_rank": 32,
    "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32,
}  # fmt: skip
KIMI_IGNORES = [
    "lm_head",
    "re:.*self_attn.*",
    "re:.*shared_experts.*",
    r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
]
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}


def mxfp4_checkpoint(folder):
    tensors = {}
    for name, weight in load_file(checkpoint(folder, "gpt_oss", **GPT_OSS) / "model.safetensors").items():
        if name.endswith("_proj"):
            experts, columns, rows = weight.shape
            shape = experts, rows, columns // 32
            exponent = 122 if "gate_up" in name else 117
            tensors[name] = None
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(exponent, exponent + 3, shape, dtype=torch.uint8)
        elif name.endswith("_proj_bias"):
            tensors[name] = torch.randn_like(weight) * 2
    ignored = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ignored}
    return rewrite(folder, tensors, quantization_config=config, dtype=None)


def int4_config(ignore=("lm_head",), **weights):
    weights = {
        "type": "int",
        "num_bits": 4,
        "strategy": "group",
        "group_size": 32,
        "symmetric": True,
        **weights,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}},
        "ignore": list(ignore),
    }


def in_words(nibbles):
    """Eight to an int32 along the last axis, with the first in the lowest bits."""
    eights = torch.nn.functional.pad(nibbles, (0, -nibbles.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (eights << torch.arange(0, 32, 4)).sum(-1).int()


def int4_checkpoint(folder, kind="llama", sizes=None, only="", scale_dtype=torch.bfloat16, **keys):
    """Gives it and its float32 twin. It quantizes the projections that have `only` in their names."""
    config = int4_config(**keys)
    scheme = config["config_groups"]["group_0"]["weights"]
    packed, plain = checkpoint(folder / "int4", kind, **sizes or {}), folder / "plain"
    tensors, values = {}, {name: t.float() for name, t in load_file(packed / "model.safetensors").items()}
    for name, weight in values.items():
        if not name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight")) or only not in name:
            continue
        rows, columns = weight.shape
        shape = rows, columns // (scheme["group_size"] or columns), 1
        codes, scales = torch.randint(16, weight.shape), (0.008 + 0.016 * torch.rand(shape)).to(scale_dtype)
        zeros = torch.full(shape, 8) if scheme["symmetric"] else torch.randint(5, 11, shape)
        values[name] = ((codes.view(*shape[:2], -1) - zeros) * scales.float()).view(weight.shape)
        tensors[name], tensors[f"{name}_packed"] = None, in_words(codes)
        tensors[f"{name}_scale"], tensors[f"{name}_shape"] = scales[..., 0], torch.tensor(weight.shape)
        if not scheme["symmetric"]:
            tensors[f"{name}_zero_point"] = in_words(zeros[..., 0].T).T.contiguous()
    rewrite(checkpoint(plain, kind, **sizes or {}), values, dtype="float32")
    return rewrite(packed, tensors, quantization_config=config), plain


def stored_as(config, codes, scales, zeros, groups):
    """From [N, K] codes, [N, groups] scales and zeros, and each column's group."""
    if config["quant_method"] == "awq":
        rows = torch.arange(len(codes)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        return {"qweight": in_words(codes[rows].T), "qzeros": in_words(zeros[rows].T), "scales": scales.T}
    less = config.get("checkpoint_format", "gptq") == "gptq"
    words = {"qweight": in_words(codes).T, "qzeros": in_words(zeros.T - int(less))}
    return {**words, "scales": scales.T, "g_idx": groups.int(), "bias": torch.zeros(len(codes)).half()}


def awq_or_gptq_checkpoint(folder, config, kind="llama", own=None, **sizes):
    """Gives its float32 twin. `own` has other keys for the modules with a word, or None for 16 bits."""
    file = checkpoint(folder, kind, **sizes) / "model.safetensors"
    values, tensors = {name: t.float() for name, t in load_file(file).items()}, {}
    for name, weight in values.items():
        changes = next((keys for word, keys in (own or {}).items() if word in name), {})
        if changes is None or not name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            continue
        keys, (rows, depth) = {**config, **changes}, weight.shape
        groups = torch.arange(depth) // (keys["group_size"] % (depth + 1))
        groups = groups[torch.randperm(depth)] if keys.get("desc_act") else groups
        shape = rows, int(groups.max()) + 1
        codes, scales = torch.randint(16, weight.shape), (0.008 + 0.016 * torch.rand(shape)).half()
        is_symmetric = keys.get("sym", not keys.get("zero_point"))
        zeros = torch.full(shape, 8) if is_symmetric else torch.randint(5, 11, shape)
        values[name], tensors[name] = (codes - zeros[:, groups]) * scales[:, groups].float(), None
        for end, tensor in stored_as(keys, codes, scales, zeros, groups).items():
            if (key := name.removesuffix("weight") + end) not in values:
                tensors[key] = tensor.contiguous()
    twin = rewrite(checkpoint(folder / "plain", kind, **sizes), values, dtype="float32")
    rewrite(folder, tensors, quantization_config=config, dtype="float16")
    return AutoModelForCausalLM.from_pretrained(twin)
