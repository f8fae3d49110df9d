"""Times training with kernjit.nn beside bf16, and beside torchao if it is installed, in one run on a GPU.

python tools/bench/training.py [blocks] [experts] [host]
"""

import argparse
import importlib.util
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from kernjit import nn
from timers import Work, gpu_seconds, host_seconds, medians, peak_bytes, randn, run_suites

HIDDEN, INNER, HEAD, KV_HEADS = 4096, 14336, 128, 8
SEQUENCE = 4096
# Experts, hidden size and inner size. DeepSeek-V3's are one rank's of eight.
EXPERTS = {"Qwen3-30B": (128, 2048, 768), "DeepSeek-V3": (32, 7168, 2048)}
MOST_ERROR = 0.08  # Up to seven roundings to e4m3 reach a result. Each costs 2.7%, and they add in squares.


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
    if kind.endswith("Scaling"):
        nn.convert(model, getattr(nn, kind)())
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
            f"  {name:16}{times[name] * 1e3:7.2f} ms {times['bf16'] / times[name]:5.2f}x"
            f"   peak {peak_bytes(work) >> 20} MiB   difference {difference:.3f}"
        )


def blocks(_: argparse.Namespace) -> None:
    kinds = ["bf16", "BlockScaling", "CurrentScaling"]
    kinds += ["torchao"] if importlib.util.find_spec("torchao") else []
    for count, batch in (4, 1), (1, 4):
        x, dy = randn(batch, SEQUENCE, HIDDEN).requires_grad_(), randn(batch, SEQUENCE, HIDDEN)
        works: dict[str, Work] = {k: partial(gradients, compiled_blocks(k, count), x, dy) for k in kinds}
        report(f"{count} of Llama 3 8B's blocks on {batch * SEQUENCE} tokens, forward and backward", works)


def bf16_experts(x: Tensor, gate_up: Tensor, down: Tensor, ends: Tensor) -> Tensor:
    gate, up = torch._grouped_mm(x, gate_up.mT, ends).chunk(2, 1)
    return torch._grouped_mm(functional.silu(gate) * up, down.mT, ends)


def two_layers(x: Tensor, gate_up: Tensor, down: Tensor, sizes: Tensor) -> Tensor:
    gate, up = nn.grouped_linear(x, gate_up, sizes).chunk(2, 1)
    return nn.grouped_linear(functional.silu(gate) * up, down, sizes)


def both_passes(
    layer: Callable[..., Tensor], leaves: list[Tensor], groups: Tensor, dy: Tensor
) -> tuple[Tensor, ...]:
    y = layer(*leaves, groups)
    return y.detach(), *torch.autograd.grad(y, leaves, dy)


def worst_error(found: Tensor, expected: Tensor, sizes: list[int]) -> float:
    """Of any expert, so that one wrong expert cannot hide among the others."""
    pairs = zip(*(each.split(sizes) if each.dim() == 2 else each for each in (found, expected)), strict=True)
    return float(torch.stack([(a.float() - b).norm() / b.float().norm() for a, b in pairs]).max())


def print_kernels(work: Work) -> None:
    """In their order. A kernel that starts early is charged from the end of the one before it."""
    with torch.profiler.profile(acc_events=True) as profile:
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
    last = 0.0
    for kernel in sorted(kernels, key=lambda event: event.time_range.end):
        print(
            f"    {kernel.time_range.end - max(kernel.time_range.start, last):8.0f} us  {kernel.name[:130]}"
        )
        last = kernel.time_range.end


def time_experts(arguments: argparse.Namespace, model: str, count: int, hidden: int, inner: int) -> None:
    device, rows = "cpu" if arguments.cpu else "cuda", count * (64 if arguments.cpu else arguments.rows)
    torch.manual_seed(0)
    # Uneven, in the multiples of 16 that the backward pass of torch._grouped_mm takes.
    sizes = torch.multinomial(torch.rand(count) + 0.5, rows // 16 - count, True).bincount(minlength=count)
    sizes = (sizes.to(device) + 1) * 16
    ends, rows = sizes.cumsum(0).int(), int(sizes.sum())
    new = partial(torch.randn, dtype=torch.bfloat16, device=device)
    weights = [new(count, n, k).mul_(k**-0.5) for n, k in ((2 * inner, hidden), (hidden, inner))]
    leaves, dy = [each.requires_grad_() for each in (new(rows, hidden), *weights)], new(rows, hidden)
    layers: dict[str, tuple[Callable[..., Tensor], Tensor]] = {
        "bf16": (bf16_experts, ends),
        "grouped_mlp": (nn.grouped_mlp, sizes),
    }
    if arguments.variants:
        layers["grouped_mlp, save_fp8"] = partial(nn.grouped_mlp, save_fp8=True), sizes
        layers["grouped_linear twice"] = two_layers, sizes
    if arguments.compiled:
        layers["bf16, compiled"] = torch.compile(bf16_experts, dynamic=False), ends
    works = {
        name: partial(both_passes, layer, leaves, groups, dy) for name, (layer, groups) in layers.items()
    }

    print(f"{count} of {model}'s experts, {hidden} x {inner}, on {rows} uneven rows, forward and backward")
    expected = works["bf16"]()
    errors = {
        name: [worst_error(a, b, sizes.tolist()) for a, b in zip(work(), expected, strict=True)]
        for name, work in works.items()
    }
    del expected
    times = {} if arguments.cpu else medians(works, gpu_seconds, 5)
    for name, work in works.items():
        line = f"  {name:22}"
        if times:
            line += f"{times[name] * 1e3:7.2f} ms {times['bf16'] / times[name]:5.2f}x"
            line += f"   peak {peak_bytes(work) >> 20} MiB"
        print(line, "  errors of y, dx and the weights' gradients:", *(f"{e:.3f}" for e in errors[name]))
        if arguments.profile:
            print_kernels(work)
    if not all(error < MOST_ERROR for each in errors.values() for error in each):
        raise SystemExit(f"a result differs from bf16's by {MOST_ERROR} or more")


def experts(arguments: argparse.Namespace) -> None:
    for model, sizes in ({"a small model": (3, 256, 128)} if arguments.cpu else EXPERTS).items():
        time_experts(arguments, model, *sizes)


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
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument_group("for experts").add_argument
    option("--rows", type=int, default=4096, help="the mean number of rows of an expert")
    option("--variants", action="store_true", help="also time save_fp8, and two calls of grouped_linear")
    option("--compiled", action="store_true", help="also time bf16 under torch.compile")
    option("--profile", action="store_true", help="print each kernel's time")
    option("--cpu", action="store_true", help="only check the results, for small experts and with no GPU")
    run_suites(parser, blocks, experts, host)
