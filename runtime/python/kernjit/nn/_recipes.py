"""How a layer quantizes its input, its weight and its output's gradient."""

from dataclasses import dataclass
from typing import ClassVar, Literal


@dataclass(frozen=True)
class Recipe:
    """The base of the recipes. Each names presets of `kernjit.quantize`."""

    activations: ClassVar[str]
    weights: ClassVar[str]
    gradient_format: ClassVar[str | None]  # None if the recipe does not train.


@dataclass(frozen=True)
class BlockScaling(Recipe):
    """A power-of-two scale for each 1 x 128 of activations and gradients, and each 128 x 128 of weights."""

    activations = "te_1x128"
    weights = "te_128x128"
    gradient_format = "e4m3"


@dataclass(frozen=True)
class CurrentScaling(Recipe):
    """One scale for each tensor, from its own amax."""

    activations = "te_current"
    weights = "te_current"
    gradient_format = "e5m2"


@dataclass(frozen=True)
class DelayedScaling(Recipe):
    """One scale for each tensor, from the amax of earlier steps. It needs `kernjit.nn.step`."""

    activations = "te_delayed"
    weights = "te_delayed"
    gradient_format = "e5m2"

    history: int = 1024
    margin: int = 0
    algorithm: Literal["max", "most_recent"] = "max"

    def __post_init__(self) -> None:
        if self.history < 1:
            raise ValueError(f"history is {self.history}: expected 1 or more steps")
        if self.algorithm not in ("max", "most_recent"):
            raise ValueError(f'algorithm is {self.algorithm!r}: expected "max" or "most_recent"')


@dataclass(frozen=True)
class Rowwise(Recipe):
    """A scale for each token and each output channel. For inference."""

    activations = "fbgemm_row"
    weights = "fbgemm_row"
    gradient_format = None


def named(name: str) -> Recipe:
    """The recipe whose scales cover what those of `kernjit.transformers.from_pretrained`'s do."""
    recipes = {"block": BlockScaling(), "rowwise": Rowwise(), "tensor": CurrentScaling()}
    if name not in recipes:
        raise ValueError(f"recipe is {name!r}: expected one of {', '.join(recipes)}, or a Recipe")
    return recipes[name]
