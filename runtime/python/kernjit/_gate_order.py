"""`moe` takes an expert's gate rows and then its up rows. Some checkpoints alternate them."""

import torch
from torch import Tensor


def gate_first(tensor: Tensor) -> Tensor:
    """From [experts, alternating rows, ...]."""
    return torch.cat([tensor[:, 0::2], tensor[:, 1::2]], 1)


def interleaved(tensor: Tensor) -> Tensor:
    """Undoes `gate_first`."""
    return torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2)
