"""Groups of tokens in training: their casts, and the products that sum over them, as weight gradients do."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ._call import run
from ._custom_op import CustomOp, dispatch
from ._expressions import add_inputs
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


def _describe_rows(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    inputs, x, ends = options.pop("inputs"), tensors["x"], tensors["k_ends"]
    builder = SpecBuilder("quantize", tensors, **options)
    builder.data("x", -2)
    for name in inputs:
        builder.data(name, -2 if tensors[name].dim() == 2 else None, within="inputs")
    builder.small_with_shapes("k_ends")
    if (
        x.dim() == 3
    ):  # Batches interleave in these outputs of the joined matrix, and follow each other in the rest.
        for name in ("q",) if ends is None else ("q", "scale_t"):
            builder.spec[name] = {"strides": [x.shape[2], x.shape[0] * x.shape[2], 1]}
    return builder


def _rows(x: Tensor, ends: Tensor | None, inputs: list[Tensor], options: str) -> list[Tensor]:
    tensors: Tensors = {"x": x, "k_ends": ends}
    add_inputs(tensors, decoded(options)["inputs"], inputs)
    tensors = run(_describe_rows, options, tensors)
    names = ("q", "scale") if ends is None else ("q", "scale", "q_t", "scale_t")
    if x.dim() == 2:
        return [tensors[name] for name in names]
    return [
        tensors[name].transpose(0, 1).flatten(1) if name in ("q", "scale_t") else tensors[name].flatten(0, 1)
        for name in names
    ]


def _fake_rows(x: Tensor, ends: Tensor | None, inputs: list[Tensor], options: str) -> list[Tensor]:
    query = ShapeQuery("quantize", decoded(options), "recipe pad_to transpose prologue")
    width = x.shape[-1] * (x.shape[0] if x.dim() == 3 else 1)
    query.spec["x"] = {
        "dtype": "f32",
        "shape": [*query.sizes(x.shape[-2:-1]), query.width(width, "prologue")],
    }
    if ends is not None:
        query.spec["k_ends"] = {"dtype": "i64", "shape": [int(ends.shape[0])]}
    return list(query.new_outputs(x).values())


_rows_op = CustomOp(
    "quantize_groups", "(Tensor x, Tensor? ends, Tensor[] inputs, str options) -> Tensor[]", _rows, _fake_rows
)


def quantize_groups(
    x: Tensor,
    ends: Tensor | None,
    recipe: Mapping[str, Any],
    pad_to: int,
    prologue: str | None,
    inputs: Mapping[str, Tensor],
) -> list[Tensor]:
    """The codes and scales of x. With `ends`, those of `spread_groups` follow, from the same read.

    Matrices of [B, M, C] come out side by side, as [M, B C]. C must then be a multiple of 128, as must the
    width of a prologue's result.
    """
    options = encode(
        recipe=recipe, pad_to=pad_to, transpose=ends is not None, prologue=prologue, inputs=tuple(inputs)
    )
    outputs = dispatch(_rows, _rows_op, x, ends, list(inputs.values()), options)
    if ends is None or prologue is not None or x.shape[1] % pad_to == 0:
        return outputs
    q, scale, q_t, scale_t = outputs  # Its padding would become rows or columns of the weight's gradient.
    return [q, scale, q_t[: x.shape[1]], scale_t[:, : (x.shape[1] + 3) // 4 * 4]]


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
    """aᵀ · b for each group. Both are spread out by these `ends`."""
    return dispatch(_product, _product_op, *a, *b, ends, encode(dtype=dtype))


def _describe_clear(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    builder = SpecBuilder("clear_rows", tensors)
    builder.data("x", -2)
    builder.small("row_counts")
    return builder


def clear_rows(x: Tensor, count: Tensor) -> None:
    """Zeroes the rows after the first `count`. It has no custom op, so call it within another."""
    run(_describe_clear, "{}", {"x": x, "row_counts": count})
