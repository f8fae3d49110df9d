"""The one place where scaling state advances."""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist

from ._bank import Bank
from ._delayed import DelayedState

_ALL_KNOWN = (True, True, True)


def _find_states(module: torch.nn.Module, found: dict[DelayedState, None]) -> None:
    """`Module.modules` would take most of a step's time."""
    for child in module._modules.values():
        if isinstance(child, DelayedState):
            found[child] = None
        elif child is not None:
            _find_states(child, found)


def _runs_of(states: Iterable[DelayedState]) -> list[tuple[Bank, slice]]:
    """Only neighbours share launches, so that all ranks reduce in one order however they place their layers."""
    runs: list[tuple[Bank, list[int]]] = []
    for state in states:
        if runs and runs[-1][0] is state.bank and runs[-1][1][1] == state.slot:
            runs[-1][1][1] += 1
        else:
            runs.append((state.bank, [state.slot, state.slot + 1]))
    return [(bank, slice(*ends)) for bank, ends in runs]


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.no_grad()
def step(model: torch.nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
    """Call it after the optimizer's step: it advances delayed scaling.

    If torch.distributed is initialized, all ranks of `group` (by default, the world) take the largest amax.
    """
    states: dict[DelayedState, None] = {}
    _find_states(model, states)
    if not states:
        return
    runs = _runs_of(states)
    # One reduction serves the whole model, though its layers may lie on several devices.
    device = runs[0][0].amaxes.device
    amaxes = torch.cat([bank.amaxes[:, slots].to(device) for bank, slots in runs], 1)
    if group is not None or (dist.is_available() and dist.is_initialized()):
        amaxes.nan_to_num_(posinf=math.inf)  # Ranks could disagree about the maximum of a NaN.
        dist.all_reduce(amaxes, dist.ReduceOp.MAX, group)
    # An infinity would stop the multiplier from moving for as long as it stayed in the history.
    amaxes.nan_to_num_(posinf=0)
    parts = amaxes.split([slots.stop - slots.start for _, slots in runs], 1)
    for (bank, slots), part in zip(runs, parts, strict=True):
        bank.advance(slots, part.to(bank.amaxes.device))

    # This waits for the GPU, so it ends once every tensor has had an amax. A capture cannot wait.
    if all(state.known == _ALL_KNOWN for state in states):
        return
    if not (amaxes.is_cuda and torch.cuda.is_current_stream_capturing()):
        for state, found in zip(states, (amaxes > 0).T.tolist(), strict=True):
            state.known = tuple(old or new for old, new in zip(state.known, found, strict=True))
