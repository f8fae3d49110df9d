"""MXFP4 and int4 checkpoints, loaded onto the kernels."""

import copy
import re
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, DeepseekV3Config, Mxfp4Config

import architectures
import kernjit
from kernjit._checkpoint import declaration_of
from kernjit.transformers import from_pretrained, manifest
from models import ACTIVATIONS_IN_16_BITS, ACTIVATIONS_IN_FP8, TOKENS, logits, lora_error, rewrite
from packed_checkpoints import (
    AWQ,
    GPTQ,
    KIMI,
    KIMI_IGNORES,
    in_words,
    int4_checkpoint,
    int4_config,
    mxfp4_checkpoint,
)
from support import error, kernels_loaded

Q_PROJ = "model.layers.0.self_attn.q_proj"


def mxfp4_pair(folder):
    config = Mxfp4Config(dequantize=True)
    return folder, AutoModelForCausalLM.from_pretrained(mxfp4_checkpoint(folder), quantization_config=config)


def int4_pair(folder, *arguments, **keys):
    packed, plain = int4_checkpoint(folder, *arguments, **keys)
    return packed, AutoModelForCausalLM.from_pretrained(plain)


def with_fp8_tokens(**weights):
    config = int4_config(**weights)
    inputs = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}
    config["config_groups"]["group_0"]["input_activations"] = inputs
    return config


def w4a8_pair(folder):
    packed, plain = int4_pair(folder, group_size=128)
    return rewrite(packed, quantization_config=with_fp8_tokens(group_size=128)), plain


CHECKPOINTS = {
    "w4a8": w4a8_pair,
    "gpt-oss": mxfp4_pair,
    "dense": lambda folder: int4_pair(folder, "qwen2", {"num_key_value_heads": 1}, symmetric=False),
    "rows": lambda folder: int4_pair(folder, "phi3", strategy="channel", group_size=None),
    "kimi": lambda folder: int4_pair(folder, "deepseek_v3", KIMI, only=".experts.", ignore=KIMI_IGNORES),
    "mixtral": lambda folder: int4_pair(folder, "mixtral", group_size=128, symmetric=False),
}


def tolerance(name):
    return ACTIVATIONS_IN_FP8 if name in ("gpt-oss", "w4a8") else ACTIVATIONS_IN_16_BITS


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_after_its_manifest_a_model_matches_its_twin_and_compiles_nothing(device, no_warm_up, tmp_path, name):
    folder, plain = CHECKPOINTS[name](tmp_path)
    listed = manifest(folder, max_tokens=64)
    kernjit.warmup(listed, device)
    before = kernels_loaded(device)
    with torch.inference_mode():
        model = from_pretrained(folder, device_map=device)
    assert error(logits(model), logits(plain)) < tolerance(name)
    assert model.generate(TOKENS[:1].to(device), min_new_tokens=2, max_new_tokens=2).shape == (1, 22)
    assert kernels_loaded(device) == before
    assert model.kernjit_report.fused == (["model.layers.0"] if name in ("dense", "mixtral", "w4a8") else [])
    if name in ("gpt-oss", "kimi"):
        assert [path.rpartition(".")[2] for path in model.kernjit_report.converted] == ["experts"]


@pytest.mark.parametrize(
    ("config", "quantizes"),
    [
        *((config | {"group_size": 128}, False) for config in (AWQ, GPTQ)),
        (int4_config(group_size=128), False),
        (with_fp8_tokens(group_size=64), False),
        (with_fp8_tokens(group_size=256), True),
        (with_fp8_tokens(strategy="channel"), True),
    ],
)
def test_int4_has_fp8_tokens_only_if_declared_and_in_groups_of_128(config, quantizes):
    (group,) = declaration_of({"quantization_config": config}).groups
    assert group.format.quantizes_tokens == quantizes


@pytest.mark.parametrize("name", ["dense", "mixtral"])
def test_int4_in_a_float32_model_and_under_autocast(device, tmp_path, name):
    folder, plain = CHECKPOINTS[name](tmp_path)
    model = from_pretrained(folder, dtype=torch.float32).to(device)
    assert model.kernjit_report.fused
    assert error(logits(model), logits(plain)) < tolerance(name)
    expected = logits(plain)
    with torch.autocast(device, torch.float16):
        assert error(logits(model), expected) < tolerance(name)


def test_16_bit_tokens_may_begin_anywhere(device, tmp_path):
    layer = from_pretrained(CHECKPOINTS["dense"](tmp_path)[0]).to(device).get_submodule(Q_PROJ)
    token = torch.randn(1, 131).to(device, torch.bfloat16)[:, 3:]
    expected, before = layer(token.clone()), kernels_loaded(device)
    assert torch.equal(layer(token), expected)
    assert kernels_loaded(device) == before
    assert layer(token[:0]).shape == (0, 128)


