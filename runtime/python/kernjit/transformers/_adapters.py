"""PEFT's adapters on quantized layers. One that would take the codes for values is refused as it attaches."""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook

from ._layers import Experts, Layer, layers_of

# PEFT's methods whose forward pass calls the layer, and adds to its result.
_METHODS = ("lora", "adalora", "loha", "lokr", "vera")
_WRAPPED = ("model", "base_layer", "original_module")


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


class _AllOrNothing:
    """Mixed into the class of PEFT's tuner, which has already changed some modules when another refuses."""

    def inject_adapter(self, model: torch.nn.Module, *arguments: Any, **keywords: Any) -> Any:
        children = [(module._modules, dict(module._modules)) for module in model.modules()]
        parameters = [(each, each.data, each.requires_grad) for each in model.parameters()]
        try:
            return super().inject_adapter(model, *arguments, **keywords)  # type: ignore[misc]
        except ValueError:
            for held, before in children:
                held.clear()
                held.update(before)
            for parameter, data, requires_grad in parameters:
                parameter.data, parameter.requires_grad = data, requires_grad
            raise


@functools.cache
def _mixed(mixin: type, original: type) -> type:
    if issubclass(original, mixin):
        return original
    return type(original.__name__, (mixin, original), {"__module__": original.__module__})


def _on_registration(wrapper: Any, name: str, wrapped: Any) -> None:
    """PEFT has no hook of its own, but each of its classes begins by taking the module that it wraps."""
    source = type(wrapper).__module__
    if name not in _WRAPPED or wrapped is None or not source.startswith("peft."):
        return
    while hasattr(wrapped, "base_layer"):
        wrapped = wrapped.base_layer
    # An adapter on a `base_layer` does not touch its children.
    if not isinstance(wrapped, Layer) and (name == "base_layer" or not layers_of(wrapped)):
        return
    if name == "model" and hasattr(wrapper, "inject_adapter"):
        wrapper.__class__ = _mixed(_AllOrNothing, wrapper.__class__)
    elif name == "original_module":
        _refuse("modules_to_save trains a copy of the base weight")
    elif isinstance(wrapped, Experts) or hasattr(wrapper, "parameter_name"):
        _refuse("an adapter on experts, or on target_parameters, changes the base weight")
    elif (method := source.removeprefix("peft.tuners.").partition(".")[0]) not in _METHODS:
        _refuse(f"only {', '.join(_METHODS)} are known to leave the base weight alone. {method} may read it")
    elif name == "base_layer":
        wrapper.__class__ = _mixed(_OnCodes, wrapper.__class__)


@functools.cache
def watch() -> None:
    """For the whole process. The hook passes over every model that has none of kernjit's layers."""
    register_module_module_registration_hook(_on_registration)
