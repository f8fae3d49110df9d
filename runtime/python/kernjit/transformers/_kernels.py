"""The specs that a model asks for, and their warm-up."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from .._runtime import warmup
from ._blocks import FusedBlock
from ._layers import Layer


def rehearse(model: torch.nn.Module) -> None:
    """Within a `rehearsal`, makes every call that a pass of this model on the meta device would."""
    covered: set[torch.nn.Module] = set()
    for module in model.modules():
        if isinstance(module, FusedBlock):
            covered.update(module.rehearse())
        elif isinstance(module, Layer) and module not in covered:
            module.rehearse()


class Kernels(torch.nn.Module):
    """Readies every variant side by side, or generation would stall at each new length.

    It is a module so that it learns where `model.to` goes.
    """

    def __init__(self, specs: list[dict[str, Any]]) -> None:
        super().__init__()
        self.specs = specs

    def warm_up(self, device: torch.device) -> None:
        if device.type != "cuda":  # The cpu target is for tests, which use few of the variants.
            return
        with torch.cuda.device(device), logging.tqdm(desc="Readying kernels") as bar:

            def show(done: int, total: int) -> None:
                bar.total, bar.n = total, done
                bar.refresh()

            # With no compiler, a cache may end at fewer tokens. A pass that needs what is missing will raise.
            warmup(self.specs, check=False, progress=show)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Kernels":
        self.warm_up(fn(torch.empty(0, device="cpu")).device)
        return self
