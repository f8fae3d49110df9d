"""Checkpoints as tools write them: each is read rightly, or refused by a tensor's name."""

import copy
import itertools
import json
import random

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import architectures
import kernjit
from kernjit.transformers import KernjitConfig, from_pretrained, manifest
from models import ACTIVATIONS_IN_FP8, SIZES, TOKENS, checkpoint, logits, rewrite
from packed_checkpoints import GPT_OSS, int4_checkpoint
from support import E4M3, all_same_bits, error

BOTH_IN_FP8 = 1.5 * ACTIVATIONS_IN_FP8  # The weights are rounded too.
LAYER = "model.layers.0"
Q_PROJ, EXPERT = f"{LAYER}.self_attn.q_proj", f"{LAYER}.mlp.experts.1.up_proj"
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MODELOPT = {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}


def fp8_group(weights, inputs, targets=("Linear",)):
    fp8 = {"type": "float", "num_bits": 8}
    inputs = {**fp8, "strategy": inputs, "dynamic": inputs == "token"}
    return {"targets": list(targets), "weights": {**fp8, "strategy": weights}, "input_activations": inputs}


ROWS = {"quant_method": "compressed-tensors", "config_groups": {"all": fp8_group("channel", "token")}}


def in_fp8(folder, scales, only=("_proj.weight",)):
    """Gives the 16-bit model's logits, and the tensors that replace its weights."""
    tensors = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith(only):
            (n, k), step = weight.shape, 2.0 ** -(7 + sum(name.encode()) % 4)
            shape = {"tensor": (), "rows": (n, 1), "blocks": (-(n // -128), k // 128)}[scales]
            tensors[name] = (weight.float() / step).to(E4M3)
            tensors[name + ("_scale_inv" if scales == "blocks" else "_scale")] = torch.full(shape, step)
            if scales == "tensor":
                tensors[name.removesuffix("weight") + "input_scale"] = torch.tensor(0.04)
    return logits(AutoModelForCausalLM.from_pretrained(folder)), tensors


def assert_right(folder, device, expected, *recipe):
    model = from_pretrained(folder, *recipe).to(device)
    assert error(logits(model), expected) < BOTH_IN_FP8
    return model


def saved_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("scales", "key", "tensor", "cause"),
    [
        ("rows", f"{Q_PROJ}.weight", torch.ones(128, 128).bfloat16(), "as bfloat16"),
        ("rows", f"{EXPERT}.weight", torch.ones(128, 128).to(torch.float8_e5m2), "as float8_e5m2"),
        ("rows", f"{Q_PROJ}.weight_scale", torch.ones(1, 128), r"as float32 \[1, 128\]"),
        ("tensor", f"{EXPERT}.weight_scale", torch.ones(128, 1), r"as float32 \[128, 1\]"),
        ("blocks", f"{EXPERT}.weight_scale_inv", torch.ones(1, 1).byte(), "in different dtypes"),
        ("blocks", f"{Q_PROJ}.weight_scale_inv", torch.full((1, 1), 255).byte(), "NaN"),
        ("rows", f"{EXPERT}.weight_scale", torch.full((128, 1), torch.inf), "infinity"),
        ("tensor", f"{EXPERT}.input_scale", torch.tensor(torch.nan), "NaN"),
        ("tensor", f"{Q_PROJ}.input_scale", torch.tensor(0.0), "not above 0"),
        ("tensor", f"{EXPERT}.input_scale", None, "lacks"),
        ("rows", f"{EXPERT}.weight_zero_point", torch.ones(128, 1).to(E4M3), "not all zeros"),
        ("tensor", f"{Q_PROJ}.input_zero_point", torch.ones(1).to(E4M3), "not all zeros"),
        ("tensor", f"{Q_PROJ}.weight_scale_2", torch.tensor(2.0), "would not use"),
        ("tensor", f"{EXPERT}.pre_quant_scale", torch.ones(128), "would not use"),
        ("tensor", f"{Q_PROJ}.input_quantizer._pre_quant_scale", torch.ones(128), "would not use"),
        ("tensor", "lm_head.pre_quant_scale", torch.ones(128), "would not use"),
        ("rows", f"{Q_PROJ}.bias", torch.ones(128), "would not use"),
        ("rows", "model.norm.weight", torch.ones(1), "the shape"),
    ],
)
def test_l1_l2_a_tensor_that_would_be_misread_is_named(tmp_path, scales, key, tensor, cause):
    tensors = in_fp8(checkpoint(tmp_path, "qwen3_moe"), scales)[1]
    config = {"tensor": MODELOPT, "rows": ROWS, "blocks": BLOCKS}[scales]
    with pytest.raises(ValueError, match=cause) as refusal:
        from_pretrained(rewrite(tmp_path, {**tensors, key: tensor}, quantization_config=config))
    assert key in str(refusal.value)


def test_l1_codes_are_never_quantized_again(tmp_path):
    rewrite(tmp_path, in_fp8(checkpoint(tmp_path), "rows")[1])
    with pytest.raises(ValueError, match=f"has {Q_PROJ}.weight as float8_e4m3fn"):
        from_pretrained(tmp_path, "block")
    with pytest.raises(ValueError, match=r"_proj\.weight in FP8, and its config declares no format"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_l1_a_byte_is_an_exponent(device, tmp_path, dtype):
    expected, tensors = in_fp8(checkpoint(tmp_path, "qwen3_moe"), "blocks")
    as_bytes = {
        name: t.to(torch.float8_e8m0fnu).view(dtype) for name, t in tensors.items() if "scale" in name
    }
    config = {**BLOCKS, "fmt": "float8_e4m3fn", "scale_fmt": "ue8m0"}
    assert_right(rewrite(tmp_path, tensors | as_bytes, quantization_config=config), device, expected)


@pytest.mark.parametrize("shape", [(3,), (3, 1, 1)])
@pytest.mark.filterwarnings("ignore:the saved checkpoint")
def test_l1_stacked_experts_with_a_scale_for_each(device, tmp_path, shape):
    plain = AutoModelForCausalLM.from_pretrained(checkpoint(tmp_path, "qwen3_moe"))
    tensors = {key: None for key in load_file(tmp_path / "model.safetensors") if ".experts." in key}
    steps = torch.tensor([2.0**-7, 2.0**-10, 2.0**-8])
    for name, weight in plain.get_submodule(f"{LAYER}.mlp.experts").named_parameters(f"{LAYER}.mlp.experts"):
        tensors[name] = (weight.data.float() / steps[:, None, None]).to(E4M3)
        tensors[f"{name}_scale_inv"] = steps.view(shape)
        tensors[f"{name}_activation_scale"] = torch.tensor([1e-4, 0.04, 0.03])
    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    model = assert_right(rewrite(tmp_path, tensors, quantization_config=config), device, logits(plain))
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(from_pretrained(tmp_path / "again").to(device)), logits(model))


@pytest.mark.parametrize("scales", ["rows", "tensor"])
def test_l3_experts_apart_that_transformers_knows_only_stacked(device, tmp_path, scales):
    before, tensors = architectures.build("qwen3_vl_moe", tmp_path), {}
    plain = AutoModelForImageTextToText.from_pretrained(tmp_path)
    for key, stacked in (each for each in plain.named_parameters() if ".experts." in each[0]):
        stacked.data = stacked.data * 4  # So that the experts decide the logits.
        tensors[key], roles = None, ["gate", "up"] if "gate_up" in key else ["down"]
        for i, matrix in enumerate(stacked.data.flatten(0, 1).split(128)):
            module = f"{key.rpartition('.')[0]}.{i // len(roles)}.{roles[i % len(roles)]}_proj"
            tensors[f"{module}.weight"] = (matrix.float() * 256).to(E4M3)
            tensors[f"{module}.weight_scale"] = torch.full((128, 1) if scales == "rows" else (), 1 / 256)
            tensors[f"{module}.input_scale"] = torch.tensor(0.1)
    assert error(before, logits(plain)) > 2 * BOTH_IN_FP8
    config = {"tensor": MODELOPT, "rows": ROWS}[scales]
    model = assert_right(rewrite(tmp_path, tensors, quantization_config=config), device, logits(plain))
    with pytest.warns(UserWarning, match="expects its experts stacked"):
        model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(from_pretrained(tmp_path / "again").to(device)), logits(model))


def test_l2_harmless_tensors_are_dropped(device, tmp_path):
    expected, tensors = in_fp8(checkpoint(tmp_path, "qwen3_moe"), "rows")
    tensors = {
        name: t.flatten() if "scale" in name else t for name, t in tensors.items() if "k_proj" not in name
    }
    for name in "self_attn.k_proj.k_scale", "self_attn.v_scale", "self_attn.q_proj.input_scale":
        tensors[f"{LAYER}.{name}"] = torch.tensor(0.5)
    tensors[f"{EXPERT}.weight_zero_point"] = torch.zeros(128, 1).to(E4M3)
    tensors["mtp.layers.0.proj.weight"] = torch.ones(4, 4).to(E4M3)
    config = {**ROWS, "kv_cache_scheme": {"type": "float", "num_bits": 8}}
    model = assert_right(rewrite(tmp_path, tensors, quantization_config=config), device, expected)
    model.save_pretrained(tmp_path / "again")
    assert saved_config(tmp_path / "again")["kv_cache_scheme"] is None


@pytest.mark.parametrize(
    ("scales", "config"),
    [
        ("tensor", {}),
        ("tensor", {"quantization_config": MODELOPT}),
        ("tensor", {"quantization_config": {"quantization": MODELOPT}}),
        ("rows", {"compression_config": ROWS}),
        ("rows", {"quantization_config": {"config_groups": ROWS["config_groups"]}}),
        ("blocks", {"quantization_config": {"quant_method": "fp8"}}),
    ],
)
@pytest.mark.filterwarnings("ignore:the checkpoint's tensors", "ignore:the saved checkpoint")
def test_l3_a_format_is_found_wherever_its_tool_declares_it(device, tmp_path, scales, config):
    expected, tensors = in_fp8(checkpoint(tmp_path), scales)
    if not config:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": MODELOPT}))
    model = assert_right(rewrite(tmp_path, tensors, **config), device, expected)
    with pytest.raises(ValueError, match="already quantized"):
        from_pretrained(tmp_path, "block")
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(from_pretrained(tmp_path / "again").to(device)), logits(model))


