"""Prints a model's loss on real text in `generate`, with a 16-bit cache and with an FP8 one.

python tools/bench/cache_loss.py [--model NAME_OR_FOLDER] [--recipe block] [--device cuda]
"""

import argparse
import pydoc_data.topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

import kernjit.transformers

TOPICS = "execmodel", "objects", "types", "import", "class"  # Of Python's reference manual.
PASSAGES, TOKENS = 8, 512


def losses(model: Any, passages: Tensor) -> Tensor:
    """Of each passage. It is decoded a token at a time, and the text takes the place of the model's choice."""
    steps = []

    def follow_text(tokens: Tensor, scores: Tensor) -> Tensor:
        wanted = passages[:, tokens.shape[1], None]
        steps.append(-scores.log_softmax(-1).gather(1, wanted))
        return torch.full_like(scores, -torch.inf).scatter(1, wanted, 0)

    first = passages[:, :1]
    keys = {"attention_mask": torch.ones_like(first), "max_new_tokens": TOKENS - 1, "do_sample": False}
    model.generate(first, logits_processor=[follow_text], repetition_penalty=1.0, **keys)
    return torch.cat(steps, 1).mean(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--recipe", default="block")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    text = " ".join(word for topic in TOPICS for word in pydoc_data.topics.topics[topic].split())
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(text, return_tensors="pt").input_ids.to(arguments.device)
    passages, found = tokens[0, : PASSAGES * TOKENS].view(PASSAGES, TOKENS), []
    for kv_cache in None, "fp8":
        keys = {"kv_cache": kv_cache, "device_map": arguments.device}
        model = kernjit.transformers.from_pretrained(arguments.model, arguments.recipe, **keys)
        found.append(losses(model, passages))
        print(f"{kv_cache or '16-bit'} cache: {found[-1].mean():.4f}", flush=True)
    plain, fp8 = found
    each = fp8 / plain - 1
    print(
        f"difference: {fp8.mean() / plain.mean() - 1:+.2%}, by passage {each.min():+.2%} to {each.max():+.2%}"
    )


if __name__ == "__main__":
    main()
