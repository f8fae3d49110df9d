"""Linear layers that read the same input, as one GEMM over their own parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import Quantized, gemm
from ._layers import Linear, takes_codes


def can_share_input(layers: Sequence[torch.nn.Module]) -> bool:
    formats = [layer.format for layer in layers if takes_codes(layer)]
    return len(formats) == len(layers) and len(set(formats)) == 1


def quantize_for(layers: Sequence[Linear], rows: Tensor, **fused: Any) -> Quantized | Tensor:
    """Of static scales the largest clips least. It is found in each call, since a kept one could go stale."""
    largest = layers[0].static_scale
    if largest is not None:
        for layer in layers[1:]:
            largest = torch.maximum(largest, getattr(layer, layer.format.static_scale))
    return layers[0].tokens(rows, largest, **fused)


def project(layers: Sequence[Linear], rows: Quantized | Tensor, **fused: Any) -> Any:
    weights, biases = [layer.matrix() for layer in layers], [layer.bias for layer in layers]
    return gemm(rows, weights, biases, constant_weights=True, **fused)
