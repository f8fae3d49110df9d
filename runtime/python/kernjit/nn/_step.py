"""The one place where scaling state advances."""

import math
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor

from ..ops._gate import admit
from ._delayed import DelayedState, advance
from ._linear import Linear


def _local(weight: Tensor) -> Tensor:
    """Of a sharded weight, this rank holds a part, which may be empty. The reduction covers the rest."""
    weight = weight.to_local() if hasattr(weight, "to_local") else weight
    admit(weight=weight)
    return weight if weight.numel() else weight.new_zeros(1)


def _amaxes(layers: list[tuple[DelayedState, Tensor]]) -> Tensor:
    """[layers, 3], from the states and weights of one device."""
    seen = torch.cat([amax for state, _ in layers for amax in state.amaxes]).view(-1, 3)
    seen[:, 1] = torch.stack(torch._foreach_norm([weight for _, weight in layers], math.inf))
    return seen.nan_to_num_(posinf=math.inf)  # Ranks could disagree about the maximum of a NaN.


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.no_grad()
def step(model: torch.nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
    """Call it after the optimizer's step: it advances delayed scaling.

    If torch.distributed is initialized, all ranks of `group` (by default, the world) take the largest amax.
    """
    layers = [
        (state, _local(layer.weight))
        for layer in model.modules()
        if isinstance(layer, Linear) and (state := layer.delayed) is not None
    ]
    if not layers:
        return
    # Only neighbours share launches, so that all ranks reduce in one order however they place their layers.
    runs = [
        list(run) for _, run in groupby(layers, lambda layer: (layer[0].recipe, layer[0].amaxes[0].device))
    ]
    parts = [_amaxes(run) for run in runs]
    # One reduction serves the whole model, though its layers may lie on several devices.
    amaxes = torch.cat([part.to(parts[0].device) for part in parts])
    if group is not None or (dist.is_available() and dist.is_initialized()):
        dist.all_reduce(amaxes, dist.ReduceOp.MAX, group)
    # An infinity would stop the multiplier from moving for as long as it stayed in the history.
    amaxes.nan_to_num_(posinf=0)
    for run, part in zip(runs, amaxes.split([len(run) for run in runs]), strict=True):
        advance([state for state, _ in run], part)
