"""The shapes of a spec's operands, as the compiler derives them. Sizes may be torch.compile's symbols."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .. import _native
from .._runtime import to_json
from ._spec import DTYPES


class ShapeQuery:
    """A spec with only the keys that bear on shapes."""

    def __init__(self, op: str, options: Mapping[str, Any], keys: str) -> None:
        self.spec: dict[str, Any] = {
            key: options[key] for key in keys.split() if options.get(key) is not None
        }
        self.spec.update(op=op, dims={})
        if inputs := options.get("inputs"):
            self.spec["inputs"] = {name: {"dtype": "f32", "shape": []} for name in inputs}
        self._symbols: dict[str, Any] = {}

    def sizes(self, sizes: Sequence[Any]) -> list[int | str]:
        """With a name for each symbol."""
        return [size if isinstance(size, int) else self._name(size) for size in sizes]

    def width(self, size: Any, expression: str) -> int | str:
        """Of the axis that a gated expression halves, which the spec must promise to be even."""
        if isinstance(size, int):
            return size
        name = self._name(size)
        if (expression in self.spec or "activation" in self.spec) and size % 2 == 0:
            self.spec["dims"][name] = {"multiple_of": 2}
        return name

    def new_outputs(self, like: Tensor) -> dict[str, Tensor]:
        shapes = _native.output_shapes(to_json(self.spec), self._symbols)
        return {name: like.new_empty(shape, dtype=DTYPES[dtype]) for name, dtype, shape in shapes}

    def _name(self, symbol: Any) -> str:
        name = f"size{len(self._symbols)}"
        self._symbols[name] = symbol
        return name
