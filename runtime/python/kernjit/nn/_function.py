"""A linear layer under autograd."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..ops import Quantized, amax
from ..ops._replay import replayed
from ._cast import first_rows
from ._main_grad import add_product, main_grad_of_this_pass, stand_in, traced_gradient
from ._passes import Backward, Frozen, Settings, backward_pass, forward_pass
from ._weights import fitted

_Operand = tuple[Frozen | None, Tensor, Tensor | None]  # The weight, and its scales or multiplier.


class Delayed(NamedTuple):
    """A layer's multipliers, and where it keeps the largest values that it has seen."""

    x_multiplier: Tensor | None = None
    weight_multiplier: Tensor | None = None
    dy_multiplier: Tensor | None = None
    x_amax: Tensor | None = None
    weight_amax: Tensor | None = None
    dy_amax: Tensor | None = None


def _note_amax(found: Tensor | None, seen: Tensor | None) -> None:
    if seen is not None:
        seen.clamp_(min=found)  # A maximum, so that a recomputed forward changes nothing.


def _multiplier_for(weight: Tensor, multiplier: Tensor | None, seen: Tensor | None) -> Tensor | None:
    if multiplier is None and seen is None:
        return None
    _note_amax(found := amax(weight), seen)
    return None if multiplier is None else fitted(multiplier, found)


def _operand(copy: Quantized, is_transposed: bool) -> _Operand:
    return Frozen(copy.block, copy.layout, is_transposed), copy.q, copy.scale


class LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        settings: Settings,
        copy: Quantized | None,
        traced_with_main_grad: bool,
        delayed: Delayed,
    ) -> Tensor:
        used: _Operand
        kept: _Operand  # For the backward pass.
        if copy is None:
            used = kept = (
                None,
                weight,
                _multiplier_for(weight, delayed.weight_multiplier, delayed.weight_amax),
            )
        else:
            used, kept = _operand(copy, False), _operand(copy.transposed or copy, copy.transposed is not None)
        frozen, b, scaling = used
        tensors = {
            "x": x,
            "x_multiplier": delayed.x_multiplier,
            "weight": b,
            "scaling": scaling,
            "bias": bias,
        }
        y, x_amax, *x_t = replayed(forward_pass, (settings, frozen), tensors)
        _note_amax(x_amax, delayed.x_amax)
        ctx.options = (settings, kept[0], x.dtype, weight.dtype, weight.shape)
        ctx.dy_amax, ctx.traced_weight = delayed.dy_amax, weight if traced_with_main_grad else None
        ctx.save_for_backward(delayed.dy_multiplier, *kept[1:], *x_t)
        rows = first_rows(y, x.shape[0])
        return y if rows is y else rows.detach()  # Autograd would forbid changing a view in place.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        settings, frozen, x_dtype, weight_dtype, weight_shape = ctx.options
        if settings.gradient_format is None:
            raise RuntimeError(
                "Rowwise is for inference: train with BlockScaling, CurrentScaling or DelayedScaling"
            )
        wants_dx, _, wants_db, *_ = ctx.needs_input_grad
        db = dy.sum(0, dtype=torch.float32) if wants_db else None
        options = Backward(settings, frozen, x_dtype if wants_dx else None, weight_dtype, weight_shape)
        names = ("dy", "dy_multiplier", "weight", "scaling", "x_t", "x_t_scale")
        tensors = dict(zip(names, (dy.contiguous(), *ctx.saved_tensors), strict=True))
        if frozen is None:
            tensors["weight"] = tensors["weight"].T
        main_grad = None
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()  # So that they can be freed, unless the graph is retained.
            main_grad = main_grad_of_this_pass(node := ctx.next_functions[1][0])
        if ctx.traced_weight is not None:
            dx, dw, dy_amax = backward_pass(options, tensors, partial(traced_gradient, ctx.traced_weight))
        elif main_grad is not None and settings.wants_weight_gradient:
            dx, _, dy_amax = backward_pass(options, tensors, partial(add_product, main_grad))
            dw = stand_in(node)
        else:
            dx, dw, dy_amax = replayed(backward_pass, options, tensors)
        _note_amax(dy_amax, ctx.dy_amax)
        return None if dx is None else first_rows(dx, dy.shape[0]), dw, db, None, None, None, None
