"""From a model's name to the model, or to the specs that it will ask for."""

import copy
import os
import sys
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from .._formats import Config, Format, config_for, format_for, format_of
from ._blocks import fuse
from ._convert import convert
from ._kernels import Kernels, specs_of
from ._layers import Layer
from ._quantizer import LoadingConfig

Source = str | os.PathLike[str]
_HUB_KEYWORDS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


def _read_config(
    source: Source, recipe: str | None, keywords: dict[str, Any]
) -> tuple[Any, Config | None, Format]:
    """Also gives the checkpoint's quantization_config, if it has one."""
    if "quantization_config" in keywords:
        raise ValueError("give a recipe in place of a quantization_config")
    hub = {key: keywords[key] for key in _HUB_KEYWORDS if key in keywords}
    config = copy.deepcopy(keywords.pop("config", None)) or AutoConfig.from_pretrained(source, **hub)
    if "torch_dtype" in keywords:  # Its earlier name.
        keywords.setdefault("dtype", keywords.pop("torch_dtype"))
    # Transformers applies these only to a config that it has read itself.
    for key in [key for key in keywords if key != "dtype" and hasattr(config, key)]:
        setattr(config, key, keywords.pop(key))
    stored = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    if stored is None and recipe is None:
        raise ValueError(f'{source} is not quantized: give a recipe, such as "block", "rowwise" or "tensor"')
    if stored is not None and recipe is not None:
        raise ValueError(f"{source} is already quantized: leave out the recipe")
    return config, stored, format_of(stored) if stored is not None else format_for(str(recipe))


def _check_loaded(model: Any, format: Format, keys: dict[str, Any]) -> None:
    """Transformers only warns of these, and the model would compute nonsense."""
    report = model.kernjit_report
    for key in sorted(keys["missing_keys"]):
        if key.startswith(tuple(f"{name}." for name in report.converted)):
            raise ValueError(f"the checkpoint lacks {key}, and does not list that module as unquantized")
    for key in sorted(keys["unexpected_keys"]):
        for name, reason in report.left.items():
            if key.startswith(f"{name}.") and key.endswith(format.scale_suffix):
                raise ValueError(f"the checkpoint has {name} in FP8, but it cannot run so: {reason}")


def _layers(model: Any) -> list[Layer]:
    return [module for module in model.modules() if isinstance(module, Layer)]


def _finish(model: Any) -> list[str]:
    """Gives the names of the fused blocks."""
    model.requires_grad_(False)
    for parameter in model.parameters():
        # In a mapped file it may be misaligned, and would then need kernels that no manifest lists.
        if parameter.data_ptr() % 16 != 0:
            parameter.data = parameter.data.clone()
    for layer in _layers(model):
        layer.finish_loading()
    return fuse(model)


def _specs(config: Any, format: Format, dtype: Any, keywords: dict[str, Any]) -> list[dict[str, Any]]:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=dtype, trust_remote_code=keywords.get("trust_remote_code")
        )
    convert(model, format)
    for layer in _layers(model):
        layer.expect_codes()
    _finish(model)
    return specs_of(model)


def from_pretrained(name_or_path: Source, recipe: str | None = None, **keywords: Any) -> Any:
    """A causal language model, with its linear layers and experts in FP8.

    An FP8 checkpoint needs no recipe. A 16-bit one is quantized while it loads, a weight at a time.
    Other keywords go to Transformers. `model.kernjit_report` says what was converted and what was left.
    """
    config, stored, format = _read_config(name_or_path, recipe, keywords)
    if stored is None:
        keywords["quantization_config"] = LoadingConfig(format)
    else:
        config.quantization_config = config.get_text_config().quantization_config = LoadingConfig(format)
    wants_keys = keywords.pop("output_loading_info", False)
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        name_or_path, config=config, output_loading_info=True, **keywords
    )
    model, keys = loaded
    _check_loaded(model, format, keys)
    saved = stored or config_for(format, list(model.kernjit_report.left))
    model.config.quantization_config = model.config.get_text_config().quantization_config = saved
    model.kernjit_report.fused = _finish(model)
    print(model.kernjit_report, file=sys.stderr)
    model.kernjit_kernels = Kernels(_specs(model.config, format, model.dtype, keywords))
    for device in {parameter.device for parameter in model.parameters()}:
        model.kernjit_kernels.warm_up(device)
    return (model, keys) if wants_keys else model


def manifest(
    name_or_path: Source, recipe: str | None = None, max_tokens: int = 16384, **keywords: Any
) -> dict[str, Any]:
    """Every spec that `from_pretrained` gives rise to, up to `max_tokens` in a pass. It reads only the config.

    `keywords` may hold `dtype`, and those by which Transformers finds a config.
    """
    config, _, format = _read_config(name_or_path, recipe, keywords)
    dtype = keywords.get("dtype", "auto")
    specs = _specs(config, format, config.dtype if dtype == "auto" else dtype, keywords)
    return {"kernels": [{**spec, "dims": {**spec.get("dims", {}), "M": [1, max_tokens]}} for spec in specs]}
