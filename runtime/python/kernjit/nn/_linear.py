"""The layer, its autograd function, and the conversion of models."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..ops import Quantized, gemm, quantize
from ._delayed import DelayedState
from ._recipes import BlockScaling, DelayedScaling, Recipe
from ._weights import PAD, Use, forget, product

_Model = TypeVar("_Model", bound=torch.nn.Module)
_DEFAULT = BlockScaling()


class _Settings(NamedTuple):
    preset: str
    gradient_format: str | None
    weight: Use
    dtype: torch.dtype
    wants_weight_gradient: bool


def _quantize(
    x: Tensor, recipe: Any, rows: int, transpose: bool, multiplier: Tensor | None, seen: Tensor | None
) -> Quantized:
    result = quantize(x, recipe, pad_to=PAD, pad_rows_to=rows, transpose=transpose, multiplier=multiplier)
    if seen is not None:
        # A maximum, so that a recomputed forward changes nothing.
        seen.clamp_(min=result.amax)
    return result


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        settings: _Settings,
        x_multiplier: Tensor | None,
        weight_multiplier: Tensor | None,
        dy_multiplier: Tensor | None,
        x_amax: Tensor | None,
        dy_amax: Tensor | None,
    ) -> Tensor:
        # Tokens are padded with or without autograd, so that a checkpoint's two forwards take the same kernel.
        rows = 1 if settings.gradient_format is None else PAD
        a = _quantize(x, settings.preset, rows, settings.wants_weight_gradient, x_multiplier, x_amax)
        x_t, x_t_scale = (None, None) if a.transposed is None else (a.transposed.q, a.transposed.scale)
        ctx.save_for_backward(x_t, x_t_scale, weight, weight_multiplier, dy_multiplier)
        ctx.settings, ctx.dy_amax, ctx.x_dtype = settings, dy_amax, x.dtype
        y = product(a, weight, bias, weight_multiplier, settings.weight, settings.dtype)
        return y[: x.shape[0]].detach()  # Autograd would forbid changing a view in place.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        settings: _Settings = ctx.settings
        x_t, x_t_scale, weight, weight_multiplier, dy_multiplier = ctx.saved_tensors
        if settings.gradient_format is None:
            raise RuntimeError(
                "Rowwise is for inference: train with BlockScaling, CurrentScaling or DelayedScaling"
            )
        recipe = {"preset": settings.preset, "format": settings.gradient_format}
        g = _quantize(dy.contiguous(), recipe, PAD, x_t is not None, dy_multiplier, ctx.dy_amax)
        dx = dw = db = None
        if ctx.needs_input_grad[0]:
            dx = product(g, weight, None, weight_multiplier, settings.weight, ctx.x_dtype, backward=True)
            dx = dx[: dy.shape[0]]
        if g.transposed is not None:
            x = Quantized(x_t, x_t_scale, g.block, g.layout)
            dw = gemm(g.transposed, x, dtype=weight.dtype, tokens="k")
            dw = dw[: weight.shape[0], : weight.shape[1]]
        if ctx.needs_input_grad[2]:
            db = dy.sum(0, dtype=torch.float32)
        return dx, dw, db, None, None, None, None, None, None


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` with FP8 products. The parameters keep their dtype, and any sizes will do."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe = _DEFAULT,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._adopt(recipe)

    def _adopt(self, recipe: Recipe) -> None:
        self._recipe = _checked(recipe)
        self.delayed = (
            DelayedState(recipe, self.weight.device) if isinstance(recipe, DelayedScaling) else None
        )

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() == 0 or input.shape[-1] != self.in_features:
            raise ValueError(f"the input has shape {list(input.shape)}: expected [..., {self.in_features}]")
        recipe, weight, device = self._recipe, self.weight, input.device.type
        trains = recipe.gradient_format is not None
        is_parameter = isinstance(weight, torch.nn.Parameter)
        settings = _Settings(
            recipe.activations,
            recipe.gradient_format,
            Use(recipe.weights, trains and self.training, is_parameter, weight.requires_grad),
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else input.dtype,
            trains and weight.requires_grad and torch.is_grad_enabled(),
        )
        state: list[Tensor | None] = [None] * 5
        if self.delayed is not None:
            x_amax, _, dy_amax = self.delayed.amaxes if self.training else (None, None, None)
            state = [*self.delayed.multipliers, x_amax, dy_amax]
        y: Tensor = _LinearFunction.apply(  # type: ignore[no-untyped-call]
            input.reshape(-1, self.in_features), weight, self.bias, settings, *state
        )
        return y.view(*input.shape[:-1], self.out_features)

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        forget(self.weight)  # Loading a shard leaves the gathered weight's version as it was.
        super()._load_from_state_dict(*arguments, **keywords)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self._recipe}"


def _checked(recipe: Recipe) -> Recipe:
    if not isinstance(recipe, Recipe) or type(recipe) is Recipe:
        raise TypeError(
            f"recipe is {recipe!r}: expected BlockScaling(), CurrentScaling(), DelayedScaling() or Rowwise()"
        )
    return recipe


def convert(
    model: _Model, recipe: Recipe = _DEFAULT, skip: Callable[[str, torch.nn.Linear], bool] | None = None
) -> _Model:
    """Turns a model's linear layers into FP8 ones, in place, but for those where `skip(name, layer)` holds.

    Parameters, hooks and ties stay as they are. Other subclasses of `torch.nn.Linear` are left alone.
    """
    _checked(recipe)
    for name, layer in list(model.named_modules()):
        if type(layer) in (torch.nn.Linear, Linear) and not (skip and skip(name, layer)):
            layer.__class__ = Linear
            layer._adopt(recipe)
    return model
