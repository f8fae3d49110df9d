"""The hooks by which Transformers' loader builds quantized layers and fills them."""

import re
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from .._checkpoint import HARMLESS
from . import _adapters
from ._cache_format import cache_format
from ._choice import Choice
from ._codes import dequantize
from ._config import METHOD, LoadingConfig
from ._conversions import Quantize, adapted, lacks_stacking, stackings
from ._convert import convert
from ._inventory import Inventory, read_tensors
from ._kernels import Kernels, make_ready, specs_of
from ._layers import Layer, layers_of
from ._saving import plain_modules, saved_config, why_others_fail
from ._state_dict import guard
from ._tensors import described
from ._transposed import TransposedExperts


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    quantization_config: LoadingConfig

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        for format, _targets, _experts_only in self.quantization_config.declared.groups:
            if "disk" in places or ("cpu" in places and len(places) > 1 and not format.is_fp8):
                place = "disk" if "disk" in places else "the CPU"
                raise ValueError(
                    f"the device map offloads modules to {place}, which {format.name} layers do not support"
                )

    def plan(self, model: Any, tensors: Mapping[str, Tensor] | None) -> None:
        """Gives a model on the meta device its layers. With no tensors, it goes by the config."""
        config = self.quantization_config
        conversions = get_model_conversion_mapping(model, config.key_mapping)
        self._stacks = lacks_stacking(model, conversions, tensors or ())
        conversions += stackings() if self._stacks else []
        inventory = None if tensors is None else Inventory(tensors, model, conversions)
        self._dequantized = convert(model, Choice(model, config, inventory))
        model.kernjit_cache_format = cache_format(
            config.kv_cache, model.config, config.declared.config, tensors
        )
        self._other_names = inventory.other_names if inventory else {}
        if inventory:
            self._unsavable = [
                f"{path}.{name}"
                for path, layer in layers_of(model).items()
                for name, shape in layer.shapes.items()
                if not all(
                    each.survives_loading(layer.format, shape)
                    for each in inventory.matrices(f"{path}.{name}")
                )
            ]
            inventory.account(model, adapted(conversions, model, self._other_names), config.recipe is None)

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **_: Any
    ) -> None:
        if not checkpoint_files:
            raise ValueError("kernjit loads a checkpoint's files, and not a state_dict: save the model first")
        self.plan(model, read_tensors(checkpoint_files))
        self._specs = specs_of(model, also_unfused=False)  # Now, since it refuses what no kernel can run.
        for layer in layers_of(model).values() if self.pre_quantized else ():
            layer.expect_codes()
        self._declared = {name: parameter.data for name, parameter in model.named_parameters()}
        self._model = model
        # The inventory has found them harmless, so Transformers need not report them.
        unused = rf"(\.({'|'.join(HARMLESS)})|proj_shape|_zero_point|qzeros|g_idx)$"
        unused += r"|\.bias$" if any(layer.format.is_bare for layer in layers_of(model).values()) else ""
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), unused}

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        path, _dot, name = param_name.rpartition(".")
        module = model.get_submodule(path)
        return isinstance(module, Layer) and name in module.matrices

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 1 if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return Quantize()

    def update_weight_conversions(self, weight_conversions: list[Any]) -> list[Any]:
        """Saving undoes those that loading used. An adapter that is loaded later needs none of ours."""
        if (model := vars(self).pop("_model", None)) is None:
            return weight_conversions
        return adapted(weight_conversions + (stackings() if self._stacks else []), model, self._other_names)

    def _settle(self, model: Any) -> None:
        """Under a quantizer, Transformers loads a tensor of any shape, and does not cast a renamed one."""
        dtype, declared = model.config.dtype, vars(self).pop("_declared")
        float32 = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
        layers = layers_of(model).items()
        expected = {f"{path}.{name}": each for path, layer in layers for name, each in layer.expected.items()}
        for name, parameter in model.named_parameters():
            wanted = declared.get(name, parameter)
            shapes = expected[name].shapes if name in expected else [wanted.shape]
            is_scale = name.rpartition(".")[0] in self._dequantized and "_scale" in name
            if parameter.shape not in shapes and not is_scale:
                raise ValueError(
                    f"the checkpoint has {name} as {described(parameter.dtype, parameter.shape)}, "
                    f"where the shape {list(shapes[0])} is expected"
                )
            if name not in expected and not is_scale and wanted.dtype == dtype != parameter.dtype:
                is_kept = any(re.search(pattern, name) for pattern in float32)
                parameter.data = parameter.data.to(torch.float32 if is_kept else dtype)
            # In a mapped file it may be misaligned, and would then need kernels that no manifest lists.
            if parameter.data_ptr() % 16 != 0:
                parameter.data = parameter.data.clone()

    def _declare_format(self, model: Any) -> None:
        """Since loading, a user may have put 16-bit modules in the place of layers."""
        stored_as_codes = {*self._dequantized, *model.kernjit_report.converted}
        widened = [name for name in plain_modules(model) if name in stored_as_codes]
        saved = saved_config(model, self.quantization_config, widened)
        model.config.quantization_config = model.config.get_text_config().quantization_config = saved

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self._settle(model)
        for name, format in self._dequantized.items():
            dequantize(name, model.get_submodule(name), format)
        self._formats = {layer.format for layer in layers_of(model).values()}
        self._declare_format(model)
        kernels = Kernels(self._specs)
        for device in {parameter.device for parameter in model.parameters()}:
            kernels.warm_up(device)
        model.kernjit_report._blocks = make_ready(model)
        model.kernjit_kernels = kernels
        guard(model)
        _adapters.watch()
        print(model.kernjit_report, file=sys.stderr)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapters are saved.
            return None, {}
        for name, layer in layers_of(model).items():
            if layer.format not in self._formats:
                raise ValueError(f"save_pretrained cannot write {name}, whose format is another model's")
            if not layer.format.is_fp8:
                raise ValueError(
                    f"save_pretrained cannot write {layer.format.name} weights once they are packed for the "
                    "kernels: keep the checkpoint that they came from"
                )
        if self._unsavable:
            raise ValueError(
                f"save_pretrained would rearrange the rows of {self._unsavable[0]}, which its scales cannot "
                'follow: name such modules in skip=, or try the recipe "rowwise"'
            )
        self._declare_format(model)
        apart = "Transformers expects its experts stacked, and they are stored one by one"
        if reason := apart if self._stacks else why_others_fail(model):
            warnings.warn(f"the saved checkpoint is not for every tool: {reason}", stacklevel=3)
        stored = {
            f"{path}.{name}": tensor
            for path, module in model.named_modules()
            if isinstance(module, TransposedExperts)
            for name, tensor in module.as_stored().items()
        }
        return {**model.state_dict(), **stored} if stored else None, {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True  # Through adapters.

    @property
    def is_compileable(self) -> bool:
        return True
