"""The norm and the router before a block's experts, in three launches where Transformers has about fifteen."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from ..ops import route
from ._layers import Experts, dense_rows

# Transformers' own classes that `normed_and_routed` stands for: the norm, the MLP and its router.
_KNOWN = [
    [family + part for part in ("RMSNorm", "SparseMoeBlock", "TopKRouter")]
    for family in ("Mixtral", "Qwen3Moe")
]


def routing_modules(mlp: Any) -> list[Any]:
    return [mlp, mlp._modules.get("gate")]


def can_route(norm: Any, mlp: Any) -> bool:
    if [type(module).__name__ for module in (norm, *routing_modules(mlp))] not in _KNOWN:
        return False
    return isinstance(mlp.experts, Experts) and not (mlp.training and getattr(mlp, "jitter_noise", 0))


def normed_and_routed(x: Tensor, norm: Any, mlp: Any) -> Tensor:
    """`mlp(norm(x))`, with no gradient."""
    rows = functional.rms_norm(dense_rows(x), x.shape[-1:], norm.weight, norm.variance_epsilon)
    gate = mlp.gate
    renormalize = bool(getattr(gate, "norm_topk_prob", True))
    ids, weights = route(functional.linear(rows, gate.weight), gate.top_k, "softmax", renormalize)
    y: Tensor = mlp.experts(rows, ids, weights)
    return y.view(x.shape)