def test_l3_four_bit_experts_beside_two_kinds_of_fp8(device, tmp_path):
    folder, plain = int4_checkpoint(tmp_path, "qwen3_moe", only=".experts.")
    tensors = in_fp8(plain, "rows", ("q_proj.weight", "k_proj.weight"))[1]
    expected, static = in_fp8(plain, "tensor", ("v_proj.weight",))
    config = saved_config(folder)
    config["config_groups"]["group_0"]["targets"] = [r"re:.*experts\.\d+\."]
    config["config_groups"]["rows"] = fp8_group("channel", "token")
    config["config_groups"]["static"] = fp8_group("tensor", "tensor", [f"{LAYER}.self_attn.v_proj"])
    config["ignore"].append("re:.*o_proj")
    model = assert_right(rewrite(folder, tensors | static, quantization_config=config), device, expected)
    assert model.kernjit_report.format == "FP8 and int4"
    listed = manifest(folder)
    (folder / "model.safetensors").write_text("what a clone without Git LFS has")
    assert manifest(folder) == listed
    (folder / "model.safetensors").unlink()
    assert manifest(folder) == listed


@pytest.mark.parametrize(
    "pattern", [r"model\.layers\.\d+\.self_attn", "re:.*attn", "model.layers.0.self_attn*", "self_attn"]
)
def test_l3_skip_takes_each_tools_patterns(tmp_path, pattern):
    report = from_pretrained(checkpoint(tmp_path), "block", skip=[pattern]).kernjit_report
    assert report.converted == [f"{LAYER}.mlp.{part}_proj" for part in ("gate", "up", "down")]
    assert report.left[Q_PROJ] == "skip names it"


