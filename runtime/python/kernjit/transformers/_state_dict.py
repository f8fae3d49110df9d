"""`load_state_dict` casts any tensor to its parameter's dtype. So all are checked before any is copied."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._checkpoint import HARMLESS, Format, Stored
from ._choice import matrices_in
from ._codes import dequantized
from ._joined_state import keep_own_rows
from ._layers import Layer
from ._tensors import as_held, described, holds_values, misfit

_REMEDY = "To use other weights, save them with save_pretrained and load that with from_pretrained"


def _for_layer(state: dict[str, Any], key: str, usual: str, stored: Stored) -> str | None:
    """Gives what is wrong with the entry, or else brings it to the form that the layer holds."""
    problem = (
        f"both {key} and {usual}" if key != usual and usual in state else misfit(key, state[key], stored)
    )
    if problem is None and stored.role != "codes":
        state[usual] = as_held(state.pop(key), stored)
    return problem


def _for_16_bits(
    state: dict[str, Any], key: str, dtype: torch.dtype, formats: Iterable[Format]
) -> str | None:
    """Likewise for codes whose module is in 16 bits here. They are dequantized, as a checkpoint's are."""
    tensor = state[key]
    for format in (each for each in formats if each.is_fp8 and tensor.dim() == 2):
        codes, scale, *_ = format.tensors(key, tensor.shape)
        name = next((name for name in scale.names if name in state), None)
        if name and not misfit(key, tensor, codes) and not misfit(name, state[name], scale):
            state[key] = dequantized(tensor, state.pop(name), format).to(dtype)
            state.pop(key.removesuffix("weight") + format.static_scale, None)
            return None
    return f"{key} as {described(tensor.dtype, tensor.shape)}, and that module is not quantized"


def _is_matrix(module: torch.nn.Module | None) -> bool:
    return module is not None and bool(matrices_in(module))


def _for_no_parameter(state: dict[str, Any], key: str, modules: Mapping[str, torch.nn.Module]) -> str | None:
    """Drops a harmless entry. One that has nothing to do with quantization is left to PyTorch and `strict`."""
    name, path = key.rpartition(".")[2], key.rpartition(".")[0]
    while path and f"{path}." not in modules:
        path = path.rpartition(".")[0]
    owner = modules.get(path and f"{path}.")
    is_fp8 = isinstance(owner, Layer) and owner.format.is_fp8
    if is_fp8 and name in ("weight_zero_point", "input_zero_point"):
        return misfit(key, state.pop(key), Stored("blank", [name], (), ()))
    if owner is not None and name in HARMLESS:
        del state[key]
    elif isinstance(owner, Layer) or (_is_matrix(owner) and re.search("scale|zero|^qweight|^weight_", name)):
        return f"{key}, which {path or 'the module'} would not use"
    return None


def _check(module: torch.nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """`state` is PyTorch's own copy of the dict, so entries may be renamed and converted in it."""
    modules = {prefix + (path and f"{path}."): each for path, each in module.named_modules()}
    keep_own_rows(state, modules)
    layers = {path: each for path, each in modules.items() if isinstance(each, Layer)}
    tensors = *module.named_parameters(remove_duplicate=False), *module.named_buffers()
    own, expected = {prefix + name: tensor for name, tensor in tensors}, {}
    for path, layer in layers.items():
        layer.check_state(state, path)
        for stored in layer.expected.values():
            expected.update({path + name: (path + stored.names[0], stored) for name in stored.names})
    formats = {layer.format for layer in layers.values()}
    # The model's own come first, since a matrix that is dequantized uses up its scale.
    for key in sorted(state, key=lambda key: key not in own):
        tensor, problem = state.get(key), None
        if not isinstance(tensor, Tensor):
            continue
        if key in expected:
            problem = _for_layer(state, key, *expected[key])
        elif key not in own:
            problem = _for_no_parameter(state, key, modules)
        elif tensor.dim() > 1 and holds_values(own[key]) and not holds_values(tensor):
            problem = _for_16_bits(state, key, own[key].dtype, formats)
        if problem:
            raise ValueError(f"the state dict has {problem}. {_REMEDY}")


def guard(model: torch.nn.Module) -> None:
    """Any module that holds a layer may be the one that a state dict is loaded into."""
    for module in model.modules():
        if any(isinstance(each, Layer) for each in module.modules()):
            module.register_load_state_dict_pre_hook(_check)
