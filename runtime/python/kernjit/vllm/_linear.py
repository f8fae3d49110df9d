"""Linear layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    RowParallelLinear,
    register_weight_loader_v2_supported_method,
)

from .._checkpoint import Format
from ..ops import gemm, quantize
from ._matrices import Place, by_token, merge_static_scales
from ._methods import KernjitMethod
from ._warm_up import warm_up

# Latent attention recovers these layers' weights by passing them an identity matrix. A static scale would
# round or clip its ones.
_READ_BY_IDENTITY = (".kv_b_proj", ".indexer.wk")


class KernjitLinearMethod(KernjitMethod, LinearMethodBase):
    def __init__(self, stock: Any, formats: Sequence[Format], prefix: str, quantizes: bool = False) -> None:
        self.adopt(stock, formats, prefix, quantizes)
        offload = get_current_vllm_config().offload_config  # Offloaded weights are copied in during a pass.
        self.constant_weights = not (offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size)

    def create_weights(
        self,
        layer: torch.nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        self.depth, shards = input_size_per_partition, output_partition_sizes
        self.create_stock_weights(layer, self.depth, shards, *arguments, **keywords)
        place = Place(self.prefix, "weight", (sum(shards), self.depth), shards)
        self.matrix = self.find(layer, place, self.formats)
        self.format = self.matrix.format
        if self.format.static_scale and self.prefix.endswith(_READ_BY_IDENTITY):
            self.format = by_token(self.format)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.matrix.finish(layer)
        if self.format.static_scale:
            merge_static_scales(layer, "input_scale", self.prefix)
        added_elsewhere = getattr(layer, "skip_bias_add", False) or (
            isinstance(layer, RowParallelLinear) and layer.tp_rank > 0
        )
        bias = None if added_elsewhere else layer.bias
        x = torch.empty(2, self.depth, dtype=layer.params_dtype, device="meta")
        warm_up(self.matrix.of(layer).q.device, lambda: self.apply(layer, x, bias))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows: Any = x.reshape(-1, x.shape[-1]).contiguous()  # Another layout's spec would not be warm.
        if self.format.quantizes_tokens:
            rows = quantize(
                rows,
                self.format.recipe,
                scale=layer.input_scale if self.format.static_scale else None,
                scale_ub=layer.input_scale_ub if self.format.scale_ub else None,
            )
        y = gemm(
            rows,
            self.matrix.of(layer),
            bias,
            dtype=x.dtype,
            batch_invariant=self.batch_invariant,
            constant_weights=self.constant_weights,
        )
        return y.view(*x.shape[:-1], y.shape[-1])


# vLLM picks a layer's weight loader by its method's name, and all the stock methods have this one.
register_weight_loader_v2_supported_method(KernjitLinearMethod)
