"""Products that sum over the tokens of each group, as the weight gradients of experts do."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ._call import run
from ._custom_op import CustomOp, dispatch
from ._options import decoded, dtype_named, encode
from ._shapes import ShapeQuery
from ._spec import SpecBuilder, Tensors


def _describe_spread(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    builder = SpecBuilder("quantize", tensors, k_ends={"shape": tensors["k_ends"].shape}, **options)
    builder.data("x", -1)
    builder.small("k_ends")
    return builder


def _spread(x: Tensor, ends: Tensor, options: str) -> list[Tensor]:
    tensors = run(_describe_spread, options, {"x": x.T, "k_ends": ends})
    return [tensors["q"], tensors["scale"]]


def _fake_spread(x: Tensor, ends: Tensor, options: str) -> list[Tensor]:
    query = ShapeQuery("quantize", decoded(options), "recipe")
    query.spec["x"] = {"dtype": "f32", "shape": query.sizes(x.T.shape)}
    query.spec["k_ends"] = {"dtype": "i64", "shape": [int(ends.shape[0])]}
    return list(query.new_outputs(x).values())


_spread_op = CustomOp(
    "spread_groups", "(Tensor x, Tensor ends, str options) -> Tensor[]", _spread, _fake_spread
)


def spread_groups(x: Tensor, ends: Tensor, recipe: Mapping[str, Any]) -> list[Tensor]:
    """The codes and scales of xᵀ. The recipe must have 1 x 128 blocks in the gemm layout."""
    return dispatch(_spread, _spread_op, x, ends, encode(recipe=recipe))


def _describe_product(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    builder = SpecBuilder("gemm", tensors, k_ends={"shape": tensors["k_ends"].shape}, out=options)
    for name in "a", "b":
        builder.data(name, -1, multiple_of=128)
        builder.spec[f"{name}_scale"] = {"block": [1, 128], "layout": "gemm"}
    builder.small("a_scale", "b_scale", "k_ends")
    return builder


def _product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, ends: Tensor, options: str) -> Tensor:
    tensors = {"a": a, "a_scale": a_scale, "b": b, "b_scale": b_scale, "k_ends": ends}
    out: Tensor = run(_describe_product, options, tensors)["out"]
    return out


_product_op = CustomOp(
    "multiply_groups",
    "(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, Tensor ends, str options) -> Tensor",
    _product,
    lambda a, _, b, __, ends, options: a.new_empty(
        (ends.shape[0], a.shape[0], b.shape[0]), dtype=dtype_named(decoded(options)["dtype"])
    ),
)


def multiply_groups(a: list[Tensor], b: list[Tensor], ends: Tensor, dtype: torch.dtype) -> Tensor:
    """aᵀ · b for each group. Both come from `spread_groups`, with these `ends`."""
    return dispatch(_product, _product_op, *a, *b, ends, encode(dtype=dtype))
