"""vLLM's config for each checkpoint format, with kernjit's methods for the layers that it quantizes.

They are subclasses and keep their `get_name`, because models choose how to load by the class and the name.
"""

import re
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import (
    FusedMoEMethodBase,
    GateLinear,
    RoutedExperts,
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer
from vllm.model_executor.layers.quantization.fbgemm_fp8 import FBGEMMFp8Config
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import (
    ModelOptFp8Config,
    ModelOptMixedPrecisionConfig,
    ModelOptMxFp8Config,
    ModelOptNvFp4Config,
)
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.platforms import current_platform

from .._checkpoint import Format, declaration_of, named_format
from . import NAME, _hooks
from ._linear import KernjitLinearMethod
from ._matrices import by_token
from ._models import check_model
from ._moe import KernjitMoEMethod
from ._options import Options, options_of

# These stay in 16 bits: routers, gates of decay and encoders, as in published FP8 checkpoints. So does
# DeepSeek's first projection, which vLLM hands to a 16-bit kernel for good if it is created in 16 bits.
_SENSITIVE = re.compile(
    r"(^|[._])(gate|router|in_proj_(a|b|ba)|qkv_a_proj)$|(^|\.)(visual|vision|audio|encoder|vpm|apm|resampler)"
)


class _OnKernjit(QuantizationConfig, _hooks.ServedByKernjit):
    @classmethod
    def get_min_capability(cls) -> int:
        return 89

    def _begin_layer(self) -> Options:
        """vLLM tells a config nothing else before it builds a model, in the process that will run it."""
        if current_platform.dispatch_key not in ("CUDA", "CPU") or current_platform.is_rocm():
            raise ValueError(
                f"kernjit needs an NVIDIA GPU, and vLLM runs on {current_platform.device_name!r}"
            )
        if self.online_quantization_config is not None:
            raise ValueError("--quantization kernjit cannot be combined with --quantization-config")
        vllm_config = get_current_vllm_config()
        if vllm_config.kernel_config.monokernel:
            raise ValueError("--quantization kernjit cannot be combined with --monokernel")
        _hooks.prepare(vllm_config)
        return options_of(vllm_config)


class _OfCheckpoint(_OnKernjit):
    kernjit_formats: list[Format]

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        options = self._begin_layer()
        if options.recipe is not None or options.skip:
            raise ValueError("recipe and skip are for a 16-bit checkpoint, and this one is quantized")
        with skip_checkpoint_backend_selection():  # Its kernels will not run, so it need not have any.
            stock = super().get_quant_method(layer, prefix)
        if isinstance(stock, UnquantizedFusedMoEMethod):  # This one does run, so it needs its kernels.
            return super().get_quant_method(layer, prefix)
        if isinstance(stock, FusedMoEMethodBase):
            return KernjitMoEMethod(stock, self.kernjit_formats, prefix)
        if isinstance(stock, LinearMethodBase) and not isinstance(stock, UnquantizedLinearMethod):
            return KernjitLinearMethod(stock, self.kernjit_formats, prefix)
        return stock


class Kernjit16BitConfig(_OnKernjit):
    """Quantizes a checkpoint while it loads."""

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Kernjit16BitConfig":
        return cls()

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        check_model(hf_config, is_16_bit=True)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        options = self._begin_layer()
        formats = [named_format(options.recipe or "block")]
        is_skipped = _SENSITIVE.search(prefix) or should_ignore_layer(
            prefix, options.skip_patterns, self.packed_modules_mapping, use_fnmatch=True
        )
        if isinstance(layer, LinearBase):
            is_slow = layer.input_size % 16 or layer.output_size % 16
            if is_skipped or is_slow or isinstance(layer, GateLinear):
                return UnquantizedLinearMethod()
            return KernjitLinearMethod(UnquantizedLinearMethod(), formats, prefix, quantizes=True)
        if isinstance(layer, RoutedExperts) and not is_skipped:
            with skip_checkpoint_backend_selection():
                stock = UnquantizedFusedMoEMethod(layer.moe_config)
            return KernjitMoEMethod(stock, formats, prefix, quantizes=True)
        return None


# These have names at the top level so that vLLM can pickle them for its workers.
class KernjitFp8Config(_OfCheckpoint, Fp8Config):
    pass


class KernjitFbgemmConfig(_OfCheckpoint, FBGEMMFp8Config):
    pass


class KernjitModelOptConfig(_OfCheckpoint, ModelOptFp8Config):
    pass


class KernjitNvfp4Config(_OfCheckpoint, ModelOptNvFp4Config):
    pass


class KernjitMxfp8Config(_OfCheckpoint, ModelOptMxFp8Config):
    pass


class KernjitMixedConfig(_OfCheckpoint, ModelOptMixedPrecisionConfig):
    pass


class KernjitCompressedTensorsConfig(_OfCheckpoint, CompressedTensorsConfig):
    pass


class KernjitMxfp4Config(_OfCheckpoint, GptOssMxfp4Config):
    pass


class KernjitAwqConfig(_OfCheckpoint, AutoAWQConfig):
    pass


class KernjitGptqConfig(_OfCheckpoint, AutoGPTQConfig):
    pass


_CONFIGS: dict[str, type[_OfCheckpoint]] = {
    "fp8": KernjitFp8Config,
    "fbgemm_fp8": KernjitFbgemmConfig,
    "mxfp8": KernjitMxfp8Config,
    "compressed-tensors": KernjitCompressedTensorsConfig,
    "mxfp4": KernjitMxfp4Config,
    "awq": KernjitAwqConfig,
    "gptq": KernjitGptqConfig,
}
_MODELOPT: dict[str, type[_OfCheckpoint]] = {
    "FP8": KernjitModelOptConfig,
    "MXFP8": KernjitMxfp8Config,
    "NVFP4": KernjitNvfp4Config,
    "W4A16_NVFP4": KernjitNvfp4Config,
    "MIXED_PRECISION": KernjitMixedConfig,
}
# vLLM renames these methods.
_RENAMED = {"gpt_oss_mxfp4": "mxfp4", "modelopt_fp4": "modelopt", "modelopt_mixed": "modelopt"}


def config_of(checkpoint: dict[str, Any]) -> QuantizationConfig:
    # vLLM has built its layers by the method, so the recipe that kernjit saved beside that does not count.
    keys = {key: value for key, value in checkpoint.items() if key != "kernjit_recipe" and value != ""}
    if keys.get("quant_method") in _RENAMED:
        keys["quant_method"] = _RENAMED[keys["quant_method"]]
    declared = declaration_of({"quantization_config": keys})
    assert declared is not None
    formats = [group.format for group in declared.groups]
    if any(each.reordered for each in formats):
        raise ValueError(
            "--quantization kernjit cannot serve 4-bit weights in activation order: vLLM drops g_idx"
        )
    if len({each.zeros for each in formats if each.is_bare}) > 1:  # vLLM makes the same parameters for both.
        raise ValueError("--quantization kernjit cannot serve a config whose `dynamic` changes `sym`")
    method = declared.config["quant_method"]
    kind = _MODELOPT[declared.config["quant_algo"].upper()] if method == "modelopt" else _CONFIGS[method]
    config = kind.from_config({**checkpoint, "quant_method": method})
    # One scale for a batch would let requests and padding affect each other.
    config.kernjit_formats = [by_token(each) if each.preset == "te_current" else each for each in formats]
    return config
