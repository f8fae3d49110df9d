"""`load_state_dict` casts any tensor to its parameter's dtype. So all are checked before any is copied."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._checkpoint import HARMLESS, Format, Stored
from ._codes import dequantized
from ._joined_state import keep_own_rows
from ._layers import Layer
from ._tensors import described, holds_values, misfit, widened

_REMEDY = "To use other weights, save them with save_pretrained and load that with from_pretrained"


def _for_layer(state: dict[str, Any], key: str, usual: str, stored: Stored) -> str | None:
    """Gives what is wrong with the entry, or else brings it to the form that the layer holds."""
    problem = (
        f"both {key} and {usual}" if key != usual and usual in state else misfit(key, state[key], stored)
    )
    if problem is None and stored.role != "codes":
        state[usual] = widened(state.pop(key)).reshape(stored.shapes[0])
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
    for key, tensor in [(key, each) for key, each in state.items() if isinstance(each, Tensor)]:
        name, problem = key.rpartition(".")[2], None
        if key in expected:
            problem = _for_layer(state, key, *expected[key])
        elif key not in own:
            if key.removesuffix(name) in layers and name not in HARMLESS:
                problem = f"{key}, which its layer would not use"
        elif tensor.dim() > 1 and holds_values(own[key]) and not holds_values(tensor):
            problem = _for_16_bits(state, key, own[key].dtype, {layer.format for layer in layers.values()})
        if problem:
            raise ValueError(f"the state dict has {problem}. {_REMEDY}")


def guard(model: torch.nn.Module) -> None:
    """Any module that holds a layer may be the one that a state dict is loaded into."""
    for module in model.modules():
        if any(isinstance(each, Layer) for each in module.modules()):
            module.register_load_state_dict_pre_hook(_check)
