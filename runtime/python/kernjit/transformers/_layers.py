"""FP8 layers. Their parameters have the checkpoint's names, so they load and save as they are."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.nn import Parameter

from .._checkpoint import Format, Stored, in_whole_words
from .._gate_order import gate_first
from ..ops import Quantized, gemm, moe, quantize, rms_norm
from ..ops._recipes import Block
from ..ops._rehearsal import rehearsed
from ._gradients import Matrix, ThroughExperts, ThroughLinear
from ._stacking import Stacking
from ._tensors import as_held, like

FP8 = torch.float8_e4m3fn


def dense_rows(x: Tensor) -> Tensor:
    """So that every caller's layout asks for one spec."""
    return x.reshape(-1, x.shape[-1]).contiguous()


def _narrowed(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == torch.float32 else dtype


def _in_16_bits(rows: Tensor) -> Tensor:
    """A slice of a single token counts as dense, and may still begin where TMA cannot."""
    is_aligned = torch.compiler.is_compiling() or rows.storage_offset() % 8 == 0
    return rows.to(_narrowed(rows.dtype), copy=not is_aligned)


def placeholder(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Parameter:
    return Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


class Layer(torch.nn.Module):
    """Takes over the parameters of a 16-bit module, and adds a scale for each of its `matrices`."""

    def __init__(
        self,
        original: torch.nn.Module,
        format: Format,
        matrices: Mapping[str, Block],
        shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        torch.nn.Module.__init__(self)
        self.format, self.shapes = format, shapes  # They are [..., N, K].
        self.expected: dict[str, Stored] = {}  # What may be loaded into each parameter but the biases.
        self.matrices = {name: dataclasses.replace(format, block=block) for name, block in matrices.items()}
        for name, parameter in original.named_parameters(recurse=False):
            self.register_parameter(name, parameter)
        for name in self.matrices:
            self.compute_dtype: torch.dtype = getattr(self, name).dtype  # PEFT's adapters take it.
            self._declare(name)

    def _declare(self, name: str) -> None:
        """Adds the parameters that the checkpoint has for this matrix."""
        codes, scale, *_ = self.matrices[name].tensors(name, self.shapes[name])
        self.expected[name] = codes
        self.expect(scale, torch.float32)

    def expect(self, stored: Stored, dtype: torch.dtype) -> None:
        setattr(self, stored.names[0], placeholder(stored.shapes[0], dtype))
        self.expected[stored.names[0]] = stored

    def expect_codes(self) -> None:
        """On the meta device: the loader converts what it reads to its parameter's dtype."""
        for name in self.matrices:
            setattr(self, name, Parameter(getattr(self, name).to(FP8), requires_grad=False))

    def finish_loading(self) -> None:
        for name, stored in self.expected.items():
            # Or every call would convert it. An offloaded one has no values yet, and does need that.
            scale = self.get_parameter(name)
            if stored.role != "codes" and (not scale.is_meta or rehearsed.get() is not None):
                scale.data = as_held(scale.data, stored)

    def check_state(self, state: Mapping[str, Any], prefix: str) -> None:
        """Raises if a state dict's tensors mean something else, though their shapes and dtypes may fit."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Layer":
        """Changes no dtype: `model.to(torch.bfloat16)` would round the scales, and widen the codes."""

        def move(tensor: Tensor) -> Tensor:
            wanted = fn(tensor.new_empty(0))
            return fn(tensor) if wanted.dtype == tensor.dtype else tensor.to(wanted.device)

        super()._apply(move, recurse)  # type: ignore[no-untyped-call]
        for name in self.matrices if self.format.has_exponents else ():  # A move drops their padding.
            scale = self.get_parameter(name + self.format.scale_suffix)
            scale.data = in_whole_words(scale.data)
        return self

    def rehearse(self) -> None:
        """One pass over meta tensors of the types that a model passes."""
        raise NotImplementedError

    def matrix(self, name: str = "weight") -> Matrix:
        scale = getattr(self, name + self.format.scale_suffix)
        return Quantized(getattr(self, name), scale, self.matrices[name].block)

    def _is_differentiated(self, *inputs: Tensor | None) -> bool:
        if not torch.is_grad_enabled():
            return False
        for name, parameter in self.named_parameters():
            if parameter.requires_grad and name != "bias":
                raise ValueError(
                    f"{name} of an {self.format.name} layer requires a gradient: train an adapter on it, "
                    "or a 16-bit model with kernjit.nn.convert"
                )
        return any(tensor is not None and tensor.requires_grad for tensor in inputs)

    def extra_repr(self) -> str:
        shapes = ", ".join(f"{name}={list(getattr(self, name).shape)}" for name in self.matrices)
        return f"{shapes}, block={self.format.block}"


def layers_of(model: torch.nn.Module) -> dict[str, Layer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Layer)}


class Projected(NamedTuple):
    """Stands for the input of layers whose results one GEMM has already computed."""

    shape: torch.Size
    results: Mapping[str, Tensor]  # By each layer's `role`.


class Linear(Layer, torch.nn.Linear):
    scale_ub: Tensor | None

    def __init__(self, original: torch.nn.Linear, format: Format, role: str) -> None:
        super().__init__(original, format, {"weight": format.block}, {"weight": tuple(original.weight.shape)})
        self.in_features, self.out_features = original.in_features, original.out_features
        self.bias, self.role = original.bias, role
        self.made_for = f"{role} in {format}"  # A fused block takes no other layer in its place.
        self.register_buffer("scale_ub", None, persistent=False)
        for stored in format.tensors("weight", original.weight.shape):
            if stored.role == "input_scale":
                self.expect(stored, torch.float32)

    def finish_loading(self) -> None:
        super().finish_loading()
        if self.format.scale_ub:
            self.scale_ub = self.weight.new_full([1], self.format.scale_ub, dtype=torch.float32)

    def rehearse(self) -> None:
        self(torch.empty(2, self.in_features, dtype=self.compute_dtype))

    @property
    def static_scale(self) -> Tensor | None:
        return getattr(self, self.format.static_scale) if self.format.static_scale else None

    def tokens(self, rows: Tensor, static_scale: Tensor | None, **fused: Any) -> Quantized | Tensor:
        """As its GEMM takes them. `fused` has the keys of a norm, or none."""
        if not self.format.quantizes_tokens:
            return rms_norm(rows, dtype=_narrowed(rows.dtype), **fused) if fused else _in_16_bits(rows)
        return quantize(rows, self.format.recipe, scale=static_scale, scale_ub=self.scale_ub, **fused)

    def output_keys(self, dtype: torch.dtype) -> dict[str, Any]:
        """Those with which another kernel writes its tokens."""
        if not self.format.quantizes_tokens:
            return {"dtype": _narrowed(dtype)}
        return {"recipe": self.format.recipe, "out_scale": self.static_scale, "scale_ub": self.scale_ub}

    def multiply(self, rows: Quantized | Tensor, dtype: torch.dtype, **fused: Any) -> Tensor:
        y: Tensor = gemm(rows, self.matrix(), self.bias, dtype=dtype, constant_weights=True, **fused)
        return y

    def forward(self, input: Tensor | Projected) -> Tensor:
        if isinstance(input, Projected):
            return input.results[self.role]
        rows = dense_rows(input)
        y = self.multiply(self.tokens(rows, self.static_scale), rows.dtype)
        if self._is_differentiated(rows, self.bias):
            y = ThroughLinear.apply(y, rows, self.bias, self.matrix())  # type: ignore[no-untyped-call]
        return y.view(*input.shape[:-1], self.out_features)


def takes_codes(module: object) -> TypeGuard[Linear]:
    """Whether another kernel may make its tokens for it."""
    return isinstance(module, Linear) and not module.format.reordered


def _block_of(shape: tuple[int, ...], pieces: int, format: Format) -> Block:
    """A scale for each piece of each expert is a block of that size."""
    _, rows, columns = shape
    return (rows // pieces, columns + -columns % 128) if format.block == "tensor" else format.block


class Experts(Layer):
    """It is called as the modules are that Transformers' `use_experts_implementation` has decorated."""

    def __init__(self, original: torch.nn.Module, format: Format, stacking: Stacking) -> None:
        first, second = stacking.matrices
        shapes = {name: stacking.shape(getattr(original, name)) for name in stacking.matrices}
        # Unless they are transposed, the checkpoint has a matrix for each expert's gate and another for its up.
        pieces = {first: 2 if stacking.activation.gated and not stacking.transposed else 1, second: 1}
        blocks = {name: _block_of(shapes[name], count, format) for name, count in pieces.items()}
        super().__init__(original, format, blocks, shapes)
        for name, count in pieces.items() if format.static_scale else ():
            key, scales = f"{name}_static.{format.static_scale}", placeholder((shapes[name][0], count, 1))
            setattr(self, f"{name}_static", torch.nn.ParameterDict({format.static_scale: scales}))
            self.expected[key] = like("input_scale", key, scales)
        for key, stored in self.expected.items() if format.block == "tensor" else ():
            if stored.role != "codes":  # Experts that are stored stacked may have one scale for gate and up.
                shapes_of_one = [(shapes[first][0], *[1] * axes) for axes in range(3)]
                self.expected[key] = stored._replace(shapes=[*stored.shapes, *shapes_of_one])
        for name, count in pieces.items():  # Gate and up each bring NVFP4's scale for a whole matrix.
            for stored in format.tensors(name, shapes[name]):
                if stored.role in ("factor", "divisor"):
                    joined = [*stored.shapes, (shapes[name][0], count, 1)]
                    self.expected[stored.names[0]] = stored._replace(shapes=joined)
        self.stacking, self.activation, self.top_k = stacking, stacking.activation, stacking.top_k
        self.num_experts, _, self.hidden_size = shapes[first]

    def _put_gate_biases_first(self) -> None:
        if (bias := getattr(self, f"{self.stacking.matrices[0]}_bias", None)) is not None:
            bias.data = gate_first(bias.data)

    def rehearse(self) -> None:
        choices = torch.empty(2, self.top_k)
        self(torch.empty(2, self.hidden_size, dtype=self.compute_dtype), choices, choices)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        w1, w2 = (self.matrix(name) for name in self.matrices)
        b1, b2 = (getattr(self, f"{name}_bias", None) for name in self.matrices)
        rows, ids = dense_rows(hidden_states), top_k_index.int().contiguous()
        weights = top_k_weights.float().contiguous()
        keys: dict[str, Any] = {"w1_bias": b1, "w2_bias": b2}
        if self.format.static_scale:
            # All experts share one quantized input, which their largest scale clips least.
            for key, name in zip(("x_scale", "h_scale"), self.matrices, strict=True):
                keys[key] = getattr(self, f"{name}_static")[self.format.static_scale].amax()
        x = rows if self.format.quantizes_tokens else _in_16_bits(rows)
        y = moe(x, w1, w2, ids, weights, recipe=self.format.recipe, epilogue=self.activation.epilogue, **keys)
        y = y.to(rows.dtype)
        if self._is_differentiated(rows, weights):
            y = ThroughExperts.apply(y, rows, weights, ids, (w1, b1, self.activation, w2, b2))  # type: ignore[no-untyped-call]
        return y
