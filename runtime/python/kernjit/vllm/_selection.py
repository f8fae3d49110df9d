"""The class in vLLM's registry. It claims a checkpoint if the user names kernjit, and picks its config."""

from typing import Any, NoReturn

from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from . import NAME


def _refuse_tuned_model(architecture: str) -> None:
    """The models in vllm.models have kernels of their own, which read the weights or hook vLLM's experts."""
    from vllm.model_executor.models.registry import ModelRegistry

    module = getattr(ModelRegistry.models.get(architecture), "module_name", "")
    if module.startswith("vllm.models."):
        raise ValueError(
            f"kernjit cannot serve {architecture}: {module} works around its layers' quantization methods. "
            "Omit --quantization kernjit"
        )


class Selection(QuantizationConfig):
    def __new__(cls) -> NoReturn:
        """vLLM makes an instance itself only for a checkpoint that has no quantization_config."""
        raise ValueError(
            "--quantization kernjit needs an FP8 checkpoint: this one has no quantization_config"
        )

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
        for architecture in getattr(hf_config, "architectures", None) or ():
            _refuse_tuned_model(architecture)
        return NAME

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        from ._configs import config_of

        return config_of(config)
