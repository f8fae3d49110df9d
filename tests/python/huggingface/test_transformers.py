"""Transformers' models, loaded onto the kernels."""

import copy
import json
import pydoc_data.topics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import kernjit
from kernjit.transformers import from_pretrained, manifest
from models import ACTIVATIONS_IN_FP8, ARCHITECTURES, TOKENS, checkpoint, logits, rewrite, twin
from support import E4M3, all_same_bits, error, kernels_loaded, run, run_program, run_python


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        *((kind, "block") for kind in ARCHITECTURES),
        ("llama", "tensor"),
        ("llama", "rowwise"),
        ("qwen3_moe", "rowwise"),
        ("qwen3_moe", "tensor"),
    ],
)
def test_a_model_matches_its_twin_and_survives_saving(device, tmp_path, kind, recipe):
    folder = checkpoint(tmp_path / "plain", kind)
    model = from_pretrained(folder, recipe).to(device)
    assert list(model.kernjit_report.left) == ["lm_head"]
    assert model.kernjit_report.fused == ([] if kind == "phi3" else ["model.layers.0"])
    expected = logits(twin(folder, model))
    assert error(logits(model), expected) < ACTIVATIONS_IN_FP8
    assert error(expected, logits(AutoModelForCausalLM.from_pretrained(folder))) < ACTIVATIONS_IN_FP8

    model.save_pretrained(tmp_path / "fp8")
    again = from_pretrained(tmp_path / "fp8").to(device)
    for name, tensor in model.state_dict().items():
        assert torch.equal(again.state_dict()[name].float(), tensor.float()), name
    assert error(logits(again), expected) < ACTIVATIONS_IN_FP8


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_stock_transformers_loads_what_is_saved(cpu, tmp_path, kind):
    model = from_pretrained(checkpoint(tmp_path / "plain", kind), "block")
    model.save_pretrained(tmp_path / "fp8")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "fp8")  # With no GPU, it dequantizes.
    assert error(logits(stock), logits(twin(tmp_path / "plain", model))) < 0.01


def compressed_tensors(weights, inputs):
    fp8 = {"type": "float", "num_bits": 8}
    group = {"targets": ["Linear"], "weights": {**fp8, **weights}, "input_activations": {**fp8, **inputs}}
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"only": group},
        "ignore": ["re:.*o_proj$"],
    }


