"""Fused decoder blocks give what their modules give, whatever a user has done to those."""

import copy
import functools
import importlib
import operator
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules import module as hooks
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.qwen3 import modeling_qwen3

import kernjit
from kernjit.transformers import from_pretrained, manifest
from kernjit.transformers._blocks import _FAMILIES
from models import ACTIVATIONS_IN_FP8, TOKENS, checkpoint, logits, rewrite, twin
from packed_checkpoints import int4_checkpoint
from support import E4M3, error, kernels_loaded

EXPERTS = {"num_experts": 3, "num_local_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
TYPES = {"Qwen2Moe": "qwen2_moe", "Qwen3Moe": "qwen3_moe", "Gemma3": "gemma3_text"}


def unfused_logits(model):
    norms = [module for name, module in model.named_modules() if name.endswith("layernorm")]
    called = set()
    hooks = [norm.register_forward_hook(lambda module, *_: called.add(module)) for norm in norms]
    result = logits(model)
    assert called == set(norms)
    for hook in hooks:
        hook.remove()
    return result


def modules_called(model):
    """By a profiler, since any hook would turn the fusions off."""
    called, before = set(), sys.getprofile()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_name == "forward":
            called.add(frame.f_locals.get("self"))

    sys.setprofile(note)
    try:
        logits(model)
    finally:
        sys.setprofile(before)
    return {
        name.removeprefix("model.layers.0.") for name, module in model.named_modules() if module in called
    }


def has_experts(family):
    return "Moe" in family or family == "Mixtral"


def family_model(folder, family, dtype=torch.float16, attn_implementation=None, **sizes):
    sizes.update(EXPERTS if has_experts(family) else {})
    if family == "Qwen2Moe":
        sizes["shared_expert_intermediate_size"] = 256
    folder = checkpoint(folder, TYPES.get(family, family.lower()), **sizes)
    return from_pretrained(folder, "block", dtype=dtype, attn_implementation=attn_implementation)


@pytest.mark.parametrize("family", _FAMILIES)
def test_each_family_matches_its_own_forward(device, tmp_path, family):
    # In 16 bits the two would round the norm differently, and then pick other FP8 codes.
    model = family_model(tmp_path, family, torch.float32).to(device)
    assert modules_called(model) & {"input_layernorm", "mlp"} == ({"mlp"} if family == "Qwen2Moe" else set())
    assert error(logits(model), unfused_logits(model)) < 0.02  # FP8 output passes through bfloat16.


@pytest.mark.parametrize("family", _FAMILIES)
def test_the_attention_function_gets_what_it_would_unfused(device, tmp_path, family):
    calls = []

    def record(module, q, k, v, mask, **keys):
        calls.append(((q, k, v), {key: value for key, value in keys.items() if not torch.is_tensor(value)}))
        return sdpa_attention_forward(module, q, k, v, mask, **keys)

    AttentionInterface.register("recorded", record)
    model = family_model(tmp_path, family, sliding_window=7, attn_implementation="recorded").to(device)
    assert "self_attn.q_norm" not in modules_called(model)
    unfused_logits(model)
    (found, found_keys), (expected, expected_keys) = calls
    assert found_keys == expected_keys
    assert all(error(*pair) < 0.02 for pair in zip(found, expected, strict=True))


@pytest.mark.parametrize(
    ("kind", "renormalizes"), [("mixtral", True), ("qwen3_moe", True), ("qwen3_moe", False)]
)
def test_tokens_get_the_experts_and_weights_of_the_router(device, tmp_path, kind, renormalizes):
    sizes = {
        "num_experts": 8,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "norm_topk_prob": renormalizes,
    }
    model = from_pretrained(checkpoint(tmp_path, kind, **sizes), "block", dtype=torch.float32).to(device)
    calls = []
    model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, inputs: calls.append(inputs))
    assert "mlp.gate" not in modules_called(model)
    with torch.no_grad():
        (router_logits,) = model(TOKENS.to(device), output_router_logits=True).router_logits
    assert router_logits.shape == (TOKENS.numel(), 8)
    (rows, ids, weights), (expected_rows, expected_ids, expected_weights) = calls
    assert ids.tolist() == expected_ids.tolist()
    assert max(error(rows, expected_rows), error(weights, expected_weights)) < 1e-3


