"""The state of delayed scaling."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._bank import take_slot
from ._recipes import DelayedScaling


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
            self.bank, self.slot = take_slot(self.recipe, device)
            # The amaxes are those since the last step.
            self.multipliers, self.amaxes, self.histories = self.bank.tensors_of(self.slot)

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

    def _move(self, device: torch.device) -> None:
        """To a new slot."""
        state = self.get_extra_state()
        self._reset(device)
        if device.type != "meta":
            self.set_extra_state(state)

    def __getstate__(self) -> dict[str, Any]:
        """With copies, since torch.multiprocessing moves what it is given to other memory."""
        lists = ("multipliers", "amaxes", "histories")
        copies = {name: [tensor.clone() for tensor in getattr(self, name)] for name in lists}
        return {**self.__dict__, **copies, "bank": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._move(self.multipliers[0].device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "DelayedState":
        device = fn(self.multipliers[0]).device
        if device != self.multipliers[0].device:
            self._move(device)
        return self
