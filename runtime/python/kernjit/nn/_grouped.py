"""The three products of a layer of experts, under autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..ops import gemm
from ..ops._custom_op import CustomOp, dispatch
from ..ops._gate import admit
from ..ops._k_groups import multiply_groups, spread_groups
from ._cast import cast, recipe_fields
from ._checks import check_floats
from ._recipes import BlockScaling, Recipe

_BLOCKS = BlockScaling()
_GROUPS = recipe_fields(_BLOCKS.activations, "e4m3")


def _product(x: Tensor, weight: Tensor, sizes: Tensor) -> Tensor:
    a = cast(x, _BLOCKS.activations, "e4m3", None, pad_rows=False, transpose=False)
    b = cast(weight, _BLOCKS.weights, "e4m3", None, pad_rows=False, transpose=False)
    return gemm(a, b, group_sizes=sizes, dtype=x.dtype)


# One op, or torch.compile could make the backward pass's copy of the weight early, and hold it until then.
_product_op = CustomOp(
    "grouped_product",
    "(Tensor x, Tensor weight, Tensor sizes) -> Tensor",
    _product,
    lambda x, weight, sizes: x.new_empty((x.shape[0], weight.shape[1])),
)


class _GroupedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, sizes: Tensor, wants_weight_gradient: bool) -> Tensor:
        kept: tuple[Tensor, ...] = ()
        if wants_weight_gradient:
            ends = sizes.clamp(0, x.shape[0]).cumsum(0)
            kept = (ends, *spread_groups(x, ends, _GROUPS))
        ctx.save_for_backward(weight, sizes, *kept)
        return dispatch(_product, _product_op, x, weight, sizes)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight, sizes, *kept = ctx.saved_tensors
        dy = dy.contiguous()
        dx = dispatch(_product, _product_op, dy, weight.mT, sizes) if ctx.needs_input_grad[0] else None
        dw = None
        if kept:
            ends, *x = kept
            dw = multiply_groups(spread_groups(dy, ends, _GROUPS), x, ends, weight.dtype)
        return dx, dw, None, None


def grouped_linear(x: Tensor, weight: Tensor, group_sizes: Tensor, recipe: Recipe = _BLOCKS) -> Tensor:
    """Multiplies each group of the rows of `x`, [M, K], by its own matrix of `weight`, [G, N, K], transposed.

    `group_sizes` stays on the device. Rows past the last group give zeros, and get no gradient.
    """
    if not isinstance(recipe, BlockScaling):
        raise TypeError(f"recipe is {recipe!r}: expected BlockScaling(), whose scales never span two experts")
    check_floats(x=x, weight=weight)
    admit(group_sizes=group_sizes)
    if group_sizes.dtype not in (torch.int32, torch.int64) or group_sizes.device != x.device:
        raise ValueError(
            f"group_sizes is {group_sizes.dtype} on {group_sizes.device}: expected int32 or int64 on {x.device}"
        )
    if x.dim() != 2 or weight.dim() != 3 or (*group_sizes.shape, x.shape[1]) != weight.shape[::2]:
        raise ValueError(
            f"x is {list(x.shape)}, weight {list(weight.shape)} and group_sizes {list(group_sizes.shape)}: "
            "expected [M, K], [G, N, K] and [G]"
        )
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    wants_weight_gradient = weight.requires_grad and torch.is_grad_enabled()
    y: Tensor = _GroupedFunction.apply(x, weight, group_sizes, wants_weight_gradient)  # type: ignore[no-untyped-call]
    return y