def test_a_padded_batch_decodes_with_grouped_heads(device, tmp_path):
    model = family_model(tmp_path, "Qwen3", num_attention_heads=12).to(device)
    tokens, mask = TOKENS.to(device), torch.ones_like(TOKENS, device=device)
    mask[1, :15] = 0
    with torch.no_grad():
        cache = model(tokens[:, :-1], attention_mask=mask[:, :-1]).past_key_values
        found = model(tokens[:, -1:], attention_mask=mask, past_key_values=cache).logits
        assert error(found, model(tokens, attention_mask=mask).logits[:, -1:]) < 0.02


@pytest.mark.parametrize("owner", ["", "Qwen3Attention", "Qwen3DecoderLayer", "Qwen3MLP", "Qwen3RMSNorm"])
def test_patched_functions_and_classes_are_called(device, tmp_path, monkeypatch, owner):
    model, calls = family_model(tmp_path, "Qwen3").to(device), []
    holder, name = (
        (getattr(modeling_qwen3, owner), "forward") if owner else (modeling_qwen3, "apply_rotary_pos_emb")
    )
    original = getattr(holder, name)

    @functools.wraps(original)
    def patch(*arguments, **keys):
        calls.append(name)
        return original(*arguments, **keys)

    monkeypatch.setattr(holder, name, patch)
    logits(model)
    assert len(calls) == (5 if owner == "Qwen3RMSNorm" else 1)


@pytest.mark.parametrize(
    ("family", "path", "fusions"),
    [
        ("Qwen3", "rotate_half", ["qkv", "mlp"]),
        ("Qwen3", "Qwen3MLP.forward", None),
        ("Qwen3", "Qwen3Attention.forward", None),
        ("Qwen3", "Qwen3RMSNorm.__call__", None),
        ("Gemma2", "Gemma2RMSNorm._norm", None),
        ("Mixtral", "MixtralTopKRouter.forward", ["qkv", "rope"]),
    ],
)
@pytest.mark.parametrize("early", [False, True])
def test_l8_a_patch_under_a_decorator_runs_on_tensors(
    device, tmp_path, monkeypatch, family, path, fusions, early
):
    source = importlib.import_module(f"transformers.models.{family.lower()}.modeling_{family.lower()}")
    original, seen = operator.attrgetter(path)(source), []

    @torch.no_grad()  # So the code that is found is PyTorch's, under the original's name.
    @functools.wraps(original)
    def patch(*arguments, **keys):
        seen.append(type(keys["hidden_states"] if "hidden_states" in keys else arguments[-1]))
        return original(*arguments, **keys)

    model = None if early else family_model(tmp_path, family)
    monkeypatch.setattr(f"{source.__name__}.{path}", patch)
    model = (model or family_model(tmp_path, family)).to(device)
    logits(model)
    assert set(seen) == {torch.Tensor}
    assert model.kernjit_report.fusions.get("model.layers.0") == fusions
    monkeypatch.undo()
    assert len(model.kernjit_report.fusions["model.layers.0"]) == 3


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments, **keys):
        return self.inner(*arguments, **keys)


def test_l8_any_module_may_be_wrapped_or_hooked(device, tmp_path):
    model = family_model(tmp_path, "Qwen3").to(device)
    block, report, expected = model.model.layers[0], model.kernjit_report, unfused_logits(model)
    for name, module in list(block.named_modules())[1:]:
        block.set_submodule(name, Wrapper(module))
        assert torch.equal(logits(model.to(device)), expected), name
        block.set_submodule(name, module)
        for register in module.register_forward_hook, module.register_forward_pre_hook:
            with register(lambda *_: None):
                assert report.fused == [], name
    for register in hooks.register_module_forward_hook, hooks.register_module_forward_pre_hook:
        with register(lambda *_: None):
            assert torch.equal(logits(model), expected)
    assert report.fusions == {"model.layers.0": ["qkv", "rope", "mlp"]}


