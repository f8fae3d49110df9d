"""The hooks by which Transformers' loader builds quantized layers and fills them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.core_model_loading import (
    ConversionOps,
    MergeModulelist,
    SplitModulelist,
    WeightConverter,
    WeightRenaming,
)
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._formats import Format
from ..ops._recipes import Block
from ._convert import convert
from ._layers import FP8, Layer
from ._packed_formats import GROUP_SCALES, PackedFormat
from ._transposed import TransposedExperts

METHOD = "kernjit"


@register_quantization_config(METHOD)
class LoadingConfig(QuantizationConfigMixin):
    """It only lasts while a model loads, and is never saved."""

    def __init__(self, format: Format) -> None:
        self.quant_method: Any = METHOD
        self.format = format

    def get(self, key: str, default: object = None) -> object:
        """The loader reads a checkpoint's own config as a dict."""
        return getattr(self, key, default)

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}


def _quantize_matrix(weight: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """In PyTorch: it happens once, and so needs no compiler on the device that the model loads to."""
    rows, columns = weight.shape
    block = (
        {"tensor": (rows, columns), "row": (1, columns)}[format.block]
        if isinstance(format.block, str)
        else format.block
    )
    padded = functional.pad(weight.float(), (0, -columns % block[1], 0, -rows % block[0]))
    tiles = padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
    scale = tiles.abs().amax((1, 3), keepdim=True).clamp(min=1e-12) / torch.finfo(FP8).max
    codes = (tiles / scale).to(FP8).view(padded.shape)[:rows, :columns].contiguous()
    return codes, scale.view(format.scale_shape(weight.shape))


class _Quantize(ConversionOps):
    def convert(self, input_dict: dict[str, Any], *_: Any, model: Any = None, **__: Any) -> dict[str, Any]:
        result = {}
        for name, held in input_dict.items():
            path, _dot, matrix = name.rpartition(".")
            layer = model.get_submodule(path)
            format = layer.matrices[matrix]
            weight = held[0] if isinstance(held, list) else held
            if weight.dim() == 2:
                parts = _quantize_matrix(weight, format)
            else:  # An expert at a time, since the work is in float32.
                axes = (1, 2) if layer.stacking.transposed else (1, 1)
                experts = (_quantize_matrix(expert, format) for expert in weight.transpose(*axes))
                codes, scales = zip(*experts, strict=True)
                parts = torch.stack(codes).transpose(*axes), torch.stack(scales).transpose(*axes)
            result[name], result[name + format.scale_suffix] = parts
        return result


class _Unstack(SplitModulelist):
    """Transformers' own drops every axis of extent 1, and with it the shape of a block scale."""

    def __init__(self, dim: int, block: Block) -> None:
        super().__init__(dim)
        self.block = block

    def convert(  # type: ignore[override]  # Its decorator hides the base's signature.
        self, input_dict: dict[str, Any], source_patterns: list[str], target_patterns: list[str], **_: Any
    ) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for source, held in input_dict.items():
            parts = (held[0] if isinstance(held, list) else held).unbind(self.dim)
            if parts[0].numel() == 1 and isinstance(self.block, str):
                parts = [part.view(()) for part in parts]
            result.update(
                zip(
                    self.get_target_patterns(input_dict, source, target_patterns, len(parts)),
                    parts,
                    strict=True,
                )
            )
        return result


class _Stack(MergeModulelist):
    """It gives a single scale two axes, so that those of gate and up can be joined as their weights are."""

    def __init__(self, dim: int, block: Block) -> None:
        super().__init__(dim)
        self.block = block

    def convert(self, input_dict: dict[str, Any], *others: Any, **keywords: Any) -> Any:  # type: ignore[override]
        for source, held in input_dict.items():
            if isinstance(held, list) and held[0].numel() == 1:
                input_dict[source] = [scale.view(1, 1) for scale in held]
        return super().convert(input_dict, *others, **keywords)  # type: ignore[type-var]

    @property
    def reverse_op(self) -> ConversionOps:
        return _Unstack(self.dim, self.block)


def _for_static_scales(stacking: WeightConverter) -> WeightConverter:
    """Listed after `stacking`, it gets what that leaves of each expert: all but the weight and its scale."""
    return WeightConverter(
        [pattern.removesuffix(".weight") for pattern in stacking.source_patterns],
        f"{stacking.target_patterns[0]}_static",
        stacking.operations,
    )


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    quantization_config: LoadingConfig

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        format = self.quantization_config.format
        places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places:
            raise ValueError(
                f"the device map offloads modules to disk, which {format.name} layers do not support"
            )
        if "cpu" in places and len(places) > 1 and isinstance(format, PackedFormat):
            raise ValueError(
                f"the device map offloads modules to the CPU, which {format.name} layers do not support"
            )

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        model.kernjit_report = convert(model, self.quantization_config.format)
        for name in model.kernjit_report.converted if self.pre_quantized else ():
            model.get_submodule(name).expect_codes()
        self.declared_dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
        if isinstance(self.quantization_config.format, PackedFormat):  # The config implies the shapes.
            ignored = model._keys_to_ignore_on_load_unexpected or ()
            model._keys_to_ignore_on_load_unexpected = {*ignored, r"(weight|proj)_shape$"}

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        path, _dot, name = param_name.rpartition(".")
        module = model.get_submodule(path)
        return isinstance(module, Layer) and name in module.matrices

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 1 if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize()

    def update_weight_conversions(self, weight_conversions: list[Any]) -> list[Any]:
        """Saving undoes those that loading used."""
        format = self.quantization_config.format
        renamings, static = [], []
        for conversion in weight_conversions:
            for i, operation in enumerate(getattr(conversion, "operations", ())):
                if type(operation) is MergeModulelist:
                    conversion.operations[i] = _Stack(operation.dim, format.block)
                    if format.recipe == "static":
                        static.append(_for_static_scales(conversion))
        if isinstance(format, PackedFormat):
            matrix = "_proj" if format.codes == "mxfp4" else "weight"
            renamings = [WeightRenaming(f"{matrix}{format.scale_suffix}$", matrix + GROUP_SCALES)]
        elif format.scale_suffix != "_scale":  # vLLM's tools write the method "fp8" too, with other names.
            other_names = {"weight_scale": "weight_scale_inv", "input_scale": "activation_scale"}
            renamings = [WeightRenaming(rf"\.{theirs}$", f".{ours}") for theirs, ours in other_names.items()]
        return [*renamings, *weight_conversions, *static]

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        format = self.quantization_config.format
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapters are saved.
            return None, {}
        if isinstance(format, PackedFormat):
            raise ValueError(  # noqa: TRY004
                f"save_pretrained cannot write {format.name} weights once they are packed for the kernels: "
                "keep the checkpoint that they came from"
            )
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
