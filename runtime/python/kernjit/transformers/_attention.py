"""Attention whose QK-norm and RoPE are one kernel. Unless the cache is paged, the rest stays the model's."""

import functools
import sys
from typing import Any, TypeGuard

import torch
from torch import Tensor
from transformers.integrations import flash_attention, sdpa_attention

from .._own_code import is_own
from ..ops import kv_write
from ..ops._options import Fields
from ._layers import Projected, takes_codes
from ._paged import Pass, angle_table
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
_EAGER = ("eager_attention_forward", "repeat_kv")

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

    _modules: dict[str, Any]
    config: Any
    head_dim: int
    layer_idx: int
    scaling: float
    attention_dropout: float
    attn_logit_softcapping: float | None
    use_rope = True  # Some layers of SmolLM3 have none.
    o_proj: torch.nn.Module
    _keywords: dict[str, str]
    _source: Any  # Its Python module.

    @property
    def window(self) -> int | None:
        holder = self.config if "." in self._keywords.get("sliding_window", "") else self
        return getattr(holder, "sliding_window", None)

    def head_norms(self) -> list[Any]:
        modules = self._modules
        return [modules["q_norm"], modules["k_norm"]] if "q_norm" in modules else []

    def _heads(self, projected: Projected) -> list[Tensor]:
        """Gives q, k and v as [rows, heads, channels]."""
        (batch, tokens, _), size = projected.shape, self.head_dim
        return [x.view(batch * tokens, x.shape[2] // size, size) for x in projected.results.values()]

    def _norm_keys(self) -> dict[str, Any]:
        if norms := self.head_norms():
            return {"q_weight": norms[0].weight, "k_weight": norms[1].weight, "norm": norm_fields(norms[1])}
        return {}

    def _function(self) -> Any:
        kind, source = self.config._attn_implementation, self._source
        return source.ALL_ATTENTION_FUNCTIONS.get_interface(kind, source.eager_attention_forward)

    def rotate(self, projected: Projected, cos: Tensor, sin: Tensor) -> list[Tensor]:
        """Gives q, k and v as [batch, heads, tokens, channels]."""
        (batch, tokens, _), (q, k, v) = projected.shape, self._heads(projected)
        # Each token gets a row of the table, and a slot of a cache that holds only this pass.
        table, rows = angle_table(cos, sin, batch), torch.arange(batch * tokens, device=q.device)
        new_k, new_v = k.new_empty(k.shape), v.new_empty(v.shape)
        new_q: Any = kv_write(
            k, v, new_k, new_v, rows, q=q, cos_sin=table, positions=rows, **self._norm_keys()
        )
        return [
            x.view(batch, tokens, x.shape[1], self.head_dim).transpose(1, 2) for x in (new_q, new_k, new_v)
        ]

    def is_as_known(self) -> bool:
        """If not, the class's own `forward` runs, and its helpers get plain tensors."""
        norms = self.head_norms()
        if norms and norm_fields(norms[0]) != norm_fields(norms[1]):
            return False
        return has_own(self._source, "apply_rotary_pos_emb", "rotate_half")

    def can_page(self) -> bool:
        """Whether the attention function is known to compute what `attention` does."""
        attend, source = self._function(), self._source
        is_eager = attend is source.eager_attention_forward and has_own(source, *_EAGER)
        is_flash = is_own(attend, flash_attention.__file__, "flash_attention_forward")
        return self.is_as_known() and (is_eager or is_flash or _is_stock_sdpa(attend))

    def attend_paged(self, projected: Projected, angles: tuple[Tensor, Tensor], step: Pass) -> Tensor:
        q, k, v = self._heads(projected)
        rope = step.rope(*angles) if self.use_rope else {}
        q = step.write(self.layer_idx, q, k, v, **rope, **self._norm_keys())
        keys: dict[str, Any] = {"softmax_scale": self.scaling}
        cap = "softcap" in self._keywords and self.attn_logit_softcapping
        if cap and self.config._attn_implementation != "sdpa":  # That one ignores it.
            keys["score"] = f"{cap!r} * tanh(s / {cap!r})"
        out = self.o_proj
        if takes_codes(out) and out.format.quantizes_tokens:
            y = out.multiply(step.attend(self.layer_idx, q, **keys, **out.output_keys(q.dtype)), q.dtype)
        else:
            y = out(step.attend(self.layer_idx, q, **keys).flatten(1))
        return y.view(projected.shape)

    def forward(self, hidden_states: Any, *others: Any, **keys: Any) -> Any:
        if isinstance(step := keys.get("past_key_values"), Pass):
            return self.attend_paged(hidden_states, keys["position_embeddings"], step), None
        rotates = self.use_rope and can_rotate(hidden_states) and self.is_as_known()
        if not rotates or _trains(keys["position_embeddings"]):
            return super().forward(hidden_states, *others, **keys)
        q, k, v = self.rotate(hidden_states, *keys.pop("position_embeddings"))
        if (cache := keys.pop("past_key_values", None)) is not None:
            k, v = cache.update(k, v, self.layer_idx)
        mask, attend = keys.pop("attention_mask"), self._function()
        dropout = self.attention_dropout if self.training else 0.0
        is_masked_token = mask is not None and q.shape[2] == 1
        if is_masked_token and _is_stock_sdpa(attend) and mask.shape[1] == 1 and dropout == 0:
            attended, weights = _attend_in_groups(q, k, v, mask, self.scaling), None
        else:
            for key, path in self._keywords.items():
                keys[key] = functools.reduce(getattr, path.split("."), self)
            attended, weights = attend(self, q, k, v, mask, dropout=dropout, scaling=self.scaling, **keys)
        # The block has found it to have no hooks.
        return self._modules["o_proj"].forward(attended.reshape(*hidden_states.shape[:-1], -1)), weights


@functools.cache
def _fused_class(original: type, family: str) -> type:
    members = {"_keywords": _FAMILIES[family], "_source": sys.modules[original.__module__]}
    return type(original.__name__, (FusedAttention, original), members)


def fuse_attention(attention: Any) -> None:
    """If its class is a known one."""
    kind: type = attention.__class__
    family = kind.__name__.removesuffix("Attention")
    if family in _FAMILIES:
        attention.__class__ = _fused_class(kind, family)
