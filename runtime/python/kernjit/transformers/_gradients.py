"""Gradients through frozen quantized layers, for adapters.

Each function is handed the layer's result, and only adds the way back. That runs in the input's dtype, on a
matrix at a time, so no 16-bit copy of the model is ever held.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from ..ops import Packed4, Quantized, dequantize, gemm

Matrix = Quantized | Packed4


def _values(weight: Matrix, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Quantized):
        return dequantize(weight, dtype)
    # Only the GEMM reads the packed layout, so it multiplies the identity.
    if weight.format == "nvfp4":
        eye = torch.eye(weight.depth, dtype=torch.bfloat16, device=weight.q.device)
        return gemm(eye, weight, dtype=dtype).T
    identity = weight.scale.new_zeros(weight.depth, weight.depth, dtype=torch.float8_e4m3fn)
    identity.diagonal().fill_(1)
    return gemm(Quantized(identity, weight.scale.new_ones(1), "tensor"), weight, dtype=dtype).T


class ThroughLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, rows: Tensor, bias: Tensor | None, weight: Matrix) -> Tensor:
        ctx.weight = weight
        return y.detach()  # Autograd would forbid changing an argument in place.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = dy @ _values(ctx.weight, dy.dtype) if ctx.needs_input_grad[1] else None
        return None, dx, dy.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None, None


def _product(x: Tensor, experts: Matrix, biases: Tensor | None, index: int) -> Tensor:
    weight = _values(experts._replace(q=experts.q[index], scale=experts.scale[index]), x.dtype)
    return functional.linear(x, weight, None if biases is None else biases[index])


class ThroughExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, rows: Tensor, weights: Tensor, ids: Tensor, experts: Any) -> Tensor:
        ctx.experts = experts
        ctx.save_for_backward(rows, weights, ids)
        return y.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weights, ids), (w1, b1, activation, w2, b2) = ctx.saved_tensors, ctx.experts
        d_rows, d_weights = torch.zeros_like(rows, dtype=torch.float32), torch.zeros_like(weights)
        for expert in ids[(ids >= 0) & (ids < len(w1.q))].unique().tolist():
            tokens, choices = (ids == expert).nonzero(as_tuple=True)
            x, weight = rows[tokens].requires_grad_(), weights[tokens, choices].requires_grad_()
            with torch.enable_grad():
                y = _product(activation(_product(x, w1, b1, expert)), w2, b2, expert) * weight[:, None]
            dx, d_weights[tokens, choices] = torch.autograd.grad(y, (x, weight), dy[tokens].float())
            d_rows.index_add_(0, tokens, dx.float())
        return None, d_rows, d_weights, None, None
