"""Transformers' stacked experts, trained through `grouped_linear`."""

import functools
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Parameter

from ._grouped import grouped_linear


class Experts(torch.nn.Module):
    """Mixed into the class of a module that Transformers' `use_experts_implementation` has decorated."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    act_fn: Any
    _apply_gate: Any

    def _project(self, name: str, rows: Tensor, ids: Tensor, sizes: Tensor) -> Tensor:
        weight = getattr(self, name)
        y = grouped_linear(rows, weight.mT if self.is_transposed else weight, sizes)
        if not self.has_bias:
            return y
        bias: Tensor = getattr(self, f"{name}_bias")
        # In float32, or its gradient would be summed in 16 bits.
        return y + bias.float()[ids.clamp(max=len(bias) - 1)].to(y.dtype)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if not self.training:  # In decoding, to quantize every expert would cost far more than FP8 saves.
            return cast(Tensor, super().forward(hidden_states, top_k_index, top_k_weights))
        first, second = matrices_of(self)
        count, top_k = len(getattr(self, first)), top_k_index.shape[-1]
        # An id that is out of range, as for another rank's expert, sorts behind the last group.
        is_here = (top_k_index >= 0) & (top_k_index < count)
        ids, order = top_k_index.where(is_here, count).flatten().sort(stable=True)
        sizes = torch.searchsorted(ids, torch.arange(count + 1, device=ids.device)).diff()

        y = self._project(first, hidden_states[order // top_k], ids, sizes)
        y = self._project(second, self._apply_gate(y) if self.has_gate else self.act_fn(y), ids, sizes)
        chosen: Tensor = y[order.argsort()].unflatten(0, top_k_index.shape)
        return (chosen * top_k_weights.where(is_here, 0)[..., None]).sum(1).to(hidden_states.dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot find a class that was made at run time."""
        return _new, (type(self).__bases__[1],), self.__getstate__()  # type: ignore[no-untyped-call]


def matrices_of(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def are_experts(module: torch.nn.Module) -> bool:
    """Plain ones: not quantized, not distributed, and with no `forward` of their own that would hide ours."""
    if not hasattr(module, "is_concatenated") or "forward" in vars(module):
        return False
    weights = [getattr(module, name, None) for name in matrices_of(module)]
    return all(type(weight) is Parameter and weight.dim() == 3 and weight.itemsize > 1 for weight in weights)


def as_linear(experts: Any) -> torch.nn.Linear:
    """One expert's first layer, on the meta device."""
    weight = getattr(experts, matrices_of(experts)[0])
    rows, columns = (weight.mT if experts.is_transposed else weight).shape[1:]
    return torch.nn.Linear(columns, rows, experts.has_bias, "meta", weight.dtype)


@functools.cache
def fp8_class(original: type) -> type:
    return original if issubclass(original, Experts) else type(original.__name__, (Experts, original), {})


def _new(original: type) -> object:
    return object.__new__(fp8_class(original))