def test_l8_a_replaced_sdpa_also_gets_single_tokens(device, tmp_path, monkeypatch):
    model, lengths = family_model(tmp_path, "Qwen3").to(device), []

    def attend(module, q, *others, **keys):
        lengths.append(q.shape[2])
        return sdpa_attention_forward(module, q, *others, **keys)

    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", attend)
    mask = torch.ones_like(TOKENS, device=device)
    mask[1, :5] = 0
    model.generate(TOKENS.to(device), attention_mask=mask, min_new_tokens=2, max_new_tokens=2)
    assert lengths == [20, 1]


def test_asking_for_outputs_leaves_a_block_fused(device, tmp_path):
    model = family_model(tmp_path, "Qwen3", attn_implementation="eager").to(device)
    with torch.no_grad():
        (weights,) = model(TOKENS.to(device), output_attentions=True).attentions
    assert weights.shape == (2, 4, 20, 20)
    assert model.kernjit_report.fused == ["model.layers.0"]


@pytest.mark.parametrize("bits", [8, 4])
def test_l9_the_manifest_covers_a_model_with_an_adapter(device, no_warm_up, tmp_path, bits):
    sizes = {"intermediate_size": 640, "num_attention_heads": 16}  # No other test has loaded these kernels.
    source = (
        (checkpoint(tmp_path, **sizes), "block") if bits == 8 else int4_checkpoint(tmp_path, sizes=sizes)[:1]
    )
    kernjit.warmup(manifest(*source, max_tokens=64), device)
    before = kernels_loaded(device)
    model = from_pretrained(*source).to(device)
    assert "qkv in 1, rope in 1, mlp in 1" in str(model.kernjit_report)
    logits(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])))
    assert "fused blocks: 0" in str(model.kernjit_report)
    assert kernels_loaded(device) == before


@pytest.mark.parametrize("family", ["Gemma3", "Mixtral"])
def test_a_compiled_block_is_fused_until_it_is_patched(device, tmp_path, monkeypatch, family):
    model = family_model(tmp_path, family).to(device)
    fused, unfused = logits(model), unfused_logits(model)
    assert not torch.equal(fused, unfused)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    assert torch.equal(logits(model), fused)
    norm = type(model.model.norm)
    monkeypatch.setattr(norm, "forward", lambda self, x, forward=norm.forward: forward(self, x))
    assert torch.equal(logits(model), unfused)


def test_norms_that_differ_and_angles_that_train(device, tmp_path):
    model = family_model(tmp_path, "Qwen3").to(device)
    scale = torch.ones((), device=device, requires_grad=True)
    with model.model.rotary_emb.register_forward_hook(lambda _, __, angles: [scale * x for x in angles]):
        model(TOKENS.to(device)).logits.mean().backward()
    assert scale.grad != 0
    model.model.layers[0].self_attn.q_norm.variance_epsilon = 10
    assert "self_attn.q_norm" in modules_called(model)


def test_seams_inside_a_block_of_scales_are_fused(device, tmp_path):
    folder = checkpoint(tmp_path, num_key_value_heads=2, intermediate_size=96)
    model = from_pretrained(folder, "block").to(device)
    assert not modules_called(model) & {"input_layernorm", "mlp"}
    assert model.kernjit_report.fusions == {"model.layers.0": ["qkv", "rope", "mlp"]}
    assert error(logits(model), logits(twin(folder, model))) < ACTIVATIONS_IN_FP8


