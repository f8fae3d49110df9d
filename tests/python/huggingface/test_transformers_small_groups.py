"""NVFP4, MXFP4, MXFP8, blocks of 32 x 32, and FP8 with 16-bit tokens."""

import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import kernjit
from kernjit._checkpoint import declaration_of
from kernjit.transformers import from_pretrained, manifest
from kernjit.transformers._generation import Paging
from models import ACTIVATIONS_IN_16_BITS, ACTIVATIONS_IN_FP8, TOKENS, logits, lora_error, rewrite
from small_groups import (
    BY_MODELOPT,
    FORMATS,
    WITH_FP8_TOKENS,
    fp8,
    modelopt,
    nvfp4_group,
    packed_nvfp4,
    write,
)
from support import E4M3, error, kernels_loaded

LAYER = "model.layers.0"
Q_PROJ = f"{LAYER}.self_attn.q_proj"
pytestmark = pytest.mark.filterwarnings("error:the checkpoint's tensors")


def tolerance(name):
    return ACTIVATIONS_IN_FP8 if name in WITH_FP8_TOKENS else ACTIVATIONS_IN_16_BITS


@pytest.mark.parametrize("name", ["nvfp4", "w4a16", "mxfp8", "mixed"])
def test_what_modelopt_exported_means_what_it_does_to_modelopt(device, name):
    model = from_pretrained(BY_MODELOPT / name).to(device)
    assert list(model.kernjit_report.left) == ["lm_head"]
    assert error(logits(model), torch.load(BY_MODELOPT / name / "logits.pt")) < tolerance(name)


@pytest.mark.parametrize("name", ["nvfp4", "mixed"])
def test_hf_quant_config_alone_declares_the_same(tmp_path, name):
    folder = rewrite(shutil.copytree(BY_MODELOPT / name, tmp_path / name), quantization_config=None)
    (folder / "model.safetensors").unlink()
    assert manifest(folder) == manifest(BY_MODELOPT / name)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "qwen3_moe") for name in FORMATS if "after" not in name and name != "nvfp4a16"),
        *((name, "qwen2") for name in ("nvfp4a16", "mxfp8", "fp8 after nvfp4", "nvfp4 after fp8")),
        ("modelopt nvfp4", "mixtral"),
    ],
)
def test_a_model_matches_its_twin_and_its_config_alone_lists_its_kernels(
    device, no_warm_up, tmp_path, name, kind
):
    twin = write(tmp_path, name, kind)
    (tmp_path / "model.safetensors").rename(tmp_path / "elsewhere")
    kernjit.warmup(manifest(tmp_path, max_tokens=64), device)
    (tmp_path / "elsewhere").rename(tmp_path / "model.safetensors")
    before, model = kernels_loaded(device), from_pretrained(tmp_path, device_map=device)
    assert model.kernjit_report.fusions[LAYER] == ["qkv", "rope", "mlp" if kind == "qwen2" else "route"]
    assert error(logits(model), logits(twin)) < tolerance(name)
    model.get_submodule(Q_PROJ).register_forward_hook(lambda *_: None)
    assert not model.kernjit_report.fusions
    assert error(logits(model), logits(twin)) < tolerance(name)
    assert kernels_loaded(device) == before


