"""The conversion of models."""

import logging
import warnings
from collections.abc import Callable
from typing import SupportsIndex, TypeVar

import torch

from ._coverage import REASON, coverage
from ._experts import Experts, are_experts, as_linear, fp8_class, why_left_alone
from ._linear import DEFAULT_RECIPE, Linear, checked
from ._recipes import BlockScaling, Recipe, named

_Model = TypeVar("_Model", bound=torch.nn.Module)
_log = logging.getLogger("kernjit.nn")


def convert(
    model: _Model,
    recipe: Recipe | str = DEFAULT_RECIPE,
    skip: Callable[[str, torch.nn.Linear], bool] | None = None,
    *,
    expert_rows: int | None = 4096,
) -> _Model:
    """Turns a model's linear layers into FP8 ones, in place, but for those where `skip(name, layer)` holds.

    `recipe` may be "block", "rowwise" or "tensor", as for `kernjit.transformers.from_pretrained`.
    Parameters, hooks and ties stay as they are. Other subclasses of `torch.nn.Linear` are left alone.
    Under BlockScaling it also takes Transformers' stacked experts, which `skip` sees as one expert's layer.
    It leaves those alone that would be slower in FP8 with `expert_rows` rows each in a pass. None takes them all.
    It logs the model's `coverage`, at the level INFO.
    """
    if expert_rows is not None and not (isinstance(expert_rows, SupportsIndex) and expert_rows >= 1):
        raise ValueError(f"expert_rows is {expert_rows!r}: expected a whole number from 1, or None")
    recipe = named(recipe) if isinstance(recipe, str) else recipe
    takes_experts, converted = isinstance(checked(recipe), BlockScaling), False
    for name, layer in list(model.named_modules()):
        if type(layer) in (torch.nn.Linear, Linear) and not (skip and skip(name, layer)):
            layer.__class__ = Linear
            layer._adopt(recipe)
            converted = True
        elif takes_experts and are_experts(layer) and not (skip and skip(name, as_linear(layer))):
            if (
                expert_rows
                and not isinstance(layer, Experts)
                and (reason := why_left_alone(layer, expert_rows))
            ):
                vars(layer)[REASON] = reason
                continue
            vars(layer).pop(REASON, None)
            layer.__class__ = fp8_class(layer.__class__)
            converted = True
    report = coverage(model)
    if not converted and report.reasons:
        warnings.warn(f"kernjit.nn.convert converted no layer. {report}", stacklevel=2)
    elif not converted:
        warnings.warn(
            "kernjit.nn.convert converted no layer: it takes plain torch.nn.Linear ones. "
            "For an FP8 checkpoint, call kernjit.transformers.from_pretrained",
            stacklevel=2,
        )
    _log.info("%s", report)
    return model