def test_kernjit_config_does_the_same_through_transformers(device, tmp_path):
    folder, skip = checkpoint(tmp_path, "mixtral"), ["block_sparse_moe"]
    config = KernjitConfig.from_dict(KernjitConfig(recipe="rowwise", skip=skip).to_dict())
    with torch.inference_mode():
        theirs = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map=device)
    ours = from_pretrained(folder, "rowwise", skip=skip).to(device)
    assert theirs.kernjit_report == ours.kernjit_report
    assert list(ours.kernjit_report.left) == [f"{LAYER}.mlp.experts", "lm_head"]
    assert torch.equal(logits(theirs), logits(ours))
    with pytest.warns(UserWarning, match="'atention', which names no module"):
        from_pretrained(folder, "block", skip=["atention"])
    with pytest.raises(TypeError, match="expected a list"):
        KernjitConfig(skip="mlp")


def test_nn_convert_takes_the_same_names():
    recipes = {
        "block": kernjit.nn.BlockScaling,
        "rowwise": kernjit.nn.Rowwise,
        "tensor": kernjit.nn.CurrentScaling,
    }
    for name, recipe in recipes.items():
        assert kernjit.nn.convert(torch.nn.Linear(4, 4), name).recipe == recipe()
    with pytest.raises(ValueError, match="expected one of block"):
        kernjit.nn.convert(torch.nn.Linear(4, 4), "blok")


