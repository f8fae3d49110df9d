"""Matrix products of FP8 or 16-bit tokens."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from . import _scales
from ._call import mark_written, run
from ._custom_op import CustomOp, dispatch
from ._expressions import INPUTS_SCHEMA, add_inputs, describe_inputs, split_inputs
from ._factors import Weights, as_tokens, as_weights, describe_weight_scales
from ._options import decoded, encode_values
from ._pack4 import Packed4
from ._quantize import Quantized
from ._recipes import describe_scalars, grid_of
from ._shapes import ShapeQuery
from ._spec import SpecBuilder, Tensors
from ._weight_parts import PARTS_SCHEMA, add_parts, describe_parts, split_parts


def _for_each_row(scales: Tensor, tensors: Tensors) -> Tensor:
    """From one scale for each group of a's rows."""
    ends = tensors["group_sizes"].clamp(min=0).cumsum(0)
    rows = torch.arange(len(tensors["a"]), device=ends.device)
    return scales.flatten()[torch.searchsorted(ends[:-1], rows, right=True)]


def _describe(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    a_block, a_layout, b_block, b_layout = options.pop("scales")
    dtype, tokens, inputs = options.pop("dtype"), options.pop("tokens"), options.pop("inputs", ())
    parts = options.pop("parts")
    builder = SpecBuilder("gemm", tensors, **options)
    if "recipe" in builder.spec:
        describe_scalars(builder, "out_scale")
    else:
        builder.spec["out"] = {"dtype": dtype}
    groups = tensors["group_sizes"]
    if groups is not None or tensors["row_counts"] is not None:
        builder.partly_written.update(("out", "out_scale"))
    if groups is not None and a_block == "tensor" and groups.shape == (tensors["a_scale"].numel(),) != (1,):
        _scales.widen(builder, "a_scale")
        builder.convert("a_scale", _for_each_row)
        a_block = "row"
    if tensors["a_scale"] is not None:
        _scales.grid(builder, "a_scale", "a", a_block, a_layout)
    if parts:
        describe_parts(builder, [(b_block, b_layout), *parts])
    else:
        describe_weight_scales(builder, {"b": (b_block, b_layout)})
    if tokens == "m":
        builder.data("a", -2)
        builder.data("b")
        builder.data("out", -2)
    elif b_block == "packed" or parts:
        kind = "weights in parts" if parts else "packed weights"
        raise ValueError(f'tokens is {tokens!r}: {kind} have a fixed K, so expected "m"')
    elif tokens == "k":
        builder.data("a", -1, multiple_of=16)
        builder.data("b", -1, multiple_of=16)
        builder.data("out")
    else:
        raise ValueError(f'tokens is {tokens!r}: expected "m" or "k"')
    describe_inputs(builder, inputs, builder.dims.get("M") if tokens == "m" else None)
    builder.small_with_shapes("bias")  # Batches may share one.
    builder.small("group_sizes", "row_counts")
    return builder


def _add_rest(tensors: Tensors, options: Mapping[str, Any], rest: Sequence[Tensor | None]) -> None:
    """An op's last arguments: the inputs, and then the further parts of b."""
    if options["inputs"]:
        add_inputs(tensors, options["inputs"], rest)
    if options["parts"]:
        add_parts(tensors, rest[len(options["inputs"]) :][: 3 * len(options["parts"])])


def _gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    bias: Tensor | None,
    group_sizes: Tensor | None,
    row_counts: Tensor | None,
    options: str,
    *rest: Tensor | None,
    out: Tensor | None = None,
) -> Tensor:
    tensors = {
        "a": a,
        "b": b,
        "a_scale": a_scale,
        "b_scale": b_scale,
        "bias": bias,
        "group_sizes": group_sizes,
        "row_counts": row_counts,
        "out": out,
    }
    if rest:
        _add_rest(tensors, decoded(options), rest)
    result: Tensor = run(_describe, options, tensors)["out"]
    return result


def _gemm_out(*arguments: Any) -> None:
    mark_written(_gemm(*arguments[:8], *arguments[9:], out=arguments[8]))


_OUTPUTS = ("out", "out_scale", "amax")
_SCALARS = ("out_scale", "scale_ub", "multiplier")


def _gemm_fp8(*arguments: Any) -> list[Tensor]:
    """Takes _SCALARS after the options. Gives the codes, and then whichever of scales and amax it wrote."""
    names = ("a", "b", "a_scale", "b_scale", "bias", "group_sizes", "row_counts", "options", *_SCALARS)
    given = dict(zip(names, arguments, strict=False))
    options = given.pop("options")
    _add_rest(given, decoded(options), arguments[len(names) :])
    tensors = run(_describe, options, given.copy())
    return [tensors[name] for name in _OUTPUTS if given.get(name) is None and name in tensors]


def _fake_outputs(a: Tensor, b: Tensor, *others: Any, scalars: int = len(_SCALARS)) -> list[Tensor]:
    options = decoded(others[5])
    query = ShapeQuery("gemm", options, "activation epilogue recipe")
    *batches, rows = query.sizes(a.shape[:-1])
    further = (*others[6 + scalars + len(options["inputs"]) :], None)  # A last scale of None may be left out.
    parts: list[tuple[Any, Any, Any]] = [(b, others[1], options["scales"][2])]
    parts += [(further[3 * i], further[3 * i + 1], block) for i, (block, _) in enumerate(options["parts"])]
    n = sum(scale.shape[-1] if block == "packed" else codes.shape[-2] for codes, scale, block in parts)
    for name, extent in ("a", rows), ("b", query.width(n, "epilogue")):
        query.spec[name] = {"dtype": "e4m3", "shape": [*batches, extent, 1]}  # K bears on no output.
        query.spec[f"{name}_scale"] = {"block": "tensor"}
    if "recipe" not in query.spec:
        query.spec["out"] = {"dtype": options["dtype"]}
    outputs = query.new_outputs(a)
    return [outputs[name] for name in _OUTPUTS if name in outputs]


