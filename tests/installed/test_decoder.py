"""examples/decoder.cpp against Transformers."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

PROMPTS = [
    "The capital of France is",
    "To bake a loaf of bread, you first",
    "def fibonacci(n):\n",
    "Once upon a time, in a village by the sea,",
    "The main difference between a virus and a bacterium is that",
    "In 1969, the first",
    "Dear Sir or Madam,\n\nI am writing to",
    "A floating-point number has a sign, an exponent and a fraction. The exponent sets the range, and",
    "The Amazon rainforest is",
    "Photosynthesis is the process by which",
    "To change a flat tyre,",
    "SELECT name FROM users",
    "She opened the door and",
    "The Roman Empire fell because",
    "A prime number is",
    "Good morning, everyone. Today we",
    "The best way to learn a language is",
    "Water boils at",
    "import numpy as np\n",
    "The stock market rose on Monday after",
    "Cats are",
    "In the game of chess, the queen",
    "Beethoven was a",
    "The weather tomorrow will be",
    "Climate change affects",
    "An operating system manages",
    "My grandmother always said",
    "The human heart has",
    "Football is played by",
    "Here is a recipe for tomato soup:",
    "The moon orbits",
    "When you write an essay,",
]


@pytest.fixture
def target(request):
    return request.config.getoption("--target")


@pytest.fixture
def generate(run, examples, target):
    def generate(folder, prompts, count, **keys):
        text = "".join(" ".join(map(str, prompt)) + "\n" for prompt in prompts)
        out = run(examples / "example_decoder", target, folder, str(count), stdin=text, **keys)
        return out if keys.get("fails") else [list(map(int, line.split())) for line in out.splitlines()]

    return generate


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A random Llama in several files, with a head of its own and heads that do not divide its width."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2, "vocab_size": 50}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.1, eos_token_id=None)
    folder = tmp_path_factory.mktemp("tiny")
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder, max_shard_size="100KB")
    return folder


def with_config(folder, copy, **keys):
    config = shutil.copytree(folder, copy, dirs_exist_ok=True) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | keys))
    return copy


@torch.no_grad()
def agreement(folder, prompts, replies):
    """The share of the replies' tokens that the bf16 model picks too, given the same tokens before them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    same = [
        model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0].argmax(-1)
        == torch.tensor(reply)
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    return torch.cat(same).float().mean().item()


def test_picks_the_tokens_of_bf16(generate, request):
    # The quick sample's share has a standard error of 2 points, so its bound is lower.
    count, tokens, bound = (32, 32, 0.9) if request.config.getoption("--full") else (8, 24, 0.85)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = snapshot_download(name, allow_patterns=["config.json", "*.safetensors"])
    prompts = transformers.AutoTokenizer.from_pretrained(name)(PROMPTS[:count]).input_ids
    replies = generate(folder, prompts, tokens)
    share = agreement(folder, prompts, replies)
    print(f"{share:.1%} of {sum(map(len, replies))} tokens agree")
    assert share >= bound


def test_prompts_that_take_several_steps(generate, tiny):
    prompts = [torch.randint(50, (length,)).tolist() for length in (300, 250, 1, 16)]
    replies = generate(tiny, prompts, 20)
    assert list(map(len, replies)) == [20] * 4
    assert agreement(tiny, prompts, replies) > 0.75  # Its logits lie close together. Chance gives 0.02.


def test_a_stop_token_ends_only_its_sequence(generate, tiny, tmp_path):
    prompts = [[1, 2, 3], [4, 5]]
    first, second = generate(tiny, prompts, 8)
    stop = next(token for token in first[:-1] if token not in second)
    stopping = with_config(tiny, tmp_path, eos_token_id=[stop])
    assert generate(stopping, prompts, 8) == [first[: first.index(stop) + 1], second]


def test_runs_from_a_bundle_with_no_compiler(run, prefix, generate, tiny, target):
    kernjit, prompts = prefix / "bin/kernjit", [[7] * 40, [8]]
    expected = generate(tiny, prompts, 3)
    generate(tiny, [[1]], 0, KERNJIT_RECORD="decoder.json")
    run(kernjit, "precompile", "decoder.json", "--target", target)
    run(kernjit, "cache", "export", "decoder.kjb")
    serving = {"KERNJIT_CACHE_DIR": "imported", "KERNJIT_NO_COMPILE": "1"}
    assert "KERNJIT_NO_COMPILE" in generate(tiny, prompts, 3, fails=True, **serving)
    run(kernjit, "cache", "import", "decoder.kjb", **serving)
    assert generate(tiny, prompts, 3, **serving) == expected


def test_refuses_bad_input(generate, tiny, tmp_path):
    for prompts, count, message in [
        ([[50]], 1, "token is 50"),
        ([["1x"]], 1, "token is 1x"),
        ([[1], []], 1, "token is missing"),
        ([[1]], -1, "NEW_TOKENS is -1"),
        ([[1] * 2000], 49, "max_position_embeddings"),
    ]:
        assert message in generate(tiny, prompts, count, fails=True)
    assert "no config.json" in generate(tmp_path, [[1]], 1, fails=True)
    for keys, message in [
        ({"model_type": "qwen3"}, 'model_type is "qwen3"'),
        ({"rope_parameters": {"rope_type": "llama3"}}, 'rope_type is "llama3"'),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"vocab_size": 49}, "expected BF16 [49,96]"),
    ]:
        assert message in generate(with_config(tiny, tmp_path, **keys), [[1]], 1, fails=True)
    last = max(with_config(tiny, tmp_path).glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-1])
    assert "cut short" in generate(tmp_path, [[1]], 1, fails=True)
