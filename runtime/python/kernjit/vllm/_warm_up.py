"""Loads each spec's kernels for every number of tokens, so that no request and no capture waits for a compile."""

import json
from collections.abc import Callable

import torch

from .._runtime import dependents, warmup
from ..ops._call import spec_watchers
from ..ops._rehearsal import rehearsal, rehearsed

_warm: dict[tuple[str, torch.device], None] = {}
dependents.append(_warm)


def _load(specs: list[str], device: torch.device) -> None:
    if cold := [spec for spec in specs if (spec, device) not in _warm]:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            warmup([json.loads(spec) for spec in cold], device.type)
        _warm.update(((spec, device), None) for spec in cold)


def _load_one(spec: str, device: torch.device) -> None:
    _load([spec], device)


def warm_up_at_first_use() -> None:
    """A compiled model's fused specs show only when it runs, which vLLM has it do before the first request."""
    if _load_one not in spec_watchers:
        spec_watchers.append(_load_one)


def warm_up(device: torch.device, forward: Callable[[], object]) -> None:
    """For the calls of `forward`, which launch nothing."""
    if rehearsed.get() is not None:  # The specs are for a manifest.
        forward()
        return
    with rehearsal() as specs:
        forward()
    _load(list(specs), device)
    if device.type == "cuda":
        # For constant_weights: vLLM writes weights through `.data`, which their version does not count.
        torch.cuda.synchronize(device)
