"""The launches of a linear layer's two passes. They can be replayed, unless there is a `main_grad`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops import Quantized, gemm
from ..ops._recipes import Block
from ..ops._replay import Results
from ..ops._spec import Tensors
from ._cast import PAD, cast
from ._recipes import BlockScaling
from ._weights import product, transposed

# Takes dyᵀ and xᵀ, and gives what autograd gets as the weight's gradient.
Deliver = Callable[[Quantized, Quantized], Tensor | None]


class Settings(NamedTuple):
    activations: str
    weights: str
    gradient_format: str | None
    dtype: torch.dtype
    wants_weight_gradient: bool


class Frozen(NamedTuple):
    """How to read a frozen weight. Its codes then stand for the weight, and their scales for its multiplier."""

    block: Block
    layout: str
    is_transposed: bool


class Backward(NamedTuple):
    settings: Settings
    frozen: Frozen | None
    x_dtype: torch.dtype | None  # None if the input needs no gradient.
    weight_dtype: torch.dtype
    weight_shape: torch.Size


def _has_many_tokens(dy: Tensor) -> bool:
    """The input's gradient is then larger than the weight's, and the peak is lower if it comes second."""
    many = dy.shape[0] >= dy.shape[1]
    if torch.compiler.is_compiling():  # Not worth a second compile.
        return torch.fx.experimental.symbolic_shapes.statically_known_true(many)
    return many


def _transposes_apart(settings: Settings, x: Tensor) -> bool:
    """Whether xᵀ is made from a copy by an op of its own, which torch.compile can place where it likes.

    It then waits for the backward pass wherever x follows from tensors that are saved anyway. But its kernel has
    the number of tokens compiled in, and one scale for all of x would need a second amax.
    """
    return (
        torch.compiler.is_compiling()
        and settings.activations == BlockScaling.activations
        and torch.fx.experimental.symbolic_shapes.has_static_value(x.shape[0])
        and x.shape[0] % PAD == 0
    )


def _transposes_first(dy: Tensor, weight_shape: torch.Size) -> bool:
    """Whether compiled code must make xᵀ before dx.

    Else it fuses the kernel that makes x again with those that read dx. That saves a read, and holds all their
    tensors at once, which counts where they outgrow the weight.
    """
    return torch.compiler.is_compiling() and torch.fx.experimental.symbolic_shapes.statically_known_true(
        dy.shape[0] > max(weight_shape)
    )


def forward_pass(options: tuple[Settings, Frozen | None], tensors: Tensors) -> Results:
    """Gives the output with its padding, x's amax if the recipe reports one, and xᵀ's codes and scales."""
    settings, frozen = options
    x, x_multiplier, weight, scaling, bias = tensors.values()
    # Tokens are padded with or without autograd, so that a checkpoint's two forwards take the same kernel.
    pad, transpose = settings.gradient_format is not None, settings.wants_weight_gradient
    apart = transpose and _transposes_apart(settings, x)
    a = cast(x, settings.activations, "e4m3", x_multiplier, pad_rows=pad, transpose=transpose and not apart)
    x_t = a.transposed
    if apart:
        x_t = cast(x.T.contiguous(), settings.activations, "e4m3", None, pad_rows=True, transpose=False)
    if frozen is None:
        y = product(a, weight, bias, scaling, settings.weights, settings.dtype)
    else:
        y = gemm(a, Quantized(weight, scaling, frozen.block, frozen.layout), bias, dtype=settings.dtype)
    return y, a.amax, *((None, None) if x_t is None else (x_t.q, x_t.scale))


def _input_gradient(
    options: Backward, dy: Quantized, weight: Tensor, scaling: Tensor, after: Tensor | None
) -> Tensor:
    settings, frozen, dtype, _, shape = options
    assert dtype is not None
    if frozen is None:
        return product(dy, weight, None, scaling, settings.weights, dtype, after)
    b = Quantized(weight, scaling, frozen.block, frozen.layout)
    return gemm(dy, b if frozen.is_transposed else transposed(b, shape[1]), dtype=dtype)


def _weight_gradient(options: Backward, dy_t: Quantized, x_t: Quantized) -> Tensor:
    dw = gemm(dy_t, x_t, dtype=options.weight_dtype, tokens="k")
    if dw.shape == options.weight_shape:
        return dw
    # Autograd would copy a slice too. For a DTensor that is a collective, which would hang if only some
    # ranks' shards had padding.
    rows, columns = options.weight_shape
    return dw[:rows, :columns].clone(memory_format=torch.contiguous_format)


def backward_pass(options: Backward, tensors: Tensors, deliver: Deliver | None = None) -> Results:
    """Gives dx with its padding, dw and dy's amax. A weight that is not frozen comes as its transposed view."""
    dy, dy_multiplier, weight, scaling, x_t, x_t_scale = tensors.values()
    tensors.clear()
    preset, format = options.settings.activations, options.settings.gradient_format
    assert format is not None
    g = cast(dy, preset, format, dy_multiplier, pad_rows=True, transpose=x_t is not None)

    # From here on each FP8 copy has one name, which goes as soon as its product is made.
    for_dw = g.transposed and (g.transposed, Quantized(x_t, x_t_scale, g.block, g.layout))
    for_dx = None if options.x_dtype is None else Quantized(g.q, g.scale, g.block, g.layout)
    dy_amax, weight_first = g.amax, _has_many_tokens(dy)
    after = x_t_scale if _transposes_first(dy, options.weight_shape) else None
    del g, dy, x_t, x_t_scale
    dx = dw = None
    if deliver is None:
        deliver = partial(_weight_gradient, options)
    if for_dw and weight_first:
        dw, for_dw = deliver(*for_dw), None
    if for_dx:
        dx, for_dx = _input_gradient(options, for_dx, weight, scaling, after), None
    if for_dw:
        dw = deliver(*for_dw)
    return dx, dw, dy_amax
