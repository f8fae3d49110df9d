"""What the methods of linear layers and of experts share."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels.linear import MPLinearKernel, register_linear_kernel
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.online.requantization import (
    is_requantization_source,
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.platforms import current_platform

from .._checkpoint import Format
from ._matrices import Matrix, Place, QuantizedAtLoad, find_matrix


class _NeverRuns(MPLinearKernel):
    """vLLM makes a 4-bit layer's parameters only if it has a kernel for them, even one that is not wanted."""

    get_min_capability = staticmethod(lambda: 0)
    can_implement = staticmethod(lambda _: (is_requantization_source(), "it stands in for kernjit's"))
    process_weights_after_loading = apply_weights = None


register_linear_kernel(_NeverRuns, current_platform._enum)


class KernjitMethod(QuantizeMethodBase):
    """vLLM's `stock` method creates and loads the weights. With `quantizes`, it is the one for 16 bits."""

    supports_pre_processed_weights = True

    def adopt(self, stock: Any, formats: Sequence[Format], prefix: str, quantizes: bool) -> None:
        self.stock, self.formats, self.prefix = stock, formats, prefix
        # vLLM then finishes each layer as soon as it has loaded, so the model is never whole in 16 bits.
        self.uses_meta_device = quantizes
        self.replaces_weights = quantizes
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    def create_stock_weights(self, layer: Any, *arguments: Any, **keywords: Any) -> None:
        device = torch.device("meta") if self.uses_meta_device else contextlib.nullcontext()
        with skip_checkpoint_backend_selection(), device:
            self.stock.create_weights(layer, *arguments, **keywords)
        if self.uses_meta_device:
            initialize_online_processing(layer)

    def find(self, layer: Any, place: Place, formats: Sequence[Format]) -> Matrix:
        matrix = (
            QuantizedAtLoad(place, formats[0])
            if self.uses_meta_device
            else find_matrix(layer, place, formats)
        )
        self.replaces_weights |= not matrix.format.is_fp8
        load_format = get_current_vllm_config().load_config.load_format
        # It copies what was saved, which is finished, into parameters that have the checkpoint's shapes.
        if "sharded" in load_format and (self.replaces_weights or matrix.format.block == "tensor"):
            raise place.refusal(f"--load-format {load_format} needs FP8 weights with row or block scales")
        return matrix
