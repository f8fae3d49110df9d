"""FP8 layers for inference. Their parameters have the checkpoint's names, so they load and save as they are."""

import torch
from torch import Tensor
from torch.nn import Parameter

from ..ops import Quantized, gemm, moe, quantize
from ._formats import Format

FP8 = torch.float8_e4m3fn


class Layer(torch.nn.Module):
    """Takes over the parameters of a 16-bit module, and adds a scale for each of its `matrices`."""

    def __init__(self, original: torch.nn.Module, format: Format, matrices: tuple[str, ...]) -> None:
        super().__init__()
        self.format, self.matrices = format, matrices
        for name, parameter in original.named_parameters(recurse=False):
            self.register_parameter(name, parameter)
        for name in matrices:
            self._add_scale(name + format.scale_suffix, format.scale_shape(getattr(self, name).shape))

    def _add_scale(self, name: str, shape: tuple[int, ...]) -> None:
        self.register_parameter(name, Parameter(torch.empty(shape, dtype=torch.float32, device="meta")))

    def expect_codes(self) -> None:
        """On the meta device: the loader converts what it reads to its parameter's dtype."""
        for name in self.matrices:
            setattr(self, name, Parameter(getattr(self, name).to(FP8), requires_grad=False))

    def finish_loading(self) -> None:
        for name in self.matrices:  # Or every call would convert them.
            scale = getattr(self, name + self.format.scale_suffix)
            scale.data = scale.data.float()

    def rehearse(self, dtype: torch.dtype) -> None:
        """One pass over meta tensors of the types that a model passes."""
        raise NotImplementedError

    def _quantized(self, name: str) -> Quantized:
        return Quantized(
            getattr(self, name), getattr(self, name + self.format.scale_suffix), self.format.block
        )

    def extra_repr(self) -> str:
        shapes = ", ".join(f"{name}={list(getattr(self, name).shape)}" for name in self.matrices)
        return f"{shapes}, block={self.format.block}"


def _dense_rows(x: Tensor) -> Tensor:
    """So that every caller's layout asks for one spec."""
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError("these FP8 layers pass no gradients: run the model under torch.no_grad()")
    return x.flatten(0, -2).contiguous() if x.dim() > 1 else x[None].contiguous()


class Linear(Layer):
    scale_ub: Tensor | None

    def __init__(self, original: torch.nn.Linear, format: Format) -> None:
        super().__init__(original, format, ("weight",))
        self.in_features, self.out_features = original.in_features, original.out_features
        self.bias = original.bias
        self.register_buffer("scale_ub", None, persistent=False)
        if format.recipe == "static":
            self._add_scale(format.static_scale, ())

    def finish_loading(self) -> None:
        super().finish_loading()
        if self.format.scale_ub is not None:
            self.scale_ub = torch.tensor(
                [self.format.scale_ub], dtype=torch.float32, device=self._quantized("weight").q.device
            )

    def rehearse(self, dtype: torch.dtype) -> None:
        self(torch.empty(2, self.in_features, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        static = getattr(self, self.format.static_scale, None)
        rows = quantize(_dense_rows(x), self.format.recipe, scale=static, scale_ub=self.scale_ub)
        y = gemm(rows, self._quantized("weight"), self.bias, dtype=x.dtype, constant_weights=True)
        return y.view(*x.shape[:-1], self.out_features)


class Experts(Layer):
    """Stands for a module that Transformers' `use_experts_implementation` has decorated."""

    def __init__(
        self, original: torch.nn.Module, format: Format, first: str, epilogue: str, top_k: int
    ) -> None:
        super().__init__(original, format, (first, "down_proj"))
        self.epilogue, self.top_k = epilogue, top_k
        self.num_experts, _, self.hidden_size = getattr(self, first).shape

    def rehearse(self, dtype: torch.dtype) -> None:
        choices = torch.empty(2, self.top_k)
        self(torch.empty(2, self.hidden_size, dtype=dtype), choices, choices)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        first, second = self.matrices
        return moe(
            _dense_rows(hidden_states),
            self._quantized(first),
            self._quantized(second),
            top_k_index.long().contiguous(),
            top_k_weights.float().contiguous(),
            recipe=self.format.recipe,
            epilogue=self.epilogue,
            w1_bias=getattr(self, f"{first}_bias", None),
            w2_bias=getattr(self, f"{second}_bias", None),
        )
