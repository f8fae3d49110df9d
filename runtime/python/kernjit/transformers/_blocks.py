"""Decoder blocks whose norms, residual adds and activation run inside the FP8 kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops import Quantized
from ._activations import Activation, recognize
from ._attention import FusedAttention, can_rotate, fuse_attention, norm_fields
from ._layers import Linear, Projected, dense_rows
from ._merged import Merged, can_merge
from ._packed import PackedLinear, PackedTogether
from ._patches import Unchanged
from ._routing import can_route, normed_and_routed, routing_modules

# Transformers' own classes that `FusedBlock.forward` stands for, without "DecoderLayer".
_FAMILIES = (
    *("Llama", "SmolLM3", "Mistral", "Ministral", "Ministral3", "Mixtral"),
    *("Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "Gemma", "Gemma2", "Gemma3"),
)


def _normed(rows: Tensor, norm: Any, reader: Linear, residual: Tensor | None = None) -> Quantized:
    """The input of `reader`. `rows` are first added to `residual`, in place."""
    if reader.format.recipe == "te_current":  # Its scale needs every row of the norm's result.
        return reader.quantize(norm(rows if residual is None else residual.add_(rows)))
    return reader.quantize(rows, weight=norm.weight, norm=norm_fields(norm), residual=residual)


def _merged(parts: list[Any]) -> Merged:
    return PackedTogether(parts) if isinstance(parts[0], PackedLinear) else Merged(parts)


class FusedBlock(torch.nn.Module):
    """Mixed into a block's class. The modules and their names stay as they are."""

    self_attn: Any
    mlp: Any
    input_layernorm: Any
    post_attention_layernorm: Any
    pre_feedforward_layernorm: Any
    post_feedforward_layernorm: Any

    def _fuse(self, merges_qkv: bool, activation: Activation | None) -> None:
        # Gemma 2 and 3 also normalize what attention and the MLP give.
        self._norms_results = hasattr(self, "post_feedforward_layernorm")
        self._qkv = _merged(_qkv(self)) if merges_qkv else None
        if merges_qkv:
            fuse_attention(self.self_attn)
        self._gate_up = None if activation is None else _merged(_gate_up(self))
        self._epilogue = activation and activation.epilogue
        self._unchanged = Unchanged(self._bypassed(), type(self))
        self._router_unchanged = Unchanged(routing_modules(self.mlp))

    def _norm_before_mlp(self) -> Any:
        return self.pre_feedforward_layernorm if self._norms_results else self.post_attention_layernorm

    def _bypassed(self) -> list[Any]:
        """The modules that the fused pass skips, gives no plain tensor, or whose results it overwrites."""
        modules = [module for module in self._modules.values() if module is not self.mlp]
        modules += self.self_attn._modules.values()
        return modules if self._gate_up is None else [*modules, self.mlp, *self.mlp._modules.values()]

    def _is_fused(self) -> bool:
        """False once a user has hooked, patched, wrapped or replaced any of those."""
        return self._unchanged.holds(self._bypassed(), called=self.self_attn) and self._follow_parameters()

    def _follow_parameters(self) -> bool:
        return (self._qkv is None or self._qkv.follow(_qkv(self))) and (
            self._gate_up is None or self._gate_up.follow(_gate_up(self))
        )

    def _routes(self) -> bool:
        """Not once outputs have been asked for, since Transformers collects the router's with a hook."""
        is_known = can_route(self._norm_before_mlp(), self.mlp)
        return is_known and self._router_unchanged.holds(routing_modules(self.mlp))

    def fusions(self) -> list[str]:
        if not self._is_fused():
            return []
        attention = self.self_attn
        rotates = isinstance(attention, FusedAttention) and attention.is_as_known()
        on = {
            "qkv": self._qkv is not None,
            "rope": rotates and self.input_layernorm.weight.dtype != torch.float32,
            "mlp": self._gate_up is not None,
            "route": self._routes(),
        }
        return [name for name, is_on in on.items() if is_on]

    def _runs_fused(self, x: Tensor) -> bool:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *self.parameters())):
            return False
        return self._is_fused()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FusedBlock":
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self._unchanged.has_types(self._bypassed()):  # Now, which frees the memory that they have left.
            self._follow_parameters()
        return self

    def _attention_input(self, x: Tensor) -> Any:
        if self._qkv is None:
            return self.input_layernorm(x)
        parts = _qkv(self)
        y = self._qkv.multiply(_normed(dense_rows(x), self.input_layernorm, parts[0]), dtype=x.dtype)
        results = y.view(*x.shape[:-1], y.shape[1]).split_with_sizes(self._qkv.sizes, -1)
        return Projected(x.shape, {part.role: result for part, result in zip(parts, results, strict=True)})

    def _add_mlp(self, x: Tensor, attended: Tensor) -> Tensor:
        """Overwrites `attended`, and not `x`, which the caller may keep as a hidden state."""
        # A gradient may come in through the KV cache, and autocast may have changed attention's dtype.
        is_plain, norm = not attended.requires_grad and attended.dtype == x.dtype, self._norm_before_mlp()
        if self._gate_up is None or not is_plain:
            total = x + attended
            routes = is_plain and self._routes()
            y = normed_and_routed(total, norm, self.mlp) if routes else self.mlp(norm(total))
        else:
            total, down = dense_rows(attended), self.mlp.down_proj
            hidden = self._gate_up.multiply(
                _normed(dense_rows(x), norm, self.mlp.gate_proj, total),
                epilogue=self._epilogue,
                recipe=down.format.recipe,
                out_scale=down.static_scale,
                scale_ub=down.scale_ub,
            )
            if not self._norms_results:
                summed: Tensor = down.multiply(hidden, x.dtype, epilogue="y + r", inputs={"r": total})
                return summed.view(x.shape)
            y = down.multiply(hidden, x.dtype)
        result: Tensor = total + (self.post_feedforward_layernorm(y) if self._norms_results else y)
        return result.view(x.shape)

    def forward(self, hidden_states: Tensor, *others: Any, **keys: Any) -> Any:
        if others or not self._runs_fused(hidden_states):
            return super().forward(hidden_states, *others, **keys)
        keys.setdefault("attention_mask", None)
        attended = self.self_attn(hidden_states=self._attention_input(hidden_states), **keys)[0]
        if self._norms_results:
            attended = self.post_attention_layernorm(attended)
        return self._add_mlp(hidden_states, attended)

    def rehearse(self) -> list[torch.nn.Module]:
        """As `Layer.rehearse`. Gives the layers that it stands for."""
        x = torch.empty(1, 2, len(self.input_layernorm.weight), dtype=self.input_layernorm.weight.dtype)
        projected = self._attention_input(x)
        if isinstance(self.self_attn, FusedAttention) and can_rotate(projected):
            angles = x.new_empty(1, 2, self.self_attn.head_dim)
            self.self_attn.rotate(projected, angles, angles)
        if self._gate_up is not None or can_route(self._norm_before_mlp(), self.mlp):
            self._add_mlp(x, x.clone())
        layers = [] if self._qkv is None else _qkv(self)
        return layers if self._gate_up is None else [*layers, *_gate_up(self), self.mlp.down_proj]


