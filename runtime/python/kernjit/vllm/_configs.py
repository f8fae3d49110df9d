"""vLLM's config for each checkpoint format, with kernjit's methods for the layers that it quantizes.

They are subclasses and keep their `get_name`, because models choose how to load by the class and the name.
"""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.fbgemm_fp8 import FBGEMMFp8Config
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptFp8Config
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.platforms import current_platform

from .._checkpoint import Format, declaration_of
from ._linear import KernjitLinearMethod
from ._loading import by_token
from ._moe import KernjitMoEMethod


class _OnKernjit(QuantizationConfig):
    kernjit_formats: list[Format]

    @classmethod
    def get_min_capability(cls) -> int:
        return 89

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if self.online_quantization_config is not None:
            raise ValueError("--quantization kernjit cannot be combined with --quantization-config")
        with skip_checkpoint_backend_selection():  # Its kernels will not run, so it need not have any.
            stock = super().get_quant_method(layer, prefix)
        if isinstance(stock, UnquantizedFusedMoEMethod):  # This one does run, so it needs its kernels.
            return super().get_quant_method(layer, prefix)
        if isinstance(stock, FusedMoEMethodBase):
            return KernjitMoEMethod(stock, self.kernjit_formats, prefix)
        if isinstance(stock, LinearMethodBase) and not isinstance(stock, UnquantizedLinearMethod):
            return KernjitLinearMethod(stock, self.kernjit_formats, prefix)
        return stock


# These have names at the top level so that vLLM can pickle them for its workers.
class KernjitFp8Config(_OnKernjit, Fp8Config):
    pass


class KernjitFbgemmConfig(_OnKernjit, FBGEMMFp8Config):
    pass


class KernjitModelOptConfig(_OnKernjit, ModelOptFp8Config):
    pass


class KernjitCompressedTensorsConfig(_OnKernjit, CompressedTensorsConfig):
    pass


_CONFIGS: dict[str, type[_OnKernjit]] = {
    "fp8": KernjitFp8Config,
    "fbgemm_fp8": KernjitFbgemmConfig,
    "modelopt": KernjitModelOptConfig,
    "compressed-tensors": KernjitCompressedTensorsConfig,
}


def config_of(checkpoint: dict[str, Any]) -> QuantizationConfig:
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        raise ValueError(f"kernjit needs an NVIDIA GPU, and vLLM runs on {current_platform.device_name!r}")
    # vLLM has built its layers by the method, so the recipe that kernjit saved beside that does not count.
    keys = {key: value for key, value in checkpoint.items() if key != "kernjit_recipe" and value != ""}
    declared = declaration_of({"quantization_config": keys})
    assert declared is not None
    formats = [group.format for group in declared.groups]
    for format in formats:
        if not format.is_fp8:
            raise ValueError(
                f"--quantization kernjit needs an FP8 checkpoint: this one has {format.name} weights"
            )
    method = declared.config["quant_method"]
    config = _CONFIGS[method].from_config({**checkpoint, "quant_method": method})
    # One scale for a batch would let requests and padding affect each other.
    config.kernjit_formats = [by_token(each) if each.preset == "te_current" else each for each in formats]
    return config
