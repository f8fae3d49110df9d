"""FP8 copies of weights, kept for those who ask."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from ..ops import Quantized, amax
from ..ops._gate import admit
from ._linear import Linear, placements_of
from ._weights import fitted, quantize_weight

_Model = TypeVar("_Model", bound=torch.nn.Module)


def _refreshed(old: Quantized | None, new: Quantized) -> Quantized:
    """Keeps the old memory where it fits, since CUDA graphs hold its address."""
    if old is None or (old.q.shape, old.q.device) != (new.q.shape, new.q.device):
        return new
    old.q.copy_(new.q)
    old.scale.copy_(new.scale)
    return old._replace(transposed=new.transposed and _refreshed(old.transposed, new.transposed))


def _weight_of(layer: Linear) -> Tensor:
    """What a pass multiplies by: its shard under tensor parallelism, but not under fully_shard, which gathers."""
    weight: Any = layer.weight
    is_split = any(placement.is_shard() for placement in getattr(weight, "placements", ()))
    is_gathered = getattr(layer, "_is_fsdp_managed_module", False)
    return weight.to_local() if is_split and not is_gathered else layer.weight


def freeze(model: _Model) -> _Model:
    """Quantizes the weights of a model's FP8 layers now. They use these copies until `unfreeze`.

    A frozen layer does not see changes to its weight. Call `freeze` again: CUDA graphs then follow too.
    """
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Linear)}
    # Inference tensors could be neither refreshed outside that mode nor saved for a backward pass.
    with torch.inference_mode(False), torch.no_grad():
        for name, layer in layers.items():  # So that a refusal changes no layer.
            admit(**{f"{name}.weight".lstrip("."): _weight_of(layer)})
        for layer in layers.values():
            old, recipe = layer._frozen or layer._captured, layer.recipe
            transpose = layer.training and recipe.gradient_format is not None
            transpose |= old is not None and old.transposed is not None
            multiplier = None if layer.delayed is None else layer.delayed.known_multipliers()[1]
            if multiplier is not None:
                multiplier = fitted(multiplier, amax(_weight_of(layer)))
            layer._frozen = _refreshed(
                old, quantize_weight(_weight_of(layer), recipe.weights, multiplier, transpose)
            )
            layer._frozen_placements = placements_of(layer.weight)
    return model


def unfreeze(model: _Model) -> _Model:
    """Drops the copies, so that each pass quantizes the weight that it sees again."""
    for layer in model.modules():
        if isinstance(layer, Linear):
            layer._frozen = None
    return model
