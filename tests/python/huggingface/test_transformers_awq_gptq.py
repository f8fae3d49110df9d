"""AWQ and GPTQ checkpoints, and activation order."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from kernjit.transformers import from_pretrained, manifest
from models import ACTIVATIONS_IN_16_BITS, TOKENS, checkpoint, logits, lora_error, rewrite
from packed_checkpoints import (
    AWQ,
    GPTQ,
    awq_or_gptq_checkpoint,
    in_words,
    int4_checkpoint,
    int4_config,
)
from support import error

# Matrices of [32, 64] with their values, from the packers of AutoAWQ 0.2.7, AutoGPTQ 0.7.1 and GPTQModel 7.7.0.
PACKED_BY_TOOLS = Path(__file__).parents[1] / "stored/awq_and_gptq.safetensors"
LAYER = "model.layers.0"
Q_PROJ, DOWN_PROJ = f"{LAYER}.self_attn.q_proj", f"{LAYER}.mlp.down_proj"
REORDERED = {**GPTQ, "desc_act": True, "sym": False}
pytestmark = pytest.mark.filterwarnings("error:the checkpoint's tensors")


@pytest.mark.parametrize(
    "tool",
    [
        *("AutoAWQ", "AutoAWQ by rows", "AutoGPTQ", "AutoGPTQ by rows", "AutoGPTQ in activation order"),
        *("GPTQModel v1", "GPTQModel v2"),  # Some of their zeros are 0, which version 1 stores with a borrow.
    ],
)
def test_a_matrix_has_the_values_that_its_tool_packed(device, tmp_path, tool):
    with safe_open(PACKED_BY_TOOLS, "pt") as file:
        config = json.loads(file.metadata()[tool])
    tensors = {
        key.replace(tool, DOWN_PROJ): tensor
        for key, tensor in load_file(PACKED_BY_TOOLS).items()
        if key.startswith(f"{tool}.")
    }
    values, tensors[f"{DOWN_PROJ}.weight"] = tensors.pop(f"{DOWN_PROJ}.values"), None
    rewrite(checkpoint(tmp_path, hidden_size=32, intermediate_size=64), tensors, quantization_config=config)
    layer = from_pretrained(tmp_path).to(device).get_submodule(DOWN_PROJ)
    torch.testing.assert_close(layer(torch.eye(64, device=device)).T.cpu(), values.float(), rtol=1e-6, atol=0)


DYNAMIC = {"-:.*o_proj": {}, r"+:.*\.down_proj": {"group_size": 128, "sym": False}, ".*up_proj": {"mse": 2.4}}
IN_BLOCK = [["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], ["self_attn.o_proj"]]
MODELS = {
    "awq": (AWQ, "qwen2", None, ["qkv", "rope", "mlp"]),
    "awq experts": ({**AWQ, "modules_to_not_convert": ["self_attn"]}, "mixtral", {"self_attn": None}, None),
    "gptq": (GPTQ, "qwen2", None, ["qkv", "rope", "mlp"]),
    "gptq experts": (GPTQ, "qwen3_moe", None, ["qkv", "rope", "route"]),
    "gptq v2 experts by rows": (
        {**REORDERED, "group_size": -1, "checkpoint_format": "gptq_v2"},
        "qwen3_moe",
        None,
        ["qkv", "rope", "route"],
    ),
    "activation order": (REORDERED, "qwen2", None, None),
    "activation order in one": (
        {**GPTQ, "dynamic": {".*down_proj": {"desc_act": True}}},
        "qwen2",
        {"down_proj": {"desc_act": True}},
        ["qkv", "rope"],
    ),
    "dynamic": (
        {**GPTQ, "dynamic": DYNAMIC},
        "qwen2",
        {"o_proj": None, "down_proj": DYNAMIC[r"+:.*\.down_proj"]},
        ["qkv", "rope", "mlp"],
    ),
    "listed": ({**GPTQ, "modules_in_block_to_quantize": IN_BLOCK}, "qwen2", {"mlp": None}, ["qkv", "rope"]),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_its_twin_and_its_config_alone_lists_its_kernels(device, no_warm_up, tmp_path, name):
    config, kind, own, fusions = MODELS[name]
    plain, listed = awq_or_gptq_checkpoint(tmp_path, config, kind, own), manifest(tmp_path, max_tokens=64)
    model = from_pretrained(tmp_path, device_map=device)
    assert error(logits(model), logits(plain)) < ACTIVATIONS_IN_16_BITS
    assert model.kernjit_report.fusions.get(LAYER) == fusions
    with pytest.raises(ValueError, match="save_pretrained cannot write int4"):
        model.save_pretrained(tmp_path / "again")
    (tmp_path / "model.safetensors").rename(tmp_path / "elsewhere")
    assert manifest(tmp_path, max_tokens=64) == listed


@pytest.mark.parametrize(
    ("written", "declared"),
    [
        (REORDERED, {**REORDERED, "desc_act": False}),
        (GPTQ, {**GPTQ, "desc_act": True}),
        ({**GPTQ, "sym": False}, GPTQ),
    ],
)
def test_the_tensors_count_for_more_than_sym_and_desc_act(device, tmp_path, written, declared):
    plain = awq_or_gptq_checkpoint(tmp_path, written, "qwen2")
    with pytest.warns(UserWarning, match="tensors are not those that its config suggests"):
        model = from_pretrained(rewrite(tmp_path, quantization_config=declared)).to(device)
    assert error(logits(model), logits(plain)) < ACTIVATIONS_IN_16_BITS


def test_a_symmetric_zero_is_8_even_where_version_1_stores_8(device, tmp_path):
    plain = awq_or_gptq_checkpoint(tmp_path, {**GPTQ, "checkpoint_format": "gptq_v2"}, "qwen2")
    model = from_pretrained(rewrite(tmp_path, quantization_config=GPTQ)).to(device)
    assert error(logits(model), logits(plain)) < ACTIVATIONS_IN_16_BITS


def test_compressed_tensors_in_activation_order(device, tmp_path):
    folder, plain = int4_checkpoint(tmp_path, only="down_proj", actorder="group")
    stored, moved = load_file(folder / "model.safetensors"), torch.randperm(256)
    codes = (stored[f"{DOWN_PROJ}.weight_packed"][..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)
    tensors = {"weight_packed": in_words(codes[:, moved]), "weight_g_idx": (moved // 32).int()}
    with pytest.raises(ValueError, match=f"lacks {DOWN_PROJ}.weight_g_idx"):
        from_pretrained(folder)
    model = from_pretrained(rewrite(folder, {f"{DOWN_PROJ}.{name}": t for name, t in tensors.items()}))
    found = model.to(device).get_submodule(DOWN_PROJ)(torch.eye(256, device=device))
    values = load_file(plain / "model.safetensors")[f"{DOWN_PROJ}.weight"][:, moved]
    assert torch.equal(found.T.cpu(), values.bfloat16().float())  # The dtype of its scales and tokens.


def test_generating_gathers_the_input_of_o_proj(device, tmp_path):
    own = {"o_proj": {"desc_act": True}}
    config = {**GPTQ, "dynamic": {".*o_proj": own["o_proj"]}}
    plain = awq_or_gptq_checkpoint(tmp_path, config, "qwen2", own, head_dim=64)
    keys = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    output = from_pretrained(tmp_path).to(device).generate(TOKENS.to(device), **keys)
    assert error(output.logits[0], logits(plain)[:, -1]) < ACTIVATIONS_IN_16_BITS


def test_activation_order_follows_state_dicts_compiling_and_gradients(device, tmp_path):
    awq_or_gptq_checkpoint(tmp_path / "a", REORDERED, "qwen2")
    plain = awq_or_gptq_checkpoint(tmp_path / "b", REORDERED, "qwen2")
    model, other = (from_pretrained(tmp_path / name).to(device) for name in "ab")
    state = other.state_dict()
    with pytest.raises(ValueError, match=f"only one of {Q_PROJ}.weight and {Q_PROJ}.weight_order"):
        model.load_state_dict({key: t for key, t in state.items() if "order" not in key}, strict=False)
    model.load_state_dict(state)
    assert torch.equal(logits(torch.compile(model, fullgraph=True, backend="eager")), logits(other))
    assert lora_error(model, plain, device) < 1.5 * ACTIVATIONS_IN_16_BITS


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({**AWQ, "version": "gemv"}, 'version is "gemv"'),
        ({**AWQ, "version": None, "format": "gemv_fast"}, 'format is "gemv_fast"'),
        ({**AWQ, "backend": "llm-awq"}, 'backend is "llm-awq"'),
        ({**GPTQ, "bits": 8}, "bits is 8"),
        ({**GPTQ, "dynamic": {"+:.*mlp": {"bits": 3}}}, r"mlp.*bits is 3"),
        ({**GPTQ, "group_size": 16}, "group_size is 16"),
        ({**GPTQ, "checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"'),
        ({**GPTQ, "is_marlin_format": True}, "is_marlin_format is true"),
        ({**GPTQ, "pack_dtype": "int16"}, 'pack_dtype is "int16"'),
        ({**GPTQ, "rotation": "hadamard"}, 'rotation is "hadamard"'),
        ({**GPTQ, "group_size": 64}, r"scales as float16 \[4, 128\], where float16 \[2, 128\]"),
        (AWQ, r"qweight as int32 \[16, 128\], where int32 \[128, 16\]"),
        (int4_config(), "lacks .*weight_packed"),
        (None, "qweight as packed codes, and its config declares no format"),
    ],
)
def test_a_config_that_cannot_run_or_is_untrue(tmp_path, config, cause):
    awq_or_gptq_checkpoint(tmp_path, GPTQ)
    with pytest.raises(ValueError, match=cause):
        from_pretrained(rewrite(tmp_path, quantization_config=config))


@pytest.mark.parametrize(
    ("key", "tensor", "cause"),
    [
        (f"{Q_PROJ}.g_idx", (torch.arange(128) % 3).int(), "whose groups are not all of one size"),
        (f"{Q_PROJ}.qzeros", None, "lacks"),
        (f"{Q_PROJ}.scales", torch.full((4, 128), torch.nan).half(), "NaN"),
        (f"{Q_PROJ}.bias", torch.ones(128), "would not use"),
        (f"{Q_PROJ}.weight", torch.ones(128, 128), "would not use"),
        (f"{LAYER}.mlp.act_fn.scales", torch.ones(256), "would not use"),  # As AWQ has them for a GELU.
    ],
)
def test_a_tensor_that_would_be_misread_is_named(tmp_path, key, tensor, cause):
    awq_or_gptq_checkpoint(tmp_path, REORDERED)
    with pytest.raises(ValueError, match=cause) as refusal:
        from_pretrained(rewrite(tmp_path, {key: tensor}))
    assert key in str(refusal.value)


def test_experts_in_activation_order_and_a_recipe_are_refused(tmp_path):
    awq_or_gptq_checkpoint(tmp_path, REORDERED, "qwen3_moe")
    with pytest.raises(ValueError, match=r"mlp\.experts in int4, but it cannot run so: its g_idx"):
        from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="so it is already quantized"):
        from_pretrained(rewrite(tmp_path, quantization_config=None), "block")
