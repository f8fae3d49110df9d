"""Generates with a 16-bit model and with its FP8 version, and prints each one's tokens a second.

python examples/generate.py [--model NAME_OR_FOLDER] [--recipe block] [--batch 1] [--kv-cache fp8] [--compile]
"""

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kernjit.transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--recipe", default="block")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128, help="to generate for each prompt")
    parser.add_argument("--kv-cache", choices=["fp8"], help="for kernjit")
    parser.add_argument("--compile", action="store_true", help="a static cache and torch.compile, for both")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    prompts = tokenizer(["The capital of France is"] * arguments.batch, return_tensors="pt")
    keys = {
        **prompts.to(arguments.device),
        "min_new_tokens": arguments.tokens,
        "max_new_tokens": arguments.tokens,
        "do_sample": False,
        "cache_implementation": "static" if arguments.compile else None,
    }

    def report(label: str, model: Any) -> None:
        for _ in range(3):  # Under --compile, the first two compile and record graphs.
            start = time.perf_counter()
            tokens = model.generate(**keys).cpu()
            rate = arguments.batch * arguments.tokens / (time.perf_counter() - start)
        print(f"{label:8}{rate:9.1f} tokens/s  {tokenizer.decode(tokens[0, :24])!r}")

    placed = {"dtype": torch.bfloat16, "device_map": arguments.device}
    report("bf16", AutoModelForCausalLM.from_pretrained(arguments.model, **placed))
    ours = {"recipe": arguments.recipe, "kv_cache": arguments.kv_cache}
    report("kernjit", kernjit.transformers.from_pretrained(arguments.model, **ours, **placed))


if __name__ == "__main__":
    main()
