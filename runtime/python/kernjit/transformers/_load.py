"""From a model's name to the model, or to the specs that it will ask for."""

import copy
import dataclasses
import os
import re
import sys
import warnings
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.import_utils import is_peft_available
from transformers.utils.peft_utils import find_adapter_config_file

from .._formats import Config, Format, config_for, format_for
from ..ops._rehearsal import rehearsal
from ._blocks import fuse
from ._checks import check_loaded
from ._convert import convert
from ._kernels import Kernels, rehearse
from ._layers import Layer
from ._packed import Packed
from ._packed_formats import GROUP_SCALES, PackedFormat, stored_format
from ._quantizer import LoadingConfig
from ._transposed import TransposedExperts

Source = str | os.PathLike[str]
_TRANSPOSED = "kernjit_transposed_experts"  # In a saved quantization_config; see `Format.transposed_experts`.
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


def _stored_dtype(config: Any) -> torch.dtype:
    """A config need not name one, and Transformers then looks at the tensors. gpt-oss's are bfloat16."""
    return config.dtype or config.get_text_config().dtype or torch.bfloat16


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
    if stored is None:
        return config, None, format_for(str(recipe))
    format = stored_format(stored, _stored_dtype(config))
    return config, stored, dataclasses.replace(format, transposed_experts=bool(stored.get(_TRANSPOSED)))


def _refuse_adapter(source: Source, keywords: dict[str, Any]) -> None:
    """Transformers would attach it before the weights are packed."""
    hub = {key: keywords[key] for key in _HUB_KEYWORDS if key in keywords and key != "trust_remote_code"}
    if is_peft_available() and find_adapter_config_file(os.fspath(source), **hub):
        raise ValueError(f"{source} holds an adapter: load the 4-bit model alone, then call its load_adapter")


def _cast_renamed(model: Any, stored: torch.dtype) -> None:
    """Transformers leaves a quantized checkpoint's tensors in their own dtype if it has renamed them."""
    wanted, declared = model.config.dtype, model.hf_quantizer.declared_dtypes
    float32 = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(wanted)]
    for name, parameter in model.named_parameters():
        is_uncast = parameter.dtype == stored and declared.get(name) == wanted
        if is_uncast and stored != wanted and not name.endswith(GROUP_SCALES):
            is_kept = any(re.search(pattern, name) for pattern in float32)
            parameter.data = parameter.data.to(torch.float32 if is_kept else wanted)


def _with_loaded_scales(model: Any, format: Format) -> Format:
    """Scales keep their dtype, since a cast could round them."""
    if not isinstance(format, PackedFormat) or format.codes != "int4":
        return format
    found = next(scales.dtype for name, scales in model.named_parameters() if name.endswith(GROUP_SCALES))
    if found != format.scale_dtype:
        warnings.warn(
            f"the checkpoint's scales are {found}, and its config implies {format.scale_dtype}. Its manifest "
            f'lists the wrong kernels until the config\'s weights have "scale_dtype": "{found}"',
            stacklevel=3,
        )
    return dataclasses.replace(format, scale_dtype=found)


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
    fused = fuse(model)
    for layer in _layers(model):
        if isinstance(layer, Packed):
            layer.pack()
    return fused


def _specs(config: Any, format: Format, dtype: Any, keywords: dict[str, Any]) -> list[dict[str, Any]]:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=dtype, trust_remote_code=keywords.get("trust_remote_code")
        )
    convert(model, format)
    for layer in _layers(model):
        layer.expect_codes()
    with rehearsal() as specs:
        _finish(model)
        rehearse(model)
    return list(specs.values())


@torch.inference_mode(False)  # Merging and `constant_weights` need tensors that count their writes.
def from_pretrained(name_or_path: Source, recipe: str | None = None, **keywords: Any) -> Any:
    """A causal language model, with its linear layers and experts on kernjit's kernels.

    An FP8, MXFP4 or int4 checkpoint needs no recipe. A 16-bit one is quantized to FP8 while it loads.
    Other keywords go to Transformers. `model.kernjit_report` says what was converted and what was left.
    """
    config, stored, format = _read_config(name_or_path, recipe, keywords)
    if isinstance(format, PackedFormat):
        _refuse_adapter(name_or_path, keywords)
    if stored is None:
        keywords["quantization_config"] = LoadingConfig(format)
    else:
        config.quantization_config = config.get_text_config().quantization_config = LoadingConfig(format)
    wants_keys = keywords.pop("output_loading_info", False)
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        name_or_path, config=config, output_loading_info=True, **keywords
    )
    model, keys = loaded
    check_loaded(model, format, keys)
    if stored is None:
        stored = config_for(format, list(model.kernjit_report.left))
        if any(isinstance(layer, TransposedExperts) for layer in _layers(model)):
            stored[_TRANSPOSED] = True
    else:
        _cast_renamed(model, _stored_dtype(config))
    model.config.quantization_config = model.config.get_text_config().quantization_config = stored
    kernels = Kernels(_specs(model.config, _with_loaded_scales(model, format), model.dtype, keywords))
    for device in {parameter.device for parameter in model.parameters()}:
        kernels.warm_up(device)
    model.kernjit_report.fused = _finish(model)
    print(model.kernjit_report, file=sys.stderr)
    model.kernjit_kernels = kernels
    return (model, keys) if wants_keys else model


def manifest(
    name_or_path: Source, recipe: str | None = None, max_tokens: int = 16384, **keywords: Any
) -> dict[str, Any]:
    """Every spec that `from_pretrained` gives rise to, up to `max_tokens` in a pass. It reads only the config.

    `keywords` may hold `dtype`, and those by which Transformers finds a config.
    """
    config, _, format = _read_config(name_or_path, recipe, keywords)
    dtype = keywords.get("dtype", "auto")
    specs = _specs(config, format, _stored_dtype(config) if dtype == "auto" else dtype, keywords)
    for spec in specs:
        if spec["op"] != "pack4":
            spec["dims"] = {**spec.get("dims", {}), "M": [1, max_tokens]}
    return {"kernels": specs}