def test_l6_layers_with_one_input_use_their_largest_static_scale(device, tmp_path):
    tensors = {}
    for name, weight in load_file(checkpoint(tmp_path) / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            scale = tensors[f"{name}_scale"] = weight.float().abs().max() / 448
            tensors[name] = (weight.float() / scale).to(E4M3)
            tensors[name.replace("weight", "input_scale")] = torch.tensor(0.04)
    config = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
    model = from_pretrained(rewrite(tmp_path, tensors, quantization_config=config)).to(device)
    before, block = logits(model), model.model.layers[0]
    for layer in block.self_attn.q_proj, block.self_attn.v_proj, block.mlp.gate_proj:
        layer.static_scale.fill_(1e-4)
    assert torch.equal(logits(model), before)
    block.mlp.up_proj.static_scale.fill_(1e-4)
    assert error(logits(model), before) > ACTIVATIONS_IN_FP8


def assign_data(model, state):
    for name, parameter in model.named_parameters():
        parameter.data = state[name].clone()
    return model


def load(model, state, **keys):
    model.load_state_dict({name: tensor.clone() for name, tensor in state.items()}, **keys)
    return model


CHANGES = {
    "in place": load,
    "data": assign_data,
    "copy": lambda model, state: load(copy.deepcopy(model), state),
    "assign": lambda model, state: load(model, state, assign=True),
}


@pytest.mark.parametrize(
    ("change", "recipe"), [*((name, "block") for name in CHANGES), ("in place", "tensor")]
)
def test_new_weights_are_used(device, tmp_path, change, recipe):
    model, other = (from_pretrained(checkpoint(tmp_path / n, "qwen2"), recipe).to(device) for n in "ab")
    assert error(logits(model), logits(other)) > 1
    changed = CHANGES[change](model, other.state_dict())
    assert torch.equal(logits(changed), logits(other))


def test_l7_a_compiled_model_follows_swapped_data_and_frees_the_old(device, tmp_path):
    model, other = (from_pretrained(checkpoint(tmp_path / n), "block").to(device) for n in "ab")
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    logits(model)
    old = StorageWeakRef(model.model.layers[0].self_attn.k_proj.weight.untyped_storage())
    assert torch.equal(logits(assign_data(model, other.state_dict())), logits(other))
    assert old.expired()


def test_kept_results_are_not_overwritten(device, tmp_path):
    model = from_pretrained(checkpoint(tmp_path, num_hidden_layers=2), "block").to(device)
    kept = []

    def keep(module, inputs, output):
        tensor = output[0] if isinstance(output, tuple) else output
        kept.append((tensor, tensor.clone()))

    first = model.model.layers[0]
    for module in model.model.embed_tokens, first:
        module.register_forward_hook(keep)
    assert "mlp" not in modules_called(model)
    first.self_attn.register_forward_hook(keep)
    assert "mlp" in modules_called(model)
    assert len(kept) == 5
    assert all(torch.equal(*pair) for pair in kept)


def test_autocast_over_a_float32_model(device, tmp_path):
    folder = checkpoint(tmp_path)
    model = from_pretrained(folder, "block", dtype=torch.float32).to(device)
    with torch.autocast(device, torch.bfloat16):
        found = logits(model)
    assert error(found, logits(twin(folder, model))) < ACTIVATIONS_IN_FP8


def test_gradients_that_enter_through_the_cache(device, tmp_path):
    folder = checkpoint(tmp_path, "gemma2")
    model = from_pretrained(folder, "block")

    def gradient(base):
        torch.manual_seed(1)
        config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
        tuned = peft.get_peft_model(base, config).to(device)
        tuned(TOKENS.to(device), labels=TOKENS.to(device)).loss.backward()
        return tuned.prompt_encoder.default.embedding.weight.grad

    expected = gradient(twin(folder, model))
    assert error(gradient(model), expected) < 1.5 * ACTIVATIONS_IN_FP8


@pytest.mark.parametrize(("kind", "recipe"), [("qwen2", "rowwise"), ("mixtral", "block")])
def test_lora_gets_the_gradients_of_the_16_bit_twin(device, tmp_path, kind, recipe):
    folder = checkpoint(tmp_path, kind)
    model = from_pretrained(folder, recipe)
    assert isinstance(model, type(AutoModelForCausalLM.from_pretrained(folder)))

    def gradients(base):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        tuned = peft.get_peft_model(base, config).to(device)
        tuned(TOKENS.to(device), labels=TOKENS.to(device)).loss.backward()
        return tuned, torch.cat([p.grad.flatten() for p in tuned.parameters() if p.requires_grad])

    plain, expected = gradients(twin(folder, model))
    tuned, found = gradients(model)
    assert error(found, expected) < 1.5 * ACTIVATIONS_IN_FP8  # They pass the layers twice.
    assert error(logits(tuned), logits(plain)) < ACTIVATIONS_IN_FP8
    with tuned.disable_adapter():
        assert error(logits(tuned), logits(plain)) > 2 * ACTIVATIONS_IN_FP8