def _qkv(block: Any) -> list[Any]:
    attention = block.self_attn
    return [attention.q_proj, attention.k_proj, attention.v_proj]


def _gate_up(block: Any) -> list[Any]:
    return [block.mlp.gate_proj, block.mlp.up_proj]


def _fusable_activation(block: Any) -> Activation | None:
    mlp = block.mlp
    if not isinstance(getattr(mlp, "down_proj", None), Linear) or not can_merge(_gate_up(block)):
        return None
    if not Unchanged([mlp.act_fn]).holds([mlp.act_fn]):  # The patch could be gone by the first pass.
        return None
    return recognize(lambda y: mlp.act_fn(y.chunk(2, -1)[0]) * y.chunk(2, -1)[1], gated=True)


@functools.cache
def _fused_class(original: type) -> type:
    """Transformers finds blocks both by `isinstance` and by their class's name."""
    return type(original.__name__, (FusedBlock, original), {})


def fuse(model: torch.nn.Module) -> dict[str, FusedBlock]:
    """After the weights are loaded. Gives the blocks that it changed."""
    fused = {}
    block: Any
    for name, block in model.named_modules():
        kind = block.__class__
        family = kind.__name__.removesuffix("DecoderLayer")
        if family not in _FAMILIES or not kind.__module__.startswith("transformers.models."):
            continue
        if any(type(child).__module__ != kind.__module__ for child in block.children()):
            continue
        if any("forward" in vars(module) for module in block.modules()):  # As a device map leaves them.
            continue
        merges_qkv, activation = can_merge(_qkv(block)), _fusable_activation(block)
        if merges_qkv or activation:
            block.__class__ = _fused_class(kind)
            block._fuse(merges_qkv, activation)
            fused[name] = block
    return fused
