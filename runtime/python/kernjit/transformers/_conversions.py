"""What Transformers does to a stored tensor on its way to a layer, and undoes when it saves."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from transformers.core_model_loading import (
    Concatenate,
    ConversionOps,
    MergeModulelist,
    SplitModulelist,
    WeightConverter,
    WeightRenaming,
)

from .._checkpoint import BARE
from ._codes import quantized
from ._inventory import stacks_experts
from ._layers import Experts


class Quantize(ConversionOps):
    def convert(self, input_dict: dict[str, Any], *_: Any, model: Any = None, **__: Any) -> dict[str, Any]:
        result = {}
        for name, held in input_dict.items():
            path, _dot, matrix = name.rpartition(".")
            layer = model.get_submodule(path)
            format = layer.matrices[matrix]
            weight = held[0] if isinstance(held, list) else held
            if weight.dim() == 2:
                parts = quantized(weight, format)
            else:  # An expert at a time, since the work is in float32.
                axes = (1, 2) if layer.stacking.transposed else (1, 1)
                experts = (quantized(expert, format) for expert in weight.transpose(*axes))
                codes, scales = zip(*experts, strict=True)
                parts = torch.stack(codes).transpose(*axes), torch.stack(scales).transpose(*axes)
            result[name], result[name + format.scale_suffix] = parts
        return result


class _Unstack(SplitModulelist):
    """Transformers' own drops every axis of extent 1, and with it the shape of a block scale."""

    def __init__(self, dim: int, per_tensor: bool) -> None:
        super().__init__(dim)
        self.per_tensor = per_tensor

    def convert(  # type: ignore[override]  # Its decorator hides the base's signature.
        self, input_dict: dict[str, Any], source_patterns: list[str], target_patterns: list[str], **_: Any
    ) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for source, held in input_dict.items():
            parts = (held[0] if isinstance(held, list) else held).unbind(self.dim)
            if parts[0].numel() == 1 and self.per_tensor:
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
    """It gives every scale two axes, so that those of gate and up can be joined as their weights are."""

    def __init__(self, dim: int, per_tensor: bool) -> None:
        super().__init__(dim)
        self.per_tensor = per_tensor

    def convert(self, input_dict: dict[str, Any], *others: Any, **keywords: Any) -> Any:  # type: ignore[override]
        for source, held in input_dict.items():
            if isinstance(held, list):
                input_dict[source] = [each.view(-1, 1) if each.dim() < 2 else each for each in held]
        return super().convert(input_dict, *others, **keywords)  # type: ignore[type-var]

    @property
    def reverse_op(self) -> ConversionOps:
        return _Unstack(self.dim, self.per_tensor)


def lacks_stacking(model: Any, conversions: Sequence[Any], keys: Iterable[str]) -> bool:
    """Tools that quantize take experts apart, also where Transformers knows them only stacked."""
    experts = [module for module in model.modules() if hasattr(module, "is_concatenated")]
    operations = (operation for each in conversions for operation in getattr(each, "operations", ()))
    return (
        all(each.has_gate and each.is_concatenated and not each.is_transposed for each in experts)
        and not any(isinstance(each, MergeModulelist) for each in operations)
        and bool(experts)
        and any(".experts.0.gate_proj." in key for key in keys)
    )


def stackings() -> list[WeightConverter]:
    gate, up, down = (f"experts.*.{role}_proj.weight" for role in ("gate", "up", "down"))
    return [
        WeightConverter([gate, up], "experts.gate_up_proj", [MergeModulelist(0), Concatenate(1)]),
        WeightConverter(down, "experts.down_proj", [MergeModulelist(0)]),
    ]


def _for_static_scales(stacking: WeightConverter) -> WeightConverter:
    """Listed after `stacking`, it gets what that leaves of each expert: all but the weight and its scale."""
    return WeightConverter(
        [pattern.removesuffix(".weight") for pattern in stacking.source_patterns],
        f"{stacking.target_patterns[0]}_static",
        stacking.operations,
    )


def _for_bare_tensor(stacking: WeightConverter, name: str) -> WeightConverter:
    """AWQ and GPTQ have a matrix's rows along the last axis."""
    return WeightConverter(
        [pattern.removesuffix("weight") + name for pattern in stacking.source_patterns],
        f"{stacking.target_patterns[0]}_{name}",
        [MergeModulelist(0), *(Concatenate(-1) for _ in stacking.operations[1:])],
    )


def adapted(conversions: list[Any], model: Any, other_names: Mapping[str, str]) -> list[Any]:
    """A model's own conversions, with those that the scales of its layers need."""
    formats = {module.format for module in model.modules() if isinstance(module, Experts)}
    per_tensor, added = any(format.block == "tensor" for format in formats), []
    for conversion in conversions if formats else ():
        for i, operation in enumerate(getattr(conversion, "operations", ())):
            if type(operation) is MergeModulelist:
                conversion.operations[i] = _Stack(operation.dim, per_tensor)
                if any(format.static_scale for format in formats):
                    added.append(_for_static_scales(conversion))
                if any(format.is_bare for format in formats) and stacks_experts(conversion.operations):
                    added += [_for_bare_tensor(conversion, name) for name in BARE]
    renamings = [WeightRenaming(rf"\.{theirs}$", f".{ours}") for theirs, ours in other_names.items()]
    return [*renamings, *conversions, *added]
