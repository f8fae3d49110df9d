"""FP8 copies of weights, kept for those who ask."""

from typing import TypeVar

import torch

from ._checks import check_floats
from ._linear import Linear

_Model = TypeVar("_Model", bound=torch.nn.Module)


def freeze(model: _Model) -> _Model:
    """Quantizes the weights of a model's FP8 layers now. They use these copies until `unfreeze`.

    `load_state_dict` renews them. After any other change to a weight, call `freeze` again. CUDA graphs follow.
    """
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Linear)}
    for name, layer in layers.items():  # So that a refusal changes no layer.
        check_floats(**{f"{name}.weight".lstrip("."): layer._local_weight()})
    for layer in layers.values():
        layer._freeze(for_backward=layer.training)
    return model


def unfreeze(model: _Model) -> _Model:
    """Drops the copies, so that each pass quantizes the weight that it sees again."""
    for layer in model.modules():
        if isinstance(layer, Linear):
            layer._frozen = None
    return model
