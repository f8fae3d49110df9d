"""The plugin in vLLM's engine, with its scheduler, its cache manager and the model runner that GPUs use."""

import json
import sys

import pytest
import torch

import vllm_host as host  # First, since it sets up vLLM.

# isort: split
import transformers
import vllm

import kernjit
from kernjit.ops._call import spec_watchers
from models import checkpoint, rewrite
from packed_checkpoints import mxfp4_checkpoint
from support import kernels_loaded, run
from vllm_checkpoints import KINDS, write

pytestmark = pytest.mark.usefixtures("cpu")


def twin_of(folder, **keywords):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", **keywords
    ).float()


def generate(llm, prompts, tokens=4):
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=tokens, logprobs=-1, ignore_eos=True, detokenize=False
    )
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)


def distance(outputs, twin):
    """Of each step's log probabilities from the twin's, relative to their spread. Gives the median and the worst."""
    errors = []
    for output in outputs:
        prompt, (made,) = output.prompt_token_ids, output.outputs
        with torch.no_grad():
            expected = twin(torch.tensor([[*prompt, *made.token_ids]])).logits[0, len(prompt) - 1 : -1]
        for step, theirs in zip(made.logprobs, expected, strict=True):
            ours = torch.tensor([step[token].logprob for token in range(len(theirs))])
            errors.append((ours - theirs).std() / theirs.std())
    return torch.stack(errors).median(), max(errors)


def prompts_of(*lengths):
    return [torch.randint(64, [length]).tolist() for length in lengths]


@pytest.mark.parametrize(("cache", "backend"), [("auto", "inductor"), ("fp8", "eager")])
def test_chunked_prefill_and_prefix_caching(cache, backend, tmp_path):
    write(tmp_path, KINDS["fp8_block"], "qwen3", num_attention_heads=4)
    twin, prompts = twin_of(tmp_path / "twin"), prompts_of(70, 5, 1)
    with host.engine(tmp_path, kv_cache_dtype=cache, **host.compiled(backend)) as llm:
        first = generate(llm, prompts)
        loaded = kernels_loaded("cpu")
        second = generate(llm, [prompts[0][:50] + prompts[1]])
        assert kernels_loaded("cpu") == loaded
    assert second[0].num_cached_tokens == 48
    assert distance(first + second, twin)[1] < 0.15


def test_n_gram_speculation(tmp_path):
    write(tmp_path, KINDS["fp8_block"], "qwen3", vocab_size=8)  # With so few tokens, drafts are often right.
    twin, prompts = twin_of(tmp_path / "twin"), [torch.randint(8, [n]).tolist() for n in (40, 9)]
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    with host.engine(tmp_path, speculative_config=drafts, disable_log_stats=False) as llm:
        outputs = generate(llm, prompts, 12)
        counts = {each.name: getattr(each, "value", 0) for each in llm.get_metrics()}
    assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]
    assert distance(outputs, twin)[0] < 0.1


def test_windows_sinks_and_4_bit_experts(tmp_path):
    sinks = {"model.layers.0.self_attn.sinks": torch.tensor([3.0, 2, 4, 1]).bfloat16()}
    folder = rewrite(mxfp4_checkpoint(tmp_path), sinks, sliding_window=20)
    twin = twin_of(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))
    with host.engine(folder, dtype="bfloat16", attention_backend="KERNJIT", max_model_len=128) as llm:
        outputs = generate(llm, prompts_of(70, 5))
    assert distance(outputs, twin)[1] < 0.1
    twin.config.sliding_window = 128
    assert distance(outputs[:1], twin)[0] > 0.1
    twin.model.layers[0].self_attn.sinks.data[:] = -30
    assert distance(outputs[1:], twin)[0] > 0.1


def test_soft_caps(tmp_path):
    write(
        tmp_path,
        KINDS["fp8_dynamic"],
        "gemma2",
        attn_logit_softcapping=1.0,
        query_pre_attn_scalar=4,
        tie_word_embeddings=True,
    )
    twin = twin_of(tmp_path / "twin")
    with host.engine(tmp_path, **host.compiled()) as llm:
        outputs = generate(llm, prompts_of(40))
    assert distance(outputs, twin)[1] < 0.1
    for layer in twin.model.layers:
        layer.self_attn.attn_logit_softcapping = None
    assert distance(outputs, twin)[0] > 0.1


def with_random_sinks(folder):
    return rewrite(
        mxfp4_checkpoint(folder), {"model.layers.0.self_attn.sinks": 3 * torch.randn(4).bfloat16()}
    )


@pytest.mark.parametrize(
    "make", [with_random_sinks, lambda folder: checkpoint(folder, "qwen3")], ids=["4", "16"]
)
def test_a_reload_in_the_default_mode_gives_the_new_models_bits(make, tmp_path):
    def answer(llm):
        steps = generate(llm, [[5, 9, 2, 7]])[0].outputs[0].logprobs
        return [step[token].logprob for step in steps for token in sorted(step)]

    old, new = make(tmp_path / "old"), make(tmp_path / "new")
    keys = {"attention_backend": "KERNJIT", "enable_prefix_caching": False, "max_model_len": 128}
    with host.engine(new, dtype="bfloat16", **keys) as llm:
        expected = answer(llm)
    with host.engine(old, dtype="bfloat16", **keys) as llm:
        assert answer(llm) != expected
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(new)})
        assert answer(llm) == expected


def test_the_manifest_has_every_spec_that_the_engine_asks_for(tmp_path):
    write(tmp_path, KINDS["fp8_block"], intermediate_size=384, num_attention_heads=4)  # Sizes of its own.
    flags = "--kv-cache-dtype", "fp8", "--block-size", "16", "--port", "8000"
    text = run(sys.executable, "-m", "kernjit.vllm", tmp_path, *flags)
    listed = {kernjit._native.canonical(json.dumps(spec)) for spec in json.loads(text)["kernels"]}
    asked = set()
    spec_watchers.append(watch := lambda spec, _: asked.add(spec))
    kernjit.use_tuning(None)  # It forgets the calls that earlier tests have prepared.
    try:
        with host.engine(tmp_path, kv_cache_dtype="fp8", **host.compiled()) as llm:
            generate(llm, prompts_of(40, 1))
            generate(llm, prompts_of(1))
    finally:
        spec_watchers.remove(watch)
    assert {json.loads(spec)["op"] for spec in asked} == {
        "quantize",
        "gemm",
        "route",
        "moe",
        "kv_write",
        "attention",
    }
    assert any({"norm", "rope", "k_cache"} <= json.loads(spec).keys() for spec in asked)
    assert any("residual" in json.loads(spec) for spec in asked)
    assert asked <= listed


def test_the_manifest_of_a_model_whose_layers_name_their_device(tmp_path):
    sizes = {"hidden_size": 256, "num_attention_heads": 2, "num_experts": 16, "num_hidden_layers": 2}
    layers = ["linear_attention", "full_attention"]
    transformers.Qwen3NextConfig(
        architectures=["Qwen3NextForCausalLM"], dtype="bfloat16", layer_types=layers, **sizes
    ).save_pretrained(tmp_path)
    kernels = json.loads(run(sys.executable, "-m", "kernjit.vllm", tmp_path))["kernels"]
    assert {"gemm", "moe"} <= {spec["op"] for spec in kernels}
