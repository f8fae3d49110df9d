"""A layer's refusals. Those of its kernels would name their own operands, which the caller never sees."""

import torch
from torch import Tensor

from ..ops._gate import admit

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def check_floats(**tensors: Tensor | None) -> None:
    """They must be in plain memory, on the device of the first."""
    admit(**tensors)
    first, device = "", None
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if tensor.dtype not in _FLOATS:
            raise ValueError(f"{name} is {tensor.dtype}: expected bfloat16, float16 or float32")
        if device is None:
            first, device = name, tensor.device
        elif tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, and {first} is on {device}")
