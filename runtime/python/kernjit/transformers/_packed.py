"""4-bit layers. They load the checkpoint's tensors, and then trade them for what `pack4` makes of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .._checkpoint import Format
from .._four_bits import column_order, pack_stored
from .._gate_order import gate_first
from ..ops import Packed4
from ..ops._options import dtype_named
from ._layers import Experts, Layer, Linear, Projected
from ._tensors import like


def why_not_packed(format: Format, shape: Sequence[int]) -> str | None:
    multiple = format.group or 32
    return f"its {shape[-1]} inputs are no multiple of {multiple}" if shape[-1] % multiple != 0 else None


def text_of(layout: Tensor) -> str:
    return bytes(layout.tolist()).decode(errors="replace")


class Packed(Layer):
    """Once packed, a matrix is three entries of the state dict: NAME, NAME_scale and NAME_layout."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._fields: dict[str, tuple[Any, ...]] = {}  # Of each Packed4, after its two tensors.

    def _declare(self, name: str) -> None:
        # Until it is packed. Transformers' initializers reach for it, also from the modules around the layer.
        vars(self)[name] = self.get_parameter(name).data
        del self._parameters[name]
        for stored in self.format.tensors(name, self.shapes[name]):
            # Scales keep their dtype, since a cast could round them.
            is_chosen = stored.role == "scale" and self.format.scale_dtype
            self.expect(stored, dtype_named(self.format.scale_dtype) if is_chosen else stored.dtypes[0])

    def expect_codes(self) -> None:
        """It never has 16-bit weights."""

    def finish_loading(self) -> None:
        for name in self.matrices:
            self._hold(name, self._pack(name, self._take(name)))

    def _take(self, name: str) -> dict[str, Tensor]:
        """Removes the checkpoint's tensors from the layer, and gives them by their roles."""
        taken = {}
        for stored in self.format.tensors(name, self.shapes[name]):
            key = stored.names[0]
            taken[stored.role] = self.get_parameter(key).data
            del self._parameters[key], self.expected[key]
        return taken

    def _pack(self, name: str, stored: Mapping[str, Tensor]) -> Packed4:
        return pack_stored(self.format, stored)

    def _hold(self, name: str, packed: Packed4) -> None:
        for key, tensor in (name, packed.q), (f"{name}_scale", packed.scale):
            setattr(self, key, Parameter(tensor, False))
            self.expected[key] = like("codes", key, tensor)
        self._fields[name] = packed[2:]
        layout = (
            f"version {packed.version} of {packed.format} {list(packed.shape)} in groups of {packed.group}, "
            f"with {packed.scale_dtype} scales{' and zeros' if packed.has_zeros else ''}"
            f"{', in activation order' if self.format.reordered else ''}"
        )
        text = torch.tensor(list(layout.encode()), dtype=torch.uint8, device=packed.q.device)
        self.register_buffer(f"{name}_layout", text)

    def matrix(self, name: str = "weight") -> Packed4:
        return Packed4(getattr(self, name), getattr(self, f"{name}_scale"), *self._fields[name])

    def check_state(self, state: Mapping[str, Any], prefix: str) -> None:
        for name in self.matrices:
            key = prefix + name
            if any(key + suffix in state for suffix in ("", "_scale", "_layout")):
                own = text_of(getattr(self, f"{name}_layout"))
                found = text_of(state[f"{key}_layout"]) if f"{key}_layout" in state else "no stated layout"
                if found != own:
                    raise ValueError(f"the state dict has {key} in {found}, and the model needs {own}")

    def extra_repr(self) -> str:
        shapes = ", ".join(f"{name}={list(shape)}" for name, shape in self.shapes.items())
        return f"{shapes}, {self.format.name}, group={self.format.group or 'row'}"


class PackedLinear(Packed, Linear):
    pass


class ReorderedLinear(PackedLinear):
    """Its columns are sorted by group, so it gathers those of its input. `weight_order` lists them."""

    weight_order: Parameter

    def _pack(self, name: str, stored: Mapping[str, Tensor]) -> Packed4:
        self.weight_order = Parameter(column_order(stored), False)
        self.expected["weight_order"] = like("codes", "weight_order", self.weight_order)
        return super()._pack(name, stored)

    def check_state(self, state: Mapping[str, Any], prefix: str) -> None:
        super().check_state(state, prefix)
        if (f"{prefix}weight" in state) != (f"{prefix}weight_order" in state):
            raise ValueError(f"the state dict has only one of {prefix}weight and {prefix}weight_order")

    def forward(self, input: Tensor | Projected) -> Tensor:
        assert isinstance(input, Tensor)
        return super().forward(input.index_select(-1, self.weight_order))


class PackedExperts(Packed, Experts):
    def _pack(self, name: str, stored: Mapping[str, Tensor]) -> Packed4:
        if not self.stacking.is_interleaved(name):
            return super()._pack(name, stored)
        self._put_gate_biases_first()
        return pack_stored(self.format, stored, gate_first)
