"""What a recipe means once the compiler has expanded its preset."""

import functools
import json
from typing import Any

from .. import _native
from .._runtime import to_json
from . import _scales
from ._options import constant
from ._spec import SpecBuilder

Block = str | tuple[int, int]


def _expanded(recipe: object) -> Any:
    spec = {"op": "quantize", "x": {"dtype": "f32", "shape": [1, 1]}, "recipe": recipe}
    return json.loads(_native.canonical(to_json(spec)))["recipe"]


@functools.lru_cache(maxsize=1024)
def _grid_of(options: str) -> tuple[Block, str]:
    recipe = _expanded(json.loads(options)["recipe"])
    block = recipe["block"] if isinstance(recipe["block"], str) else tuple(recipe["block"])
    return block, recipe.get("scale_layout", "plain")


@constant
def grid_of(options: str) -> tuple[Block, str]:
    """The block and the layout of the scales that the options' recipe makes."""
    return _grid_of(options)


def describe_scalars(builder: SpecBuilder, scale: str) -> None:
    """The inputs that a rule may read. `scale` is the op's name for a static one."""
    names = [
        name for name in (scale, "scale_ub", "multiplier", "amax") if builder.tensors.get(name) is not None
    ]
    for name in names:
        _scales.as_vector(builder, name)
    builder.small(*names)
    rule = _expanded(builder.spec.get("recipe"))["rule"]
    # Either would be taken for an output, and overwritten.
    if scale in names and rule != "static":
        raise ValueError(f'{scale} is an input of the rule "static" alone, and this recipe has "{rule}"')
    if "amax" in names and "multiplier" in names:
        raise ValueError("amax is an output of delayed scaling: give either amax or multiplier")
