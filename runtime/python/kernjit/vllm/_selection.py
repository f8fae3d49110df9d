"""The class in vLLM's registry. It claims a checkpoint if the user names kernjit, and picks its config."""

from typing import Any

import vllm
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from . import NAME, VLLM_RELEASE, knows_this_vllm


def _check_version() -> None:
    if not knows_this_vllm():
        raise ValueError(f"--quantization kernjit needs vLLM {VLLM_RELEASE}, and this is {vllm.__version__}")


class Selection(QuantizationConfig):
    def __new__(cls) -> Any:
        """vLLM makes an instance itself only for a checkpoint that has no quantization_config."""
        _check_version()
        from ._configs import Kernjit16BitConfig

        return Kernjit16BitConfig()

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """vLLM asks this about every quantized checkpoint."""
        if user_quant != NAME:
            return None
        _check_version()
        from ._models import check_model

        check_model(hf_config, is_16_bit=False)
        return NAME

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        from ._configs import config_of

        return config_of(config)
