"""Linear layers that read the same input, as one GEMM."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..ops import Quantized, gemm
from ._gradients import Matrix
from ._layers import Linear


def can_merge(parts: Sequence[torch.nn.Module]) -> bool:
    layers = [part for part in parts if isinstance(part, Linear)]
    if len(layers) < len(parts) or len({(layer.format, layer.bias is None) for layer in layers}) > 1:
        return False
    block = layers[0].format.block
    return isinstance(block, str) or all(layer.out_features % block[0] == 0 for layer in layers[:-1])


def _parameters(parts: Sequence[Linear]) -> list[Parameter]:
    return [parameter for part in parts for parameter in part._parameters.values() if parameter is not None]


def _join(parts: Sequence[Linear], name: str) -> Tensor:
    """Leaves views of the result in the parts."""
    pieces = [torch.atleast_1d(getattr(part, name).data) for part in parts]
    whole = torch.cat(pieces)
    for part, view in zip(parts, whole.split([len(piece) for piece in pieces]), strict=True):
        old = getattr(part, name)
        if name == "bias":  # An optimizer may hold it.
            old.data = view
        else:  # A new one shares the version counter, by which `constant_weights` learns of writes.
            setattr(part, name, Parameter(view.view(old.shape), old.requires_grad))
    return whole


class Merged:
    """The parts' parameters are views of its operands. So they keep their names, and a write reaches both."""

    def __init__(self, parts: Sequence[Linear]) -> None:
        self._merge(parts)

    def _join_weights(self, parts: Sequence[Linear]) -> Matrix:
        format = parts[0].format
        return Quantized(_join(parts, "weight"), _join(parts, f"weight{format.scale_suffix}"), format.block)

    @torch.inference_mode(False)
    def _merge(self, parts: Sequence[Linear]) -> None:
        format, self.sizes = parts[0].format, [part.out_features for part in parts]
        self.weight = self._join_weights(parts)
        self.bias = None if parts[0].bias is None else _join(parts, "bias")
        self._part_of_row = None
        if format.block == "tensor":
            indices = torch.repeat_interleave(torch.tensor(self.sizes, device="cpu"))
            self._part_of_row = indices.to(self.weight.q.device)
        for tensor in self.weight.q, self.weight.scale, self.bias, self._part_of_row:
            if tensor is not None:  # Or compiled CUDA graphs would copy it in each replay.
                torch._dynamo.mark_static_address(tensor)
        self._parameters = _parameters(parts)
        self._addresses = [parameter.data_ptr() for parameter in self._parameters]

    def follow(self, parts: Sequence[Linear]) -> bool:
        """Merges again if the parts' parameters have moved. False if they are not the ones that it merged."""
        parameters = _parameters(parts)
        if len(parameters) != len(self._parameters):
            return False
        if any(new is not old for new, old in zip(parameters, self._parameters, strict=True)):
            return False
        if not torch.compiler.is_compiling() and [p.data_ptr() for p in parameters] != self._addresses:
            self._merge(parts)
        return True

    def multiply(self, rows: Quantized, **keys: Any) -> Any:
        weight = self.weight
        if self._part_of_row is not None:  # In each call, since a kept copy could go stale.
            weight = Quantized(weight.q, weight.scale[self._part_of_row], "row")
        return gemm(rows, weight, self.bias, constant_weights=self._part_of_row is None, **keys)
