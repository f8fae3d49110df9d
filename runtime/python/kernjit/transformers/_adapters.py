"""PEFT's adapters on quantized layers. One that would take the codes for values is refused as it attaches."""

import functools
from typing import Any, NoReturn

from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook

from ._layers import Layer, Linear, layers_of

# PEFT's methods whose forward pass calls the layer, and adds to its result.
_METHODS = ("lora", "adalora", "loha", "lokr", "vera")
_ON_PARAMETERS = "an adapter on experts, or on target_parameters, changes the base weight"


def _refuse(what: str) -> NoReturn:
    raise ValueError(
        f"{what}, which kernjit holds quantized. Apply the adapter to the 16-bit model, merge it, and "
        "load that with a recipe; or name the adapter's modules in skip=, which leaves them in 16 bits"
    )


class _Unreadable(Tensor):
    """It has the shape, dtype and device of a weight, and no values."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        _refuse("this adapter, as DoRA and PiSSA do, reads the base weight")


class _OnCodes:
    """Mixed into the class of PEFT's wrapper."""

    get_base_layer: Any

    def update_layer(self, *arguments: Any, **keywords: Any) -> Any:
        layer = self.get_base_layer()
        # PEFT comes to these last, when it has already changed the model.
        for target in getattr(keywords.get("config"), "target_parameters", None) or ():
            if any(f".{name}".endswith(f".{target}") for name in layer.model_matrices):
                _refuse(_ON_PARAMETERS)
        codes = layer._parameters["weight"]
        layer._parameters["weight"] = Tensor._make_wrapper_subclass(
            _Unreadable, layer.shapes["weight"], dtype=layer.compute_dtype, device=codes.device
        )
        try:
            return super().update_layer(*arguments, **keywords)  # type: ignore[misc]
        finally:
            layer._parameters["weight"] = codes

    def merge(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("merging an adapter changes the base weight")


@functools.cache
def _on_codes(original: type) -> type:
    return type(original.__name__, (_OnCodes, original), {"__module__": original.__module__})


def _on_registration(wrapper: Any, name: str, layer: Any) -> None:
    """PEFT has no hook of its own, but each wrapper begins by taking its `base_layer`."""
    if name != "base_layer" or not type(wrapper).__module__.startswith("peft.tuners."):
        return
    while hasattr(layer, "base_layer"):
        layer = layer.base_layer
    if not isinstance(layer, Layer) or isinstance(wrapper, _OnCodes):
        return
    if not isinstance(layer, Linear) or hasattr(wrapper, "parameter_name"):
        _refuse(_ON_PARAMETERS)
    if (method := type(wrapper).__module__.split(".")[2]) not in _METHODS:
        _refuse(f"only {', '.join(_METHODS)} are known to leave the base weight alone. {method} may read it")
    wrapper.__class__ = _on_codes(wrapper.__class__)


@functools.cache
def _register() -> None:
    register_module_module_registration_hook(_on_registration)


def watch(model: Any) -> None:
    layers = layers_of(model)
    matrices = tuple(f"{path}.{name}" for path, layer in layers.items() for name in layer.matrices)
    for layer in layers.values():
        layer.model_matrices = matrices
    _register()