def test_l4_fp8_that_cannot_run_is_dequantized(device, tmp_path):
    folder = checkpoint(tmp_path, "mamba", initializer_range=0.02)
    expected, tensors = in_fp8(folder, "rows", ("_proj.weight", "lm_head.weight"))
    model = assert_right(rewrite(folder, tensors, quantization_config=ROWS), device, expected)
    mixer = "backbone.layers.0.mixer"
    assert list(model.kernjit_report.left) == [f"{mixer}.dt_proj", "lm_head"]
    assert torch.equal(logits(model.train()), logits(model.eval()))
    model.save_pretrained(tmp_path / "again")
    assert saved_config(tmp_path / "again")["ignore"] == [f"{mixer}.dt_proj", "lm_head"]


def test_l4_a_model_that_sees(device, tmp_path):
    vision = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
    vision |= {"model_type": "siglip_vision_model", "image_size": 8, "patch_size": 4}
    keys = {"image_token_index": 90, "vision_feature_layer": -1, "vision_feature_select_strategy": "full"}
    config = AutoConfig.for_model(
        "llava", text_config={**SIZES, "model_type": "llama"}, vision_config=vision, **keys
    )
    plain = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    plain.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, "block", skip=["vision_tower"]).to(device)
    assert not any("vision_tower" in name for name in model.kernjit_report.converted)
    tokens, pixels = torch.tensor([[5, 90, 90, 90, 90, 7]]), torch.randn(1, 3, 8, 8).bfloat16()
    with torch.no_grad():
        found = model(tokens.to(device), pixels.to(device)).logits
        assert error(found, plain(tokens, pixels).logits) < BOTH_IN_FP8


def test_l4_gemma_4_with_22_experts_a_token(device, tmp_path):
    experts = {"enable_moe_block": True, "num_experts": 22, "top_k_experts": 22, "moe_intermediate_size": 32}
    sizes = {"hidden_size_per_layer_input": 0, "global_head_dim": 32, "initializer_range": 0.02}
    folder = checkpoint(tmp_path, "gemma4_text", **experts, **sizes)
    model = assert_right(folder, device, logits(AutoModelForCausalLM.from_pretrained(folder)), "rowwise")
    assert f"{LAYER}.experts" in model.kernjit_report.converted
    assert model.kernjit_report.left[f"{LAYER}.router.proj"] == "it is a router"


def test_l4_a_sample_of_all_architectures(device):
    kinds = random.Random(0).sample(sorted(architectures.NAMES), len(architectures.NAMES))
    outcomes = dict(itertools.islice(architectures.walk(kinds, device), 12))
    assert len(outcomes) == 12
    assert set(outcomes.values()) <= {"matches", "refused"}, outcomes


def test_l5_a_saved_checkpoint_lists_its_16_bit_matrices_and_keeps_its_recipe(device, tmp_path):
    model = from_pretrained(checkpoint(tmp_path / "plain", "mixtral"), "te_1x128", skip=["experts"]).to(
        device
    )
    model.save_pretrained(tmp_path / "fp8")
    stored = load_file(tmp_path / "fp8/model.safetensors")
    plain = {
        name.removesuffix(".weight")
        for name, t in stored.items()
        if t.dim() > 1 and t.dtype == torch.bfloat16
    }
    listed = set(saved_config(tmp_path / "fp8")["modules_to_not_convert"])
    assert listed == plain | {f"{LAYER}.mlp.gate", f"{LAYER}.mlp.experts"}
    assert torch.equal(logits(from_pretrained(tmp_path / "fp8").to(device)), logits(model))


