"""Decoder blocks whose norms, residual adds and activation run inside the FP8 kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..ops import Quantized
from ._activations import Activation, recognize
from ._attention import FusedAttention, can_rotate, fuse_attention, norm_fields
from ._layers import Linear, Projected, dense_rows, takes_codes
from ._paged import Pass
from ._patches import Unchanged
from ._projections import can_share_input, project, quantize_for
from ._routing import can_route, normed_and_routed, routing_modules

# Transformers' own classes that `FusedBlock.forward` stands for, without "DecoderLayer".
_FAMILIES = (
    *("Llama", "SmolLM3", "Mistral", "Ministral", "Ministral3", "Mixtral"),
    *("Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "Gemma", "Gemma2", "Gemma3"),
)


def _normed(
    rows: Tensor, norm: Any, readers: list[Linear], residual: Tensor | None = None
) -> Quantized | Tensor:
    """The input of `readers`. `rows` are first added to `residual`, in place."""
    if readers[0].format.preset == "te_current":  # Its scale needs every row of the norm's result.
        return quantize_for(readers, norm(rows if residual is None else residual.add_(rows)))
    return quantize_for(readers, rows, weight=norm.weight, norm=norm_fields(norm), residual=residual)


class FusedBlock(torch.nn.Module):
    """Mixed into a block's class. The modules and their names stay as they are.

    A pass finds them in `_modules`, since each look-up as an attribute takes a microsecond.
    """

    _modules: dict[str, Any]
    self_attn: Any
    mlp: Any
    input_layernorm: Any
    post_attention_layernorm: Any
    post_feedforward_layernorm: Any

    def _fuse(self, fuses_qkv: bool, activation: Activation | None) -> None:
        # Gemma 2 and 3 also normalize what attention and the MLP give.
        self._norms_results = hasattr(self, "post_feedforward_layernorm")
        self._fuses_qkv, self._fuses_mlp = fuses_qkv, activation is not None
        if fuses_qkv:
            fuse_attention(self.self_attn)
        self._epilogue = activation and activation.epilogue
        self._unchanged = Unchanged(self._bypassed(), type(self))
        self._router_unchanged = Unchanged(routing_modules(self.mlp))

    def _norm_before_mlp(self) -> Any:
        return self._modules[
            "pre_feedforward_layernorm" if self._norms_results else "post_attention_layernorm"
        ]

    def _bypassed(self) -> list[Any]:
        """The modules that the fused pass skips, gives no plain tensor, or whose results it overwrites."""
        modules = self._modules
        mlp = modules["mlp"]
        bypassed = [module for module in modules.values() if module is not mlp]
        bypassed += modules["self_attn"]._modules.values()
        return [*bypassed, mlp, *mlp._modules.values()] if self._fuses_mlp else bypassed

    def is_fused(self) -> bool:
        """False once a user has hooked, patched, wrapped or replaced any of those."""
        return self._unchanged.holds(self._bypassed(), called=self._modules["self_attn"])

    def _routes(self) -> bool:
        """Not once outputs have been asked for, since Transformers collects the router's with a hook."""
        is_known = can_route(self._norm_before_mlp(), self.mlp)
        return is_known and self._router_unchanged.holds(routing_modules(self.mlp))

    def fusions(self) -> list[str]:
        if not self.is_fused():
            return []
        attention = self.self_attn
        rotates = isinstance(attention, FusedAttention) and attention.use_rope and attention.is_as_known()
        on = {
            "qkv": self._fuses_qkv,
            "rope": rotates and self.input_layernorm.weight.dtype != torch.float32,
            "mlp": self._fuses_mlp,
            "route": self._routes(),
        }
        return [name for name, is_on in on.items() if is_on]

    def _runs_fused(self, x: Tensor) -> bool:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *self.parameters())):
            return False
        return self.is_fused()

    def _attention_input(self, x: Tensor) -> Any:
        if not self._fuses_qkv:
            return self.input_layernorm(x)
        parts = _qkv(self)
        y = project(parts, _normed(dense_rows(x), self._modules["input_layernorm"], parts), dtype=x.dtype)
        results = y.view(*x.shape[:-1], y.shape[1]).split_with_sizes(
            [part.out_features for part in parts], -1
        )
        return Projected(x.shape, {part.role: result for part, result in zip(parts, results, strict=True)})

    def _add_mlp(self, x: Tensor, attended: Tensor) -> Tensor:
        """Overwrites `attended`, and not `x`, which the caller may keep as a hidden state."""
        # A gradient may come in through the KV cache, and autocast may have changed attention's dtype.
        is_plain, norm = not attended.requires_grad and attended.dtype == x.dtype, self._norm_before_mlp()
        if not (self._fuses_mlp and is_plain):
            total = x + attended
            routes = is_plain and self._routes()
            y = normed_and_routed(total, norm, self.mlp) if routes else self.mlp(norm(total))
        else:
            total, gate_up = dense_rows(attended), _gate_up(self)
            down = self._modules["mlp"]._modules["down_proj"]
            hidden = project(
                gate_up,
                _normed(dense_rows(x), norm, gate_up, total),
                epilogue=self._epilogue,
                **down.output_keys(x.dtype),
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
        attended = self._modules["self_attn"](hidden_states=self._attention_input(hidden_states), **keys)[0]
        if self._norms_results:
            attended = self.post_attention_layernorm(attended)
        return self._add_mlp(hidden_states, attended)

    def rehearse(self) -> list[torch.nn.Module]:
        """As `Layer.rehearse`. Gives the layers that it stands for."""
        x = torch.empty(1, 2, len(self.input_layernorm.weight), dtype=self.input_layernorm.weight.dtype)
        projected = self._attention_input(x)
        if isinstance(self.self_attn, FusedAttention) and self.self_attn.use_rope and can_rotate(projected):
            angles = x.new_empty(1, 2, self.self_attn.head_dim)
            self.self_attn.rotate(projected, angles, angles)
        if self._fuses_mlp or can_route(self._norm_before_mlp(), self.mlp):
            self._add_mlp(x, x.clone())
        layers = _qkv(self) if self._fuses_qkv else []
        return [*layers, *_gate_up(self), self.mlp.down_proj] if self._fuses_mlp else layers

    def rehearse_paged(self, step: Pass, rows: int) -> None:
        weight = self.input_layernorm.weight
        x, angles = (weight.new_empty(1, rows, size) for size in (len(weight), self.self_attn.head_dim))
        self.self_attn.attend_paged(self._attention_input(x), (angles, angles), step)


def _qkv(block: Any) -> list[Any]:
    layers = block._modules["self_attn"]._modules
    return [layers["q_proj"], layers["k_proj"], layers["v_proj"]]


def _gate_up(block: Any) -> list[Any]:
    layers = block._modules["mlp"]._modules
    return [layers["gate_proj"], layers["up_proj"]]


def _fusable_activation(block: Any) -> Activation | None:
    mlp = block.mlp
    if not takes_codes(getattr(mlp, "down_proj", None)) or not can_share_input(_gate_up(block)):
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
        fuses_qkv, activation = can_share_input(_qkv(block)), _fusable_activation(block)
        if fuses_qkv or activation:
            block.__class__ = _fused_class(kind)
            block._fuse(fuses_qkv, activation)
            fused[name] = block
    return fused
