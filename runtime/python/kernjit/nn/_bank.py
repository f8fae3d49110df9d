"""Memory that the delayed states of many layers share, so that they advance together."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from ..ops._call import run
from ..ops._gate import is_traced
from ..ops._options import encode
from ..ops._spec import SpecBuilder, Tensors
from ._recipes import DelayedScaling

_FLOATS = 1 << 20  # In a bank: 338 layers with the default history.
_PITCH = 4  # Compiled code copies an input that is not aligned to 16 bytes.


def _describe_update(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    builder = SpecBuilder("delayed_update", tensors, **options)
    builder.data("history", 0)
    builder.small("amax", "multiplier")
    return builder


def _on_own_storage(view: Tensor) -> Tensor:
    """The same memory. Autograd and torch.compile would take a write to one view for a write to them all."""
    first = view.storage_offset() * view.itemsize
    return view.new_empty(0).set_(view.untyped_storage()[first : first + view.nbytes]).resize_(view.shape)


class Bank:
    """Its tensors are [3, layers, ...]: for the input, the weight and the output's gradient."""

    def __init__(self, recipe: DelayedScaling, device: torch.device, layers: int) -> None:
        self.recipe, self.layers, self.free_slots = recipe, layers, itertools.count()
        scalars = torch.zeros(2, 3, layers, _PITCH, dtype=torch.float32, device=device)
        self.multipliers, self.amaxes = scalars[0, ..., 0].fill_(1), scalars[1, ..., 0]
        self.histories = scalars.new_zeros(3, layers, recipe.history)

    def tensors_of(self, slot: int) -> list[list[Tensor]]:
        """A layer's three multipliers, amaxes and histories."""
        views = [whole[:, slot : slot + 1] for whole in (self.multipliers, self.amaxes, self.histories)]
        return [[row if self.layers == 1 else _on_own_storage(row) for row in view] for view in views]

    def advance(self, slots: slice, amaxes: Tensor) -> None:
        """Enters [3, layers] amaxes into the histories, and clears the layers' own."""
        recipe = self.recipe
        for i, format in enumerate(("e4m3", "e4m3", recipe.gradient_format)):
            options = encode(format=format, margin=recipe.margin, algorithm=recipe.algorithm)
            tensors = {"history": self.histories[i, slots], "multiplier": self.multipliers[i, slots]}
            run(_describe_update, options, {"amax": amaxes[i], **tensors})
        self.amaxes[:, slots] = 0


_open: "weakref.WeakValueDictionary[tuple[DelayedScaling, torch.device], Bank]" = (
    weakref.WeakValueDictionary()
)


def take_slot(recipe: DelayedScaling, device: torch.device) -> tuple[Bank, int]:
    """Layers that are made or moved one after the other get neighbouring slots."""
    if device.type == "meta" or is_traced():  # There is no memory to share.
        return Bank(recipe, device, 1), 0
    bank = _open.get((recipe, device))
    while bank is None or (slot := next(bank.free_slots)) >= bank.layers:
        bank = _open[recipe, device] = Bank(recipe, device, max(_FLOATS // (3 * recipe.history + 24), 2))
    return bank, slot