def test_gpt_oss_experts_alone_match_where_the_clamps_bite(device, tmp_path):
    folder, plain = mxfp4_pair(tmp_path)
    ours = from_pretrained(folder).to(device).model.layers[0].mlp.experts
    theirs = plain.model.layers[0].mlp.experts.float()
    inputs = torch.randn(40, 192).bfloat16(), torch.randint(3, (40, 3)), torch.rand(40, 3)
    found = ours(*(tensor.to(device) for tensor in inputs))
    inputs = inputs[0].float(), *inputs[1:]
    assert error(found, theirs(*inputs)) < ACTIVATIONS_IN_FP8 / 2  # There are only two roundings.
    theirs.limit = 1000
    assert error(found, theirs(*inputs)) > ACTIVATIONS_IN_FP8


@pytest.mark.parametrize("name", ["gpt-oss", "mixtral"])
def test_no_weight_is_ever_widened(device, monkeypatch, tmp_path, name):
    # It reserves the packed model's bytes on a GPU, as a float16 tensor.
    monkeypatch.setattr("transformers.modeling_utils.caching_allocator_warmup", lambda *_: None)
    folder, plain = CHECKPOINTS[name](tmp_path)
    smallest = plain.model.layers[0].mlp.experts.down_proj[0].numel()
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keys=None):
            result = function(*arguments, **keys or {})
            if isinstance(result, torch.Tensor) and result.itemsize > 1 and not result.is_meta:
                sizes.append(result.numel() * result.is_floating_point())
            return result

    with Watch():
        model = from_pretrained(folder, device_map=device)
    assert 0 < max(sizes) < smallest
    assert model.model.layers[0].mlp.experts.down_proj.dtype == torch.uint8


@pytest.mark.parametrize("name", ["gpt-oss", "dense"])
def test_lora_gets_the_gradients_of_the_16_bit_twin(device, tmp_path, name):
    folder, plain = CHECKPOINTS[name](tmp_path)
    assert lora_error(from_pretrained(folder), plain, device) < 1.5 * tolerance(name)


