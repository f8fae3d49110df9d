"""4-bit weights, arranged once for `gemm` and `moe`."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .. import _native
from . import _scales
from ._call import run
from ._custom_op import CustomOp, dispatch
from ._options import decoded, encode
from ._shapes import ShapeQuery
from ._spec import SpecBuilder, Tensors

_LARGEST_ZERO = 16  # As in templates/pack4/formats.hpp.


class Packed4(NamedTuple):
    """Weights from `pack4`. Of a batch, `w._replace(q=w.q[i], scale=w.scale[i])` is matrix i."""

    q: Tensor  # The codes with their groups' scales, in the layout that `version` names.
    scale: Tensor  # One more factor for each row.
    format: str
    depth: int  # K.
    group: int
    scale_dtype: torch.dtype
    has_zeros: bool
    version: int

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weights: [..., N, K]."""
        return (*self.scale.shape, self.depth)

    # In the places where a Quantized has them, these two say how to read the tensors.
    @property
    def block(self) -> str:
        return "packed"

    @property
    def layout(self) -> tuple[Any, ...]:
        return self.format, self.depth, self.group, self.scale_dtype, self.has_zeros, self.version


def describe_packing(builder: SpecBuilder, name: str, layout: Any) -> None:
    """Says how to read the weights `name`, from the layout of their Packed4."""
    scale = f"{name}_scale"
    packing = dict(zip(("format", "shape", "group", "scale_dtype", "zeros", "version"), layout, strict=True))
    packing["shape"] = [*builder.tensors[scale].shape, packing["shape"]]
    builder.spec[f"{name}_packing"] = packing
    builder.small(scale)


_INPUTS = ("codes", "scales", "zeros", "tensor_scale")


def _describe(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    builder = SpecBuilder("pack4", tensors, **options)
    _scales.as_vector(builder, "tensor_scale")
    builder.small_with_shapes(*_INPUTS)
    return builder


def _pack4(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, options: str, tensor_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    tensors = run(_describe, options, dict(zip(_INPUTS, (codes, scales, zeros, tensor_scale), strict=True)))
    # In a rehearsal they have no values.
    if zeros is not None and not zeros.is_meta and (zeros > _LARGEST_ZERO).any():
        raise ValueError(f"zeros holds {zeros.max()}: a zero of 4-bit codes is at most {_LARGEST_ZERO}")
    return tensors["packed"], tensors["packed_scale"]


def _fake_pack4(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, options: str, tensor_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    query = ShapeQuery("pack4", decoded(options), "format")
    for name, tensor in ("codes", codes), ("scales", scales), ("zeros", zeros):
        if tensor is not None:
            query.spec[name] = {"dtype": tensor.dtype, "shape": [int(extent) for extent in tensor.shape]}
    if tensor_scale is not None:
        query.spec["tensor_scale"] = {}
    outputs = query.new_outputs(codes)
    return outputs["packed"], outputs["packed_scale"]


_pack4_op = CustomOp(
    "pack4",
    "(Tensor codes, Tensor scales, Tensor? zeros, str options, Tensor? tensor_scale=None) -> (Tensor, Tensor)",
    _pack4,
    _fake_pack4,
)


def pack4(
    codes: Tensor,
    scales: Tensor,
    format: Literal["mxfp4", "int4", "nvfp4"] = "mxfp4",
    zeros: Tensor | None = None,
    *,
    tensor_scale: Tensor | None = None,
) -> Packed4:
    """Weights for `gemm` and `moe`, from uint8 codes [..., N, K / 2] and scales [..., N, K / group].

    A byte has the even element in its low four bits. In "mxfp4" a weight is e2m1(code) · 2^(scale - 127),
    and a group is 32. In "int4" it is (code - zero) · scale, and `zeros` is uint8 in the shape of `scales`,
    or 8 throughout. In "nvfp4" it is e2m1(code) · scale · tensor_scale, with e4m3 scales for groups of 16 and a
    float32 `tensor_scale` for each matrix. Such weights need 16-bit tokens.
    """
    if getattr(scales, "dtype", None) == torch.float8_e8m0fnu and format == "mxfp4":
        scales = scales.view(torch.uint8)
    q, scale = dispatch(_pack4, _pack4_op, codes, scales, zeros, encode(format=format), tensor_scale)
    depth = 2 * codes.shape[-1]
    group = depth // scales.shape[-1]
    return Packed4(q, scale, format, depth, group, scales.dtype, zeros is not None, _native.packing_version)
