"""Replaces the modules of a model that is still on the meta device."""

import functools
import inspect
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts
from transformers.pytorch_utils import Conv1D

from .._formats import Format, names_module
from ._layers import Experts, Layer, Linear
from ._llama4 import RoutedMoe, llama4_stacking
from ._packed import PackedExperts, PackedLinear
from ._packed_formats import PackedFormat
from ._stacking import Stacking, stacking_of
from ._transposed import TransposedExperts
from ._unquantized import Unquantized


@dataclass
class Report:
    """The names of the modules that run in `format`, and those that were left, each with the reason."""

    converted: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    fused: list[str] = field(default_factory=list)  # Decoder blocks.
    format: str = "FP8"

    def __str__(self) -> str:
        lines = [f"kernjit: modules in {self.format}: {len(self.converted)}, fused blocks: {len(self.fused)}"]
        for reason in dict.fromkeys(self.left.values()):
            first, *others = (name for name, why in self.left.items() if why == reason)
            lines.append(f"  left {first}{f' and {len(others)} more' if others else ''}: {reason}")
        return "\n".join(lines)


def _packed_experts(module: Any, format: PackedFormat, stacking: Stacking) -> Layer | str:
    if format.codes == "int4" and stacking.transposed:
        return "its weights are transposed"
    reasons = (format.why_not(stacking.shape(getattr(module, name))[-1]) for name in stacking.matrices)
    return next(filter(None, reasons), None) or PackedExperts(module, format, stacking)


def _experts(module: Any, format: Format, stacking: Stacking | str) -> Layer | str:
    if isinstance(stacking, str):
        return stacking
    if isinstance(format, PackedFormat):
        return _packed_experts(module, format, stacking)
    if (stacking.transposed or stacking.alternates) and not (
        stacking.transposed and format.transposed_experts
    ):
        return "its weights are transposed or interleaved"
    if stacking.activation.gated and not isinstance(format.block, str):
        rows = format.block[0] // 2 if stacking.alternates else format.block[0]
        if stacking.shape(module.down_proj)[-1] % rows != 0:
            return "a block of scales would span its gate and up rows"
    return (TransposedExperts if stacking.transposed else Experts)(module, format, stacking)


def _linear(role: str, module: torch.nn.Linear, format: Format) -> Layer | str:
    if not isinstance(format, PackedFormat):
        return Linear(module, format, role)
    if format.codes == "mxfp4":
        return "an MXFP4 checkpoint has only its experts in 4 bits"
    return format.why_not(module.in_features) or PackedLinear(module, format, role)


def _replacement(role: str, module: torch.nn.Module, format: Format) -> Layer | str:
    """Or the reason that there is none."""
    if type(module) is torch.nn.Linear:
        return _linear(role, module, format)
    if type(module) is Llama4TextExperts:
        return _experts(module, format, llama4_stacking(module))
    if hasattr(module, "is_concatenated"):
        return _experts(module, format, stacking_of(module))
    return f"it is a {type(module).__name__}, not a plain Linear"


def _holds_matrices(module: torch.nn.Module) -> bool:
    stacked = hasattr(module, "down_proj") and isinstance(module.down_proj, Tensor)
    return stacked or isinstance(module, torch.nn.Linear | Conv1D)


@functools.cache
def _weights_read_by(parent: type) -> list[str]:
    """The children whose weight it uses without calling them. It would take the codes for the values."""
    sources = (inspect.getsource(base) for base in parent.__mro__ if issubclass(base, torch.nn.Module))
    return re.findall(r"self\.(\w+)\.weight\b(?!\.(?:dtype|device|shape))", "".join(sources))


def convert(model: Any, format: Format) -> Report:
    report, unquantized = Report(format=format.name), Unquantized(model, format.unquantized)
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    float32 = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    for name, module in list(model.named_modules()):
        if not _holds_matrices(module):
            continue
        parent, _, role = name.rpartition(".")
        outcome: Layer | str
        if module is model.get_output_embeddings() or f"{name}.weight" in tied:
            outcome = "it is the output layer, or its weight is tied"
        elif unquantized.names(name, module):
            outcome = "the checkpoint lists it as unquantized"
        elif any(names_module(pattern, f"{name}.weight") for pattern in float32):
            outcome = "the model keeps it in float32"
        elif role in _weights_read_by(model.get_submodule(parent).__class__):
            outcome = "the model reads its weight directly"
        else:
            outcome = _replacement(role, module, format)
        if isinstance(outcome, str):
            report.left[name] = outcome
        else:
            model.set_submodule(name, outcome)
            report.converted.append(name)
            if type(module) is Llama4TextExperts:
                model.get_submodule(parent).__class__ = RoutedMoe
    if not report.converted:
        raise ValueError(f"no module of {type(model).__name__} can run in {format.name}\n{report}")
    return report
