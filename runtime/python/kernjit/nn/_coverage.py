"""How much of a model runs in FP8."""

from typing import NamedTuple

import torch

from ._experts import Experts
from ._linear import Linear

_LOOKUPS = (torch.nn.Embedding, torch.nn.EmbeddingBag)


class Coverage(NamedTuple):
    """Counts the elements of a model's matrix weights."""

    reached: int  # In FP8 layers.
    missed: dict[str, int]  # By the parameter's name, largest first.

    @property
    def share(self) -> float:
        return self.reached / max(self.reached + sum(self.missed.values()), 1)

    def __str__(self) -> str:
        text = f"FP8 layers hold {self.share:.1%} of the model's matrix weights"
        return f"{text}; the largest of the rest is {next(iter(self.missed))}" if self.missed else text


def coverage(model: torch.nn.Module) -> Coverage:
    """Matrix weights are the parameters with two or more axes, except embedding tables. A tied one counts once."""
    reached: dict[int, int] = {}
    others: dict[int, tuple[str, int]] = {}
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if isinstance(module, _LOOKUPS) or torch.nn.parameter.is_lazy(parameter) or parameter.dim() < 2:
                continue
            if isinstance(module, Linear | Experts):
                reached[id(parameter)] = parameter.numel()
            else:
                others.setdefault(id(parameter), (name, parameter.numel()))
    missed = [entry for key, entry in others.items() if key not in reached]
    return Coverage(sum(reached.values()), dict(sorted(missed, key=lambda entry: -entry[1])))
