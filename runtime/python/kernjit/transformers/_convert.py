"""Replaces the modules of a model that is still on the meta device."""

import functools
import inspect
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from .._formats import Format, names_module
from ._activations import recognize
from ._layers import Experts, Layer, Linear


@dataclass
class Report:
    """The names of the modules that run in FP8, and those that were left, each with the reason."""

    converted: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    fused: list[str] = field(default_factory=list)  # Decoder blocks.

    def __str__(self) -> str:
        lines = [f"kernjit: modules in FP8: {len(self.converted)}, fused blocks: {len(self.fused)}"]
        for reason in dict.fromkeys(self.left.values()):
            first, *others = (name for name, why in self.left.items() if why == reason)
            lines.append(f"  left {first}{f' and {len(others)} more' if others else ''}: {reason}")
        return "\n".join(lines)


def _experts(module: Any, format: Format) -> Layer | str:
    if module.is_transposed or not module.is_concatenated:
        return "its weights are transposed or interleaved"
    if (
        module.has_gate
        and not isinstance(format.block, str)
        and module.down_proj.shape[2] % format.block[0] != 0
    ):
        return "a block of scales would span its gate and up rows"
    activation = recognize(module._apply_gate if module.has_gate else module.act_fn, module.has_gate)
    if activation is None:
        return "its activation is not SiLU, GELU, ReLU or a squared ReLU"
    if not isinstance(top_k := getattr(module.config, "num_experts_per_tok", None), int):
        return "its config has no num_experts_per_tok"
    return Experts(module, format, activation, top_k)


def _replacement(role: str, module: torch.nn.Module, format: Format) -> Layer | str:
    """Or the reason that there is none."""
    if type(module) is torch.nn.Linear:
        return Linear(module, format, role)
    if hasattr(module, "is_concatenated"):
        return _experts(module, format)
    return f"it is a {type(module).__name__}, not a plain Linear"


def _holds_matrices(module: torch.nn.Module) -> bool:
    stacked = hasattr(module, "down_proj") and isinstance(module.down_proj, Tensor)
    return stacked or isinstance(module, torch.nn.Linear | Conv1D)


def _unquantized(model: Any, format: Format) -> list[str]:
    """The checkpoint's patterns, also under the names that Transformers gives its modules."""
    renamed = [f"{pattern}." for pattern in format.unquantized if not pattern.startswith("re:")]
    for transform in get_model_conversion_mapping(model):
        renamed = [transform.rename_source_key(pattern)[0] for pattern in renamed]
    return [*format.unquantized, *(pattern.removesuffix(".") for pattern in renamed)]


@functools.cache
def _weights_read_by(parent: type) -> list[str]:
    """The children whose weight it uses without calling them. It would take the codes for the values."""
    sources = (inspect.getsource(base) for base in parent.__mro__ if issubclass(base, torch.nn.Module))
    return re.findall(r"self\.(\w+)\.weight\b(?!\.(?:dtype|device|shape))", "".join(sources))


def convert(model: Any, format: Format) -> Report:
    report, patterns = Report(), _unquantized(model, format)
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    float32 = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    for name, module in list(model.named_modules()):
        if not _holds_matrices(module):
            continue
        parent, _, role = name.rpartition(".")
        outcome: Layer | str
        if module is model.get_output_embeddings() or f"{name}.weight" in tied:
            outcome = "it is the output layer, or its weight is tied"
        elif any(names_module(pattern, name) for pattern in patterns):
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
    if not report.converted:
        raise ValueError(f"no module of {type(model).__name__} can run in FP8\n{report}")
    return report
