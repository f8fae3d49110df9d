"""The layer."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..ops import Quantized, amax
from ..ops._gate import is_traced
from ._checks import check_floats
from ._delayed import DelayedState
from ._function import Delayed, LinearFunction
from ._main_grad import main_grad_of
from ._passes import Settings
from ._recipes import BlockScaling, DelayedScaling, Recipe
from ._weights import fitted, quantize_weight

DEFAULT_RECIPE = BlockScaling()
_NOT_DELAYED = Delayed()


def _moved(copy: Quantized, device: torch.device) -> Quantized:
    transposed = copy.transposed and _moved(copy.transposed, device)
    return Quantized(copy.q.to(device), copy.scale.to(device), copy.block, copy.layout, transposed)


def _refreshed(old: Quantized | None, new: Quantized) -> Quantized:
    """Keeps the old memory where it fits, since CUDA graphs hold its address."""
    if old is None or (old.q.shape, old.q.device) != (new.q.shape, new.q.device):
        return new
    old.q.copy_(new.q)
    old.scale.copy_(new.scale)
    return old._replace(transposed=new.transposed and _refreshed(old.transposed, new.transposed))


def placements_of(tensor: Tensor) -> tuple[object, ...]:
    """Empty unless it is a DTensor."""
    return getattr(tensor, "placements", ())


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` with FP8 products. The parameters keep their dtype, and any sizes will do.

    Each pass quantizes the weight that it sees, unless `kernjit.nn.freeze` has made a copy.
    """

    # No buffers, which `Module.to` would convert to 16 bits.
    _frozen: Quantized | None = None
    _captured: Quantized | None = None  # A CUDA graph reads this copy, so it has to outlive `unfreeze`.
    _frozen_placements: tuple[object, ...] = ()  # Those of the weight whose shard was copied.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe = DEFAULT_RECIPE,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._adopt(recipe)

    def _adopt(self, recipe: Recipe) -> None:
        self._recipe = checked(recipe)
        self._frozen = self._captured = None
        self.delayed = (
            DelayedState(recipe, self.weight.device) if isinstance(recipe, DelayedScaling) else None
        )

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() == 0 or input.shape[-1] != self.in_features:
            raise ValueError(f"the input has shape {list(input.shape)}: expected [..., {self.in_features}]")
        weight, bias = self.weight, self.bias
        if self._frozen is not None and self._frozen_placements != placements_of(weight):
            raise ValueError(
                "weight was distributed in another way at freeze: call freeze again, or unfreeze"
            )
        if placements_of(weight) and placements_of(input) and (bias is None or placements_of(bias)):
            from ._parallel import on_shards  # DTensor is slow to import, and not in every build.

            return on_shards(self._forward_local, input, weight, bias)  # type: ignore[arg-type]
        return self._forward_local(input, weight, bias)

    def _forward_local(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        recipe, frozen, device = self._recipe, self._frozen, input.device.type
        check_floats(input=input, weight=weight if frozen is None else None, bias=bias)
        if frozen is not None and frozen.q.device != input.device:
            raise ValueError(f"the frozen weight is on {frozen.q.device}, and input is on {input.device}")
        if frozen is None and weight.shape[1:] != input.shape[-1:]:  # The GEMM's padding could hide it.
            raise ValueError(f"weight has shape {list(weight.shape)}: expected [N, {input.shape[-1]}]")
        if (
            frozen is not None
            and input.is_cuda
            and not is_traced()
            and torch.cuda.is_current_stream_capturing()
        ):
            self._captured = frozen
        settings = Settings(
            recipe.activations,
            recipe.weights,
            recipe.gradient_format,
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else input.dtype,
            recipe.gradient_format is not None and weight.requires_grad and torch.is_grad_enabled(),
        )
        state = _NOT_DELAYED
        if (delayed := self.delayed) is not None:
            state = Delayed(*delayed.known_multipliers(), *(delayed.amaxes if self.training else ()))
        x = input.flatten(0, -2) if input.dim() > 1 else input[None]
        with_main_grad = torch.compiler.is_compiling() and main_grad_of(weight) is not None
        y: Tensor = LinearFunction.apply(x, weight, bias, settings, frozen, with_main_grad, state)  # type: ignore[no-untyped-call]
        return y if input.dim() == 2 else y.view(*input.shape[:-1], y.shape[1])

    def _local_weight(self) -> Tensor:
        """What a pass multiplies by: its shard under tensor parallelism, but not under fully_shard, which gathers."""
        weight: Any = self.weight
        is_split = any(placement.is_shard() for placement in getattr(weight, "placements", ()))
        is_gathered = getattr(self, "_is_fsdp_managed_module", False)
        return weight.to_local() if is_split and not is_gathered else self.weight

    def _freeze(self, for_backward: bool) -> None:
        old, recipe = self._frozen or self._captured, self._recipe
        transpose = for_backward and recipe.gradient_format is not None
        transpose |= old is not None and old.transposed is not None
        multiplier = None if self.delayed is None else self.delayed.known_multipliers()[1]
        # Inference tensors could be neither refreshed outside that mode nor saved for a backward pass.
        with torch.inference_mode(False), torch.no_grad():
            weight = self._local_weight()
            if multiplier is not None:
                multiplier = fitted(multiplier, amax(weight))
            self._frozen = _refreshed(old, quantize_weight(weight, recipe.weights, multiplier, transpose))
        self._frozen_placements = placements_of(self.weight)

    def named_modules(self, *arguments: Any, **keywords: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        """Leaves out the delayed state: RowwiseParallel takes every module listed here for a linear layer."""
        modules = super().named_modules(*arguments, **keywords)
        return ((name, module) for name, module in modules if not isinstance(module, DelayedState))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *others)
        # A checkpoint with no FP8 state starts delayed scaling afresh: the old history was of other weights.
        key = f"{prefix}delayed._extra_state"
        if (
            self.delayed is not None
            and key not in state_dict
            and any(k.startswith(prefix) for k in state_dict)
        ):
            state_dict[key] = DelayedState(self.delayed.recipe, self.weight.device).get_extra_state()
        # Under a parametrization, other keys than "weight" make the weight.
        if self._frozen is None or all(k == f"{prefix}bias" or not k.startswith(prefix) for k in state_dict):
            return
        if self.weight.is_meta or placements_of(self._local_weight()):
            self._frozen = None  # There is nothing here to copy, so each pass quantizes what it sees.
            return
        if self.delayed is not None:  # PyTorch loads it after this layer, and the copy needs its multiplier.
            self.delayed.set_extra_state(state_dict[key])
        self._freeze(for_backward=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self._frozen is not None and self._frozen.q.device != self.weight.device:
            self._frozen = None if self._frozen.q.is_meta else _moved(self._frozen, self.weight.device)
        return self

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self._recipe}"


def checked(recipe: Recipe) -> Recipe:
    if not isinstance(recipe, Recipe) or type(recipe) is Recipe:
        raise TypeError(
            f"recipe is {recipe!r}: expected BlockScaling(), CurrentScaling(), DelayedScaling() or Rowwise()"
        )
    return recipe
