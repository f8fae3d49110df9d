"""Linear layers and experts whose three matrix products run in FP8."""

from ._convert import convert
from ._coverage import Coverage, coverage
from ._freeze import freeze, unfreeze
from ._grouped import grouped_linear
from ._grouped_mlp import grouped_mlp
from ._linear import Linear
from ._recipes import BlockScaling, CurrentScaling, DelayedScaling, Recipe, Rowwise
from ._step import step

__all__ = [
    "BlockScaling",
    "Coverage",
    "CurrentScaling",
    "DelayedScaling",
    "Linear",
    "Recipe",
    "Rowwise",
    "convert",
    "coverage",
    "freeze",
    "grouped_linear",
    "grouped_mlp",
    "step",
    "unfreeze",
]
