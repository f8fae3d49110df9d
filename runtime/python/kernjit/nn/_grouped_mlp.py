"""Both layers of SwiGLU experts as one function. The activation and its gradient exist only in FP8."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..ops._k_groups import multiply_groups, spread_groups
from ._grouped import (
    BLOCKS,
    ROWS,
    cast_rows,
    checked_rows,
    ends_of,
    grouped_linear,
    product,
    take_saved,
    wants_gradient,
)
from ._recipes import Recipe

# x is the activation's gradient, once for the gate half and once for the up half.
_GRADIENT = "x * sigmoid(g) * where(is_up, g, u * (1 + g * (1 - sigmoid(g))))"


def fuses(inner: int) -> bool:
    """The halves of the gradient are cast apart, so no block of scales may lie across both."""
    return inner > 0 and inner % 128 == 0


def _cast_gradient(dh: Tensor, y: Tensor, ends: Tensor | None) -> list[Tensor]:
    g, u = y.chunk(2, 1)
    is_up = torch.arange(2, dtype=torch.float32, device=y.device).view(2, 1, 1)
    return cast_rows(dh.expand(2, -1, -1), ends, _GRADIENT, g=g, u=u, is_up=is_up)


class _MlpFunction(torch.autograd.Function):
    """The order of the steps, and dropping each tensor after its last one, keep the peak below bf16's.

    In y and dh the rows of no group hold anything. They reach no other row, and no weight's gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate_up: Tensor,
        down: Tensor,
        sizes: Tensor,
        wants_dw1: bool,
        wants_dw2: bool,
        save_fp8: bool,
    ) -> Tensor:
        ends = ends_of(sizes, x)
        rows = cast_rows(x, ends if wants_dw1 and save_fp8 else None)
        y = product(rows, gate_up, sizes, None, x.dtype)
        kept = rows[2:] or (x if wants_dw1 else None, None)
        rows = cast_rows(y, ends if wants_dw2 else None, "silu(gate) * up")
        ctx.save_for_backward(gate_up, down, sizes, ends, y, *kept, *rows[2:])
        return product(rows, down, sizes, ends, x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gate_up, down, sizes, ends, y, x, x_scale, *h_t = take_saved(ctx)
        dx = dw1 = None
        rows = cast_rows(dy.contiguous(), ends if h_t else None)
        dw2 = multiply_groups(rows[2:], h_t, ends, down.dtype) if h_t else None
        rows, h_t = rows[:2], []
        if x is not None or ctx.needs_input_grad[0]:
            dh = product(rows, down.mT, sizes, None, dy.dtype)
            del rows
            rows = _cast_gradient(dh, y, None if x is None else ends)
            del dh, y
        if x is not None:
            if x_scale is None:
                x, x_scale = spread_groups(x, ends, ROWS)
            dw1 = multiply_groups(rows[2:], [x, x_scale], ends, gate_up.dtype)
            rows, x, x_scale = rows[:2], None, None
        if ctx.needs_input_grad[0]:
            dx = product(rows, gate_up.mT, sizes, ends, dy.dtype)
        return dx, dw1, dw2, None, None, None, None


def grouped_mlp(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    group_sizes: Tensor,
    recipe: Recipe = BLOCKS,
    *,
    save_fp8: bool = False,
) -> Tensor:
    """`grouped_linear` by `gate_up`, [G, 2 I, K], then silu(gate) * up, then `grouped_linear` by `down`, [G, N, I].

    With `save_fp8` the backward pass keeps an FP8 copy of `x`, and not `x`. That is better if nothing else holds `x`.
    """
    x = checked_rows(x, group_sizes, recipe, gate_up=gate_up, down=down)
    if down.dim() != 3 or (down.shape[0], 2 * down.shape[2]) != gate_up.shape[:2]:
        raise ValueError(
            f"gate_up is {list(gate_up.shape)} and down {list(down.shape)}: expected [G, 2 I, K] and [G, N, I]"
        )
    if not fuses(down.shape[2]):
        gate, up = grouped_linear(x, gate_up, group_sizes).chunk(2, 1)
        return grouped_linear(torch.nn.functional.silu(gate) * up, down, group_sizes)
    options = wants_gradient(gate_up), wants_gradient(down), save_fp8
    y: Tensor = _MlpFunction.apply(x, gate_up, down, group_sizes, *options)  # type: ignore[no-untyped-call]
    return y
