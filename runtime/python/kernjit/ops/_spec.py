"""Describes tensors in a spec, such that one spec serves every number of tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

_VECTOR_BYTES = 16


class SpecBuilder:
    """A spec under construction, and the values that its names have in the call at hand.

    Each method passes over a tensor that is None, and leaves all checks to the C++ parser.
    """

    def __init__(self, op: str, tensors: Mapping[str, Tensor | None], **members: Any) -> None:
        self.spec: dict[str, Any] = {"op": op, **{k: v for k, v in members.items() if v is not None}}
        self.dims: dict[str, int] = {}
        self._tensors = tensors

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
    ) -> None:
        """An operand whose extent along `axis` is bound at launch. `strides` are stated even if they are dense."""
        tensor = self._tensors.get(operand)
        if tensor is None:
            return
        shape: list[int | str] = list(tensor.shape)
        entry = self._entry(operand, tensor)
        entry["shape"] = shape
        if (address := tensor.data_ptr()) % _VECTOR_BYTES:
            entry["align"] = address & -address
        if axis is not None and not -len(shape) <= axis < len(shape):
            axis = None
        if axis is not None:
            shape[axis] = self.name(name, tensor.shape[axis], multiple_of)
        if strides is None and tensor.is_contiguous():
            return
        strides = strides or tensor.stride()
        # A stride that steps over the whole named axis grows with it.
        pitch = 0 if axis is None else strides[axis]
        entry["strides"] = [
            self._stride(operand, tensor, i) if 0 < pitch < stride and shape[i] != 1 else stride
            for i, stride in enumerate(strides)
        ]

    def small(self, *operands: str) -> None:
        """Scales, weights and indices: their shapes follow from the rest, and any alignment will do."""
        for operand in operands:
            tensor = self._tensors.get(operand)
            if tensor is None:
                continue
            entry = self._entry(operand, tensor)
            if not tensor.is_contiguous():
                entry["strides"] = [
                    stride if stride <= 1 else self._stride(operand, tensor, i)
                    for i, stride in enumerate(tensor.stride())
                ]

    def _entry(self, operand: str, tensor: Tensor) -> dict[str, Any]:
        entry: dict[str, Any] = self.spec.setdefault(operand, {})
        entry["dtype"] = tensor.dtype
        return entry

    def _stride(self, operand: str, tensor: Tensor, axis: int) -> str:
        return self.name(f"{operand}_stride{axis}", tensor.stride(axis), _VECTOR_BYTES // tensor.itemsize)
