"""To FP8 and back."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from . import _scales
from ._call import mark_written, run
from ._custom_op import CustomOp, dispatch
from ._expressions import INPUTS_SCHEMA, add_inputs, describe_inputs, split_inputs
from ._options import decoded, dtype_named, encode, encode_values
from ._recipes import Block, describe_scalars, grid_of
from ._shapes import ShapeQuery
from ._spec import SpecBuilder, Tensors


class Quantized(NamedTuple):
    """FP8 codes with their scales, and what it takes to read those: x ≈ q · scale."""

    q: Tensor
    scale: Tensor
    block: Block = "row"  # What shares a scale: "tensor", "row" or (rows, columns).
    layout: str = "plain"  # Of `scale`: "plain" or "gemm".
    transposed: "Quantized | None" = None  # From `transpose=True`.
    amax: Tensor | None = None  # From delayed scaling.


def _describe_quantize(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    inputs = options.pop("inputs", ())
    if (dtype := options.pop("dtype", None)) is not None:
        options["q"] = {"dtype": dtype}
    builder = SpecBuilder("quantize", tensors, **options)
    if tensors["weight"] is not None:
        builder.spec.setdefault("norm", {})
    # A transposed view, such as a weight in the backward pass, is read in vectors along the named axis.
    x = tensors["x"]
    is_transposed = x is not None and x.dim() > 1 and x.stride(-2) == 1 and x.stride(-1) != 1
    builder.data("x", -2, multiple_of=16 // x.itemsize if is_transposed else 1)
    builder.data("residual", -2)
    builder.data("weight")
    describe_inputs(builder, inputs, builder.dims.get("M"))
    if options["recipe"] != "none":
        describe_scalars(builder, "scale")
    builder.small("row_counts")
    return builder


_INPUTS = ("x", "scale", "scale_ub", "row_counts", "multiplier", "amax", "weight")
_OUTPUTS = ("q", "scale", "q_t", "scale_t", "amax")


def _quantize(options: str, *arguments: Tensor | None, residual: Tensor | None = None) -> list[Tensor]:
    """`arguments` are those of _INPUTS, and then the prologue's."""
    given = dict(zip(_INPUTS, arguments, strict=False), residual=residual)
    if more := arguments[len(_INPUTS) :]:
        add_inputs(given, decoded(options)["inputs"], more)
    tensors = run(_describe_quantize, options, given.copy())
    mark_written(residual)
    return [tensors[name] for name in _OUTPUTS if given.get(name) is None and tensors.get(name) is not None]


def _quantize_residual(options: str, *arguments: Tensor | None) -> list[Tensor]:
    """The residual stands before the prologue's inputs."""
    at = len(_INPUTS)
    return _quantize(options, *arguments[:at], *arguments[at + 1 :], residual=arguments[at])


def _as_three(outputs: list[Tensor]) -> tuple[Tensor, ...]:
    """torch.compile refuses an op that both writes an argument and returns a list."""
    return (*outputs, *(outputs[0].new_empty(0, dtype=torch.float32) for _ in range(3 - len(outputs))))


def _fake_quantize(options: str, x: Tensor, *others: Tensor | None) -> list[Tensor]:
    if decoded(options)["recipe"] == "none":
        return [x.new_empty(x.shape, dtype=dtype_named(decoded(options)["dtype"]))]
    query = ShapeQuery(
        "quantize", decoded(options), "recipe pad_to pad_rows_to transpose activation prologue"
    )
    shape = [*query.sizes(x.shape[:-1]), query.width(x.shape[-1], "prologue")]
    query.spec["x"] = {"dtype": "f32", "shape": shape}
    outputs = query.new_outputs(x)
    return [outputs[name] for name in _OUTPUTS if name in outputs]


_SCHEMA = ", ".join(["str options", *(f"Tensor? {name}" for name in _INPUTS)])
_quantize_op = CustomOp("quantize", f"({_SCHEMA}, {INPUTS_SCHEMA}) -> Tensor[]", _quantize, _fake_quantize)
_quantize_residual_op = CustomOp(
    "quantize_residual",
    f"({_SCHEMA}, Tensor(a!) residual, {INPUTS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    lambda *arguments: _as_three(_quantize_residual(*arguments)),
    lambda *arguments: _as_three(_fake_quantize(*arguments)),
    writes_views=True,
)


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
    activation: Literal["swiglu"] | None = None,
    prologue: str | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    weight: Tensor | None = None,
    norm: Mapping[str, Any] | None = None,
    residual: Tensor | None = None,
) -> Quantized:
    """Quantizes `x`, whose second-last axis holds the tokens. The keywords are the spec's keys.

    The recipe "static" reads `scale`, and "te_delayed" reads `multiplier`.
    `prologue` is what to quantize, as an expression in x and the names of `inputs`. If it uses gate and up
    instead, as "swiglu" does, those are the halves of the last axis.
    `weight` switches RMSNorm on, and `norm` holds its further fields. `residual` is updated in place to
    x + residual, which is then what the norm takes.
    """
    names, more = ((), ()) if inputs is None else split_inputs(inputs)
    options = encode_values(
        "recipe pad_to pad_rows_to transpose activation prologue inputs norm",
        recipe,
        pad_to,
        pad_rows_to,
        transpose,
        activation,
        prologue,
        names,
        norm,
    )
    block, layout = grid_of(options)
    arguments = (options, x, scale, scale_ub, row_counts, multiplier, amax, weight)
    if residual is None:
        q, *rest = dispatch(_quantize, _quantize_op, *arguments, *more)
    else:
        q, *rest = dispatch(_quantize_residual, _quantize_residual_op, *arguments, residual, *more)
    if scale is None:
        scale, *rest = rest
    transposed = Quantized(rest[0], rest[1], block, layout) if transpose else None
    return Quantized(q, scale, block, layout, transposed, None if multiplier is None else rest[-1])


def rms_norm(
    x: Tensor,
    weight: Tensor,
    *,
    norm: Mapping[str, Any] | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The norm that `quantize` fuses, with its result in `dtype`, by default that of `x`."""
    options = encode_values("recipe norm dtype inputs", "none", norm, dtype or x.dtype, ())
    arguments = (options, x, None, None, None, None, None, weight)
    if residual is None:
        return dispatch(_quantize, _quantize_op, *arguments)[0]
    return dispatch(_quantize_residual, _quantize_residual_op, *arguments, residual)[0]


def _describe_dequantize(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    builder = SpecBuilder("dequantize", tensors, out={"dtype": options["dtype"]})
    builder.data("q", -2)
    _scales.grid(builder, "scale", "q", options["block"], options["layout"])
    return builder


def _dequantize(q: Tensor, scale: Tensor, options: str) -> Tensor:
    out: Tensor = run(_describe_dequantize, options, {"q": q, "scale": scale})["out"]
    return out


_dequantize_op = CustomOp(
    "dequantize",
    "(Tensor q, Tensor scale, str options) -> Tensor",
    _dequantize,
    lambda q, scale, options: q.new_empty(q.shape, dtype=dtype_named(json.loads(options)["dtype"])),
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


_amax_op = CustomOp("amax", "(Tensor x) -> Tensor", _amax, lambda x: x.new_empty(1, dtype=torch.float32))


def amax(x: Tensor) -> Tensor:
    """The largest |x|, skipping NaN, as float32 [1]. Ranks can reduce it and pass it to `quantize`."""
    return dispatch(_amax, _amax_op, x)
