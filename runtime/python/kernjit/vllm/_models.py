"""The models of vLLM's that work around their layers' quantization methods, or around their attention backend."""

from typing import Any

from vllm.model_executor.models.registry import ModelRegistry

# By their modules' names.
_REFUSED = {
    "deepseek_v4": "it multiplies FP8 weights in kernels of its own",
    "deepseek_v41": "it multiplies FP8 weights in kernels of its own",
    "inkling2": "it multiplies FP8 weights in kernels of its own",
    "cohere_dspark": "it reads its projections' weights without their scales",
    "laguna_dflash": "it reads its projections' weights without their scales",
    "ergo": "it needs a hook in vLLM's kernels for experts",
    "muse_spark": "it has methods of its own for experts",
    "nemotron_shortcut": "it has methods of its own for experts",
}
_REFUSED_IN_16_BITS = {
    "gpt_oss": "it writes its experts' weights past their loader",
    "inkling": "it writes its experts' weights past their loader",
    "qwen4_exp": "the format of its n-gram table follows the checkpoint's",
    "step5": "its sparse attention reads 16-bit weights itself",
}
_OWN_ATTENTION = ("beam", "flint", "hrm_text", "openpangu", "voxtral_realtime", "zaya")


def _families(hf_config: Any) -> list[tuple[str, str]]:
    """Each architecture, with the first name of its module within vLLM's two packages of models."""
    found = []
    for architecture in getattr(hf_config, "architectures", None) or ():
        module = getattr(ModelRegistry.models.get(architecture), "module_name", "")
        found.append((architecture, module.partition(".models.")[2].partition(".")[0]))
    return found


def check_model(hf_config: Any, is_16_bit: bool) -> None:
    reasons = _REFUSED | (_REFUSED_IN_16_BITS if is_16_bit else {})
    if getattr(hf_config, "mova_num_experts", 0):
        reasons["k2_horizon"] = "it reads its value experts' weights without their scales"
    for architecture, family in _families(hf_config):
        if family in reasons:
            kind = " from a 16-bit checkpoint" if family in _REFUSED_IN_16_BITS else ""
            raise ValueError(
                f"kernjit cannot serve {architecture}{kind}: {reasons[family]}. Omit --quantization kernjit"
            )


def needs_vllms_attention(hf_config: Any) -> bool:
    return any(family in _OWN_ATTENTION for _, family in _families(hf_config))
