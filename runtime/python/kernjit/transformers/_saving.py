"""The checkpoint that `save_pretrained` writes, and who else can read it."""

from collections.abc import Collection
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from .._checkpoint import Format
from ._choice import matrices_in
from ._config import LoadingConfig
from ._layers import Layer, Linear, layers_of
from ._transposed import TransposedExperts

# The cache's scales are not loaded, so they are not saved.
_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo")


def _as_stored(model: Any, modules: Collection[str]) -> dict[str, torch.Tensor]:
    """The matrices of these modules as the files will have them, on the meta device."""
    matrices = {
        f"{name}.{matrix}": torch.empty(shape, device="meta")
        for name in modules
        for matrix, shape in matrices_in(model.get_submodule(name)).items()
    }
    stored: dict[str, torch.Tensor] = revert_weight_conversion(model, matrices)
    return stored


def _all_names(model: Any, modules: Collection[str]) -> list[str]:
    """vLLM goes by the names in the files, which have each expert's, and Transformers by the model's."""
    return list(dict.fromkeys([*modules, *(key.rpartition(".")[0] for key in _as_stored(model, modules))]))


def _is_transposed(model: Any) -> bool:
    return any(isinstance(module, TransposedExperts) for module in model.modules())


def plain_modules(model: Any) -> list[str]:
    """Those with matrices in 16 bits."""
    return [name for name, each in model.named_modules() if matrices_in(each) and not isinstance(each, Layer)]


def _config_for(model: Any, format: Format) -> dict[str, Any]:
    unquantized = _all_names(model, plain_modules(model))
    if _is_transposed(model):
        # Transformers would ignore an unknown method, and load codes as values. It and vLLM refuse this.
        keys = {"activation_scheme": "kernjit_only", "kernjit_transposed_experts": True}
        return {"quant_method": "fp8", **keys, "modules_to_not_convert": unquantized}
    if not isinstance(format.block, str):
        keys = {"activation_scheme": "dynamic", "weight_block_size": list(format.block)}
        return {"quant_method": "fp8", **keys, "modules_to_not_convert": unquantized}
    # Under "fp8", Transformers and vLLM have different names for a whole tensor's scale.
    weights, inputs = ("channel", "token") if format.block == "row" else ("tensor", "tensor")
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**fp8, "strategy": weights, "dynamic": False},
        "input_activations": {**fp8, "strategy": inputs, "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": unquantized,
    }


def saved_config(model: Any, config: LoadingConfig, dequantized: Collection[str]) -> dict[str, Any]:
    declared = config.declared
    if config.recipe is not None:
        return {**_config_for(model, declared.groups[0].format), "kernjit_recipe": config.recipe}
    saved = {key: None if key in _CACHE_KEYS else value for key, value in declared.config.items()}
    if dequantized:
        saved[declared.list_key] = [*declared.unquantized, *_all_names(model, dequantized)]
    return saved


def why_others_fail(model: Any) -> str | None:
    """To load what is saved."""
    if _is_transposed(model):
        return "only kernjit will load it, since other tools store these experts in other ways"
    if (method := model.config.quantization_config["quant_method"]) not in AUTO_QUANTIZER_MAPPING:
        return f"Transformers does not know its method, {method}, and would take its codes for values"
    layers = layers_of(model)
    if any(matrix.dim() > 2 for matrix in _as_stored(model, layers).values()):
        return "its experts are stored stacked, which Transformers misreads where it dequantizes"
    linear = [name for name, layer in layers.items() if isinstance(layer, Linear)]
    stored = _as_stored(model, linear)
    if len(stored) != len(linear):
        return (
            "Transformers splits or joins its matrices as it loads them, and cannot do so with their scales"
        )
    if method == "compressed-tensors" and any(f"{name}.weight" not in stored for name in linear):
        return 'Transformers renames its layers, and then fails on their float32 scales. Try "block"'
    for name, layer in layers.items():
        if isinstance(block := layer.format.block, str):
            continue
        for shape in layer.shapes.values():
            if shape[-2] % block[0] or shape[-1] % block[1]:
                return (
                    f"{name} is {list(shape)}, which is no whole number of blocks. Transformers misreads "
                    'that where it dequantizes, as without a GPU, and vLLM may refuse it. Try "rowwise"'
                )
    return None