@pytest.mark.parametrize("recipe", ["block", "rowwise"])
def test_l5_others_refuse_what_only_kernjit_reads(tmp_path, recipe):
    model = from_pretrained(checkpoint(tmp_path / "plain", "gpt_oss", **GPT_OSS), recipe)
    with pytest.warns(UserWarning, match="only kernjit will load it"):
        model.save_pretrained(tmp_path / "fp8")
    with pytest.raises(ValueError, match="kernjit_only"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "fp8")


@pytest.mark.parametrize(
    ("kind", "recipe", "cause"),
    [
        ("mamba2", "block", "no whole number of blocks"),
        ("granitemoe", "block", "stored stacked"),
        ("hrm_text", "rowwise", "splits or joins"),
        ("mistral3", "rowwise", "renames its layers"),
    ],
)
def test_l5_saving_says_why_transformers_will_fail(tmp_path, kind, recipe, cause):
    architectures.build(kind, tmp_path)
    model = from_pretrained(tmp_path, recipe)
    with pytest.warns(UserWarning, match=cause):
        model.save_pretrained(tmp_path / "fp8")
    assert all_same_bits(from_pretrained(tmp_path / "fp8").state_dict().values(), model.state_dict().values())


@pytest.mark.parametrize("recipe", [["block"], []])
def test_l5_saving_follows_modules_that_were_replaced(tmp_path, recipe):
    plain = AutoModelForCausalLM.from_pretrained(checkpoint(tmp_path))
    other = from_pretrained(tmp_path, "rowwise")
    if not recipe:
        rewrite(tmp_path, in_fp8(tmp_path, "blocks")[1], quantization_config=BLOCKS)
    model = from_pretrained(tmp_path, *recipe)
    model.set_submodule(Q_PROJ, plain.get_submodule(Q_PROJ))
    model.save_pretrained(tmp_path / "fp8")
    assert Q_PROJ in saved_config(tmp_path / "fp8")["modules_to_not_convert"]
    model.set_submodule(Q_PROJ, other.get_submodule(Q_PROJ))
    with pytest.raises(ValueError, match=f"{Q_PROJ}, whose format is another model's"):
        model.save_pretrained(tmp_path / "mixed")


def test_l5_scales_that_cannot_follow_their_rows_are_not_saved(tmp_path):
    architectures.build("hrm_text", tmp_path)
    with pytest.raises(ValueError, match="would rearrange the rows"):
        from_pretrained(tmp_path, "tensor").save_pretrained(tmp_path / "fp8")


@pytest.mark.parametrize(
    ("key", "tensor", "cause"),
    [
        ("mlp.experts.down_proj", torch.ones(3, 128, 128).bfloat16(), "as bfloat16"),
        ("self_attn.v_proj.weight_scale_inv", torch.ones(128, 1), r"as float32 \[128, 1\]"),
        ("self_attn.v_proj.weight_scale_inv", torch.full((1, 1), torch.nan), "NaN"),
        ("self_attn.v_proj.pre_quant_scale", torch.ones(128), "would not use"),
        ("self_attn.v_proj.input_quantizer._pre_quant_scale", torch.ones(128), "would not use"),
        ("self_attn.v_proj.input_zero_point", torch.ones(1), "not all zeros"),
        ("mlp.experts.0.up_proj.weight", torch.ones(128, 128).to(E4M3), "would not use"),
        ("mlp.gate.weight_scale", torch.ones(3, 1), "would not use"),
        ("mlp.gate.weight", torch.ones(3, 128).to(E4M3), "not quantized"),
    ],
)
def test_l6_a_state_dict_is_refused_before_anything_changes(tmp_path, key, tensor, cause):
    model, other = (from_pretrained(checkpoint(tmp_path / name, "qwen3_moe"), "block") for name in "ab")
    before = copy.deepcopy(model.state_dict())
    for path, prefix in ("", f"{LAYER}."), (LAYER, ""):
        state = {**other.get_submodule(path).state_dict(), prefix + key: tensor}
        with pytest.raises(ValueError, match=cause) as refusal:
            copy.deepcopy(model).get_submodule(path).load_state_dict(state, strict=False)
        assert prefix + key in str(refusal.value)
        with pytest.raises(ValueError, match=cause):
            model.get_submodule(path).load_state_dict(state, strict=False)
    assert all_same_bits(model.state_dict().values(), before.values())


