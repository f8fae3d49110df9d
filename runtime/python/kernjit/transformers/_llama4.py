"""Llama 4's MoE block, which in Transformers sends every token through every expert."""

import torch
from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe

from ._activations import recognize
from ._stacking import Stacking


def llama4_stacking(module: Llama4TextExperts) -> Stacking | str:
    activation = recognize(lambda y: module.act_fn(y.chunk(2, -1)[0]) * y.chunk(2, -1)[1], gated=True)
    if activation is None:
        return "its activation is not SiLU, GELU, ReLU or a squared ReLU"
    return Stacking(("gate_up_proj", "down_proj"), activation, top_k=1, transposed=True, alternates=False)


class RoutedMoe(Llama4TextMoe):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        rows = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(rows)
        weights, ids = scores.topk(self.top_k)
        # The router weighs an expert's input and not its output, so each choice has an input of its own.
        y, ones = self.shared_expert(rows), torch.ones_like(weights[:, :1])
        for weight, chosen in zip(weights.split(1, 1), ids.split(1, 1), strict=True):
            y = y + self.experts(weight * rows, chosen, ones)
        return y, logits
