"""Times `generate` on a whole model of Qwen3-8B's sizes with random weights, beside bf16, in one run on a GPU.

python tools/bench/generation.py [--recipe block] [--tokens 256] [--no-compile]
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import kernjit.transformers

QWEN3_8B = {
    "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36,
    "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
}  # fmt: skip
TINY = {**QWEN3_8B, "vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
CASES = (1, 1024, None), (16, 4096, "fp8")  # The batch, the context and `kv_cache`.
# The others have no capture to share out, and their attention is slow on each length that is new to it.
RIVAL_TOKENS = 7
Generate = Callable[[int], object]  # So many tokens.


def seconds(work: Callable[[], object], device: str, rounds: int = 3) -> float:
    """The median of so many calls, or of those that begin within a second."""

    def once() -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    samples = [once()]
    while len(samples) < rounds and sum(samples) < 1:
        samples.append(once())
    return statistics.median(samples)


def streaming_seconds(model: Any, tokens: int, code_bytes: int) -> float:
    """To read the weights and so many cached tokens once, at the speed of a copy."""
    config, device = model.config, model.device
    source, target = torch.zeros(
        2, 1 << (30 if device.type == "cuda" else 20), dtype=torch.uint8, device=device
    )
    speed = 20 * 2 * source.nbytes / seconds(lambda: [target.copy_(source) for _ in range(20)], device.type)
    weights = sum(each.nbytes for each in model.parameters()) - model.get_input_embeddings().weight.nbytes
    codes = tokens * config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim
    return float((weights + codes * code_bytes) / speed)


def generator(model: Any, prompts: torch.Tensor, own_cache: bool = False, **keys: Any) -> Generate:
    def generate(tokens: int) -> object:
        cache = DynamicCache(config=model.config) if own_cache else None
        mask = torch.ones_like(prompts)
        return model.generate(
            prompts, attention_mask=mask, max_new_tokens=tokens, past_key_values=cache, **keys
        )

    return generate


def report(label: str, generate: Generate, tokens: int, bound: float, device: str) -> None:
    """A token's time has its share of the capture, and none of the prefill."""

    def timed(tokens: int, rounds: int = 3) -> float:
        return seconds(functools.partial(generate, tokens), device, rounds)

    first, later = timed(8, rounds=1), timed(8)
    token = (timed(1 + tokens) - timed(1)) / tokens
    print(f"  {label:30}{token * 1e3:11.2f}{token / bound:11.2f}{first:21.3f}{later:9.3f}", flush=True)


def compare(
    folder: str, plain: Any, case: tuple[int, int, str | None], arguments: argparse.Namespace
) -> None:
    batch, context, kv_cache = case
    context //= 128 if arguments.tiny else 1
    ours = kernjit.transformers.from_pretrained(
        folder, arguments.recipe, kv_cache=kv_cache, device_map=arguments.device
    )
    bound = streaming_seconds(ours, batch * (context + arguments.tokens // 2), 1 if kv_cache else 2)
    print(
        f"batch {batch}, context {context}, {kv_cache or 'bf16'} cache: streaming takes {bound * 1e3:.2f} ms"
    )
    print(f"  {'':30}{'ms a token':>11}{'/ streaming':>12}{'8 tokens: first, s':>20}{'later':>9}")
    prompts = torch.randint(plain.config.vocab_size, (batch, context), device=arguments.device)
    rivals = {
        "kernjit": generator(ours, prompts),
        "kernjit, no graph": generator(ours, prompts, disable_compile=True),
        "kernjit, Transformers' cache": generator(ours, prompts, own_cache=True),
        "bf16": generator(plain, prompts),
    }
    if not arguments.no_compile:  # One size of cache for every call, so that it compiles once.
        room = context + max(8, 1 + arguments.tokens)
        rivals["bf16, compiled"] = generator(
            plain, prompts, cache_implementation="static", max_cache_len=room
        )
    for label, generate in rivals.items():
        tokens = arguments.tokens if label == "kernjit" else min(arguments.tokens, RIVAL_TOKENS)
        report(label, generate, tokens, bound, arguments.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="block")
    parser.add_argument("--tokens", type=int, default=256, help="the decode steps that are timed")
    parser.add_argument("--no-compile", action="store_true", help="leaves out bf16 under torch.compile")
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--tiny", action="store_true", help="a small model and short prompts, to try the script"
    )
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    name = torch.cuda.get_device_name() if arguments.device == "cuda" else arguments.device
    print(f"{name}, PyTorch {torch.__version__}, kernjit {kernjit.__version__}")
    config = AutoConfig.for_model("qwen3", eos_token_id=None, **(TINY if arguments.tiny else QWEN3_8B))
    with torch.device(arguments.device):
        plain = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with tempfile.TemporaryDirectory() as folder:
        plain.save_pretrained(folder)
        for case in CASES:
            compare(folder, plain, case, arguments)


if __name__ == "__main__":
    main()
