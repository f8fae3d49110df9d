"""Attention over a paged KV cache."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ._call import mark_written, run
from ._custom_op import CustomOp, dispatch
from ._expressions import INPUTS_SCHEMA, add_inputs, describe_inputs, split_inputs
from ._kv import describe_caches, describe_table, token_shape
from ._options import decoded, encode_values
from ._quantize import Quantized
from ._recipes import describe_scalars, grid_of
from ._shapes import ShapeQuery
from ._spec import SpecBuilder, Tensors

FAST_HEAD_SIZES = (64, 128, 192, 256)  # On sm_90a. The plain kernel is slower than PyTorch's attention.
_READ = (
    "q",
    "k_cache",
    "v_cache",
    "block_table",
    "seq_lens",
    "q_starts",
    "k_scale",
    "v_scale",
    "sinks",
    "out_scale",
    "scale_ub",
    "multiplier",
)
_OUTPUTS = ("out", "out_scale", "amax", "lse")


def _describe(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    for name in "q", "k_cache", "block_table", "seq_lens":
        if tensors[name] is None:
            raise ValueError(f"{name} is None: expected a torch.Tensor")
    rows, sequences = tensors["q"].shape[:1], tensors["block_table"].shape[:1]
    if tensors["q_starts"] is None and rows != sequences:
        raise ValueError(
            f"q has shape {list(tensors['q'].shape)} and block_table {list(tensors['block_table'].shape)}: "
            "without q_starts, each sequence has one row"
        )
    inputs = options.pop("inputs")
    builder = SpecBuilder("attention", tensors, **options)
    builder.data("q", 0, "T")
    builder.data("out", 0, "T")
    describe_caches(builder, tensors)
    describe_table(builder)
    builder.small("q_starts", "sinks")
    describe_inputs(builder, inputs, builder.dims.get("T"), "T")
    if "recipe" in builder.spec:
        describe_scalars(builder, "out_scale")
    return builder


def _attention(
    options: str, *arguments: Tensor | None, out: Tensor | None = None, lse: Tensor | None = None
) -> list[Tensor]:
    """Takes _READ and then the inputs. Gives those of _OUTPUTS that it allocated."""
    given: Tensors = dict(zip(_READ, arguments, strict=False), out=out, lse=lse)
    if len(arguments) > len(_READ):
        add_inputs(given, decoded(options)["inputs"], arguments[len(_READ) :])
    tensors = run(_describe, options, given.copy())
    return [tensors[name] for name in _OUTPUTS if given.get(name) is None and tensors.get(name) is not None]


def _attention_out(options: str, out: Tensor, lse: Tensor | None, *arguments: Tensor | None) -> None:
    _attention(options, *arguments, out=out, lse=lse)
    mark_written(out)


def _new_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:2], dtype=torch.float32)


def _fake(options: str, q: Tensor, _k_cache: Tensor, v_cache: Tensor | None, *_: Any) -> list[Tensor]:
    keys = decoded(options)
    rows, heads, channels = q.shape
    channels = (keys["v_channels"] or channels) if v_cache is None else token_shape(v_cache, keys=False)[1]
    lse = [_new_lse(q)] if keys["return_lse"] else []
    if keys["recipe"] is None:
        return [q.new_empty((rows, heads, channels)), *lse]
    query = ShapeQuery("quantize", {"recipe": keys["recipe"]}, "recipe")
    query.spec["x"] = {"dtype": "f32", "shape": query.sizes([rows, heads * channels])}
    cast = query.new_outputs(q)
    return [*(cast[name] for name in ("q", "scale", "amax") if name in cast), *lse]


_SCHEMA = ", ".join([*(f"Tensor? {name}" for name in _READ), INPUTS_SCHEMA])
_attention_op = CustomOp("attention", f"(str options, {_SCHEMA}) -> Tensor[]", _attention, _fake)
# PyTorch cannot compile an op that both writes an argument and returns a list.
_attention_out_op = CustomOp(
    "attention_out",
    f"(str options, Tensor(a!) out, Tensor(b!)? lse, {_SCHEMA}) -> ()",
    _attention_out,
    writes_views=True,
)


def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    block_table: Tensor,
    seq_lens: Tensor,
    q_starts: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    *,
    softmax_scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    sinks: Tensor | None = None,
    score: str | None = None,
    mask: str | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    v_channels: int | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    recipe: str | Mapping[str, Any] | None = None,
    out_scale: Tensor | None = None,
    scale_ub: Tensor | None = None,
    multiplier: Tensor | None = None,
) -> Any:
    """Attends from q, [T, heads, D], to the cached tokens of its sequences, and gives [T, heads, Dv].

    Rows q_starts[s] to q_starts[s + 1] are the last tokens of sequence s, whose keys are already in the cache.
    Without `q_starts` each sequence has one row. A row that sees no key, or is in no sequence, gets zeros.
    `score` is the logit, as an expression in s, q_pos, kv_pos and the names of `inputs`, and `mask` hides the
    keys for which it is 0. With `v_channels` there is no v_cache: the values are K's first channels.
    With a `recipe` the result is a Quantized, of [T, heads · Dv]. With `return_lse` it comes in a pair, with
    the float32 [T, heads] logarithms of the softmax's denominators.
    """
    if recipe is None:
        if not (out_scale is scale_ub is multiplier is None):
            raise ValueError("out_scale, scale_ub and multiplier need a recipe")
    elif out is not None:
        raise ValueError("with a recipe the result is a new Quantized: give no out")
    names, more = ((), ()) if inputs is None else split_inputs(inputs)
    options = encode_values(
        "softmax_scale causal window score mask inputs v_channels return_lse batch_invariant recipe",
        softmax_scale,
        causal,
        window,
        score,
        mask,
        names,
        v_channels,
        return_lse,
        batch_invariant,
        recipe,
    )
    cache = (k_cache, v_cache, block_table, seq_lens, q_starts, k_scale, v_scale)
    read = (q, *cache, sinks, out_scale, scale_ub, multiplier, *more)
    if out is None:
        outputs = dispatch(_attention, _attention_op, options, *read)
    else:
        lse = _new_lse(q) if return_lse else None
        dispatch(_attention_out, _attention_out_op, options, out, lse, *read)
        outputs = [out] if lse is None else [out, lse]
    result: Tensor | Quantized = outputs[0]
    if recipe is not None:
        scale = outputs[1] if out_scale is None else out_scale
        amax = None if multiplier is None else outputs[2]
        result = Quantized(outputs[0], scale, *grid_of(options), amax=amax)
    return (result, outputs[-1]) if return_lse else result
