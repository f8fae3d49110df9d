"""Checkpoints that compressed-tensors itself writes and reads. `tools/test-python --vllm` installs it."""

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    disable_quantization,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import AutoModelForCausalLM

from kernjit.transformers import from_pretrained
from models import ACTIVATIONS_IN_16_BITS, ACTIVATIONS_IN_FP8, checkpoint, logits, twin
from support import error


def scheme(preset, target="Linear", weights=None, inputs=None):
    keys = preset_name_to_scheme(preset, [target]).model_dump()
    keys["weights"].update(weights or {})
    if inputs:
        keys["input_activations"].update(inputs)
    return keys


SCHEMES = {
    **{name: [scheme(name)] for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W4A16", "W4A16_ASYM")},
    "W4AFP8": [{**scheme("W4AFP8"), "format": "pack-quantized"}],
    "dynamic tensors": [scheme("FP8", inputs={"dynamic": True, "observer": None})],
    "static rows": [scheme("FP8", weights={"strategy": "channel"})],
    "int4 rows": [scheme("W4A16", weights={"strategy": "channel", "group_size": None})],
    "mixed": [
        scheme("FP8_BLOCK"),
        scheme("W4A16", "re:.*mlp.*"),
        scheme("FP8", "model.layers.0.self_attn.k_proj"),
    ],
}


def calibrate(layer):
    """As llm-compressor's observers would."""
    scheme, (down, across) = layer.quantization_scheme, torch.atleast_2d(layer.weight_scale).shape
    tiles = layer.weight.data.unflatten(1, (across, -1)).unflatten(0, (down, -1))
    ranges = {"weight": (tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights)}
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = generate_gparam(tiles.min().float(), tiles.max().float())
        ranges["weight"] += (layer.weight_global_scale,)
    if hasattr(layer, "input_global_scale"):
        layer.input_global_scale.data.fill_(168)
    if hasattr(layer, "input_scale"):
        ranges["input"] = torch.tensor([-16.0]), torch.tensor([16.0]), scheme.input_activations
    for side, arguments in ranges.items():
        for name, value in zip(("scale", "zero_point"), calculate_qparams(*arguments), strict=True):
            parameter = getattr(layer, f"{side}_{name}")
            parameter.data = value.to(parameter.dtype).view(parameter.shape)


def write(folder, schemes, compresses=True):
    model = AutoModelForCausalLM.from_pretrained(checkpoint(folder / "plain"))
    groups = {f"group_{i}": each for i, each in enumerate(schemes)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    if compresses:
        compressor.compress_model(model)
    model.save_pretrained(folder / "quantized")
    compressor.update_config(folder / "quantized")
    return folder / "quantized"


@pytest.mark.parametrize("name", SCHEMES)
def test_a_checkpoint_means_what_it_does_to_its_writer(device, tmp_path, name):
    folder = write(tmp_path, SCHEMES[name])
    model = from_pretrained(folder).to(device)
    assert list(model.kernjit_report.left) == ["lm_head"]
    limit = ACTIVATIONS_IN_16_BITS if name in ("W4A16", "W4A16_ASYM", "int4 rows") else ACTIVATIONS_IN_FP8
    assert error(logits(model), logits(AutoModelForCausalLM.from_pretrained(folder))) < limit


WEIGHTS_ALONE = {
    **{name: [scheme(name)] for name in ("NVFP4", "NVFP4A16", "MXFP4", "MXFP4A16", "MXFP8", "MXFP8A16")},
    **{name: [scheme(name) | {"input_activations": None}] for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK")},
    "mixed": [scheme("FP8_DYNAMIC"), scheme("NVFP4", "re:.*mlp.*")],
}


@pytest.mark.parametrize("name", WEIGHTS_ALONE)
def test_weights_mean_what_they_do_to_their_writer(device, tmp_path, name):
    """kernjit does not round activations as these schemes do, so neither does the reference."""
    folder = write(tmp_path, WEIGHTS_ALONE[name])
    model, stock = from_pretrained(folder).to(device), AutoModelForCausalLM.from_pretrained(folder)
    logits(stock)  # The first pass decompresses it.
    stock.apply(disable_quantization)
    assert list(model.kernjit_report.left) == ["lm_head"]
    in_fp8 = name in ("MXFP4", "MXFP4A16", "mixed")
    assert error(logits(model), logits(stock)) < (ACTIVATIONS_IN_FP8 if in_fp8 else ACTIVATIONS_IN_16_BITS)


def test_an_uncompressed_checkpoint_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"q_proj\.weight as bfloat16 \[128, 128\], where float8_e4m3fn"):
        from_pretrained(write(tmp_path, SCHEMES["FP8_DYNAMIC"], compresses=False))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("recipe", ["rowwise", "tensor"])
def test_l5_stock_transformers_loads_what_is_saved(tmp_path, kind, recipe):
    model = from_pretrained(checkpoint(tmp_path / "plain", kind), recipe, skip=["o_proj"])
    model.save_pretrained(tmp_path / "fp8")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "fp8")
    assert error(logits(stock), logits(twin(tmp_path / "plain", model))) < ACTIVATIONS_IN_FP8
