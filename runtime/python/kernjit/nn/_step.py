"""The one place where scaling state advances."""

import torch
import torch.distributed as dist

from ..ops import amax
from ._linear import Linear
from ._weights import forget, forget_trained


@torch.no_grad()
def step(model: torch.nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
    """Call it after the optimizer's step: it advances delayed scaling, and drops the weights' FP8 copies.

    If torch.distributed is initialized, all ranks of `group` (by default, the world) take the largest amax.
    """
    forget_trained()
    states, seen = [], []
    for layer in model.modules():
        if not isinstance(layer, Linear):
            continue
        forget(layer.weight)
        if layer.delayed is not None:
            # Of a sharded weight, this rank holds a part. The reduction below covers the rest.
            weight = layer.weight.to_local() if hasattr(layer.weight, "to_local") else layer.weight
            x_amax, _, dy_amax = layer.delayed.amaxes
            states.append(layer.delayed)
            seen += [x_amax, amax(weight), dy_amax]
    if not states:
        return
    # One reduction serves the whole model, though its layers may lie on several devices.
    amaxes = torch.cat([value.to(seen[0].device) for value in seen])
    if group is not None or (dist.is_available() and dist.is_initialized()):
        dist.all_reduce(amaxes, dist.ReduceOp.MAX, group)
    for state, values in zip(states, amaxes.split(3), strict=True):
        state.advance(values.to(state.amaxes[0].device))
