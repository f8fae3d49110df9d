"""The conversion of models."""

import logging
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from ._coverage import coverage
from ._experts import are_experts, as_linear, fp8_class
from ._linear import DEFAULT_RECIPE, Linear, checked
from ._recipes import BlockScaling, Recipe, named

_Model = TypeVar("_Model", bound=torch.nn.Module)
_log = logging.getLogger("kernjit.nn")


def convert(
    model: _Model,
    recipe: Recipe | str = DEFAULT_RECIPE,
    skip: Callable[[str, torch.nn.Linear], bool] | None = None,
) -> _Model:
    """Turns a model's linear layers into FP8 ones, in place, but for those where `skip(name, layer)` holds.

    `recipe` may be "block", "rowwise" or "tensor", as for `kernjit.transformers.from_pretrained`.
    Parameters, hooks and ties stay as they are. Other subclasses of `torch.nn.Linear` are left alone.
    Under BlockScaling it also takes Transformers' stacked experts, which `skip` sees as one expert's layer.
    It logs the model's `coverage`, at the level INFO.
    """
    recipe = named(recipe) if isinstance(recipe, str) else recipe
    takes_experts, converted = isinstance(checked(recipe), BlockScaling), False
    for name, layer in list(model.named_modules()):
        if type(layer) in (torch.nn.Linear, Linear) and not (skip and skip(name, layer)):
            layer.__class__ = Linear
            layer._adopt(recipe)
            converted = True
        elif takes_experts and are_experts(layer) and not (skip and skip(name, as_linear(layer))):
            layer.__class__ = fp8_class(layer.__class__)
            converted = True
    if not converted:
        warnings.warn(
            "kernjit.nn.convert converted no layer: it takes plain torch.nn.Linear ones. "
            "For an FP8 checkpoint, call kernjit.transformers.from_pretrained",
            stacklevel=2,
        )
    _log.info("%s", coverage(model))
    return model
