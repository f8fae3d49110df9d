"""NVFP4, MXFP4, MXFP8, blocks of 32 x 32 and FP8 with 16-bit tokens, in vLLM's own loader and models."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import vllm_host as host  # First, since it sets up vLLM.

# isort: split
import vllm
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.model_loader import get_model_loader, reload

import kernjit
from kernjit.ops._call import spec_watchers
from kernjit.vllm._manifest import manifest
from models import ACTIVATIONS_IN_16_BITS, ACTIVATIONS_IN_FP8, TOKENS, logits, rewrite
from small_groups import BY_MODELOPT, FORMATS, WITH_FP8_TOKENS, write
from support import BF16_ROUNDING, error, kernels_loaded, same_bits

pytestmark = pytest.mark.usefixtures("cpu")
torch.set_num_threads(1)  # OpenMP's threads would hang a forked rank.
K_PROJ = "model.layers.0.self_attn.k_proj"
WITH_EXPERTS = [name for name in FORMATS if "after" not in name and "alone" not in name]


def configure(folder, **arguments):
    return host.configure(folder, max_model_len=64, dtype="bfloat16", **arguments)


def check(model, expected, name):
    tolerance = ACTIVATIONS_IN_FP8 if name in WITH_FP8_TOKENS else ACTIVATIONS_IN_16_BITS
    assert error(host.logits(model, TOKENS[0]), expected[0]) < tolerance


@pytest.mark.parametrize("name", ["nvfp4", "w4a16", "mxfp8", "mixed"])
def test_what_modelopt_exported_means_what_it_does_to_modelopt(name):
    with host.serve(configure(BY_MODELOPT / name)) as model:
        check(model, torch.load(BY_MODELOPT / name / "logits.pt"), name)


@pytest.mark.parametrize("name", ["nvfp4", "mixed"])
def test_hf_quant_config_alone_declares_the_same(name, tmp_path):
    folder = rewrite(shutil.copytree(BY_MODELOPT / name, tmp_path / name), quantization_config=None)
    with host.serve(configure(folder)) as model:
        check(model, torch.load(folder / "logits.pt"), name)


@pytest.mark.parametrize("name", FORMATS)
def test_a_model_matches_its_twin_also_after_a_reload_and_in_another_process(name, tmp_path):
    """Gate and up, and Q, K and V, each have their own scale for the whole matrix."""
    kind = "qwen3_moe" if name in WITH_EXPERTS else "qwen2"
    twin, config = write(tmp_path, name, kind), configure(tmp_path)
    with host.serve(config) as model:
        check(model, logits(twin), name)
        addresses = [parameter.data_ptr() for parameter in model.parameters()]
        twin = write(tmp_path, name, kind)
        reload.initialize_layerwise_reload(model)
        model.load_weights(get_model_loader(config.load_config).get_all_weights(config.model_config, model))
        reload.finalize_layerwise_reload(model, config.model_config)
        assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
        loaded = kernels_loaded("cpu")
        check(model, logits(twin), name)
        assert kernels_loaded("cpu") == loaded
        if name == "mxfp8":
            scale = model.model.layers[0].self_attn.qkv_proj.weight_scale
            assert (scale.dtype, scale.stride()) == (torch.uint8, (8, 1))
        expected = host.logits(model, TOKENS[0])
        vllm.config.get_current_vllm_config().compilation_config.static_forward_context.clear()
        second = host.from_processed(config, dict(model.named_parameters()) | dict(model.named_buffers()))
        assert same_bits(host.logits(second, TOKENS[0]), expected)


@pytest.mark.parametrize(("name", "dtype"), [("mxfp8", torch.float8_e8m0fnu), ("32 x 32", torch.uint8)])
def test_an_exponent_may_be_stored_in_either_dtype(name, dtype, tmp_path):
    twin = write(tmp_path, name, "qwen3_moe")
    stored = load_file(tmp_path / "model.safetensors")
    rewrite(tmp_path, {key: scale.view(dtype) for key, scale in stored.items() if "_scale" in key})
    with host.serve(configure(tmp_path)) as model:
        check(model, logits(twin), name)


@pytest.mark.parametrize("name", ["modelopt nvfp4", "nvfp4"])
def test_matrices_that_are_stored_merged_have_one_scale(name, tmp_path):
    twin = write(tmp_path, name, "phi3", hidden_size=320)
    with host.serve(configure(tmp_path)) as model:
        check(model, logits(twin), name)


@pytest.mark.parametrize(
    ("name", "expert_parallel"),
    [
        ("modelopt nvfp4", False),
        ("modelopt nvfp4", True),
        ("nvfp4", False),
        ("mxfp8", False),
        ("mxfp4", False),
    ],
)
def test_two_ranks(name, expert_parallel, tmp_path):
    sizes = {
        "num_attention_heads": 2,
        "moe_intermediate_size": 64,
        "num_experts": 4,
        "num_experts_per_tok": 4,
    }
    expected = logits(write(tmp_path, name, "qwen3_moe", **sizes))
    ranks = {"tensor_parallel_size": 2, "enable_expert_parallel": expert_parallel}
    config = configure(tmp_path, distributed_executor_backend="mp", **ranks)

    def work(rank):
        torch.compiler.set_stance("force_eager")
        with host.serve(config, rank, tmp_path / "meeting") as model:
            check(model, expected, name) if rank == 0 else host.logits(model, TOKENS[0])

    host.on_two_ranks(work)


@pytest.mark.parametrize("name", ["modelopt nvfp4", "mxfp8"])
def test_latent_attention_recovers_its_weights(name, tmp_path):
    sizes = {"kv_lora_rank": 128, "q_lora_rank": 128, "first_k_dense_replace": 1, "num_key_value_heads": 5}
    twin = write(tmp_path, name, "deepseek_v3", **sizes)
    with host.serve(configure(tmp_path)) as model:
        weight = get_and_maybe_dequant_weights(model.model.layers[0].self_attn.kv_b_proj, torch.bfloat16)
    assert error(weight, twin.model.layers[0].self_attn.kv_b_proj.weight) < BF16_ROUNDING


@pytest.mark.parametrize("name", ["mxfp8", "fp8 after nvfp4"])
def test_a_compiled_model_asks_only_for_what_its_manifest_lists(name, tmp_path):
    twin = write(tmp_path, name, "qwen2")
    specs = manifest(configure(tmp_path, **host.compiled()))["kernels"]
    asked = set()
    spec_watchers.append(watch := lambda spec, _: asked.add(spec))
    kernjit.use_tuning(None)  # It forgets the calls that earlier tests have prepared.
    try:
        with host.serve(configure(tmp_path, **host.compiled())) as model:
            check(model, logits(twin), name)
    finally:
        spec_watchers.remove(watch)
    products = {spec for spec in asked if json.loads(spec)["op"] not in ("kv_write", "attention")}
    assert len(products) >= 4
    assert products <= {kernjit._native.canonical(json.dumps(spec)) for spec in specs}


@pytest.mark.parametrize(
    ("name", "key", "tensor", "cause"),
    [
        ("modelopt nvfp4", f"{K_PROJ}.weight_scale_2", None, r"lacks .*qkv_proj\.weight_scale_2"),
        (
            "modelopt nvfp4",
            "model.layers.0.mlp.experts.1.up_proj.weight_scale",
            None,
            "lacks .*w13_weight_scale",
        ),
        ("nvfp4", f"{K_PROJ}.weight_global_scale", torch.zeros(1), r"qkv_proj\.weight_global_scale"),
        ("nvfp4", f"{K_PROJ}.weight_global_scale", torch.tensor([1e-40]), "too near 0"),
        ("nvfp4", f"{K_PROJ}.weight_scale", torch.ones(64, 10).byte(), "in torch.uint8, where"),
        ("mxfp8", f"{K_PROJ}.weight_scale", torch.ones(64, 5), "in torch.float32, where"),
        ("mxfp4", f"{K_PROJ}.weight_scale", None, r"lacks .*qkv_proj\.weight_scale"),
        ("mxfp8", f"{K_PROJ}.weight_scale", None, r"lacks .*qkv_proj\.weight_scale"),
    ],
)
def test_a_missing_or_impossible_scale_is_refused(name, key, tensor, cause, tmp_path):
    write(tmp_path, name, "qwen3_moe")
    with pytest.raises(ValueError, match=cause), host.serve(configure(rewrite(tmp_path, {key: tensor}))):
        pass