@pytest.mark.parametrize("name", ["modelopt nvfp4", "nvfp4a16", "mxfp4", "mxfp8", "fp8 rows alone"])
def test_no_weight_is_rounded(device, tmp_path, name):
    twin = write(tmp_path, name)
    found = from_pretrained(tmp_path).to(device).get_submodule(Q_PROJ)(torch.eye(160, device=device))
    torch.testing.assert_close(found.T.cpu(), twin.get_submodule(Q_PROJ).weight, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", ["modelopt nvfp4", "mxfp8"])
@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
def test_state_dicts_float32_compiling_and_gradients(device, tmp_path, name, kind):
    write(tmp_path / "a", name, kind)
    twin = write(tmp_path / "b", name, kind)
    model, other = (from_pretrained(tmp_path / each).to(device) for each in "ab")
    model.load_state_dict(other.state_dict())
    assert torch.equal(logits(torch.compile(model, fullgraph=True, backend="eager")), logits(other))
    assert (
        error(logits(from_pretrained(tmp_path / "b", dtype=torch.float32).to(device)), logits(twin))
        < ACTIVATIONS_IN_16_BITS
    )
    assert lora_error(model, twin, device) < 1.5 * ACTIVATIONS_IN_16_BITS


def test_generating_over_a_paged_cache_compiles_nothing_after_its_manifest(device, no_warm_up, tmp_path):
    twin = write(tmp_path, "modelopt nvfp4")
    kernjit.warmup(manifest(tmp_path, max_tokens=64), device)
    before, model = kernels_loaded(device), from_pretrained(tmp_path, device_map=device)
    keys = {"min_new_tokens": 3, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with mock.patch.object(Paging, "new_cache", autospec=True, side_effect=Paging.new_cache) as paged:
        output = model.generate(TOKENS.to(device), **keys)
    assert paged.called and kernels_loaded(device) == before
    expected = twin(output.sequences.cpu()).logits[:, -4:-1]
    assert error(torch.stack(output.logits, 1), expected) < ACTIVATIONS_IN_16_BITS


@pytest.mark.filterwarnings("ignore:the saved checkpoint")
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_exponents_stay_bytes_that_kernels_read_in_place_and_are_saved(device, monkeypatch, tmp_path, dtype):
    config = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    monkeypatch.setitem(FORMATS, "inverse", (config, {"": fp8(1, 32, "_scale_inv", dtype)}, None))
    twin = write(tmp_path, "inverse", "qwen3_moe")
    model = from_pretrained(tmp_path)
    state = {key: tensor.contiguous() for key, tensor in model.state_dict().items()}
    for change in lambda: model._apply(torch.clone), lambda: model.load_state_dict(state, assign=True):
        change()
        scale = model.get_submodule(Q_PROJ).weight_scale
        assert (scale.dtype, scale.shape, scale.stride()) == (torch.uint8, (320, 5), (8, 1))
    assert error(logits(model.to(device)), logits(twin)) < ACTIVATIONS_IN_16_BITS
    model.save_pretrained(tmp_path / "again")
    stored, saved = (load_file(each / "model.safetensors") for each in (tmp_path, tmp_path / "again"))
    assert stored.keys() == saved.keys()
    assert all(torch.equal(saved[key].view(torch.uint8), stored[key].view(torch.uint8)) for key in stored)


def test_fp8_rows_that_tma_cannot_read_are_dequantized(device, tmp_path):
    twin = write(tmp_path, "fp8 rows alone", intermediate_size=72)
    model = from_pretrained(tmp_path).to(device)
    assert "no multiple of 16" in model.kernjit_report.left[f"{LAYER}.mlp.down_proj"]
    assert error(logits(model), logits(twin)) < ACTIVATIONS_IN_16_BITS


def test_a_config_may_list_every_expert():
    names = (
        f"model.layers.{i}.mlp.experts.{e}.w{j}" for i in range(61) for e in range(384) for j in (1, 2, 3)
    )
    layers = {name: {"quant_algo": "NVFP4", "group_size": 16} for name in names}
    config = modelopt("MIXED_PRECISION", quantized_layers=layers)
    (group,) = declaration_of({"quantization_config": config}).groups
    assert (group.format.name, len(group.targets)) == ("NVFP4", 61 * 3)


def compressed(group):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (modelopt("NVFP4_AWQ"), 'quant_algo is "NVFP4_AWQ"'),
        (modelopt("NVFP4", group_size=32), "group_size is 32"),
        (modelopt("NVFP4", weight_scale_encoding="csf"), 'weight_scale_encoding is "csf"'),
        (modelopt("MIXED_PRECISION"), "quantized_layers"),
        (modelopt("MIXED_PRECISION", quantized_layers={"x": {"quant_algo": "W4A8_AWQ"}}), "W4A8_AWQ"),
        (modelopt("MXFP8"), r"weight as uint8 \[.*\], where float8_e4m3fn"),
        ({"quant_method": "mxfp8", "moe_quant_algo": "MXFP4"}, 'moe_quant_algo is "MXFP4"'),
        (compressed(nvfp4_group()), "lacks .*weight_packed"),
        (compressed(nvfp4_group(group_size=32)), "group_size is 32"),
        (compressed(nvfp4_group(symmetric=False)), "symmetric is false"),
        (compressed(nvfp4_group(actorder="group")), 'actorder is "group"'),
        (compressed(nvfp4_group(scale_dtype="torch.float16")), 'scale_dtype is "torch.float16"'),
        (compressed(nvfp4_group(num_bits=6)), "only int4, FP4 and FP8"),
    ],
)
def test_a_config_that_cannot_run_or_is_untrue(tmp_path, config, cause):
    folder = shutil.copytree(BY_MODELOPT / "w4a16", tmp_path / "copy")
    with pytest.raises(ValueError, match=cause):
        from_pretrained(rewrite(folder, quantization_config=config))


@pytest.mark.parametrize(
    ("name", "end", "tensor", "cause"),
    [
        ("modelopt nvfp4", "weight_scale_2", None, "lacks"),
        ("modelopt nvfp4", "weight_scale_2", torch.ones(2), r"float32 \[2\]"),
        ("modelopt nvfp4", "weight_global_scale", torch.ones(1), "would not use"),
        ("modelopt nvfp4", "pre_quant_scale", torch.ones(160), "would not use"),
        ("modelopt nvfp4", "weight_scale", torch.full((320, 10), torch.nan).to(E4M3), "NaN"),
        ("modelopt nvfp4", "weight_scale", torch.ones(320, 10), "where float8_e4m3fn"),
        ("nvfp4", "weight_global_scale", torch.zeros(1), "not above 0"),
        ("nvfp4", "weight_global_scale", torch.tensor([1e-40]), "too near"),
        ("mxfp4", "weight_global_scale", torch.ones(1), "would not use"),
        ("mxfp8", "weight_scale", torch.ones(320, 5), "where uint8"),
        ("mxfp8", "weight_scale", torch.full((320, 5), 255).byte(), "NaN"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(tmp_path, name, end, tensor, cause):
    write(tmp_path, name)
    with pytest.raises(ValueError, match=cause) as refusal:
        from_pretrained(rewrite(tmp_path, {f"{Q_PROJ}.{end}": tensor}))
    assert f"{Q_PROJ}.{end}" in str(refusal.value)


def test_gate_and_up_rows_that_only_add_up_are_refused(tmp_path):
    write(tmp_path, "nvfp4a16", "qwen3_moe")
    tensors = {
        f"{LAYER}.mlp.experts.{expert}.{name}_proj.weight{end}": tensor
        for expert in range(3)
        for name, rows in (("gate", 64), ("up", 128))
        for end, tensor in packed_nvfp4((rows, 160))[0].items()
    }
    with pytest.raises(
        ValueError, match=r"0\.gate_proj\.weight_packed as uint8 \[64, 80\], where uint8 \[96, 80\]"
    ):
        from_pretrained(rewrite(tmp_path, tensors))
