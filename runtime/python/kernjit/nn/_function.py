"""The three products of a linear layer, under autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..ops import Quantized, amax, gemm
from ._cast import cast, first_rows
from ._main_grad import add_product, main_grad_of_this_pass, stand_in
from ._weights import fitted, product, transposed


class Settings(NamedTuple):
    activations: str
    weights: str
    gradient_format: str | None
    dtype: torch.dtype
    wants_weight_gradient: bool


def _note_amax(found: Tensor | None, seen: Tensor | None) -> None:
    if seen is not None:
        seen.clamp_(min=found)  # A maximum, so that a recomputed forward changes nothing.


def _multiplier_for(weight: Tensor, multiplier: Tensor | None, seen: Tensor | None) -> Tensor | None:
    if multiplier is None and seen is None:
        return None
    _note_amax(found := amax(weight), seen)
    return None if multiplier is None else fitted(multiplier, found)


def _has_many_tokens(dy: Tensor) -> bool:
    """The input's gradient is then larger than the weight's, and the peak is lower if it comes second."""
    many = dy.shape[0] >= dy.shape[1]
    if torch.compiler.is_compiling():  # Not worth a second compile.
        return torch.fx.experimental.symbolic_shapes.statically_known_true(many)
    return many


def _input_gradient(ctx: Any, dy: Quantized, weight: Tensor, scaling: Tensor) -> Tensor:
    if ctx.frozen is None:
        return product(dy, weight, None, scaling, ctx.settings.weights, ctx.x_dtype, backward=True)
    block, layout, is_transposed = ctx.frozen
    b = Quantized(weight, scaling, block, layout)
    return gemm(dy, b if is_transposed else transposed(b, ctx.weight_shape[1]), dtype=ctx.x_dtype)


def _weight_gradient(ctx: Any, dy_t: Quantized, x_t: Quantized) -> Tensor | None:
    if torch.compiler.is_compiling():
        if ctx.traced_main_grad is not None:
            add_product(ctx.traced_main_grad, dy_t, x_t)
            return dy_t.q.new_zeros(ctx.weight_shape, dtype=ctx.weight_dtype)
    elif (main_grad := main_grad_of_this_pass(node := ctx.next_functions[1][0])) is not None:
        add_product(main_grad, dy_t, x_t)
        return stand_in(node)
    dw = gemm(dy_t, x_t, dtype=ctx.weight_dtype, tokens="k")
    if dw.shape == ctx.weight_shape:
        return dw
    # Autograd would copy a slice too. For a DTensor that is a collective, which would hang if only some
    # ranks' shards had padding.
    rows, columns = ctx.weight_shape
    return dw[:rows, :columns].clone(memory_format=torch.contiguous_format)


class LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        settings: Settings,
        frozen: Quantized | None,
        traced_main_grad: Tensor | None,
        x_multiplier: Tensor | None,
        weight_multiplier: Tensor | None,
        dy_multiplier: Tensor | None,
        x_amax: Tensor | None,
        weight_amax: Tensor | None,
        dy_amax: Tensor | None,
    ) -> Tensor:
        # Tokens are padded with or without autograd, so that a checkpoint's two forwards take the same kernel.
        pad, transpose = settings.gradient_format is not None, settings.wants_weight_gradient
        a = cast(x, settings.activations, "e4m3", x_multiplier, pad_rows=pad, transpose=transpose)
        _note_amax(a.amax, x_amax)
        x_t = (None, None) if a.transposed is None else (a.transposed.q, a.transposed.scale)
        ctx.settings, ctx.dy_amax, ctx.x_dtype = settings, dy_amax, x.dtype
        ctx.weight_shape, ctx.weight_dtype = weight.shape, weight.dtype
        ctx.traced_main_grad = traced_main_grad
        if frozen is None:
            ctx.frozen = None
            weight_multiplier = _multiplier_for(weight, weight_multiplier, weight_amax)
            ctx.save_for_backward(*x_t, dy_multiplier, weight, weight_multiplier)
            y = product(a, weight, bias, weight_multiplier, settings.weights, settings.dtype)
        else:
            kept = frozen if frozen.transposed is None else frozen.transposed
            ctx.frozen = (kept.block, kept.layout, frozen.transposed is not None)
            ctx.save_for_backward(*x_t, dy_multiplier, kept.q, kept.scale)
            y = gemm(a, frozen, bias, dtype=settings.dtype)
        return first_rows(y, x.shape[0]).detach()  # Autograd would forbid changing a view in place.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        settings: Settings = ctx.settings
        # If the layer was frozen, the weight is its codes and the scaling their scales.
        x_t, x_t_scale, dy_multiplier, weight, scaling = ctx.saved_tensors
        if settings.gradient_format is None:
            raise RuntimeError(
                "Rowwise is for inference: train with BlockScaling, CurrentScaling or DelayedScaling"
            )
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()  # So that `del` frees them, unless the graph is retained.
        db = dy.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        preset, format = settings.activations, settings.gradient_format
        g = cast(dy.contiguous(), preset, format, dy_multiplier, pad_rows=True, transpose=x_t is not None)
        _note_amax(g.amax, ctx.dy_amax)

        # From here on each FP8 copy has one name, which goes as soon as its product is made.
        for_dw = g.transposed and (g.transposed, Quantized(x_t, x_t_scale, g.block, g.layout))
        for_dx = Quantized(g.q, g.scale, g.block, g.layout) if ctx.needs_input_grad[0] else None
        del g, x_t, x_t_scale
        dx = dw = None
        if for_dw and _has_many_tokens(dy):
            dw, for_dw = _weight_gradient(ctx, *for_dw), None
        if for_dx:
            dx, for_dx = first_rows(_input_gradient(ctx, for_dx, weight, scaling), dy.shape[0]), None
        if for_dw:
            dw = _weight_gradient(ctx, *for_dw)
        return dx, dw, db, None, None, None, None, None, None, None, None, None
