"""Transformers' stacked experts, trained through `grouped_mlp` or `grouped_linear`."""

import functools
import sys
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.modules import module as modules

from .._own_code import is_own
from ._grouped import grouped_linear
from ._grouped_mlp import fuses, grouped_mlp
from ._payoff import why_slower

_SILUS = ("torch.nn.modules.activation", "SiLU"), ("transformers.activations", "SiLUActivation")


class _Gather(torch.autograd.Function):
    """x[order // copies], for a permutation `order`. Its gradient is a gather too, where autograd's would sort."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return x.index_select(0, order // copies)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = dy.index_select(0, ctx.saved_tensors[0])
        return dx if ctx.copies == 1 else dx.unflatten(0, (-1, ctx.copies)).sum(1), None, None, None


_gather: Callable[[Tensor, Tensor, Tensor, int], Tensor] = _Gather.apply


class Experts(torch.nn.Module):
    """Mixed into the class of a module that Transformers' `use_experts_implementation` has decorated."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    act_fn: Any
    _apply_gate: Any

    def _project(self, name: str, rows: Tensor, ids: Tensor, sizes: Tensor) -> Tensor:
        y = grouped_linear(rows, _matrix(self, name), sizes)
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

        inverse = order.argsort()
        y = _gather(hidden_states, order, inverse, top_k)
        if _is_plain_swiglu(self):
            y = grouped_mlp(y, _matrix(self, first), _matrix(self, second), sizes, save_fp8=True)
        else:
            y = self._project(first, y, ids, sizes)
            y = self._project(second, self._apply_gate(y) if self.has_gate else self.act_fn(y), ids, sizes)
        chosen: Tensor = _gather(y, inverse, order, 1).unflatten(0, top_k_index.shape)
        return (chosen * top_k_weights.where(is_here, 0)[..., None]).sum(1).to(hidden_states.dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot find a class that was made at run time."""
        return _new, (type(self).__bases__[1],), self.__getstate__()  # type: ignore[no-untyped-call]


def matrices_of(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _matrix(experts: Any, name: str) -> Tensor:
    """As [G, N, K]."""
    weight: Tensor = getattr(experts, name)
    return weight.mT if experts.is_transposed else weight


def _is_plain_swiglu(experts: Any) -> bool:
    """`grouped_mlp` calls neither the gate nor the activation, so it would hide any change to them."""
    if not experts.has_gate or experts.has_bias or "_apply_gate" in experts.__dict__:
        return False
    silu, moe = experts.act_fn, sys.modules["transformers.integrations.moe"]
    kind = type(silu)
    if (kind.__module__, kind.__name__) not in _SILUS or "forward" in silu.__dict__:
        return False
    for hooks in "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks":
        if getattr(silu, hooks) or getattr(modules, "_global" + hooks):
            return False
    return (
        kind.__call__ is torch.nn.Module.__call__
        and is_own(kind.forward, sys.modules[kind.__module__].__file__, "forward")
        and is_own(type(experts)._apply_gate, moe.__file__, "_default_apply_gate")
    )


def why_left_alone(experts: Any, rows: int) -> str | None:
    first, second = (_matrix(experts, name).shape for name in matrices_of(experts))
    return why_slower(first[1:], second[1:], _is_plain_swiglu(experts) and fuses(second[2]), rows)


def are_experts(module: torch.nn.Module) -> bool:
    """Plain ones: not quantized, not distributed, and with no `forward` of their own that would hide ours."""
    if not hasattr(module, "is_concatenated") or "forward" in vars(module):
        return False
    weights = [getattr(module, name, None) for name in matrices_of(module)]
    return all(type(weight) is Parameter and weight.dim() == 3 and weight.itemsize > 1 for weight in weights)


def as_linear(experts: Any) -> torch.nn.Linear:
    """One expert's first layer, on the meta device."""
    weight = _matrix(experts, matrices_of(experts)[0])
    rows, columns = weight.shape[1:]
    return torch.nn.Linear(columns, rows, experts.has_bias, "meta", weight.dtype)


@functools.cache
def fp8_class(original: type) -> type:
    return original if issubclass(original, Experts) else type(original.__name__, (Experts, original), {})


def _new(original: type) -> object:
    return object.__new__(fp8_class(original))
