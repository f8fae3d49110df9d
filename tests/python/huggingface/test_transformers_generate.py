"""`generate` over a paged cache gives what Transformers' own cache does, or else uses that."""

import contextlib
import copy
import functools
import gc
import json
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import tokenizers
import torch
from transformers import AutoModelForCausalLM, DynamicCache, MaxLengthCriteria, PreTrainedTokenizerFast
from transformers.models.qwen3 import modeling_qwen3

import graphs
import kernjit
from kernjit.transformers import KernjitConfig, _generation, _graphs, _paged, from_pretrained, manifest
from kernjit.transformers._attention import _FAMILIES
from models import TOKENS, checkpoint, rewrite
from support import E4M3, error, kernels_loaded

SIZES = {"head_dim": 64, "num_key_value_heads": 2, "num_hidden_layers": 2}
TYPES = {"Qwen2Moe": "qwen2_moe", "Qwen3Moe": "qwen3_moe", "Gemma3": "gemma3_text"}
MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
CHANGES = {
    **{family: MIXED for family in ("Gemma2", "Gemma3", "Ministral")},
    **{family: {"sliding_window": 7} for family in ("Mistral", "Mixtral")},
    "Qwen2": {**MIXED, "use_sliding_window": True},
    "SmolLM3": {"no_rope_layers": [0, 1]},
    "Qwen2Moe": {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 128},
}
# Two attention kernels round differently, and each later FP8 layer then picks other codes here and there.
# Transformers' `eager` and `sdpa` differ by 0.007 if only Q, K and V are in FP8, and else by 0.07.
ROUNDING, ALL_IN_FP8, FP8_CACHE = 0.02, 0.15, 0.12
IN_16_BITS = ("o_proj", "mlp")


@pytest.fixture
def seen(device, monkeypatch):
    """Counts caches and graphs. On the CPU, a recording stands for a graph."""
    seen = SimpleNamespace(caches=[], captures=0, replays=0)
    record, new_cache = _graphs._record if device == "cuda" else graphs.record, _generation.Paging.new_cache

    def counted(*arguments):
        replay = record(*arguments)
        seen.captures += 1

        def count():
            seen.replays += 1
            return replay()

        return count

    def noted(*arguments):
        cache = new_cache(*arguments)
        seen.caches += [] if cache.lengths.is_meta else [cache]
        return cache

    monkeypatch.setattr(_graphs, "_record", counted)
    monkeypatch.setattr(_generation.Paging, "new_cache", noted)
    return seen


def load(folder, device, kind="qwen3", sizes=(), recipe="block", skip=IN_16_BITS, **keys):
    folder = checkpoint(folder, kind, **{**SIZES, **dict(sizes)})
    return from_pretrained(folder, recipe, skip=skip, dtype=torch.float16, **keys).to(device)


@pytest.fixture
def model(device, tmp_path):
    return load(tmp_path, device)


def batch(model):
    mask = torch.ones_like(TOKENS)
    mask[1, :15] = 0
    return {"input_ids": TOKENS.to(model.device), "attention_mask": mask.to(model.device)}


def own_cache(model):
    return {"past_key_values": DynamicCache(config=model.config)}


def force(tokens, scores):
    """So that two runs read the same text, whatever their rounding."""
    chosen = (tokens[:, -1:] * 7 + tokens.shape[1]) % 90 + 3
    return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0)


def generate(model, steps=6, processors=(), **keys):
    keys = {**batch(model), "max_new_tokens": steps, "logits_processor": [*processors, force], **keys}
    return model.generate(return_dict_in_generate=True, output_logits=True, **keys)


def worst_error(found, expected):
    """Of any one token's logits."""
    rows = (torch.cat(each.logits) for each in (found, expected))
    return max(error(*pair) for pair in zip(*rows, strict=True))


