"""The one place where scaling state advances. Its launches do not grow in number with the layers."""

import math
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from ..ops._gate import admit
from ._delayed import DelayedState, advance
from ._linear import Linear


def _amaxes(states: list[DelayedState], weights: list[Tensor]) -> Tensor:
    """[layers, 3], of one device."""
    seen = torch.cat([amax for state in states for amax in state.amaxes]).view(-1, 3)
    seen[:, 1] = torch.stack(torch._foreach_norm(weights, math.inf))
    return seen.nan_to_num_(posinf=math.inf)  # Ranks could disagree about the maximum of a NaN.


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.no_grad()
def step(model: torch.nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
    """Call it after the optimizer's step: it advances delayed scaling.

    If torch.distributed is initialized, all ranks of `group` (by default, the world) take the largest amax.
    """
    alike: dict[object, tuple[list[DelayedState], list[Tensor]]] = defaultdict(lambda: ([], []))
    for layer in model.modules():
        if isinstance(layer, Linear) and (state := layer.delayed) is not None:
            # Of a sharded weight, this rank holds a part, which may be empty. The reduction covers the rest.
            weight = layer.weight
            weight = weight.to_local() if hasattr(weight, "to_local") else weight
            admit(weight=weight)
            states, weights = alike[state.recipe, state.amaxes[0].device]
            states.append(state)
            weights.append(weight if weight.numel() else weight.new_zeros(1))
    if not alike:
        return
    parts = [_amaxes(*layers) for layers in alike.values()]
    # One reduction serves the whole model, though its layers may lie on several devices.
    amaxes = torch.cat([part.to(parts[0].device) for part in parts])
    if group is not None or (dist.is_available() and dist.is_initialized()):
        dist.all_reduce(amaxes, dist.ReduceOp.MAX, group)
    # An infinity would stop the multiplier from moving for as long as it stayed in the history.
    amaxes.nan_to_num_(posinf=0)
    for (states, _), part in zip(alike.values(), amaxes.split([len(part) for part in parts]), strict=True):
        advance(states, part)
