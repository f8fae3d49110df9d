"""To FP8 and back."""

import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._runtime import to_json
from ._call import DTYPES, Tensors, constant, dispatch, dtype_named, encode, run
from ._spec import SpecBuilder

Block = str | tuple[int, int]


class Quantized(NamedTuple):
    """FP8 codes with their scales, and what it takes to read those: x ≈ q · scale."""

    q: Tensor
    scale: Tensor
    block: Block = "row"  # What shares a scale: "tensor", "row" or (rows, columns).
    layout: str = "plain"  # Of `scale`: "plain" or "gemm".
    transposed: "Quantized | None" = None  # From `transpose=True`.
    amax: Tensor | None = None  # From delayed scaling.


def _expanded(recipe: object) -> Any:
    spec = {"op": "quantize", "x": {"dtype": "f32", "shape": [1, 1]}, "recipe": recipe}
    return json.loads(_native.canonical(to_json(spec)))["recipe"]


@functools.lru_cache(maxsize=1024)
def _parse_recipe(options: str) -> tuple[torch.dtype, Block, str]:
    recipe = _expanded(json.loads(options)["recipe"])
    block = recipe["block"] if isinstance(recipe["block"], str) else tuple(recipe["block"])
    return DTYPES[recipe["format"]], block, recipe.get("scale_layout", "plain")


@constant
def _recipe(options: str) -> tuple[torch.dtype, Block, str]:
    """The format, block and layout, with the preset expanded."""
    return _parse_recipe(options)


def _describe_quantize(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    builder = SpecBuilder("quantize", tensors, **options)
    builder.data("x", -2)
    builder.small("scale", "scale_ub", "row_counts", "multiplier", "amax")
    rule = _expanded(options["recipe"])["rule"]
    # Either would be taken for an output, and overwritten.
    if tensors["scale"] is not None and rule != "static":
        raise ValueError(f'scale is an input of the rule "static" alone, and this recipe has "{rule}"')
    if tensors["amax"] is not None and tensors["multiplier"] is not None:
        raise ValueError("amax is an output of delayed scaling: give either amax or multiplier")
    return builder


def _quantize(
    x: Tensor,
    scale: Tensor | None,
    scale_ub: Tensor | None,
    row_counts: Tensor | None,
    multiplier: Tensor | None,
    amax: Tensor | None,
    options: str,
) -> list[Tensor]:
    inputs = {
        "x": x,
        "scale": scale,
        "scale_ub": scale_ub,
        "row_counts": row_counts,
        "multiplier": multiplier,
        "amax": amax,
    }
    tensors = run(_describe_quantize, options, inputs.copy())
    names = ("q", "scale", "q_t", "scale_t", "amax")
    return [tensors[name] for name in names if tensors.get(name) is not inputs.get(name)]


_quantize_op = torch.library.custom_op("kernjit::quantize", _quantize, mutates_args=())


def _round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def _scale_shape(shape: list[int], block: Block, layout: str) -> list[int]:
    if isinstance(block, str):
        return shape[:-1] if block == "row" and len(shape) > 1 else [1]
    *batches, rows, columns = shape if len(shape) > 1 else [1, *shape]
    down, across = (rows + block[0] - 1) // block[0], (columns + block[1] - 1) // block[1]
    if layout == "plain":
        return [*batches, down, across]
    return [*batches, across, _round_up(down, 4)] if block[0] == 1 else [*batches, down, _round_up(across, 4)]


@_quantize_op.register_fake
def _fake_quantize(
    x: Tensor,
    scale: Tensor | None,
    scale_ub: Tensor | None,
    row_counts: Tensor | None,
    multiplier: Tensor | None,
    amax: Tensor | None,
    options: str,
) -> list[Tensor]:
    dtype, block, layout = _recipe(options)
    members = json.loads(options)
    padded = list(x.shape)
    padded[-1] = _round_up(padded[-1], members["pad_to"])
    if x.dim() > 1:
        padded[-2] = _round_up(padded[-2], members["pad_rows_to"])
    outputs = []
    for shape in [padded, [*padded[:-2], padded[-1], padded[-2]]] if members["transpose"] else [padded]:
        outputs.append(x.new_empty(shape, dtype=dtype))
        outputs.append(x.new_empty(_scale_shape(shape, block, layout), dtype=torch.float32))
    if scale is not None:
        del outputs[1]
    if multiplier is not None:
        outputs.append(x.new_empty(1, dtype=torch.float32))
    return outputs


def quantize(
    x: Tensor,
    recipe: str | Mapping[str, Any] = "fbgemm_row",
    *,
    pad_to: int = 1,
    pad_rows_to: int = 1,
    transpose: bool = False,
    scale: Tensor | None = None,
    scale_ub: Tensor | None = None,
    row_counts: Tensor | None = None,
    multiplier: Tensor | None = None,
    amax: Tensor | None = None,
) -> Quantized:
    """Quantizes `x`, whose second-last axis holds the tokens. The keywords are the spec's keys.

    The recipe "static" reads `scale`, and "te_delayed" reads `multiplier`.
    """
    options = encode(recipe=recipe, pad_to=pad_to, pad_rows_to=pad_rows_to, transpose=transpose)
    _, block, layout = _recipe(options)
    q, *rest = dispatch(_quantize, _quantize_op, x, scale, scale_ub, row_counts, multiplier, amax, options)
    if scale is None:
        scale, *rest = rest
    transposed = Quantized(rest[0], rest[1], block, layout) if transpose else None
    return Quantized(q, scale, block, layout, transposed, None if multiplier is None else rest[-1])


def _describe_dequantize(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    dtype = options.pop("dtype")
    builder = SpecBuilder("dequantize", tensors, scale=options, out={"dtype": dtype})
    builder.data("q", -2)
    builder.small("scale")
    return builder


def _dequantize(q: Tensor, scale: Tensor, options: str) -> Tensor:
    out: Tensor = run(_describe_dequantize, options, {"q": q, "scale": scale})["out"]
    return out


_dequantize_op = torch.library.custom_op("kernjit::dequantize", _dequantize, mutates_args=())
_dequantize_op.register_fake(
    lambda q, scale, options: q.new_empty(q.shape, dtype=dtype_named(json.loads(options)["dtype"]))
)


def dequantize(x: Quantized, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Each code times its scale."""
    options = encode(block=x.block, layout=x.layout, dtype=dtype)
    return dispatch(_dequantize, _dequantize_op, x.q, x.scale, options)


def _describe_amax(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    builder = SpecBuilder("amax", tensors)
    builder.data("x", -2)
    return builder


def _amax(x: Tensor) -> Tensor:
    out: Tensor = run(_describe_amax, "{}", {"x": x})["amax"]
    return out


_amax_op = torch.library.custom_op("kernjit::amax", _amax, mutates_args=())
_amax_op.register_fake(lambda x: x.new_empty(1, dtype=torch.float32))


def amax(x: Tensor) -> Tensor:
    """The largest |x|, skipping NaN, as float32 [1]. Ranks can reduce it and pass it to `quantize`."""
    return dispatch(_amax, _amax_op, x)
