"""The kinds of matrix that a product takes: FP8 codes, 4-bit weights, and 16-bit tensors."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _scales
from ._pack4 import Packed4, describe_packing
from ._quantize import Quantized
from ._spec import SpecBuilder


class Unscaled(NamedTuple):
    """A 16-bit tensor, with the fields of a Quantized."""

    q: Tensor
    scale: None = None
    block: None = None
    layout: None = None


Weights = Quantized | Packed4 | Tensor
Factor = Quantized | Packed4 | Unscaled


_QUANTIZED = "be kernjit.Quantized(codes, scale, block), or be a bfloat16 or float16 tensor"


def _unscaled(value: Any, expected: str) -> Unscaled:
    if isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16):
        return Unscaled(value)
    found = f"a {value.dtype} tensor" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise TypeError(f"{expected}. Got {found}")


def as_tokens(a: Any) -> Quantized | Unscaled:
    return a if isinstance(a, Quantized) else _unscaled(a, f"a must come from kernjit.quantize, {_QUANTIZED}")


def as_weights(b: Any, name: str) -> Factor:
    if isinstance(b, (Quantized, Packed4)):
        return b
    in_parts = ". It may also be a list of those" if name == "b" else ""
    return _unscaled(b, f"{name} must come from kernjit.quantize or kernjit.pack4, {_QUANTIZED}{in_parts}")


def describe_weight_scales(builder: SpecBuilder, kinds: Mapping[str, Sequence[Any]]) -> None:
    """Says how to read the parts of one matrix of weights, from each one's name, block and layout."""
    tensors = builder.tensors
    # Parts must be alike, so one that needs a conversion decides for all.
    in_place = all(
        _scales.fit_as_exponents(tensors.get(f"{name}_scale"), tensors[name], *kind)
        for name, kind in kinds.items()
    )
    for name, (block, layout) in kinds.items():
        if block == "packed":
            describe_packing(builder, name, layout)
        elif in_place:
            _scales.exponents(builder, f"{name}_scale", block)
        elif tensors.get(f"{name}_scale") is not None:
            _scales.grid(builder, f"{name}_scale", name, block, layout)
