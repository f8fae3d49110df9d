"""Experts that a model or its checkpoint holds otherwise than `moe` does."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import kernjit
from kernjit.transformers import from_pretrained, manifest
from models import ACTIVATIONS_IN_FP8, checkpoint, logits, rewrite
from packed_checkpoints import GPT_OSS
from support import E4M3, error, kernels_loaded

TRANSPOSED = {
    "gpt_oss": GPT_OSS,
    "llama4_text": {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size_mlp": 256},
}
EXPERTS = {"gpt_oss": "model.layers.0.mlp", "llama4_text": "model.layers.0.feed_forward"}


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [("gpt_oss", "block"), ("gpt_oss", "rowwise"), ("gpt_oss", "tensor"), ("llama4_text", "block")],
)
def test_transposed_experts_are_quantized_and_saved(device, no_warm_up, tmp_path, kind, recipe):
    folder, path = checkpoint(tmp_path / "plain", kind, **TRANSPOSED[kind]), EXPERTS[kind]
    changed = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith("_proj_bias"):
            changed[name] = torch.randn_like(tensor)
        elif name.endswith("_proj"):  # So that a scale in the wrong place shows.
            changed[name] = tensor * 2 ** torch.linspace(-2, 1, tensor.shape[-1], dtype=tensor.dtype)
    plain = AutoModelForCausalLM.from_pretrained(rewrite(folder, changed))
    kernjit.warmup(manifest(folder, recipe, max_tokens=64), device)
    before = kernels_loaded(device)
    model = from_pretrained(folder, recipe).to(device)
    x = torch.randn(2, 20, plain.config.hidden_size).bfloat16()
    with torch.no_grad():
        found, expected = model.get_submodule(path)(x.to(device))[0], plain.get_submodule(path)(x)[0]
    assert error(found, expected) < ACTIVATIONS_IN_FP8
    assert kernels_loaded(device) == before

    model.save_pretrained(tmp_path / "fp8")
    name = f"{path}.experts.gate_up_proj"
    codes = load_file(tmp_path / "fp8/model.safetensors")[name]
    assert codes.dtype == E4M3
    assert (codes.float() * changed[name] >= 0).all()  # Each is where its weight was.
    again = from_pretrained(tmp_path / "fp8").to(device)
    for name, tensor in model.state_dict().items():
        assert torch.equal(again.state_dict()[name].float(), tensor.float()), name


def test_a_regular_expression_has_the_checkpoints_names(device, tmp_path):
    folder = checkpoint(tmp_path / "plain", "mixtral")
    from_pretrained(folder, "block").save_pretrained(tmp_path / "fp8")
    stored = load_file(tmp_path / "fp8/model.safetensors")
    tensors = {name: None for name in stored if "experts" in name}
    tensors.update(
        {name: t for name, t in load_file(folder / "model.safetensors").items() if "experts" in name}
    )
    ignored = [r"re:.*block_sparse_moe\.experts\.\d+\.w[123]$"]
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ignored}
    model = from_pretrained(rewrite(tmp_path / "fp8", tensors, quantization_config=config)).to(device)
    assert list(model.kernjit_report.left) == ["model.layers.0.mlp.experts", "lm_head"]
    assert error(logits(model), logits(AutoModelForCausalLM.from_pretrained(folder))) < ACTIVATIONS_IN_FP8


def test_a_renamed_router_takes_the_dtype_that_is_asked_for(device, tmp_path):
    model = from_pretrained(checkpoint(tmp_path / "plain", "mixtral"), "block").to(device)
    model.save_pretrained(tmp_path / "fp8")
    half = from_pretrained(tmp_path / "fp8", dtype=torch.float16).to(device)
    assert half.model.layers[0].mlp.gate.weight.dtype == torch.float16
    assert error(logits(half), logits(model)) < ACTIVATIONS_IN_FP8
