"""A mixture-of-experts layer, and its router."""

from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor

from . import _scales
from ._call import mark_written, run
from ._custom_op import CustomOp, dispatch
from ._expressions import INPUTS_SCHEMA, add_inputs, describe_inputs, split_inputs
from ._factors import Weights, as_weights, describe_weight_scales
from ._options import decoded, encode_values
from ._shapes import ShapeQuery
from ._spec import SpecBuilder, Tensors


def _describe_table(builder: SpecBuilder, operand: str) -> None:
    """A small operand with a row for each token."""
    builder.small(operand)
    shape = builder.tensors[operand].shape
    builder.spec[operand]["shape"] = [builder.name("M", shape[0]), *shape[1:]] if shape else []


def _describe_moe(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    w1_block, w1_layout, w2_block, w2_layout = options.pop("scales")
    inputs = options.pop("inputs")
    builder = SpecBuilder("moe", tensors, **options)
    builder.data("x", 0)
    builder.data("out", 0)
    _describe_table(builder, "ids")
    for name, block, layout in ("w1", w1_block, w1_layout), ("w2", w2_block, w2_layout):
        describe_weight_scales(builder, {name: (block, layout)})
        builder.data(name)
    describe_inputs(builder, inputs, None)
    for name in "x_scale", "h_scale":
        _scales.as_vector(builder, name)
    builder.small("weights", "x_scale", "h_scale")
    builder.small_with_shapes("expert_map", "w1_bias", "w2_bias")
    return builder


_REQUIRED = ("x", "w1", "w1_scale", "w2", "w2_scale", "ids", "weights")
_OPTIONAL = ("expert_map", "w1_bias", "w2_bias", "x_scale", "h_scale")
_OPERANDS = _REQUIRED + _OPTIONAL
_MAY_BE_NONE = ("w1_scale", "w2_scale", *_OPTIONAL)


def _moe(options: str, *arguments: Tensor | None, out: Tensor | None = None) -> Tensor:
    """`arguments` are those of _OPERANDS, and then the epilogue's."""
    tensors = dict(zip(_OPERANDS, arguments, strict=False), out=out)
    if more := arguments[len(_OPERANDS) :]:
        add_inputs(tensors, decoded(options)["inputs"], more)
    result: Tensor = run(_describe_moe, options, tensors)["out"]
    return result


def _moe_out(options: str, *arguments: Tensor | None) -> None:
    """`out` stands before the epilogue's inputs."""
    at = len(_OPERANDS)
    mark_written(_moe(options, *arguments[:at], *arguments[at + 1 :], out=arguments[at]))


_SCHEMA = ", ".join(
    ["str options", *(f"Tensor{'?' if name in _MAY_BE_NONE else ''} {name}" for name in _OPERANDS)]
)
_moe_op = CustomOp(
    "moe", f"({_SCHEMA}, {INPUTS_SCHEMA}) -> Tensor", _moe, lambda options, x, *_: x.new_empty(x.shape)
)
_moe_out_op = CustomOp(
    "moe_out", f"({_SCHEMA}, Tensor(a!) out, {INPUTS_SCHEMA}) -> ()", _moe_out, writes_views=True
)


def moe(
    x: Tensor,
    w1: Weights,
    w2: Weights,
    ids: Tensor,
    weights: Tensor,
    *,
    recipe: str | Mapping[str, Any] = "vllm_group",
    epilogue: str | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    expert_map: Tensor | None = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    h_scale: Tensor | None = None,
    out: Tensor | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """Sends each token of x, [T, H], through the experts that its row of `ids` names, and sums by `weights`.

    w1 is [E, 2I, H], with gate rows and then up rows, and w2 is [E, H, I]. An id that names no expert adds
    nothing. `recipe` quantizes the tokens and the hidden rows; "static" reads `x_scale` and `h_scale`. With
    "none" both stay in the 16 bits of x, and the weights may be tensors of that dtype.
    `epilogue` is SwiGLU by default, and its `inputs` broadcast to [E, I]. `out` may be x itself.
    """
    up, down = as_weights(w1, "w1"), as_weights(w2, "w2")
    names, more = ((), ()) if inputs is None else split_inputs(inputs)
    options = encode_values(
        "scales recipe epilogue inputs fast_accum batch_invariant",
        (up.block, up.layout, down.block, down.layout),
        recipe,
        epilogue,
        names,
        fast_accum,
        batch_invariant,
    )
    required = (options, x, up.q, up.scale, down.q, down.scale, ids, weights)
    optional = (expert_map, w1_bias, w2_bias, x_scale, h_scale)
    if out is None:
        return dispatch(_moe, _moe_op, *required, *optional, *more)
    dispatch(_moe_out, _moe_out_op, *required, *optional, out, *more)
    return out


def _describe_route(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    builder = SpecBuilder("route", tensors, **options)
    _describe_table(builder, "logits")
    builder.small("bias")
    return builder


def _route(logits: Tensor, bias: Tensor | None, options: str) -> tuple[Tensor, Tensor]:
    tensors = run(_describe_route, options, {"logits": logits, "bias": bias})
    return tensors["ids"], tensors["weights"]


def _fake_route(logits: Tensor, bias: Tensor | None, options: str) -> tuple[Tensor, Tensor]:
    query = ShapeQuery("route", decoded(options), "top_k")
    # The number of experts bears on no output, and may be a symbol here.
    query.spec["logits"] = {"dtype": "f32", "shape": [*query.sizes(logits.shape[:-1]), query.spec["top_k"]]}
    outputs = query.new_outputs(logits)
    return outputs["ids"], outputs["weights"]


_route_op = CustomOp(
    "route", "(Tensor logits, Tensor? bias, str options) -> (Tensor, Tensor)", _route, _fake_route
)


def route(
    logits: Tensor,
    top_k: int,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    renormalize: bool = False,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Each token's best experts by [T, E] logits: int32 ids and float32 weights, both [T, top_k].

    `bias` affects the choice and not the weights. With `groups`, only experts of the best `top_groups` count.
    """
    options = encode_values(
        "top_k scoring renormalize groups top_groups scale",
        top_k,
        scoring,
        renormalize,
        groups,
        top_groups,
        scale,
    )
    return dispatch(_route, _route_op, logits, bias, options)