def same_logits(found, expected):
    return torch.equal(torch.stack(found.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("family", _FAMILIES)
def test_each_family_matches_its_own_cache(device, tmp_path, seen, family):
    model = load(tmp_path, device, TYPES.get(family, family.lower()), CHANGES.get(family, {}))
    assert "generate uses a paged float16 cache" in str(model.kernjit_report)
    assert worst_error(generate(model), generate(model, **own_cache(model))) < ROUNDING
    assert len(seen.caches) == 1


@pytest.mark.parametrize(
    ("family", "recipe"),
    [*((family, "block") for family in _FAMILIES), ("Llama", "rowwise"), ("Llama", "tensor")],
)
def test_a_graph_gives_the_bits_of_the_steps_that_it_stands_for(device, tmp_path, seen, family, recipe):
    model = load(tmp_path, device, TYPES.get(family, family.lower()), CHANGES.get(family, {}), recipe, None)
    found = generate(model)
    assert same_logits(found, generate(model, disable_compile=True))
    assert (seen.captures, seen.replays) == (1, 4)
    assert worst_error(found, generate(model, **own_cache(model))) < ALL_IN_FP8


def test_a_soft_cap_counts_where_the_attention_function_has_it(device, tmp_path, seen):
    sizes = {**MIXED, "attn_logit_softcapping": 0.1}
    model, results = load(tmp_path, device, "gemma2", sizes), []
    for kind in "eager", "sdpa":
        model.set_attn_implementation(kind)
        results.append(generate(model))
        assert worst_error(results[-1], generate(model, **own_cache(model))) < ROUNDING
    assert seen.captures == 2
    assert worst_error(*results) > 3 * ROUNDING


@pytest.mark.parametrize("kv_cache", [None, "fp8"])
def test_the_cache_grows_and_a_window_reuses_its_pages(device, tmp_path, seen, monkeypatch, kv_cache):
    model = load(tmp_path, device, "ministral", MIXED, kv_cache=kv_cache)
    roomy = generate(model, 50, disable_compile=True)
    assert worst_error(roomy, generate(model, 50, **own_cache(model))) < (FP8_CACHE if kv_cache else ROUNDING)
    monkeypatch.setattr(_generation, "_LEAST_SPARE", 1)
    pages = []

    def note(tokens, scores):
        pages.append(tuple(len(layer.tensors["k_cache"]) // 2 for layer in seen.caches[-1].layers))
        return scores

    def has_70(tokens, _):
        return torch.full([2], tokens.shape[1] == 70, device=device)

    assert same_logits(generate(model, 10**9, [note], stopping_criteria=[has_70]), roomy)
    assert list(dict.fromkeys(pages)) == [(2, 2), (2, 3), (2, 4), (2, 6)]
    assert seen.captures == 4


def test_a_criterion_may_outrun_the_configs_length(model, seen):
    found = generate(model, 2, stopping_criteria=[MaxLengthCriteria(36)])
    assert same_logits(found, generate(model, 16))


def test_sampling_stopping_and_streaming(model, seen):
    streamed = []
    streamer = SimpleNamespace(put=streamed.append, end=lambda: streamed.append(None))
    keys = {**batch(model), "max_new_tokens": 8, "do_sample": True, "num_return_sequences": 2}

    def sample(**more):
        torch.manual_seed(1)
        return model.generate(**keys, repetition_penalty=1.2, **more)

    free = sample(eos_token_id=95, suppress_tokens=[95], disable_compile=True)[:, 20:].tolist()
    stop = free[0][3]
    ends = [row.index(stop) + 1 if stop in row else 8 for row in free]
    found = sample(eos_token_id=stop, suppress_tokens=[95], streamer=streamer)[:, 20:]
    assert found.tolist() == [
        row[:end] + [0] * (max(ends) - end) for row, end in zip(free, ends, strict=True)
    ]
    assert torch.equal(torch.stack(streamed[1:-1], 1), found.cpu())
    assert seen.replays == max(ends) - 2


def test_stop_strings_keep_the_paged_cache(model, seen):
    words = tokenizers.Tokenizer(tokenizers.models.BPE({chr(33 + i): i for i in range(94)}, []))
    words.decoder = tokenizers.decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    keys = {"input_ids": TOKENS[:1].to(model.device), "attention_mask": None}
    whole = generate(model, **keys).sequences
    found = generate(model, **keys, stop_strings=tokenizer.decode(whole[0, 22:24]), tokenizer=tokenizer)
    assert torch.equal(found.sequences, whole[:, :24])
    assert seen.captures == 2


@pytest.mark.parametrize("kv_cache", [None, "fp8"])
def test_the_returned_cache_is_transformers_own_and_can_be_passed_back(device, tmp_path, seen, kv_cache):
    model = load(tmp_path, device, "ministral", MIXED, kv_cache=kv_cache)
    found, expected = generate(model, 20), generate(model, 20, **own_cache(model))
    assert len(seen.caches) == 1
    assert type(found.past_key_values) is DynamicCache
    mask, bound = (
        torch.nn.functional.pad(batch(model)["attention_mask"], (0, 20), value=1),
        FP8_CACHE if kv_cache else ROUNDING,
    )
    for ours, theirs in zip(found.past_key_values.layers, expected.past_key_values.layers, strict=True):
        assert ours.get_seq_length() == theirs.get_seq_length() == 39
        live = mask[:, None, 39 - theirs.keys.shape[2] : 39, None]
        assert max(error(ours.keys, theirs.keys * live), error(ours.values, theirs.values * live)) < bound
    more = [
        generate(model, input_ids=each.sequences, attention_mask=mask, past_key_values=each.past_key_values)
        for each in (found, expected)
    ]
    assert worst_error(*more) < bound


def test_prompts_of_one_token_own_positions_and_inference_mode(model, seen):
    single = {"input_ids": TOKENS[:1, :1].to(model.device), "attention_mask": None}
    spread = {"position_ids": 3 * torch.arange(20, device=model.device)[None]}
    for keys in single, spread:
        with torch.inference_mode():
            assert (
                worst_error(generate(model, **keys), generate(model, **keys, **own_cache(model))) < ROUNDING
            )
    assert seen.captures == 2


def with_holes(model):
    mask = batch(model)["attention_mask"]
    mask[0, 5:9] = 0
    return {"attention_mask": mask}


OTHER_CALLS = {
    "beams": lambda _: {"num_beams": 2},
    "holes": with_holes,
    "right padding": lambda model: {"attention_mask": batch(model)["attention_mask"].flip(1)},
    "static": lambda _: {"cache_implementation": "static", "disable_compile": True},
    "no cache": lambda _: {"use_cache": False},
    "chunks": lambda _: {"prefill_chunk_size": 8},
    "states": lambda _: {"output_hidden_states": True},
    "attentions": lambda _: {"output_attentions": True},
    "embeddings": lambda model: {"inputs_embeds": model.model.embed_tokens(TOKENS.to(model.device))},
    "assisted": lambda model: {
        "assistant_model": copy.deepcopy(model),
        **{name: value[:1] for name, value in batch(model).items()},
    },
}


def test_other_calls_take_transformers_own_path(model, seen):
    plain = copy.deepcopy(model)
    plain.__class__ = modeling_qwen3.Qwen3ForCausalLM
    for name, keys in OTHER_CALLS.items():
        assert same_logits(generate(model, 3, **keys(model)), generate(plain, 3, **keys(plain))), name
        assert not seen.caches, name
    generate(model)  # The hooks that Transformers has left behind do not count.
    assert seen.captures == 1


def test_l8_a_hook_on_any_module_sees_every_step(model, seen):
    for name, module in model.named_modules():
        if ".1." in name or name in ("model.layers", "kernjit_kernels"):
            continue
        calls = []
        with module.register_forward_hook(lambda *_, calls=calls: calls.append(None)):
            assert name == "" or f"since {name} is hooked" in str(model.kernjit_report)
            generate(model, 4)
        assert len(calls) == 4, name
    assert not seen.caches


@pytest.mark.parametrize(
    "path",
    [
        *(f"Qwen3{kind}.forward" for kind in ("ForCausalLM", "Model", "RotaryEmbedding", "DecoderLayer")),
        *("Qwen3ForCausalLM.prepare_inputs_for_generation", "create_causal_mask", "apply_rotary_pos_emb"),
    ],
)
def test_l8_a_patch_runs_in_every_step(model, seen, monkeypatch, path):
    original, calls = functools.reduce(getattr, path.split("."), modeling_qwen3), []

    @torch.no_grad()
    @functools.wraps(original)
    def patch(*arguments, **keys):
        calls.append(None)
        return original(*arguments, **keys)

    monkeypatch.setattr(f"{modeling_qwen3.__name__}.{path}", patch)
    generate(model, 4)
    assert len(calls) in (4, 8)
    assert not seen.caches


def test_l8_modules_may_be_removed_or_reordered(device, tmp_path, seen):
    model = load(tmp_path, device, "ministral", MIXED)
    layers = model.model.layers
    model.model.layers = layers[::-1]
    assert not model.kernjit_report.paged
    model.model.layers = layers
    assert model.kernjit_report.paged
    layers[0].input_layernorm = torch.nn.Identity()
    assert same_logits(generate(model), generate(model, **own_cache(model)))
    assert not seen.caches


def test_an_adapter_counts(model, seen):
    before = generate(model, **own_cache(model))
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    assert worst_error(generate(tuned.eval()), before) > 3 * ROUNDING
    assert not seen.caches
    assert worst_error(generate(tuned.unload()), before) < ROUNDING
    assert seen.captures == 1


def swap_weight(model):
    model.lm_head.weight.data = -model.lm_head.weight.data


def add_hook(model):
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, y: -y)


def set_attribute(model):
    model.model.layers[1].self_attn.scaling /= 100  # A larger one would also magnify the rounding.


@pytest.mark.parametrize("change", [swap_weight, add_hook, set_attribute])
@pytest.mark.parametrize("length", [20, 23])
def test_l7_a_change_between_two_steps_reaches_the_second(model, seen, change, length):
    def run(model, **keys):
        def meddle(tokens, scores):
            if tokens.shape[1] == length:
                change(model)
            return scores

        return generate(model, 8, [meddle], **keys)

    before = generate(model, 8, **own_cache(model))
    found, expected = run(copy.deepcopy(model)), run(model, **own_cache(model))
    assert len(seen.caches) == 1
    assert worst_error(found, expected) < ROUNDING < worst_error(found, before) / 3


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (
            "llama",
            {"max_position_embeddings": 22, "rope_parameters": {"rope_type": "dynamic", "factor": 8.0}},
        ),
        ("mixtral", {}),
    ],
)
def test_what_reads_on_the_host_is_not_captured(device, tmp_path, seen, kind, sizes):
    model = load(tmp_path, device, kind, sizes)
    assert worst_error(generate(copy.deepcopy(model)), generate(model, **own_cache(model))) < ROUNDING
    assert (len(seen.caches), seen.captures) == (1, 0)


def test_the_recording_notices_what_a_graph_would_get_wrong():
    x, counter = torch.zeros(2), iter(range(9))
    replay = graphs.record(lambda: x.add_(1) + next(counter), None)
    assert [replay().tolist() for _ in range(2)] == [[1, 1], [2, 2]]
    for step in x.sum().item, x.nonzero, lambda: x[x > 0], lambda: torch.tensor([1]), x.normal_:
        with pytest.raises(AssertionError, match="capture would fail"):
            graphs.record(step, None)


def test_a_failed_capture_leaves_the_result_and_sampling_as_they_were(device, model, seen, monkeypatch):
    expected, attend, calls = generate(model), _paged.attention, iter(range(99))

    def fail_once(*arguments, **keys):
        if next(calls) == 5:  # The second layer of the third pass.
            with contextlib.suppress(RuntimeError):
                torch.get_device_module(device).synchronize()  # It invalidates a real capture.
            raise RuntimeError("no luck")
        return attend(*arguments, **keys)

    monkeypatch.setattr(_paged, "attention", fail_once)
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        assert same_logits(generate(model, do_sample=True), expected)
    assert same_logits(generate(model), expected)
    assert seen.captures == 2


def test_captures_share_a_pool_until_one_fails_and_spare_the_generator(cpu, monkeypatch):
    cuda, device = mock.MagicMock(), torch.device("cuda", 0)
    made, generator = [mock.Mock() for _ in range(4)], cuda.default_generators[0]
    cuda.CUDAGraph.side_effect, cuda.graph_pool_handle.side_effect = made, ["first", "second"]
    made[0].pool.return_value, made[2].capture_end.side_effect = "first", RuntimeError("invalidated")
    monkeypatch.setattr(_graphs, "torch", SimpleNamespace(cuda=cuda, _C=cuda))
    monkeypatch.setattr(_graphs, "_first", {})
    for graph in made:
        with (
            _graphs.generation(),
            pytest.raises(RuntimeError) if graph is made[2] else contextlib.nullcontext(),
        ):
            assert _graphs.captured(lambda: "logits", device)() == "logits"
        states = [call.args[0] for call in generator.graphsafe_set_state.call_args_list[-2:]]
        assert states == [generator.clone_state(), generator.graphsafe_get_state()]
    assert [graph.capture_begin.call_args.args[0] for graph in made] == ["first", "first", "first", "second"]
    assert [graph.replay.call_count for graph in made] == [1, 1, 0, 1]
    cuda._cuda_endAllocateToPool.assert_called_once_with(0, "first")


def test_only_a_generation_that_runs_alone_captures(model, seen):
    expected, inner = generate(model, 8), []

    def in_a_thread(tokens, scores):
        if tokens.shape[1] == 23:
            thread = threading.Thread(target=lambda: inner.append(generate(model, 8, do_sample=True)))
            thread.start()
            thread.join()
        return scores

    assert same_logits(generate(model, 8, [in_a_thread]), expected)
    assert same_logits(*inner, expected)
    assert (len(seen.caches), seen.captures) == (3, 2)


def test_nothing_outlasts_the_call_or_the_model(device, tmp_path, seen):
    model = load(tmp_path, device)
    gc.collect()
    gc.disable()
    try:
        model.generate(**batch(model), max_new_tokens=4)
        cache, whole = weakref.ref(seen.caches.pop()), weakref.ref(model)
        assert cache() is None
        del model
        assert whole() is None
    finally:
        gc.enable()


def test_further_calls_reserve_no_more_memory(gpu, model):
    reserved = []
    for _ in range(6):
        generate(model)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[2] == reserved[-1]


def with_scales(folder, scales):
    tensors = {f"model.layers.{i}.self_attn.{name}": each for i in range(2) for name, each in scales.items()}
    return rewrite(
        checkpoint(folder, "qwen3", **SIZES), {**tensors, "mtp.layers.0.self_attn.k_scale": torch.tensor(9.0)}
    )


HEADS = torch.tensor([0.03, 0.05]).view(2, 1, 1)


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        ({"k_scale": torch.tensor(0.03), "v_scale": torch.tensor([0.05])}, ([0.03], [0.05])),
        ({"k_proj.k_scale": HEADS, "v_proj.v_scale": 2 * HEADS}, ([0.03, 0.05], [0.06, 0.1])),
        ({"kv_scale": torch.tensor(0.04)}, ([0.04], [0.04])),
        ({"attn.k_scale": torch.tensor(0.04)}, ([0.04], None)),
    ],
)
def test_an_fp8_cache_has_the_checkpoints_scales(device, tmp_path, seen, scales, expected):
    model = from_pretrained(with_scales(tmp_path, scales), "block", skip=IN_16_BITS, kv_cache="fp8")
    model.to(device, torch.float16)
    assert "a paged FP8 cache under the checkpoint's scales" in str(model.kernjit_report)
    assert worst_error(generate(model), generate(model, **own_cache(model))) < FP8_CACHE
    model.generate(**batch(model), max_new_tokens=1)
    tensors = seen.caches[-1].layers[0].tensors
    assert tensors["k_cache"].dtype == tensors["v_cache"].dtype == E4M3
    for found, values in zip((tensors["k_scale"], tensors["v_scale"]), expected, strict=True):
        assert found.tolist() == pytest.approx(values) if values else found.shape == (4, 16, 2)


