"""Times decoder layers from kernjit.transformers beside Transformers' own in bf16, in one run on a GPU.

python tools/bench/serving.py [dense] [experts]
"""

import argparse
import tempfile
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

import kernjit.transformers
from timers import Work, gpu_seconds, graphed, medians, run_suites

CONTEXT = 1024
# A small vocabulary leaves the time to the layers.
COMMON = {"vocab_size": 256, "num_attention_heads": 32, "head_dim": 128}
QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8}
QWEN3_30B = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_key_value_heads": 4, "num_experts": 128}


def both_models(kind: str, recipe: str, **sizes: Any) -> dict[str, Any]:
    with torch.device("cuda"):
        config = AutoConfig.for_model(kind, **COMMON, **sizes)
        plain = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with tempfile.TemporaryDirectory() as folder:
        plain.save_pretrained(folder)
        start = time.perf_counter()
        ours = kernjit.transformers.from_pretrained(folder, recipe, device_map="cuda")
        print(f"{kind}: loaded, with its kernels, in {time.perf_counter() - start:.1f} s")
    return {"bf16": plain, "kernjit": ours}


def layers_pass(model: Any, batch: int, tokens: int, masked: bool) -> Work:
    """Through the decoder layers alone. One token follows a cached context, and more are a prefill."""
    torch.manual_seed(0)
    decoder, decodes = model.model, tokens == 1
    x = decoder.embed_tokens(torch.randint(COMMON["vocab_size"], (batch, tokens), device="cuda"))
    first = CONTEXT - 1 if decodes else 0
    angles = decoder.rotary_emb(x, torch.arange(first, first + tokens, device="cuda")[None])
    cache: Any = StaticCache(model.config, CONTEXT if decodes else tokens)
    shape = (batch, model.config.num_key_value_heads, first or 1, COMMON["head_dim"])
    for layer in cache.layers:
        layer.update(*torch.randn(2, *shape, dtype=x.dtype, device="cuda"))
    lengths = [layer.cumulative_length for layer in cache.layers]
    starts = [torch.full_like(length, first) for length in lengths]
    mask = torch.ones(batch, 1, 1, CONTEXT, dtype=torch.bool, device="cuda") if masked else None

    def run() -> torch.Tensor:
        torch._foreach_copy_(lengths, starts)
        y: torch.Tensor = x
        for layer in decoder.layers:
            y = layer(y, attention_mask=mask, position_embeddings=angles, past_key_values=cache)
        return y

    return run


@torch.no_grad()
def compare(models: dict[str, Any]) -> None:
    sizes = {name: sum(p.nbytes for p in model.model.layers.parameters()) for name, model in models.items()}
    print(f"  weights: {sizes['kernjit'] / sizes['bf16']:.3f} of bf16's bytes")
    print(f"  {'us a layer':34}{'bf16':>8}{'kernjit':>9}{'ratio':>7}{'difference':>12}")
    for label, batch, tokens, masked, as_graph in (
        ("graph, batch 1", 1, 1, False, True),
        ("graph, batch 16", 16, 1, False, True),
        ("graph, batch 1, with a mask", 1, 1, True, True),
        ("graph, batch 16, with a mask", 16, 1, True, True),
        ("graph, prefill of 4096", 1, 4096, False, True),
        ("eager, batch 1", 1, 1, False, False),
    ):
        passes = {name: layers_pass(model, batch, tokens, masked) for name, model in models.items()}
        want, got = (torch.as_tensor(run()).float() for run in passes.values())
        works = {name: graphed(run) if as_graph else run for name, run in passes.items()}
        layers = len(models["bf16"].model.layers)
        plain, ours = (seconds * 1e6 / layers for seconds in medians(works, gpu_seconds, 9).values())
        print(
            f"  {label:34}{plain:8.0f}{ours:9.0f}{plain / ours:7.2f}{(got - want).norm() / want.norm():12.3f}"
        )


def dense(arguments: argparse.Namespace) -> None:
    compare(both_models("qwen3", arguments.recipe, num_hidden_layers=4, **QWEN3_8B))


def experts(arguments: argparse.Namespace) -> None:
    keys = {"num_hidden_layers": 3, "num_experts_per_tok": 8, "norm_topk_prob": True}
    compare(both_models("qwen3_moe", arguments.recipe, **keys, **QWEN3_30B))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="block")
    run_suites(parser, dense, experts)
