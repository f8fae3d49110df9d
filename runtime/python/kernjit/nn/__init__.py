"""A linear layer whose three matrix products run in FP8."""

from ._freeze import freeze, unfreeze
from ._linear import Linear, convert
from ._recipes import BlockScaling, CurrentScaling, DelayedScaling, Recipe, Rowwise
from ._step import step

__all__ = [
    "BlockScaling",
    "CurrentScaling",
    "DelayedScaling",
    "Linear",
    "Recipe",
    "Rowwise",
    "convert",
    "freeze",
    "step",
    "unfreeze",
]
