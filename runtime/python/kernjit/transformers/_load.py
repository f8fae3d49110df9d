"""From a model's name to the model, or to the specs that it will ask for."""

import contextlib
import copy
import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_utils import _get_resolved_checkpoint_files
from transformers.models.auto import modeling_auto
from transformers.utils.hub import cached_file

from .._checkpoint import Declaration, Group, declaration_of
from ._cache_format import checked_kv_cache
from ._config import KernjitConfig, LoadingConfig
from ._inventory import read_tensors
from ._kernels import bounded, specs_of
from ._quantizer import Quantizer

Source = str | os.PathLike[str]
_HUB_KEYWORDS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


def _hub(keywords: dict[str, Any]) -> Any:
    return {key: keywords[key] for key in _HUB_KEYWORDS if key in keywords}


def _stored_dtype(config: Any) -> torch.dtype:
    """A config need not name one, and Transformers then looks at the tensors. gpt-oss's are bfloat16."""
    return config.dtype or config.get_text_config().dtype or torch.bfloat16


def _with_scale_dtype(group: Group, dtype: torch.dtype) -> Group:
    """int4 scales have the checkpoint's dtype, unless its config names another."""
    if group.format.codes != "int4" or group.format.scale_dtype:
        return group
    return group._replace(format=dataclasses.replace(group.format, scale_dtype=str(dtype)))


def _declaration(source: Source, config: Any, keywords: dict[str, Any]) -> Declaration | None:
    declared = declaration_of(config.to_dict())
    if declared is None:
        file = cached_file(
            source,
            "hf_quant_config.json",
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **_hub(keywords),
        )
        declared = declaration_of({}, json.loads(Path(file).read_text())) if file else None
    if declared is None:
        return None
    return declared._replace(
        groups=[_with_scale_dtype(each, _stored_dtype(config)) for each in declared.groups]
    )


def _tensors_at_hand(source: Source, keywords: dict[str, Any]) -> dict[str, Tensor] | None:
    """It downloads nothing. A clone without Git LFS has files that only point to the tensors."""
    hub = {**_hub(keywords), "local_files_only": True, "force_download": False}
    with contextlib.suppress(OSError, SafetensorError):
        if config := cached_file(source, "config.json", **hub):
            folder, variant = os.path.dirname(config), keywords.get("variant")
            files, _ = _get_resolved_checkpoint_files(folder, variant, None, True, {}, False)
            return read_tensors(files or ())
    return None


def _read_config(
    source: Source, recipe: str | None, skip: Sequence[str] | None, keywords: dict[str, Any]
) -> tuple[Any, LoadingConfig]:
    kv_cache = checked_kv_cache(keywords.pop("kv_cache", None))
    if (given := keywords.pop("quantization_config", None)) is not None:
        if not isinstance(given, KernjitConfig) or recipe is not None or skip is not None:
            raise ValueError("give a recipe in place of a quantization_config")
        recipe, skip, kv_cache = given.recipe, given.skip, kv_cache or given.kv_cache
    config = copy.deepcopy(keywords.pop("config", None)) or AutoConfig.from_pretrained(
        source, trust_remote_code=keywords.get("trust_remote_code"), **_hub(keywords)
    )
    if "torch_dtype" in keywords:  # Its earlier name.
        keywords.setdefault("dtype", keywords.pop("torch_dtype"))
    # Transformers applies these only to a config that it has read itself.
    for key in [key for key in keywords if key != "dtype" and hasattr(config, key)]:
        setattr(config, key, keywords.pop(key))
    declared = _declaration(source, config, keywords)
    loading: LoadingConfig
    if declared is not None:
        if recipe is not None or skip:
            raise ValueError(f"{source} is already quantized: leave out {'the recipe' if recipe else 'skip'}")
        loading = LoadingConfig(declared)
        for level in config, config.get_text_config():
            vars(level).pop("compression_config", None)
    elif recipe is None:
        for key, tensor in (_tensors_at_hand(source, keywords) or {}).items():
            is_fp8 = tensor.is_floating_point() and tensor.itemsize == 1
            if is_fp8 or key.endswith((".qweight", ".weight_packed", "_proj_blocks")):
                form = "in FP8" if is_fp8 else "as packed codes"
                raise ValueError(f"the checkpoint has {key} {form}, and its config declares no format")
        raise ValueError(f'{source} is not quantized: give a recipe, such as "block", "rowwise" or "tensor"')
    else:
        loading = KernjitConfig(recipe, skip)
    loading.key_mapping, loading.kv_cache = keywords.get("key_mapping"), kv_cache
    return config, loading


def _auto_class(config: Any) -> Any:
    """Where a model has a class of each kind, it gets the one that it was saved from."""
    remote = getattr(config, "auto_map", None) or {}
    sees = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    is_causal = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if "AutoModelForCausalLM" in remote or not (sees or "AutoModelForImageTextToText" in remote):
        return AutoModelForCausalLM
    is_text_only = is_causal and sees not in (config.architectures or ())
    return AutoModelForCausalLM if is_text_only else AutoModelForImageTextToText


@torch.inference_mode(False)  # `constant_weights` needs tensors that count their writes.
def from_pretrained(
    name_or_path: Source, recipe: str | None = None, *, skip: Sequence[str] | None = None, **keywords: Any
) -> Any:
    """A language or vision-language model, with its linear layers and experts on kernjit's kernels.

    An FP8 or 4-bit checkpoint needs no recipe. A 16-bit one is quantized to FP8 while it loads, but for
    the modules that `skip` names. With `kv_cache="fp8"`, `generate` keeps its keys and values in FP8. Other
    keywords go to Transformers. `model.kernjit_report` says what was converted and what was left.
    """
    config, loading = _read_config(name_or_path, recipe, skip, keywords)
    if loading.recipe is None:
        config.quantization_config = config.get_text_config().quantization_config = loading
    else:
        keywords["quantization_config"] = loading
    return _auto_class(config).from_pretrained(name_or_path, config=config, **keywords)


def manifest(
    name_or_path: Source,
    recipe: str | None = None,
    max_tokens: int = 16384,
    *,
    skip: Sequence[str] | None = None,
    **keywords: Any,
) -> dict[str, Any]:
    """Every spec of the passes of `from_pretrained`'s model, fused or not, up to `max_tokens` in a pass.

    It downloads only the config. `keywords` may hold `dtype`, `kv_cache`, and those that locate a config.
    """
    config, loading = _read_config(name_or_path, recipe, skip, keywords)
    dtype = keywords.get("dtype", "auto")
    with torch.device("meta"):
        model = _auto_class(config).from_config(
            config,
            dtype=_stored_dtype(config) if dtype == "auto" else dtype,
            trust_remote_code=keywords.get("trust_remote_code"),
        )
    Quantizer(loading).plan(model, _tensors_at_hand(name_or_path, keywords))
    return {"kernels": [bounded(spec, max_tokens) for spec in specs_of(model, also_unfused=True)]}
