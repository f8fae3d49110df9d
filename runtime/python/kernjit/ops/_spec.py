"""Describes tensors in a spec, such that one spec serves every number of tokens."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native

Tensors = dict[str, Any]  # A Tensor or None for each operand; an op always lists them in one order.
Convert = Callable[[Tensor, Tensors], Tensor]  # It gets an operand, and all of them.
Conversion = tuple[str, Convert]

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, theirs) for name, theirs in _native.torch_names.items()
}
_VECTOR_BYTES = 16


class SpecBuilder:
    """A spec under construction, and the values that its names have in the call at hand.

    Each method passes over a tensor that is None, and leaves all checks to the C++ parser.
    """

    def __init__(self, op: str, tensors: Tensors, **members: Any) -> None:
        self.spec: dict[str, Any] = {"op": op, **{k: v for k, v in members.items() if v is not None}}
        self.dims: dict[str, int] = {}
        self.tensors = tensors
        self.conversions: list[Conversion] = []
        self.partly_written: set[str] = set()  # Outputs that start as zeros if the call allocates them.

    def convert(self, operand: str, convert: Convert) -> None:
        """Replaces an input, here and in every call like this one. `convert` must hold on to no tensor."""
        self.conversions.append((operand, convert))
        self.tensors[operand] = convert(self.tensors[operand], self.tensors)

    def name(self, name: str, value: int, multiple_of: int = 1) -> str:
        """Binds a name, and promises `multiple_of` if the value keeps that promise."""
        self.dims.setdefault(name, value)
        if multiple_of > 1 and value % multiple_of == 0:
            self.spec.setdefault("dims", {})[name] = {"multiple_of": multiple_of}
        return name

    def data(
        self,
        operand: str,
        axis: int | None = None,
        name: str = "M",
        *,
        multiple_of: int = 1,
        strides: Sequence[int] | None = None,
        within: str | None = None,
    ) -> None:
        """An operand whose extent along `axis` is bound at launch.

        `strides` are known to be a layout's own: they are stated even if they are dense, and compiled in.
        `within` is the key of the object that holds the operand, if that is not the spec itself.
        """
        tensor = self.tensors.get(operand)
        if tensor is None:
            return
        shape: list[int | str] = list(tensor.shape)
        entry = self._entry(operand, tensor, within)
        entry["shape"] = shape
        axis = axis % len(shape) if axis is not None and -len(shape) <= axis < len(shape) else None
        if axis is not None:
            shape[axis] = self.name(name, tensor.shape[axis], multiple_of)
        grain = _VECTOR_BYTES
        if strides is not None or not tensor.is_contiguous():
            # A name of the caller's may leave no room for a suffix.
            label = operand if within is None else f"{within}{len(self.spec[within])}"
            entry["strides"], grain = self._strides(label, tensor, axis, strides)
        if (align := math.gcd(tensor.data_ptr(), grain)) < _VECTOR_BYTES:
            entry["align"] = align

    def small(self, *operands: str) -> None:
        """Scales, weights and indices: their shapes follow from the rest, and any alignment will do."""
        for operand in operands:
            tensor = self.tensors.get(operand)
            if tensor is None:
                continue
            entry = self._entry(operand, tensor)
            if tensor.is_contiguous():
                continue
            axes = list(zip(tensor.shape, tensor.stride(), strict=True))
            # Only runs of floats are read as vectors. Elsewhere a promise would just make a second spec.
            in_runs = tensor.is_floating_point() and any(n > 1 and stride == 1 for n, stride in axes)
            grain = _VECTOR_BYTES // tensor.itemsize if in_runs else 1
            entry["strides"] = [
                stride if stride <= 1 else self.name(f"{operand}_stride{i}", stride, grain)
                for i, (_, stride) in enumerate(axes)
            ]

    def small_with_shapes(self, *operands: str) -> None:
        """For those whose shapes do not follow from the rest."""
        self.small(*operands)
        for operand in operands:
            if (tensor := self.tensors.get(operand)) is not None:
                self.spec[operand]["shape"] = tensor.shape

    def _entry(self, operand: str, tensor: Tensor, within: str | None = None) -> dict[str, Any]:
        holder = self.spec if within is None else self.spec.setdefault(within, {})
        entry: dict[str, Any] = holder.setdefault(operand, {})
        entry["dtype"] = tensor.dtype
        return entry

    def _strides(
        self, label: str, tensor: Tensor, axis: int | None, layout: Sequence[int] | None
    ) -> tuple[list[int | str], int]:
        """Names the strides that may follow a length. Also gives the alignment that holds at any length.

        Those are the strides that step over the named axis, and those that leave room for a second run of
        the axes within, as x[:, -1] does. A smaller gap is padding.
        """
        strides = layout or tensor.stride()
        stated: list[int | str] = list(strides)
        span, varies, grain = 1, False, _VECTOR_BYTES
        for i in sorted(range(len(strides)), key=lambda i: (strides[i], i == axis)):
            stride, skips = strides[i], layout is None and strides[i] >= 2 * span
            if tensor.shape[i] == 1 and i != axis:  # Never stepped along.
                stated[i] = 0 if layout is None and (varies or skips) else stride
            elif stride > 0:
                if skips and not varies and stride % span == 0:
                    grain = math.gcd(span * tensor.itemsize, grain)
                if varies or skips:
                    stated[i] = self.name(f"{label}_stride{i}", stride, grain // tensor.itemsize)
                span, varies = max(stride * tensor.shape[i], 1), varies or skips or i == axis
        return stated, grain
