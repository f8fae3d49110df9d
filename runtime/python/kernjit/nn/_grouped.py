"""One layer of experts under autograd, and the steps that any such layer is made of."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..ops import Quantized, gemm
from ..ops._custom_op import CustomOp, dispatch
from ..ops._gate import admit
from ..ops._k_groups import clear_rows, multiply_groups, quantize_groups
from ._cast import PAD, cast, recipe_fields
from ._checks import check_floats
from ._recipes import BlockScaling, Recipe

BLOCKS = BlockScaling()
ROWS = recipe_fields(BLOCKS.activations, "e4m3")
# A weight is quantized for this many of the product's columns at a time. The input's gradient comes last, when
# all the other gradients exist, and a whole copy would then raise the peak above that of 16 bits.
_MOST_COLUMNS = 4096


def cast_rows(x: Tensor, ends: Tensor | None, prologue: str | None = None, **inputs: Tensor) -> list[Tensor]:
    """Codes and scales for `product`. With `ends`, those for `multiply_groups` follow."""
    return quantize_groups(x, ends, ROWS, PAD, prologue, inputs)


def _product(
    q: Tensor, scale: Tensor, weight: Tensor, sizes: Tensor, ends: Tensor | None, dtype: torch.dtype
) -> Tensor:
    a, y = Quantized(q, scale, (1, 128), "gemm"), _new_product(q, scale, weight, sizes, ends, dtype)
    blocks = max(-(-y.shape[1] // 128), 1)
    parts = -(-blocks * 128 // _MOST_COLUMNS)
    width = -(-blocks // parts) * 128
    for part, out in zip(weight.split(width, 1), y.split(width, 1), strict=True):
        b = cast(part, BLOCKS.weights, "e4m3", None, pad_rows=False, transpose=False)
        gemm(a, b, group_sizes=sizes, out=out)
        del b
    if ends is not None:
        clear_rows(y, ends[-1])
    return y


def _new_product(q: Tensor, scale: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return q.new_empty((q.shape[0], weight.shape[1]), dtype=others[-1])


# One op, or torch.compile could make the backward pass's copy of the weight early, and hold it until then.
_product_op = CustomOp(
    "grouped_product",
    "(Tensor q, Tensor scale, Tensor weight, Tensor sizes, Tensor? ends, ScalarType dtype) -> Tensor",
    _product,
    _new_product,
)


def product(
    rows: Sequence[Tensor], weight: Tensor, sizes: Tensor, ends: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """rows · weightᵀ for each group. Rows of no group are zeros if `ends` is given, and else not written."""
    return dispatch(_product, _product_op, rows[0], rows[1], weight, sizes, ends, dtype)


def ends_of(sizes: Tensor, x: Tensor) -> Tensor:
    return sizes.clamp(0, x.shape[0]).cumsum(0)


def take_saved(ctx: Any) -> list[Any]:
    """The caller then frees each tensor by dropping it, unless the graph is retained."""
    saved = list(ctx.saved_tensors)
    if not torch.compiler.is_compiling():
        ctx.maybe_clear_saved_tensors()
    return saved


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, sizes: Tensor, wants_dw: bool) -> Tensor:
        ends = ends_of(sizes, x)
        rows = cast_rows(x, ends if wants_dw else None)
        ctx.save_for_backward(weight, sizes, ends, *rows[2:])
        return product(rows, weight, sizes, ends, x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight, sizes, ends, *x_t = take_saved(ctx)
        rows = cast_rows(dy.contiguous(), ends if x_t else None)
        dw = multiply_groups(rows[2:], x_t, ends, weight.dtype) if x_t else None
        rows, x_t = rows[:2], []
        dx = product(rows, weight.mT, sizes, ends, dy.dtype) if ctx.needs_input_grad[0] else None
        return dx, dw, None, None


def checked_rows(x: Tensor, group_sizes: Tensor, recipe: Recipe, **weights: Tensor) -> Tensor:
    """`x` as the casts take it. The first of `weights` is what it will be multiplied by."""
    if not isinstance(recipe, BlockScaling):
        raise TypeError(f"recipe is {recipe!r}: expected BlockScaling(), whose scales never span two experts")
    check_floats(x=x, **weights)
    admit(group_sizes=group_sizes)
    if group_sizes.dtype not in (torch.int32, torch.int64) or group_sizes.device != x.device:
        raise ValueError(
            f"group_sizes is {group_sizes.dtype} on {group_sizes.device}: expected int32 or int64 on {x.device}"
        )
    name, weight = next(iter(weights.items()))
    if x.dim() != 2 or weight.dim() != 3 or (*group_sizes.shape, x.shape[1]) != weight.shape[::2]:
        raise ValueError(
            f"x is {list(x.shape)}, {name} {list(weight.shape)} and group_sizes {list(group_sizes.shape)}: "
            "expected [M, K], [G, N, K] and [G]"
        )
    if group_sizes.shape[0] == 0:
        raise ValueError("group_sizes is empty: expected one or more groups")
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return x.contiguous()


def wants_gradient(weight: Tensor) -> bool:
    return weight.requires_grad and torch.is_grad_enabled()


def grouped_linear(x: Tensor, weight: Tensor, group_sizes: Tensor, recipe: Recipe = BLOCKS) -> Tensor:
    """Multiplies each group of the rows of `x`, [M, K], by its own matrix of `weight`, [G, N, K], transposed.

    `group_sizes` stays on the device. Rows past the last group give zeros, and get no gradient.
    """
    x = checked_rows(x, group_sizes, recipe, weight=weight)
    y: Tensor = _LinearFunction.apply(x, weight, group_sizes, wants_gradient(weight))  # type: ignore[no-untyped-call]
    return y
