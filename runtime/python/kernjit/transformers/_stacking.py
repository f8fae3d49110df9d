"""How a module of Transformers holds its experts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..nn._experts import matrices_of
from ._activations import Activation, clamped_swiglu, recognize


def gate_first(tensor: Tensor) -> Tensor:
    """From each expert's alternating gate and up rows."""
    return torch.cat([tensor[:, 0::2], tensor[:, 1::2]], 1)


def interleaved(tensor: Tensor) -> Tensor:
    """Undoes `gate_first`."""
    return torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2)


@dataclass(frozen=True)
class Stacking:
    matrices: tuple[str, str]
    activation: Activation
    top_k: int
    transposed: bool  # Its matrices are [E, K, N].
    alternates: bool  # Gate and up.

    def is_interleaved(self, matrix: str) -> bool:
        return self.alternates and matrix == self.matrices[0]

    def shape(self, weight: Tensor) -> tuple[int, ...]:
        """[E, N, K]."""
        return tuple((weight.mT if self.transposed else weight).shape)


def stacking_of(module: Any) -> Stacking | str:
    """Of one that `use_experts_implementation` has decorated. Or the reason that `moe` cannot run it."""
    alternates = module.has_gate and not module.is_concatenated
    activate = module._apply_gate if module.has_gate else module.act_fn
    activation = recognize(
        lambda y: activate(interleaved(y) if alternates else y), module.has_gate, *clamped_swiglu(module)
    )
    if activation is None:
        return "its activation is not SiLU, GELU, ReLU, a squared ReLU or gpt-oss's"
    if not isinstance(top_k := getattr(module.config, "num_experts_per_tok", None), int):
        return "its config has no num_experts_per_tok"
    return Stacking(matrices_of(module), activation, top_k, module.is_transposed, alternates)
