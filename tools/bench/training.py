"""Times training with kernjit.nn beside bf16, and beside torchao if it is installed, in one run on a GPU.

python tools/bench/training.py [blocks] [experts] [host]
"""

import argparse
import importlib.util
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from kernjit import nn
from timers import Work, gpu_seconds, host_seconds, medians, peak_bytes, randn, run_suites

HIDDEN, INNER, HEAD, KV_HEADS = 4096, 14336, 128, 8
SEQUENCE = 4096


class Block(torch.nn.Module):
    """Llama 3 8B's, less RoPE."""

    def __init__(self) -> None:
        super().__init__()
        linear = partial(torch.nn.Linear, bias=False)
        self.norms = torch.nn.ModuleList(torch.nn.RMSNorm(HIDDEN) for _ in range(2))
        self.qkv = torch.nn.ModuleList(linear(HIDDEN, n) for n in (HIDDEN, KV_HEADS * HEAD, KV_HEADS * HEAD))
        self.out = linear(HIDDEN, HIDDEN)
        self.gate, self.up, self.down = linear(HIDDEN, INNER), linear(HIDDEN, INNER), linear(INNER, HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norms[0](x)
        q, k, v = (layer(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in self.qkv)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        y: Tensor = x + self.down(functional.silu(self.gate(normed)) * self.up(normed))
        return y


def compiled_blocks(kind: str, count: int) -> torch.nn.Module:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = torch.nn.Sequential(*(Block() for _ in range(count))).bfloat16()
    if kind == "kernjit":
        nn.convert(model, nn.BlockScaling())
    elif kind == "torchao":
        importlib.import_module("torchao.float8").convert_to_float8_training(model)
    for block in model:
        block.compile(fullgraph=True, dynamic=False)
    return model


def gradients(model: torch.nn.Module, x: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(model(x), [x, *model.parameters()], dy)


def report(title: str, works: dict[str, Work]) -> None:
    """Each work gives a tuple of gradients, of which the first is compared with bf16's."""
    times = medians(works, gpu_seconds, 5)
    firsts = {name: work()[0].float() for name, work in works.items()}  # type: ignore[index]
    print(title)
    for name, work in works.items():
        difference = (firsts[name] - firsts["bf16"]).norm() / firsts["bf16"].norm()
        print(
            f"  {name:10}{times[name] * 1e3:7.2f} ms {times['bf16'] / times[name]:5.2f}x"
            f"   peak {peak_bytes(work) >> 20} MiB   difference {difference:.3f}"
        )


def blocks(_: argparse.Namespace) -> None:
    kinds = ["bf16", "kernjit", *(["torchao"] if importlib.util.find_spec("torchao") else [])]
    for count, batch in (4, 1), (1, 4):
        x, dy = randn(batch, SEQUENCE, HIDDEN).requires_grad_(), randn(batch, SEQUENCE, HIDDEN)
        works: dict[str, Work] = {k: partial(gradients, compiled_blocks(k, count), x, dy) for k in kinds}
        report(f"{count} of Llama 3 8B's blocks on {batch * SEQUENCE} tokens, forward and backward", works)


def experts(_: argparse.Namespace) -> None:
    count, rows, n, k = 32, 32768, 4096, 7168
    torch.manual_seed(0)
    sizes = torch.multinomial(torch.rand(count) + 0.1, rows // 16, True).bincount(minlength=count).cuda() * 16
    x, weight = randn(rows, k).requires_grad_(), randn(count, n, k).requires_grad_()
    dy, ends = randn(rows, n), sizes.cumsum(0).int()
    works: dict[str, Work] = {
        "bf16": lambda: torch.autograd.grad(torch._grouped_mm(x, weight.mT, ends), [x, weight], dy),
        "kernjit": lambda: torch.autograd.grad(nn.grouped_linear(x, weight, sizes), [x, weight], dy),
    }
    report(f"{count} experts of {n} x {k} on {rows} uneven rows, forward and backward", works)


def host(_: argparse.Namespace) -> None:
    x, dy = randn(64, 256).requires_grad_(), randn(64, 256)
    arguments = (256, 256, False, "cuda", torch.bfloat16)
    works: dict[str, Work] = {
        "torch.nn.Linear, both passes": partial(gradients, torch.nn.Linear(*arguments), x, dy),
        "kernjit.nn.Linear, both passes": partial(gradients, nn.Linear(*arguments), x, dy),
    }
    delayed = torch.nn.Sequential(*(nn.Linear(*arguments, recipe=nn.DelayedScaling()) for _ in range(224)))
    for layer in delayed:
        gradients(layer, x, dy)
    works["kernjit.nn.step, 224 layers"] = partial(nn.step, delayed)
    print("Host time, 64 x 256 x 256")
    for name, seconds in medians(works, partial(host_seconds, calls=20), 15).items():
        print(f"  {name:36}{seconds * 1e6:7.0f} us")


if __name__ == "__main__":
    run_suites(argparse.ArgumentParser(description=__doc__), blocks, experts, host)