_INPUTS = "Tensor a, Tensor b, Tensor? a_scale, Tensor? b_scale, Tensor? bias, Tensor? group_sizes, Tensor? row_counts"
_REST = f"{INPUTS_SCHEMA}, {PARTS_SCHEMA}"
_gemm_op = CustomOp(
    "gemm",
    f"({_INPUTS}, str options, {_REST}) -> Tensor",
    _gemm,
    lambda *arguments: _fake_outputs(*arguments, scalars=0)[0],
)
_gemm_fp8_op = CustomOp(
    "gemm_fp8",
    f"({_INPUTS}, str options, {', '.join(f'Tensor? {name}' for name in _SCALARS)}, {_REST}) -> Tensor[]",
    _gemm_fp8,
    _fake_outputs,
)
_gemm_out_op = CustomOp(
    "gemm_out",
    f"({_INPUTS}, str options, Tensor(a!) out, {_REST}) -> ()",
    _gemm_out,
    writes_views=True,
)


_Bias = Tensor | Sequence[Tensor | None] | None


@overload
def gemm(
    a: Quantized | Tensor,
    b: Weights | Sequence[Weights],
    bias: _Bias = None,
    *,
    recipe: None = None,
    **keys: Any,
) -> Tensor: ...
@overload
def gemm(
    a: Quantized | Tensor,
    b: Weights | Sequence[Weights],
    bias: _Bias = None,
    *,
    recipe: str | Mapping[str, Any],
    **keys: Any,
) -> Quantized: ...
def gemm(  # type: ignore[misc]  # The overloads leave the other keywords to this signature.
    a: Quantized | Tensor,
    b: Weights | Sequence[Weights],
    bias: _Bias = None,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
    activation: Literal["swiglu"] | None = None,
    epilogue: str | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    recipe: str | Mapping[str, Any] | None = None,
    out_scale: Tensor | None = None,
    scale_ub: Tensor | None = None,
    multiplier: Tensor | None = None,
    group_sizes: Tensor | None = None,
    row_counts: Tensor | None = None,
    expected_rows: int | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    constant_weights: bool = False,
    tokens: Literal["m", "k"] = "m",
) -> Tensor | Quantized:
    """a · bᵀ + bias, for [M, K] and [N, K], batches of them, or groups.

    `a` is a Quantized, or a bfloat16 or float16 tensor. With such a tensor `b` may be one of the same dtype, and
    that is also the result's by default. Otherwise the default is bfloat16.
    `b` may be a list of up to four matrices, which count as joined along N. `bias` is then a list too.
    `tokens` is the extent that may vary with no new compile: "k" in a weight gradient.
    `epilogue` is what to store, as an expression in y and the names of `inputs`. If it uses gate and up
    instead, as "swiglu" does, those are the halves of b's rows and the result has N / 2 columns.
    With a `recipe` the result is a Quantized: what `quantize` would make of the bfloat16 one. The recipe
    "static" reads `out_scale`, and "te_delayed" reads `multiplier`.
    Rows that belong to no group are zeros in a new result, and are left alone in `out`.
    `expected_rows` is a group's typical size. It only guides the choice of a plan.
    """
    x = as_tokens(a)
    parts: tuple[Any, ...] = ()
    further: Sequence[Tensor | None] = ()
    if isinstance(b, (Quantized, Packed4)) or not isinstance(b, (list, tuple)):
        w = as_weights(b, "b")
    else:
        w, bias, parts, further = split_parts(b, bias)
    if out is None and accumulate:
        raise ValueError("accumulate needs an out to add to")
    if out is not None and dtype not in (None, out.dtype):
        raise ValueError(f"dtype is {dtype}, and out is {out.dtype}")
    if recipe is None:
        if not (out_scale is scale_ub is multiplier is None):
            raise ValueError("out_scale, scale_ub and multiplier need a recipe")
    elif out is not None or dtype is not None:
        raise ValueError(
            "with a recipe the result is a new Quantized in the recipe's format: give no out or dtype"
        )
    names, more = ((), ()) if inputs is None else split_inputs(inputs)
    options = encode_values(
        "scales dtype accumulate activation epilogue inputs recipe expected_rows fast_accum batch_invariant "
        "constant_weights tokens parts",
        (x.block, x.layout, w.block, w.layout),
        dtype or (x.q.dtype if x.scale is None else torch.bfloat16),
        accumulate,
        activation,
        epilogue,
        names,
        recipe,
        expected_rows,
        fast_accum,
        batch_invariant,
        constant_weights,
        tokens,
        parts,
    )
    arguments = (x.q, w.q, x.scale, w.scale, bias, group_sizes, row_counts, options)
    if recipe is not None:
        q, *rest = dispatch(
            _gemm_fp8, _gemm_fp8_op, *arguments, out_scale, scale_ub, multiplier, *more, *further
        )
        scale = rest[0] if out_scale is None else out_scale
        return Quantized(q, scale, *grid_of(options), amax=None if multiplier is None else rest[-1])
    if out is None:
        return dispatch(_gemm, _gemm_op, *arguments, *more, *further)
    dispatch(_gemm_out, _gemm_out_op, *arguments, out, *more, *further)
    return out