def test_scales_count_only_for_the_cache_that_the_config_declares(tmp_path):
    from_pretrained(checkpoint(tmp_path / "plain", "qwen3", **SIZES), "block").save_pretrained(tmp_path)
    declared = json.loads((tmp_path / "config.json").read_text())["quantization_config"]

    def kinds(**scheme):
        config = json.loads((tmp_path / "config.json").read_text())
        config["quantization_config"] = {**declared, "kv_cache_scheme": {"num_bits": 8, **scheme}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        specs = manifest(tmp_path, kv_cache="fp8")["kernels"]
        return {spec.get("k_scale", {}).get("per", "tensor") for spec in specs if spec["op"] == "attention"}

    rewrite(tmp_path, {f"model.layers.{i}.self_attn.kv_scale": torch.tensor(0.04) for i in range(2)})
    assert (kinds(type="float"), kinds(type="int")) == ({"tensor"}, {"token_head"})
    (tmp_path / "model.safetensors").unlink()
    assert (kinds(type="float"), kinds(type="float", strategy="attn_head")) == ({"tensor"}, {"head"})


def test_refusals(tmp_path):
    for scale, cause in (
        (torch.tensor(0.0), "not a finite number above 0"),
        (torch.ones(3), "each of 2 heads"),
    ):
        with pytest.raises(ValueError, match=f"model.layers.0.self_attn.k_scale.*{cause}"):
            from_pretrained(with_scales(tmp_path, {"k_scale": scale}), "block", kv_cache="fp8")
    with pytest.raises(ValueError, match="kv_cache is 'int8'"):
        from_pretrained(tmp_path, "block", kv_cache="int8")
    with pytest.raises(ValueError, match="needs a paged cache, and the model is in float32"):
        from_pretrained(checkpoint(tmp_path), "block", kv_cache="fp8", dtype=torch.float32)
    config = KernjitConfig("block", kv_cache="fp8")
    with pytest.raises(ValueError, match="needs a paged cache, and the model is no causal"):
        AutoModelForCausalLM.from_pretrained(checkpoint(tmp_path, "phi3"), quantization_config=config)


@pytest.mark.parametrize(("kv_cache", "heads"), [(None, 1), ("fp8", 4)])
def test_l9_the_manifest_covers_any_batch(device, no_warm_up, tmp_path, seen, kv_cache, heads):
    sizes = {**SIZES, **MIXED, "num_key_value_heads": heads, "num_attention_heads": 8}  # New kernels.
    folder = checkpoint(tmp_path, "gemma3_text", **sizes)
    kernjit.warmup(manifest(folder, "block", 32, kv_cache=kv_cache), device)
    before = kernels_loaded(device)
    model = from_pretrained(folder, "block", kv_cache=kv_cache).to(device)
    generate(model, 4)
    generate(model, 4, input_ids=TOKENS[:1, :1].to(device), attention_mask=None)
    assert seen.captures == 2
    assert kernels_loaded(device) == before
