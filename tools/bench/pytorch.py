"""Compares the Python package with torch._scaled_mm, torch.compile and bf16, in one run on a GPU.

python tools/bench/pytorch.py [host] [linear] [inference]
"""

import argparse
from functools import partial

import torch
from torch import Tensor

import kernjit
from kernjit import nn
from timers import Work, gpu_seconds, host_seconds, medians, peak_bytes, randn, run_suites


def host(_: argparse.Namespace) -> None:
    x = randn(16, 512)
    a, b = kernjit.quantize(x), kernjit.quantize(randn(512, 512))
    out = kernjit.gemm(a, b)
    kernel = kernjit.get_kernel(
        {
            "op": "gemm",
            "a": {"dtype": "e4m3", "shape": ["M", 512]},
            "b": {"dtype": "e4m3", "shape": [512, 512]},
            "a_scale": {"block": "row"},
            "b_scale": {"block": "row"},
            "out": {"dtype": "bf16"},
        }
    )
    b_t, column, row = b.q.T, a.scale[:, None], b.scale[None]
    one = torch.ones((), device="cuda")
    layer = nn.Linear(512, 512, False, "cuda", torch.bfloat16, recipe=nn.Rowwise()).requires_grad_(False)
    works: dict[str, Work] = {
        "torch._scaled_mm, row scales": lambda: torch._scaled_mm(
            a.q, b_t, column, row, out_dtype=torch.bfloat16
        ),
        "torch._scaled_mm, tensor scales": lambda: torch._scaled_mm(
            a.q, b_t, one, one, out_dtype=torch.bfloat16
        ),
        "held Kernel": lambda: kernel(a=a.q, b=b.q, a_scale=a.scale, b_scale=b.scale, out=out),
        "kernjit.gemm": lambda: kernjit.gemm(a, b),
        "kernjit.quantize": lambda: kernjit.quantize(x),
        "kernjit.nn.Linear, forward": lambda: layer(x),
    }
    print("Host time of a call, 16 x 512 x 512")
    for name, seconds in medians(works, host_seconds, 25).items():
        print(f"  {name:36}{seconds * 1e6:7.1f} us")


def saved_bytes(layer: torch.nn.Linear, x: Tensor) -> int:
    """What the forward pass keeps for the backward one, besides the weight."""
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x):
        layer(x)
    return sum(tensor.nbytes for tensor in saved if tensor.data_ptr() != layer.weight.data_ptr())


def linear(arguments: argparse.Namespace) -> None:
    width, tokens = arguments.width, arguments.tokens
    x, dy = randn(tokens, width).requires_grad_(), randn(tokens, width)
    layers = {"bf16": torch.nn.Linear(width, width, False, "cuda", torch.bfloat16)}
    for recipe in nn.BlockScaling(), nn.CurrentScaling(), nn.DelayedScaling():
        layers[type(recipe).__name__] = nn.Linear(width, width, False, "cuda", torch.bfloat16, recipe=recipe)

    def update(layer: torch.nn.Linear) -> None:
        torch.autograd.grad(layer(x), [x, layer.weight], dy)
        nn.step(layer)  # So every pass pays for quantizing the weight.

    works = {name: partial(update, layer) for name, layer in layers.items()}
    times = medians(works, gpu_seconds, 7)
    print(f"Linear {width} x {width} on {tokens} tokens, forward and backward")
    for name, layer in layers.items():
        peak, saved = peak_bytes(works[name]), saved_bytes(layer, x)
        print(
            f"  {name:16}{times[name] * 1e3:7.2f} ms {times['bf16'] / times[name]:5.2f}x"
            f"   saved {saved >> 20} MiB ({saved / x.nbytes:.3f})   peak {peak >> 20} MiB"
        )


def quantize_in_torch(x: Tensor) -> tuple[Tensor, Tensor]:
    multiplier = 448 / x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12)
    return (x * multiplier).clamp(-448, 448).to(torch.float8_e4m3fn), 1 / multiplier


def inference(arguments: argparse.Namespace) -> None:
    x, weight = randn(arguments.tokens, arguments.width), randn(arguments.width, arguments.width)
    a, b = kernjit.quantize(x), kernjit.quantize(weight)
    compiled = torch.compile(quantize_in_torch, fullgraph=True)

    def scaled_mm(q: Tensor, scale: Tensor, fast: bool = False) -> Tensor:
        return torch._scaled_mm(q, b.q.T, scale, b.scale[None], out_dtype=torch.bfloat16, use_fast_accum=fast)

    works: dict[str, Work] = {
        "quantize: torch.compile": lambda: compiled(x),
        "quantize: kernjit": lambda: kernjit.quantize(x),
        "gemm: torch._scaled_mm": lambda: scaled_mm(a.q, a.scale[:, None]),
        "gemm: kernjit": lambda: kernjit.gemm(a, b),
        "fast_accum: torch._scaled_mm": lambda: scaled_mm(a.q, a.scale[:, None], True),
        "fast_accum: kernjit": lambda: kernjit.gemm(a, b, fast_accum=True),
        "bf16 matmul": lambda: x @ weight.T,
    }
    print(f"Row scales, {arguments.tokens} x {arguments.width} x {arguments.width}")
    for name, seconds in medians(works, gpu_seconds, 7).items():
        print(f"  {name:36}{seconds * 1e6:7.0f} us")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=8192)
    parser.add_argument("--tokens", type=int, default=16384)
    run_suites(parser, host, linear, inference)