def test_l6_a_state_dicts_codes_for_a_16_bit_module_are_dequantized(device, tmp_path):
    model = from_pretrained(checkpoint(tmp_path / "a"), "block", skip=["mlp"]).to(device)
    other = from_pretrained(checkpoint(tmp_path / "b"), "block").to(device)
    model.load_state_dict(other.state_dict())
    assert error(logits(model), logits(other)) < ACTIVATIONS_IN_FP8


def test_l6_a_state_dict_may_have_harmless_tensors_and_a_scales_other_name(device, tmp_path):
    model, other = (from_pretrained(checkpoint(tmp_path / n, "qwen3_moe"), "tensor").to(device) for n in "ab")
    state = {name.replace("_scale", "_scale_inv"): t for name, t in other.state_dict().items()}
    harmless = {f"{Q_PROJ}.weight_zero_point": torch.zeros(1), f"{LAYER}.self_attn.k_scale": torch.ones(1)}
    model.load_state_dict(state | harmless)
    assert torch.equal(logits(model), logits(other))


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"]),
        peft.LoraConfig(target_modules=["o_proj", "gate_proj", "up_proj", "down_proj"]),
        peft.LoraConfig(target_modules=[], target_parameters=["q_proj.weight"]),
        peft.LoraConfig(target_modules=["q_proj"], use_dora=True),
        peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa"),
        peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights="pissa"),
        peft.LoraConfig(target_modules=["o_proj"], modules_to_save=["q_proj"]),
        peft.HRAConfig(target_modules=["q_proj"]),
    ],
)
def test_l6_an_adapter_that_needs_the_weights_values_is_refused(device, tmp_path, config):
    model = from_pretrained(checkpoint(tmp_path, "qwen3_moe"), "block", skip=["k_proj"]).to(device)
    before, names = logits(model), model.state_dict().keys()
    with pytest.raises(ValueError, match="Apply the adapter to the 16-bit model"):
        peft.get_peft_model(model, config)
    assert model.state_dict().keys() == names
    assert torch.equal(logits(model), before)
    peft.get_peft_model(from_pretrained(tmp_path, "block", skip=["experts", "[qkv]_proj"]), config)


def test_l6_an_adaption_prompt_is_refused(tmp_path):
    config = peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1)
    with pytest.raises(ValueError, match="adaption_prompt may read it"):
        peft.get_peft_model(from_pretrained(checkpoint(tmp_path), "block"), config)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["v_proj"]),
        peft.AdaLoraConfig(target_modules=["v_proj"], total_step=1),
        peft.LoHaConfig(target_modules=["v_proj"]),
        peft.LoKrConfig(target_modules=["v_proj"]),
        peft.VeraConfig(target_modules=["v_proj"], r=8),
    ],
)
def test_l6_the_other_adapters_are_right_and_do_not_merge(device, tmp_path, config):
    plain = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(checkpoint(tmp_path)), config)
    before = logits(plain)
    for parameter in (each for each in plain.parameters() if each.requires_grad):
        parameter.data.normal_(0, 0.4)
    assert error(before, logits(plain)) > 2 * BOTH_IN_FP8
    plain.save_pretrained(tmp_path / "adapter")
    tuned = peft.PeftModel.from_pretrained(from_pretrained(tmp_path, "block"), tmp_path / "adapter").to(
        device
    )
    with pytest.raises(ValueError, match="merging an adapter"):
        tuned.merge_and_unload()
    assert error(logits(tuned), logits(plain)) < BOTH_IN_FP8
    assert tuned.unload()(TOKENS.to(device)).logits.isfinite().all()


@pytest.mark.parametrize(("recipe", "role"), [("rowwise", "v_proj"), ("block", "k_proj")])
def test_l8_a_layer_of_another_format_or_role_runs_by_itself(device, tmp_path, recipe, role):
    plain = AutoModelForCausalLM.from_pretrained(checkpoint(tmp_path))
    model, other = (from_pretrained(tmp_path, each).to(device) for each in ("block", recipe))
    for taker, giver in (model, other), (plain, plain):
        taker.set_submodule(f"{LAYER}.self_attn.v_proj", giver.get_submodule(f"{LAYER}.self_attn.{role}"))
    assert model.kernjit_report.fused == []
    assert error(logits(model), logits(plain)) < BOTH_IN_FP8
