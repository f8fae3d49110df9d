"""Attention whose QK-norm and RoPE are one kernel. The cache and the attention function stay the model's."""

import functools
import sys
from typing import Any, TypeGuard

import torch
from torch import Tensor
from transformers.integrations import sdpa_attention

from ..ops import kv_write
from ..ops._options import Fields
from ._layers import Projected
from ._patches import has_own

# Transformers' own classes that `FusedAttention.forward` stands for, without "Attention". Each has the further
# keywords that it gives the attention function, and the attributes that hold them.
_WINDOW = {"sliding_window": "sliding_window"}
_FAMILIES = {
    **{family: {} for family in ("Llama", "Gemma", "Qwen2Moe")},
    **{family: _WINDOW for family in ("SmolLM3", "Ministral", "Qwen2", "Qwen3", "Qwen3Moe", "Gemma3")},
    **{family: {"sliding_window": "config.sliding_window"} for family in ("Mistral", "Mixtral")},
    "Gemma2": {**_WINDOW, "softcap": "attn_logit_softcapping"},
}


_kept_fields = functools.cache(Fields)


def norm_fields(norm: Any) -> dict[str, Any]:
    """Of one of Transformers' RMSNorm modules."""
    fields = dict if torch.compiler.is_compiling() else _kept_fields
    if type(norm).__name__.startswith("Gemma"):
        return fields(eps=norm.eps, weight="one_plus")
    return fields(eps=norm.variance_epsilon)


def can_rotate(x: Tensor | Projected) -> TypeGuard[Projected]:
    """`kv_write` has no float32 cache."""
    return isinstance(x, Projected) and x.results["q_proj"].dtype != torch.float32


def _trains(angles: tuple[Tensor, Tensor]) -> bool:
    return torch.is_grad_enabled() and any(angle.requires_grad for angle in angles)


def _is_stock_sdpa(attend: Any) -> bool:
    names = "sdpa_attention_forward", "repeat_kv", "use_gqa_in_sdpa"
    return attend is sdpa_attention.sdpa_attention_forward and has_own(sdpa_attention, *names)


def _attend_in_groups(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """For one token. Given a mask, Transformers would copy all keys and values for each head of a group."""
    grouped = q.reshape(*k.shape[:2], -1, q.shape[-1])
    return torch.nn.functional.scaled_dot_product_attention(grouped, k, v, mask, scale=scale)


class FusedAttention(torch.nn.Module):
    """Mixed into the class of an attention module."""

    config: Any
    head_dim: int
    layer_idx: int
    scaling: float
    attention_dropout: float
    o_proj: torch.nn.Module
    _keywords: dict[str, str]
    _source: Any  # Its Python module.

    def head_norms(self) -> list[Any]:
        return [self._modules[name] for name in ("q_norm", "k_norm") if name in self._modules]

    def rotate(self, projected: Projected, cos: Tensor, sin: Tensor) -> list[Tensor]:
        """Gives q, k and v as [batch, heads, tokens, channels]."""
        (batch, tokens, _), size = projected.shape, self.head_dim
        q, k, v = (x.view(batch * tokens, x.shape[2] // size, size) for x in projected.results.values())
        # Each token gets a row of the table, and a slot of a cache that holds only this pass.
        half = size // 2
        table = torch.cat([x[..., :half].expand(batch, tokens, half) for x in (cos, sin)], -1).flatten(0, 1)
        rows = torch.arange(batch * tokens, device=q.device)
        keys: dict[str, Any] = {}
        if norms := self.head_norms():
            keys = {"q_weight": norms[0].weight, "k_weight": norms[1].weight, "norm": norm_fields(norms[1])}
        new_k, new_v = k.new_empty(k.shape), v.new_empty(v.shape)
        new_q: Any = kv_write(k, v, new_k, new_v, rows, q=q, cos_sin=table, positions=rows, **keys)
        return [x.view(batch, tokens, x.shape[1], size).transpose(1, 2) for x in (new_q, new_k, new_v)]

    def is_as_known(self) -> bool:
        """If not, the class's own `forward` runs, and its helpers get plain tensors."""
        norms = [norm_fields(norm) for norm in self.head_norms()]
        return norms[:1] == norms[1:] and has_own(self._source, "apply_rotary_pos_emb", "rotate_half")

    def forward(self, hidden_states: Tensor | Projected, *others: Any, **keys: Any) -> Any:
        if not (can_rotate(hidden_states) and self.is_as_known()) or _trains(keys["position_embeddings"]):
            return super().forward(hidden_states, *others, **keys)
        q, k, v = self.rotate(hidden_states, *keys.pop("position_embeddings"))
        if (cache := keys.pop("past_key_values", None)) is not None:
            k, v = cache.update(k, v, self.layer_idx)
        mask, kind = keys.pop("attention_mask"), self.config._attn_implementation
        dropout = self.attention_dropout if self.training else 0.0
        attend = self._source.ALL_ATTENTION_FUNCTIONS.get_interface(
            kind, self._source.eager_attention_forward
        )
        if (
            _is_stock_sdpa(attend)
            and q.shape[2] == 1
            and mask is not None
            and mask.shape[1] == 1
            and dropout == 0
        ):
            attended, weights = _attend_in_groups(q, k, v, mask, self.scaling), None
        else:
            for key, path in self._keywords.items():
                keys[key] = functools.reduce(getattr, path.split("."), self)
            attended, weights = attend(self, q, k, v, mask, dropout=dropout, scaling=self.scaling, **keys)
        return self.o_proj(attended.reshape(*hidden_states.shape[:-1], -1)), weights


@functools.cache
def _fused_class(original: type, family: str) -> type:
    members = {"_keywords": _FAMILIES[family], "_source": sys.modules[original.__module__]}
    return type(original.__name__, (FusedAttention, original), members)


def fuse_attention(attention: Any) -> None:
    """If its class is a known one."""
    kind: type = attention.__class__
    family = kind.__name__.removesuffix("Attention")
    if family in _FAMILIES and getattr(attention, "use_rope", True):
        attention.__class__ = _fused_class(kind, family)