def store_as(folder, config, scale_name, scale_shape, static_name=None):
    """Rewrites a checkpoint as another tool would, with o_proj left in 16 bits."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight") and "o_proj" not in name]:
        weight, module = tensors[name].float(), name.removesuffix("weight")
        step = 2.0 ** -(7 + sum(name.encode()) % 4)  # So that a scale in the wrong place shows.
        scale = torch.full(scale_shape(*weight.shape), step)
        tensors[name], tensors[module + scale_name] = (weight / step).to(E4M3), scale.bfloat16()
        if static_name:
            tensors[module + static_name] = torch.tensor(0.04)
    rewrite(folder, tensors, quantization_config=config)


FP8 = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["self_attn.o_proj"]}
FORMATS = {
    "fp8 per tensor": (FP8, "weight_scale_inv", lambda n, k: (), "activation_scale"),
    "fp8 as vLLM names it": (FP8, "weight_scale", lambda n, k: (), "input_scale"),
    "fbgemm": (
        {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["o_proj"]},
        "weight_scale",
        lambda n, k: (n, 1),
    ),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["*.o_proj"]},
        "weight_scale",
        lambda n, k: (),
        "input_scale",
    ),
    "static": (
        compressed_tensors({"strategy": "tensor"}, {"strategy": "tensor"}),
        "weight_scale",
        lambda n, k: (1,),
        "input_scale",
    ),
    "blocks": (
        compressed_tensors(
            {"strategy": "block", "block_structure": [128, 128]},
            {"strategy": "group", "group_size": 128, "dynamic": True},
        ),
        "weight_scale",
        lambda n, k: (n // 128, k // 128),
    ),
}


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("name", FORMATS)
def test_other_tools_checkpoints(device, tmp_path, name, kind):
    expected = logits(AutoModelForCausalLM.from_pretrained(checkpoint(tmp_path, kind)))
    store_as(tmp_path, *FORMATS[name])
    model = from_pretrained(tmp_path).to(device)
    assert list(model.kernjit_report.left) == ["model.layers.0.self_attn.o_proj", "lm_head"]
    assert error(logits(model), expected) < 1.5 * ACTIVATIONS_IN_FP8  # The weights are rounded too.
    model.save_pretrained(tmp_path / "again")
    assert (
        load_file(tmp_path / "again/model.safetensors").keys()
        == load_file(tmp_path / "model.safetensors").keys()
    )
    assert AutoConfig.from_pretrained(tmp_path / "again").quantization_config == FORMATS[name][0]


@pytest.mark.parametrize("ignored", [[], ["o_proj", "mlp"]])
def test_the_tensors_count_for_more_than_the_list_of_unquantized_modules(device, tmp_path, ignored):
    expected = logits(AutoModelForCausalLM.from_pretrained(checkpoint(tmp_path)))
    store_as(tmp_path, {**FP8, "ignored_layers": ignored}, *FORMATS["fp8 per tensor"][1:])
    model = from_pretrained(tmp_path).to(device)
    assert list(model.kernjit_report.left) == ["model.layers.0.self_attn.o_proj", "lm_head"]
    assert error(logits(model), expected) < 1.5 * ACTIVATIONS_IN_FP8


def test_layers_that_the_model_goes_around_are_left(device, tmp_path):
    model = from_pretrained(checkpoint(tmp_path, "mamba"), "block").to(device)
    assert (
        model.kernjit_report.left["backbone.layers.0.mixer.dt_proj"] == "the model reads its weight directly"
    )
    assert error(logits(model), logits(twin(tmp_path, model))) < ACTIVATIONS_IN_FP8


def test_keywords_and_casts(device, tmp_path):
    folder = checkpoint(tmp_path)
    model = from_pretrained(folder, "block", use_cache=False).to(device)
    assert not model.config.use_cache
    before = copy.deepcopy(model.state_dict())
    assert all_same_bits(model.to(device, torch.bfloat16).state_dict().values(), before.values())
    assert manifest(folder, "block", torch_dtype="float16")["kernels"][0]["x"]["dtype"] == "f16"


def test_refusals(device, tmp_path):
    folder = checkpoint(tmp_path / "llama")
    for recipe, cause in (None, "give a recipe"), ("blok", 'did you mean "block"'), ("static", "calibrated"):
        with pytest.raises(ValueError, match=cause):
            from_pretrained(folder, recipe)
    with pytest.raises(ValueError, match=r"no module of GPT2LMHeadModel(.|\n)*it is a Conv1D"):
        from_pretrained(checkpoint(tmp_path / "gpt2", "gpt2"), "block")
    with pytest.raises(ValueError, match="offloads modules to disk"):
        from_pretrained(folder, "block", device_map={"model": "disk", "lm_head": "cpu"})
    model = from_pretrained(folder, "block").to(device)
    with pytest.raises(ValueError, match="weight of an FP8 layer requires a gradient"):
        model.requires_grad_()(TOKENS.to(device))
    with pytest.warns(UserWarning, match="kernjit.transformers.from_pretrained"):
        kernjit.nn.convert(model.model)


@pytest.mark.parametrize("shift", [0, 8])
def test_after_its_manifest_a_model_compiles_nothing(device, no_warm_up, tmp_path, shift):
    layers = {"num_hidden_layers": 2, "mlp_only_layers": [0], "num_experts_per_tok": 2}
    folder = checkpoint(tmp_path, "qwen3_moe", hidden_size=192, attention_bias=True, **layers)
    file = folder / "model.safetensors"  # Its tensors are aligned to 8 bytes, and only by chance to 16.
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()}, file, {"pad": " " * shift})
    command = [
        sys.executable,
        "-m",
        "kernjit.transformers",
        folder,
        "--recipe",
        "block",
        "--max-tokens",
        "64",
    ]
    listed = json.loads(subprocess.check_output(command))
    assert listed == manifest(folder, "block", max_tokens=64)
    ops = {"quantize", "gemm", "kv_write", "attention", "kv_gather", "route", "moe"}
    assert {spec["op"] for spec in listed["kernels"]} == ops
    kernjit.warmup(listed, device)
    before = kernels_loaded(device)
    model = from_pretrained(folder, "block").to(device)
    for batch in 1, 2:
        prompts = TOKENS[:batch].to(device)
        assert model.generate(prompts, min_new_tokens=3, max_new_tokens=3).shape == (batch, 23)
    assert kernels_loaded(device) == before


def test_with_no_compiler_a_model_generates_within_its_manifests_bounds(device, tmp_path):
    folder, cache = checkpoint(tmp_path / "model"), str(tmp_path / "cache")
    (tmp_path / "model.json").write_text(json.dumps(manifest(folder, "block", max_tokens=16)))
    run_program("precompile", tmp_path / "model.json", "--target", device, KERNJIT_CACHE_DIR=cache)
    code = """
        import sys, torch, kernjit.transformers
        model = kernjit.transformers.from_pretrained(sys.argv[1], "block").to(sys.argv[2])
        prompts = torch.full((2, 8), 5, device=sys.argv[2])
        print(*model.generate(prompts, min_new_tokens=2, max_new_tokens=2).shape)
    """
    assert run_python(code, folder, device, KERNJIT_CACHE_DIR=cache, KERNJIT_NO_COMPILE="1") == "2 10\n"


@pytest.mark.parametrize("kind", ["qwen2", "mixtral"])
def test_padded_batches_and_a_compiled_static_cache(device, tmp_path, kind):
    model = from_pretrained(checkpoint(tmp_path, kind), "block").to(device)
    prompts, mask = TOKENS.to(device), torch.ones(2, 20, dtype=torch.long, device=device)
    mask[1, :7] = 0

    def first_logits(prompts, mask, **keys):
        keys.update(attention_mask=mask, output_logits=True, return_dict_in_generate=True)
        return (
            torch.stack(model.generate(prompts, min_new_tokens=2, max_new_tokens=2, **keys).logits)
            .cpu()
            .double()
        )

    eager = first_logits(prompts, mask)
    assert error(first_logits(prompts[1:, 7:], mask[1:, 7:])[0], eager[0, 1:]) < ACTIVATIONS_IN_FP8
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert (
        error(first_logits(prompts, mask, cache_implementation="static", disable_compile=True), eager)
        < ACTIVATIONS_IN_FP8
    )


def test_a_real_models_loss_is_within_one_percent(device, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # Prose that comes with Python: its reference manual. A single passage's loss is about 0.5% off by chance.
    topics = "execmodel", "objects", "types", "import", "class"
    text = " ".join(word for topic in topics for word in pydoc_data.topics.topics[topic].split())
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    passages = tokens[0, :4096].view(8, 512).to(device)

    @torch.no_grad()
    def loss(model, passages):
        return sum(model.to(device)(p[None], labels=p[None]).loss.item() for p in passages) / len(passages)

    model = from_pretrained(name, "block")
    expected = loss(AutoModelForCausalLM.from_pretrained(name), passages)
    assert loss(model, passages) == pytest.approx(expected, rel=0.01)
    model.save_pretrained(tmp_path)
    assert loss(from_pretrained(tmp_path), passages[:1]) == loss(model, passages[:1])


def test_the_example_prints_both_speeds(device):
    example = Path(__file__).parents[3] / "examples/generate.py"
    lines = run(sys.executable, example, "--tokens", "1", "--device", device).splitlines()
    assert [line.split()[0] for line in lines] == ["bf16", "kernjit"]
    assert all("tokens/s" in line and "France is Paris" in line for line in lines)
