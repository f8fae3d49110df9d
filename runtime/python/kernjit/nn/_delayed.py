"""The state of delayed scaling."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops._call import run
from ..ops._options import encode
from ..ops._spec import SpecBuilder, Tensors
from ._recipes import DelayedScaling


def _describe_update(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    builder = SpecBuilder("delayed_update", tensors, **options)
    builder.data("history", 0)
    return builder


class DelayedState(torch.nn.Module):
    """A layer's multipliers and amax histories: for its input, its weight and its output's gradient.

    They are not buffers, which `Module.to` would round to 16 bits and DDP would overwrite with rank 0's.
    """

    # Whether each multiplier has come from an amax yet. On the host, since it decides which kernels run.
    known: tuple[bool, ...]

    def __init__(self, recipe: DelayedScaling, device: torch.device) -> None:
        super().__init__()
        self.recipe = recipe
        self._reset(device)

    def _reset(self, device: torch.device) -> None:
        self.known = (False, False, False)
        with torch.inference_mode(False):  # Training may follow.
            self.multipliers = [torch.ones(1, dtype=torch.float32, device=device) for _ in range(3)]
            self.amaxes = [
                torch.zeros(1, dtype=torch.float32, device=device) for _ in range(3)
            ]  # Since the last step.
            self.histories = [
                torch.zeros(1, self.recipe.history, dtype=torch.float32, device=device) for _ in range(3)
            ]

    def known_multipliers(self) -> list[Tensor | None]:
        return [
            multiplier if known else None
            for multiplier, known in zip(self.multipliers, self.known, strict=True)
        ]

    def get_extra_state(self) -> Tensor:
        """For each tensor a row: the multiplier, the amax since the last step, and the history."""
        return torch.cat(
            [torch.stack(self.multipliers), torch.stack(self.amaxes), torch.cat(self.histories)], dim=1
        )

    def set_extra_state(self, state: Tensor) -> None:
        if state.shape != (3, self.recipe.history + 2):
            raise ValueError(
                f"the saved history has {state.shape[-1] - 2} steps, and the recipe {self.recipe.history}"
            )
        if state.is_meta:
            return
        if self.multipliers[0].is_meta:
            self._reset(state.device)
        for row, multiplier, amax, history in zip(
            state, self.multipliers, self.amaxes, self.histories, strict=True
        ):
            multiplier.copy_(row[0])
            amax.copy_(row[1])
            history.copy_(row[2:]).nan_to_num_(posinf=0)  # As `step` keeps it.
        self._infer_known()

    def _infer_known(self) -> None:
        known = (torch.cat(self.multipliers) != 1) | (torch.cat(self.histories) > 0).any(1)
        self.known = (False, False, False) if known.is_meta else tuple(known.tolist())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "known" not in state:  # A whole model that an earlier release pickled.
            self._infer_known()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "DelayedState":
        device = fn(self.multipliers[0]).device
        if device != self.multipliers[0].device:
            state = self.get_extra_state()
            self._reset(device)
            if device.type != "meta":
                self.set_extra_state(state)
        return self


def advance(states: list[DelayedState], amaxes: Tensor) -> None:
    """Enters a step's amaxes, [layers, 3], into the histories of layers with one recipe and device.

    The state is copied together and back, since a CUDA graph may hold its addresses.
    """
    recipe = states[0].recipe
    amaxes = amaxes.to(states[0].amaxes[0].device)
    for tensors, format in (slice(2), "e4m3"), (slice(2, 3), recipe.gradient_format):
        histories = [history for state in states for history in state.histories[tensors]]
        multipliers = [multiplier for state in states for multiplier in state.multipliers[tensors]]
        history, multiplier = torch.cat(histories), torch.cat(multipliers)
        options = encode(format=format, margin=recipe.margin, algorithm=recipe.algorithm)
        amax = amaxes[:, tensors].contiguous().view(-1)
        run(_describe_update, options, {"amax": amax, "history": history, "multiplier": multiplier})
        torch._foreach_copy_(histories, history.split(1))
        torch._foreach_copy_(multipliers, multiplier.split(1))
    torch._foreach_zero_([amax for state in states for amax in state.amaxes])

    # This waits for the GPU, so it ends once every tensor has had an amax. A capture cannot wait.
    if all(all(state.known) for state in states) or (
        amaxes.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        return
    for state, found in zip(states, (amaxes > 0).tolist(), strict=True):
        state.known = tuple(old or new for old, new in zip(state.known, found, strict=True))
