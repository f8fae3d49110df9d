"""How a module of Transformers holds its experts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._gate_order import interleaved
from ..nn._experts import matrices_of
from ._activations import Activation, clamped_swiglu, recognize

_TOP_K_KEYS = (
    "num_experts_per_tok",
    "top_k_experts",
    "num_experts_per_token",
    "moe_topk",
    "moe_top_k",
    "moe_k",
)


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


def _top_k(module: Any, parent: torch.nn.Module) -> int | None:
    """Configs have many names for it. Most routers keep it too, and it may differ from layer to layer."""
    found = [getattr(each, "top_k", None) for each in (parent, *parent.children())]
    found += [getattr(module.config, key, None) for key in _TOP_K_KEYS]
    return next((each for each in found if isinstance(each, int)), None)


def stacking_of(module: Any, parent: torch.nn.Module) -> Stacking | str:
    """Of one that `use_experts_implementation` has decorated. Or the reason that `moe` cannot run it."""
    alternates = module.has_gate and not module.is_concatenated
    activate = module._apply_gate if module.has_gate else module.act_fn
    activation = recognize(
        lambda y: activate(interleaved(y) if alternates else y), module.has_gate, *clamped_swiglu(module)
    )
    if activation is None:
        return "its activation is not SiLU, GELU, ReLU, a squared ReLU or gpt-oss's"
    if (top_k := _top_k(module, parent)) is None:
        return "neither its router nor its config says how many experts a token has"
    return Stacking(matrices_of(module), activation, top_k, module.is_transposed, alternates)
