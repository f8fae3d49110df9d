"""How much of a model runs in FP8."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import torch

from ._experts import Experts
from ._linear import Linear

_LOOKUPS = (torch.nn.Embedding, torch.nn.EmbeddingBag)
REASON = "_kernjit_left_alone"  # The attribute in which `convert` notes why it passed over a module.


class _Counts(NamedTuple):
    reached: int  # In FP8 layers.
    missed: dict[str, int]  # By the parameter's name, largest first.


class Coverage(_Counts):
    """Counts the elements of a model's matrix weights."""

    # Why `convert` left experts alone, by the module's name. It is no field, since programs unpack the two counts.
    reasons: Mapping[str, str] = MappingProxyType({})

    def __repr__(self) -> str:
        return f"Coverage(reached={self.reached}, missed={self.missed}, reasons={dict(self.reasons)})"

    @property
    def share(self) -> float:
        return self.reached / max(self.reached + sum(self.missed.values()), 1)

    def __str__(self) -> str:
        text = f"FP8 layers hold {self.share:.1%} of the model's matrix weights"
        if self.missed:
            text += f"; the largest of the rest is {next(iter(self.missed))}"
        for reason in dict.fromkeys(self.reasons.values()):
            first, *others = (name for name, its in self.reasons.items() if its == reason)
            more = f" and {len(others)} more" if others else ""
            text += f". FP8 would be slower for {first or 'the model'}{more}: {reason}"
        return text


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
    report = Coverage(sum(reached.values()), dict(sorted(missed, key=lambda entry: -entry[1])))
    report.reasons = {
        name: why for name, module in model.named_modules() if (why := vars(module).get(REASON))
    }
    return report
