"""Small checkpoints in NVFP4, MXFP4, MXFP8 and other formats whose scales cover 16 or 32 columns."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from models import checkpoint, rewrite
from support import E4M3

# ModelOpt 0.49.0 quantized and exported these. logits.pt is for TOKENS, from the weights as it dequantizes them.
BY_MODELOPT = Path(__file__).parent / "stored/modelopt"
# No K is a multiple of 128, so rows of exponents need padding.
SIZES = {"hidden_size": 160, "intermediate_size": 192, "head_dim": 64, "num_attention_heads": 5}
SIZES |= {"num_key_value_heads": 1, "moe_intermediate_size": 96, "initializer_range": 0.04}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _fp4(shape):
    codes = torch.randint(16, shape, dtype=torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, _E2M1[codes.long()]


def _spread(scales, shape):
    for axis, extent in enumerate(shape):
        scales = scales.float().repeat_interleave(extent // scales.shape[axis], axis)
    return scales


# Each gives the tensors of a random matrix by what their names add to "weight", and its values.
def modelopt_nvfp4(shape):
    (codes, values), factor = _fp4(shape), 1e-4 * (0.5 + torch.rand(()))
    scales = (32 + 192 * torch.rand(shape[0], shape[1] // 16)).to(E4M3)
    return {"": codes, "_scale": scales, "_scale_2": factor}, values * _spread(scales, shape) * factor


def packed_nvfp4(shape):
    tensors, values = modelopt_nvfp4(shape)
    divisor = 1 / tensors["_scale_2"].view(1)
    return {"_packed": tensors[""], "_scale": tensors["_scale"], "_global_scale": divisor}, values


def mxfp4(shape):
    (codes, values), scales = _fp4(shape), torch.randint(119, 123, (shape[0], shape[1] // 32))
    return {"_packed": codes, "_scale": scales.byte()}, values * _spread((scales - 127).exp2(), shape)


def fp8(rows, columns, name="_scale", dtype=torch.float32):
    """With 0, a block spans that axis."""

    def matrix(shape):
        codes = (64 * torch.randn(shape)).to(E4M3)
        grid = shape[0] // (rows or shape[0]), shape[1] // (columns or shape[1])
        scales = torch.randint(-12, -9, grid).exp2()
        stored = scales.to(torch.float8_e8m0fnu).view(dtype) if dtype.itemsize == 1 else scales
        return {"": codes, name: stored if rows else stored.view(())}, codes.float() * _spread(scales, shape)

    return matrix


def _compressed(*groups):
    return {
        "quant_method": "compressed-tensors",
        "format": groups[0]["format"] if len(groups) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": ["lm_head", r"re:.*\.gate$"],
    }


def _group(format, bits, strategy, inputs=None, targets=("Linear",), **keys):
    weights = {"type": "float", "num_bits": bits, "symmetric": True, "strategy": strategy, **keys}
    inputs = None if inputs is None else weights | inputs
    return {"format": format, "targets": list(targets), "weights": weights, "input_activations": inputs}


def nvfp4_group(**keys):
    return _group("nvfp4-pack-quantized", 4, "tensor_group", **{"group_size": 16, **keys})


def modelopt(algorithm, **keys):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head", "*.mlp.gate"], **keys}


_MX = {"group_size": 32, "scale_dtype": "torch.uint8"}
_MXFP8 = fp8(1, 32, dtype=torch.uint8)
_IGNORED = {"ignored_layers": ["lm_head", "model.layers.0.mlp.gate"]}
_BY_TOKEN = {"strategy": "token", "dynamic": True}
_NVFP4_EXPERTS = {"moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized", "group_size": 16}
# A config, the maker of each matrix by a word of its name, and the name of a scale of each input.
FORMATS = {
    "modelopt nvfp4": (modelopt("NVFP4"), {"": modelopt_nvfp4}, "input_scale"),
    "modelopt mxfp8": (modelopt("MXFP8"), {"": _MXFP8}, None),
    "nvfp4": (
        _compressed(nvfp4_group(inputs={"dynamic": "local"})),
        {"": packed_nvfp4},
        "input_global_scale",
    ),
    "nvfp4a16": (_compressed(nvfp4_group()), {"": packed_nvfp4}, None),
    "mxfp4": (_compressed(_group("mxfp4-pack-quantized", 4, "group", **_MX)), {"": mxfp4}, None),
    "mxfp8": (_compressed(_group("mxfp8-quantized", 8, "group", **_MX)), {"": _MXFP8}, None),
    "mxfp8 and nvfp4 experts": (
        {"quant_method": "mxfp8", **_IGNORED, **_NVFP4_EXPERTS},
        {"experts": packed_nvfp4, "": _MXFP8},
        None,
    ),
    "32 x 32": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32], **_IGNORED},
        {"": fp8(32, 32, "_scale_inv", torch.float8_e8m0fnu)},
        None,
    ),
    "fp8 rows alone": (_compressed(_group("naive-quantized", 8, "channel")), {"": fp8(1, 0)}, None),
    "fp8 tensors alone": (_compressed(_group("naive-quantized", 8, "tensor")), {"": fp8(0, 0)}, None),
    "fp8 after nvfp4": (
        _compressed(nvfp4_group(), _group("float-quantized", 8, "channel", _BY_TOKEN, ["re:.*down_proj"])),
        {"down_proj": fp8(1, 0), "": packed_nvfp4},
        None,
    ),
    "nvfp4 after fp8": (
        _compressed(
            _group("float-quantized", 8, "channel", _BY_TOKEN), nvfp4_group(targets=["re:.*down_proj"])
        ),
        {"down_proj": packed_nvfp4, "": fp8(1, 0)},
        None,
    ),
}
WITH_FP8_TOKENS = ("mxfp4", "32 x 32", "fp8 after nvfp4", "nvfp4 after fp8", "mixed")


def write(folder, name, kind="qwen3", **sizes):
    """Gives its float32 twin."""
    config, makers, input_scale = FORMATS[name]
    file = checkpoint(folder, kind, **SIZES | sizes) / "model.safetensors"
    values, tensors = {key: tensor.float() for key, tensor in load_file(file).items()}, {}
    for key in [key for key in values if values[key].dim() == 2 and re.search(r"_proj|\.w\d", key)]:
        stored, values[key] = next(make for word, make in makers.items() if word in key)(values[key].shape)
        tensors |= {key: None} | {key + suffix: tensor for suffix, tensor in stored.items()}
        if input_scale:
            tensors[key.removesuffix("weight") + input_scale] = torch.tensor(0.01)
    rewrite(folder, tensors, quantization_config=config)
    twin = rewrite(checkpoint(folder / "plain", kind, **SIZES | sizes), values, dtype="float32")
    return AutoModelForCausalLM.from_pretrained(twin)
