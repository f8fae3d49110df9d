"""The one place where scaling state advances."""

import torch
import torch.distributed as dist

from ..ops import amax
from ._linear import Linear


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.no_grad()
def step(model: torch.nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
    """Call it after the optimizer's step: it advances delayed scaling.

    If torch.distributed is initialized, all ranks of `group` (by default, the world) take the largest amax.
    """
    states, seen = [], []
    for layer in model.modules():
        if isinstance(layer, Linear) and layer.delayed is not None:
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
    # An infinity would stop the multiplier from moving for as long as it stayed in the history.
    amaxes.nan_to_num_(posinf=0)
    for state, values in zip(states, amaxes.split(3), strict=True):
        state.advance(values.to(state.amaxes[0].device))
    # This waits for the GPU, so it ends once every tensor has had an amax. A capture cannot wait.
    if all(all(state.known) for state in states) or (
        amaxes.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        return
    for state, found in zip(states, (amaxes > 0).view(-1, 3).tolist(), strict=True):
        state.known = tuple(old or new for old, new in zip(state.known, found, strict=True))
