"""Weights in parts: a list of matrices as arguments of a custom op, and as operands of a spec."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ._factors import Factor, Weights, as_weights, describe_weight_scales
from ._spec import SpecBuilder, Tensors

_MOST_PARTS = 4
_OPERANDS = [f"b{i}{suffix}" for i in range(_MOST_PARTS) for suffix in ("", "_scale", "_bias")]
# The first part takes the places of a whole b. The others follow an expression's inputs, with no gap.
PARTS_SCHEMA = ", ".join(f"Tensor? further{i}=None" for i in range(len(_OPERANDS) - 3))


def split_parts(b: Sequence[Weights], bias: Any) -> tuple[Factor, Any, tuple[Any, ...], Sequence[Any]]:
    """Into the first part, its bias, and the other parts' kinds of scale and tensors."""
    if not 1 <= len(b) <= _MOST_PARTS:
        raise ValueError(f"b has {len(b)} parts: expected 1 to {_MOST_PARTS}")
    biases = [None] * len(b) if bias is None else bias
    if not isinstance(biases, (list, tuple)) or len(biases) != len(b):
        raise ValueError(f"b has {len(b)} parts, so bias must be a list with a tensor or None for each")
    kinds, tensors = [], []
    for i in range(1, len(b)):
        part = as_weights(b[i], "b")
        kinds.append((part.block, part.layout))
        tensors += [part.q, part.scale, biases[i]]
    return as_weights(b[0], "b"), biases[0], tuple(kinds), tensors


def add_parts(tensors: Tensors, further: Sequence[Tensor | None]) -> None:
    """Names the operands of each part, those of the first too. Those at the end may be left out if None."""
    given = tensors.pop("b"), tensors.pop("b_scale"), tensors.pop("bias"), *further
    tensors.update(zip(_OPERANDS, given, strict=False))


def describe_parts(builder: SpecBuilder, kinds: Sequence[Sequence[Any]]) -> None:
    """From each part's block and layout."""
    spec = builder.spec
    spec["b"] = []
    named = {f"b{i}": kind for i, kind in enumerate(kinds)}
    describe_weight_scales(builder, named)
    for name in named:
        builder.data(name)
        builder.small_with_shapes(f"{name}_bias")
        keys = [key for key in ("scale", "bias", "packing") if f"{name}_{key}" in spec]
        spec["b"].append({"codes": spec.pop(name), **{key: spec.pop(f"{name}_{key}") for key in keys}})