def test_an_adapter_is_saved_and_loaded_apart(device, tmp_path):
    folder = CHECKPOINTS["dense"](tmp_path)[0]
    model, again = (from_pretrained(folder).to(device) for _ in range(2))
    model.add_adapter(peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
    assert error(logits(model), logits(again)) > ACTIVATIONS_IN_FP8
    model.save_pretrained(tmp_path / "adapter")
    again.load_adapter(str(tmp_path / "adapter"))
    assert torch.equal(logits(again), logits(model))
    shutil.copytree(tmp_path / "adapter", folder, dirs_exist_ok=True)
    assert torch.equal(logits(from_pretrained(folder).to(device)), logits(model))


@pytest.mark.parametrize("name", ["gpt-oss", "dense"])
def test_torch_compile(device, tmp_path, name):
    model = from_pretrained(CHECKPOINTS[name](tmp_path)[0]).to(device)
    eager = logits(model)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert torch.equal(logits(model), eager)


def test_a_state_dict_loads_only_into_its_own_layout(device, tmp_path):
    model, other = (from_pretrained(CHECKPOINTS["dense"](tmp_path / n)[0]).to(device) for n in "ab")
    state, before = other.state_dict(), logits(model)
    assert error(before, logits(other)) > 1
    key = f"{Q_PROJ}.weight_layout"
    layout = bytes(state[key].tolist())
    assert layout.startswith(b"version ")
    newer = torch.tensor(list(layout.replace(b"version ", b"version 9")), dtype=torch.uint8)
    with pytest.raises(ValueError, match=f"{Q_PROJ}.weight in version 9.*, and the model needs version"):
        copy.deepcopy(model).load_state_dict({**state, key: newer})
    with pytest.raises(ValueError, match="in no stated layout"):
        model.load_state_dict({f"{Q_PROJ}.weight": state[f"{Q_PROJ}.weight"]}, strict=False)
    model.model.layers.to(torch.bfloat16)  # The rows' scales have to stay float32.
    assert torch.equal(logits(model), before)
    model = copy.deepcopy(model)
    model.load_state_dict(state)
    assert torch.equal(logits(model), logits(other))
    with pytest.raises(ValueError, match="save_pretrained cannot write int4"):
        model.save_pretrained(tmp_path / "saved")


def test_each_layer_holds_only_its_own_rows(device, tmp_path):
    folders = (CHECKPOINTS["dense"](tmp_path / n)[0] for n in "ab")
    own, other = (from_pretrained(folder).to(device).model.layers[0].self_attn for folder in folders)
    assert [layer.matrix().shape for layer in (own.q_proj, own.v_proj)] == [(128, 128), (32, 128)]
    x = torch.randn(3, 128).to(device, torch.bfloat16)
    before = own.q_proj(x)
    own.v_proj.load_state_dict(other.v_proj.state_dict())
    assert torch.equal(own.q_proj(x), before)
    assert torch.equal(own.v_proj(x), other.v_proj(x))


def test_scales_keep_their_own_dtype(device, tmp_path):
    folder, plain = int4_pair(tmp_path, "phi3", scale_dtype=torch.float32)
    with pytest.warns(UserWarning, match="tensors are not those that its config suggests"):
        model = from_pretrained(folder, dtype=torch.float16).to(device)
    ours, theirs = (each.model.layers[0].self_attn.o_proj for each in (model, plain))
    assert ours.matrix().scale_dtype == torch.float32
    assert error(ours(torch.eye(128, dtype=torch.float16, device=device)), theirs.weight.T) < 1e-3


def test_kimi_k2_loads_as_deepseek_v3(device, tmp_path):
    folder, plain = CHECKPOINTS["kimi"](tmp_path)
    rewrite(folder, model_type="kimi_k2", auto_map={"AutoModelForCausalLM": "modeling_deepseek.Model"})
    config = DeepseekV3Config.from_pretrained(folder, model_type="deepseek_v3")
    assert error(logits(from_pretrained(folder, config=config).to(device)), logits(plain)) < tolerance("kimi")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (int4_config(num_bits=8), "num_bits is 8"),
        (int4_config(actorder="random"), 'actorder is "random"'),
        (int4_config(actorder=True), "lacks .*weight_g_idx"),
        (int4_config(group_size=16), "group_size is 16: expected a multiple of 32"),
        (int4_config(strategy="tensor"), 'strategy is "tensor"'),
        ({**int4_config(), "format": "marlin-24"}, 'format is "marlin-24"'),
        ({**int4_config(), "transform_config": {"config_groups": {}}}, "transform_config"),
        ({"quant_method": "hqq"}, 'quant_method is "hqq": .*mxfp4'),
        (int4_config(group_size=64), r"weight_scale as bfloat16 \[128, 4\], .* \[128, 2\]"),
        (int4_config(symmetric=False), "lacks .*weight_zero_point"),
    ],
)
def test_a_config_that_cannot_run_or_is_untrue(tmp_path, config, cause):
    with pytest.raises(ValueError, match=cause):
        from_pretrained(rewrite(int4_checkpoint(tmp_path)[0], quantization_config=config))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({f"{Q_PROJ}.weight_g_idx": torch.arange(128) % 4}, "weight_g_idx as int64"),
        (
            {f"{Q_PROJ}.weight_zero_point": torch.zeros(16, 4).int()},
            "weight_zero_point, which its int4 layer",
        ),
        ({f"{Q_PROJ}.weight_scale": None}, f"lacks {Q_PROJ}.weight_scale$"),
        ({f"{Q_PROJ}.weight_packed": torch.zeros(128, 16).long()}, "weight_packed as int64"),
        ({"model.embed_tokens.weight_scale": torch.ones(96, 4)}, "lacks model.embed_tokens.weight_packed"),
    ],
)
def test_tensors_that_would_give_a_wrong_answer(tmp_path, tensors, cause):
    with pytest.raises(ValueError, match=cause):
        from_pretrained(rewrite(int4_checkpoint(tmp_path)[0], tensors))


def test_a_tower_that_initializes_its_layers_from_outside(device, tmp_path):
    assert architectures.build("paligemma", tmp_path) is not None
    key = next(
        key for key in load_file(tmp_path / "model.safetensors") if re.search("vision.*fc2.weight", key)
    )
    tensors = {
        f"{key}_packed": in_words(torch.full((128, 256), 9)),
        f"{key}_scale": torch.ones(128, 8).bfloat16(),
    }
    model = from_pretrained(rewrite(tmp_path, {key: None, **tensors}, quantization_config=int4_config()))
    layer = model.to(device).get_submodule(*model.kernjit_report.converted)
    assert error(layer(torch.ones(1, 256, device=device)), torch.full((1, 128), 256.0)) < 1e-3


def test_a_missing_bias_is_not_left_uninitialized(tmp_path):
    with pytest.raises(ValueError, match=f"lacks {Q_PROJ}.bias"):
        from_pretrained(rewrite(int4_checkpoint(tmp_path, "qwen2")[0], {f"{Q_PROJ}.bias": None}))


def test_a_4_bit_layer_that_cannot_run_is_refused(tmp_path):
    tensors = {"lm_head.weight": None, "lm_head.weight_packed": torch.zeros(96, 16).int()}
    rewrite(int4_checkpoint(tmp_path)[0], {**tensors, "lm_head.weight_scale": torch.ones(96, 4).bfloat16()})
    with pytest.raises(ValueError, match="has lm_head in int4, but it cannot run so: it is the output layer"):
        from_pretrained(tmp_path / "int4")


def test_offloading_is_refused(tmp_path):
    with pytest.raises(ValueError, match="offloads modules to the CPU, which MXFP4 layers"):
        from_pretrained(mxfp4_checkpoint(tmp_path), device_map={"model": "cpu", "lm_head": 0})
