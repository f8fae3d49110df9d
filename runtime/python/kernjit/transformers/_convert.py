"""Replaces the modules of a model that is still on the meta device."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts
from transformers.pytorch_utils import Conv1D

from .._checkpoint import Format
from ._choice import Choice, matrices_in
from ._codes import expect_codes
from ._layers import Experts, Layer, Linear
from ._llama4 import RoutedMoe, llama4_stacking
from ._names import names_module
from ._packed import PackedExperts, PackedLinear, ReorderedLinear, why_not_packed
from ._reads import keep_to_inference_path, readers
from ._report import Report
from ._stacking import Stacking, stacking_of
from ._transposed import TransposedExperts

_OUTPUT = "it is the output layer, or its weight is tied"


def _packed_experts(module: Any, format: Format, stacking: Stacking) -> Layer | str:
    if stacking.transposed and format.layout != "gpt_oss":
        return "its weights are transposed"
    if format.reordered:
        return "its g_idx gives each expert another order of columns (activation order)"
    reasons = (why_not_packed(format, stacking.shape(getattr(module, name))) for name in stacking.matrices)
    return next(filter(None, reasons), None) or PackedExperts(module, format, stacking)


def _experts(module: Any, format: Format, stacking: Stacking | str, may_transpose: bool) -> Layer | str:
    if isinstance(stacking, str):
        return stacking
    if not format.is_fp8:
        return _packed_experts(module, format, stacking)
    if (stacking.transposed or stacking.alternates) and not (stacking.transposed and may_transpose):
        return "its weights are transposed or interleaved"
    if stacking.activation.gated and not isinstance(format.block, str):
        rows = format.block[0] // 2 if stacking.alternates else format.block[0]
        if stacking.shape(module.down_proj)[-1] % rows != 0:
            return "a block of scales would span its gate and up rows"
    return (TransposedExperts if stacking.transposed else Experts)(module, format, stacking)


def _replacement(role: str, parent: Any, format: Format, may_transpose: bool) -> Layer | str:
    """Or the reason that there is none."""
    module = parent.get_submodule(role)
    if type(module) is torch.nn.Linear:
        if format.is_fp8:
            is_read = format.quantizes_tokens or module.in_features % 16 == 0  # TMA must, for 16-bit tokens.
            return Linear(module, format, role) if is_read else "its inputs are no multiple of 16"
        kind = ReorderedLinear if format.reordered else PackedLinear
        return why_not_packed(format, module.weight.shape) or kind(module, format, role)
    if type(module) is Llama4TextExperts:
        return _experts(module, format, llama4_stacking(module), may_transpose)
    if hasattr(module, "is_concatenated"):
        return _experts(module, format, stacking_of(module, parent), may_transpose)
    return f"it is a {type(module).__name__}, not a plain Linear"


def _multiplies(module: torch.nn.Module) -> bool:
    stacked = hasattr(module, "down_proj") and isinstance(module.down_proj, Tensor)
    return stacked or isinstance(module, torch.nn.Linear | Conv1D)


class _Obstacles:
    """What, around a module, keeps it from being replaced."""

    def __init__(self, model: Any) -> None:
        self._model, self._output = model, model.get_output_embeddings()
        self._tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self._float32 = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
        towers = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        self._first = {next(tower.parameters(), None) for tower in towers}

    def __call__(self, name: str, module: torch.nn.Module) -> str | None:
        if module is self._output or "." not in name or f"{name}.weight" in self._tied:
            return _OUTPUT
        if any(names_module(pattern, f"{name}.weight") for pattern in self._float32):
            return "the model keeps it in float32"
        if not self._first.isdisjoint(module.parameters()):
            return "the model takes its dtype from it"
        if not all(only_in_training for _, only_in_training in readers(self._model, name)):
            return "the model reads its weight directly"
        return None


def convert(model: Any, choice: Choice) -> dict[str, Format]:
    """Sets the model's report. Gives the modules that are stored in FP8 and have to run in 16 bits."""
    report, obstacles, widened, formats = Report(), _Obstacles(model), {}, set()
    for name, module in list(model.named_modules()):
        if not matrices_in(module):
            continue
        path, _, role = name.rpartition(".")
        parent, obstacle = model.get_submodule(path), obstacles(name, module)
        format = choice.format_of(name, module, must_be_stored=_multiplies(module) and obstacle != _OUTPUT)
        if isinstance(format, str):
            if _multiplies(module):
                report.left[name] = _OUTPUT if obstacle == _OUTPUT else format
            continue
        outcome = obstacle or _replacement(role, parent, format, choice.transposed_experts)
        if isinstance(outcome, Layer):
            model.set_submodule(name, outcome)
            report.converted.append(name)
            formats.add(format.name)
            if type(module) is Llama4TextExperts:
                parent.__class__ = RoutedMoe
            for reader in {reader for reader, _ in readers(model, name)}:
                if keep_to_inference_path not in reader._forward_pre_hooks.values():
                    reader.register_forward_pre_hook(keep_to_inference_path)
        elif choice.reads_codes:
            if not format.is_fp8 or len(matrices_in(module).get("weight", ())) != 2:
                raise ValueError(
                    f"the checkpoint has {name} in {format.name}, but it cannot run so: {outcome}"
                )
            expect_codes(module, format)
            widened[name], report.left[name] = format, f"{outcome}, so it was dequantized"
        elif _multiplies(module):
            report.left[name] = outcome
    report.format = " and ".join(sorted(formats)) or report.format
    if not report.converted:
        raise ValueError(f"no module of {type(model).__name__} can run in {report.format}\n{report}")
    model.kernjit_report = report
    return widened
