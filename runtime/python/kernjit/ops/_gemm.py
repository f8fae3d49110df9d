"""Scaled FP8 matrix products."""

import json
from typing import Any, Literal

import torch
from torch import Tensor

from ._call import Tensors, dispatch, dtype_named, encode, mark_written, run
from ._quantize import Quantized
from ._spec import SpecBuilder


def _describe(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    a_block, a_layout, b_block, b_layout = options.pop("scales")
    dtype, tokens = options.pop("dtype"), options.pop("tokens")
    builder = SpecBuilder(
        "gemm",
        tensors,
        a_scale={"block": a_block, "layout": a_layout},
        b_scale={"block": b_block, "layout": b_layout},
        out={"dtype": dtype},
        **options,
    )
    if tokens == "m":
        builder.data("a", -2)
        builder.data("b")
        builder.data("out", -2)
    elif tokens == "k":
        builder.data("a", -1, multiple_of=16)
        builder.data("b", -1, multiple_of=16)
        builder.data("out")
    else:
        raise ValueError(f'tokens is {tokens!r}: expected "m" or "k"')
    builder.small("a_scale", "b_scale", "bias", "group_sizes", "row_counts")
    if tensors["bias"] is not None:  # Batches may share one.
        builder.spec["bias"]["shape"] = tensors["bias"].shape
    return builder


def _gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    group_sizes: Tensor | None,
    row_counts: Tensor | None,
    options: str,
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
    result: Tensor = run(_describe, options, tensors)["out"]
    return result


def _gemm_out(*arguments: Any) -> None:
    mark_written(_gemm(*arguments))


_INPUTS = "Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, Tensor? bias, Tensor? group_sizes, Tensor? row_counts"
_gemm_op = torch.library.custom_op(
    "kernjit::gemm", _gemm, mutates_args=(), schema=f"({_INPUTS}, str options) -> Tensor"
)
_gemm_out_op = torch.library.custom_op(
    "kernjit::gemm_out",
    _gemm_out,
    mutates_args=["out"],
    schema=f"({_INPUTS}, str options, Tensor(a!) out) -> ()",
)


@_gemm_op.register_fake
def _fake_gemm(a: Tensor, b: Tensor, *others: Any) -> Tensor:
    options = json.loads(others[-1])
    columns = b.shape[-2] // 2 if options["activation"] == "swiglu" else b.shape[-2]
    return a.new_empty((*a.shape[:-1], columns), dtype=dtype_named(options["dtype"]))


def gemm(
    a: Quantized,
    b: Quantized,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
    activation: Literal["swiglu"] | None = None,
    group_sizes: Tensor | None = None,
    row_counts: Tensor | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    constant_weights: bool = False,
    tokens: Literal["m", "k"] = "m",
) -> Tensor:
    """a · bᵀ + bias, for [M, K] and [N, K], batches of them, or groups. The result is bfloat16 by default.

    `tokens` is the extent that may vary with no new compile: "k" in a weight gradient.
    Under "swiglu" the first half of b's rows is the gate, and the result has N / 2 columns.
    """
    if not (isinstance(a, Quantized) and isinstance(b, Quantized)):
        raise TypeError(
            "a and b must come from kernjit.quantize, or be kernjit.Quantized(codes, scale, block)"
        )
    if out is None and accumulate:
        raise ValueError("accumulate needs an out to add to")
    if out is not None and dtype not in (None, out.dtype):
        raise ValueError(f"dtype is {dtype}, and out is {out.dtype}")
    options = encode(
        scales=(a.block, a.layout, b.block, b.layout),
        dtype=dtype or torch.bfloat16,
        accumulate=accumulate,
        activation=activation,
        fast_accum=fast_accum,
        batch_invariant=batch_invariant,
        constant_weights=constant_weights,
        tokens=tokens,
    )
    arguments = (a.q, b.q, a.scale, b.scale, bias, group_sizes, row_counts, options)
    if out is None:
        return dispatch(_gemm, _gemm_op, *arguments)
    dispatch(_gemm_out, _gemm_out_op, *arguments, out)
    return out
