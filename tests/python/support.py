"""References in plain PyTorch, and other helpers."""

import itertools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

import kernjit

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BF16_ROUNDING = 2**-8


def randn(device, *shape, dtype=torch.bfloat16):
    return torch.randn(*shape).to(device, dtype)


def identity(device, size):
    """Tokens whose product with a matrix is that matrix's values."""
    return kernjit.Quantized(torch.eye(size).to(device, E4M3), torch.ones(1, device=device), "tensor")


def same_bits(a, b):
    a, b = a.detach().cpu(), b.detach().cpu()
    as_bytes = [x.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8) for x in (a, b)]
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(*as_bytes)


def all_same_bits(first, second):
    pairs = list(zip(first, second, strict=True))
    assert pairs
    return all(same_bits(a, b) for a, b in pairs)


def kernels_loaded(device):
    """Unlike the number of compiles, this also grows when the cache is warm."""
    counters = kernjit.counters(device)
    return counters.hits + counters.misses


def peak_bytes(work):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


def error(actual, expected):
    """Relative, in norm."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).norm() / expected.norm()).item()


def values(x):
    """What a Quantized stands for, in float64."""
    q, scale = x.q.cpu().double(), x.scale.cpu().double()
    if isinstance(x.block, str):
        return q * (scale[..., None] if x.block == "row" else scale)
    if x.layout == "gemm" and x.block[0] == 1:
        scale = scale.mT
    scale = scale.repeat_interleave(x.block[0], -2).repeat_interleave(x.block[1], -1)
    return q * scale[..., : q.shape[-2], : q.shape[-1]]


def rotary_table(device, positions, width):
    angles = torch.arange(positions)[:, None] * 100.0 ** (-torch.arange(0, width, 2) / width)
    return torch.cat([angles.cos(), angles.sin()], dim=1).to(device, torch.bfloat16)


def norm_and_rope(x, weight, cos_sin, positions, neox=True, eps=1e-6):
    x = x.float()
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()
    cos, sin = cos_sin[positions].float()[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second = (
        (slice(half), slice(half, 2 * half)) if neox else (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
    )
    a, b = x[..., first].clone(), x[..., second].clone()
    x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin
    return x


def run(*command, **environment):
    result = subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_python(code, *arguments, **environment):
    return run(sys.executable, "-c", textwrap.dedent(code), *arguments, **environment)


def run_program(*arguments, **environment):
    return run(Path(sys.executable).with_name("kernjit"), *arguments, **environment)
