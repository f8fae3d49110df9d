"""A checkpoint's tensors, before any is loaded. Each is used, known to be harmless, or refused by name."""

import collections
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.modeling_utils import load_state_dict

from .._checkpoint import HARMLESS, Format, Stored
from ._tensors import described, holds_values, misfit

_MATRIX = re.compile(r"(weight|\w+?_proj)(?=_|$)")
_STACKING = (loading.MergeModulelist, loading.Concatenate, loading.Transpose)
_SLICING = (loading.Chunk, loading.Concatenate)


def read_tensors(files: Sequence[str]) -> dict[str, Tensor]:
    """The files are mapped, so only the values that are looked at are read."""
    tensors: dict[str, Tensor] = {}
    with torch.device("cpu"):
        for file in map(os.fspath, files):
            tensors.update(load_file(file) if file.endswith(".safetensors") else load_state_dict(file))
    return tensors


class _Renamer:
    """Gives a stored tensor the name that Transformers will."""

    def __init__(self, model: Any, conversions: Sequence[Any]) -> None:
        self.state, self._prefix = model.state_dict(), model.base_model_prefix
        self._renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
        self._by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}

    def __call__(self, key: str) -> tuple[str, Any]:
        """Also gives the converter that the tensor goes through, if there is one."""
        name, pattern = loading.rename_source_key(
            key, self._renamings, self._converters, self._prefix, self.state
        )
        if name not in self.state and key in self.state:
            return key, None
        return name, self._by_pattern.get(pattern or "")


class Matrix(NamedTuple):
    """As it is stored. It may be a part of the model's parameter, as an expert is, or several of them."""

    module: str
    name: str
    tensors: Mapping[str, Tensor]  # All of its module's.
    operations: Sequence[Any]  # Transformers', on its way to the parameter.
    scales_follow: bool  # They go through the same.

    def companions(self) -> list[str]:
        """The names of its scales and the like."""
        own = [name for name in self.tensors if name.startswith(f"{self.name}_")]
        return [name for name in own if name not in HARMLESS and not name.endswith(("_bias", "_weight"))]

    def sign_of_codes(self) -> str | None:
        """None for a plain matrix of values."""
        if self.name in self.tensors and not holds_values(tensor := self.tensors[self.name]):
            return f"{self.module}.{self.name} as {described(tensor.dtype, tensor.shape)}"
        return next((f"{self.module}.{name}" for name in self.companions()), None)

    def row(self, format: Format, shape: Sequence[int]) -> Iterator[tuple[str | None, Stored]]:
        """Each tensor that the format has, and the name under which it is here.

        `shape` is the parameter's. Transformers may stack or slice what is stored, so it has its own rows.
        """
        codes = self.tensors.get(format.tensors(self.name, shape)[0].names[0])
        is_whole = codes is None or codes.dim() != 2
        if codes is not None and not is_whole and self.operations:
            shape = len(codes), shape[-1]
        for stored in format.tensors(self.name, shape):
            name = next((name for name in stored.names if name in self.tensors), None)
            if (
                name and is_whole and len(shape) > 2
            ):  # Its axes have the model's order only once it is loaded.
                stored = stored._replace(shapes=[tuple(self.tensors[name].shape)])
            yield name, stored

    def survives_loading(self, format: Format, shape: Sequence[int]) -> bool:
        """Transformers does to scales what it does to codes, which is right only where no block is cut."""
        if not self.operations or not self.scales_follow:
            return not self.operations
        if len(shape) > 2 and all(isinstance(each, _STACKING) for each in self.operations):
            return True
        for each in self.operations:
            if isinstance(each, loading.Transpose) or getattr(each, "dim", 0) != len(shape) - 2:
                return False
        if isinstance(format.block, str):
            return format.block == "row"
        rows = shape[-2], len(self.tensors.get(self.name, ()))
        is_uncut = all(count % format.block[0] == 0 for count in rows)
        return is_uncut and all(isinstance(each, _SLICING) for each in self.operations)

    def problem(self, format: Format, shape: Sequence[int]) -> str | None:
        """Why it is not in this format."""
        unused = self.companions()
        for name, stored in self.row(format, shape):
            if name is None and stored.role != "blank":
                return f"the checkpoint lacks {self.module}.{stored.names[0]}"
            if name and (wrong := misfit(f"{self.module}.{name}", self.tensors[name], stored)):
                return f"the checkpoint has {wrong}"
            unused = [each for each in unused if each != name]
        if unused:
            return (
                f"the checkpoint has {self.module}.{unused[0]}, which its {format.name} layer would not use"
            )
        if not self.survives_loading(format, shape):
            return f"the checkpoint has {self.module} in {format.name}, and Transformers rearranges its rows"
        return None


class Inventory:
    def __init__(self, tensors: Mapping[str, Tensor], model: Any, conversions: Sequence[Any]) -> None:
        self._keys = sorted(tensors, key=loading.dot_natural_key)
        self._matrices: dict[str, list[Matrix]] = collections.defaultdict(list)  # By the parameter's name.
        self._roles: dict[str, str] = {}  # Of the tensors that formats have claimed.
        self.other_names: dict[str, str] = {}  # Those that the checkpoint has, and the layers' for them.
        modules: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
        for key in self._keys:
            module, _, name = key.rpartition(".")
            modules[module][name] = tensors[key]
        rename = _Renamer(model, conversions)
        for module, own in modules.items():
            for name in dict.fromkeys(match[0] for match in map(_MATRIX.match, own) if match):
                first, converter = rename(f"{module}.{name}")
                follow = converter is None or rename(f"{module}.{name}_scale")[1] is converter
                matrix = Matrix(module, name, own, converter.operations if converter else (), follow)
                ends = converter.target_patterns if converter else [""]
                for end in ends:
                    self._matrices[first.replace(ends[0], end)].append(matrix)

    def matrices(self, parameter: str) -> Sequence[Matrix]:
        return self._matrices.get(parameter, ())

    def claim(self, shapes: Mapping[str, Sequence[int]], formats: Sequence[Format]) -> Format:
        """The first of `formats` that all these parameters are in. Else it raises the first one's problem."""
        parts = [(matrix, shape) for name, shape in shapes.items() for matrix in self.matrices(name)]
        problems = []
        for format in formats:
            problem = next(filter(None, (matrix.problem(format, shape) for matrix, shape in parts)), None)
            if problem is None:
                return self._take(parts, format)
            problems.append(problem)
        raise ValueError(problems[0])

    def _take(self, parts: Sequence[tuple[Matrix, Sequence[int]]], format: Format) -> Format:
        dtypes: dict[torch.dtype, str] = {}
        for matrix, shape in parts:
            for name, stored in matrix.row(format, shape):
                if name is None:
                    continue
                self._roles[f"{matrix.module}.{name}"] = stored.role
                if name != stored.names[0]:
                    self.other_names[name] = stored.names[0]
                if stored.role == "scale":
                    dtypes.setdefault(matrix.tensors[name].dtype, f"{matrix.module}.{name}")
        if len(dtypes) > 1:  # Stacking them would mix exponents with numbers.
            raise ValueError(f"the checkpoint has {' and '.join(dtypes.values())} in different dtypes")
        return dataclasses.replace(format, scale_dtype=str(*dtypes)) if format.codes == "int4" else format

    def account(self, model: Any, conversions: Sequence[Any], is_quantized: bool) -> None:
        """Once the model has its layers, refuses the tensors that loading would drop though they may matter.

        Those of modules that the model lacks, such as a head for multi-token prediction, do not.
        """
        rename, modules = _Renamer(model, conversions), dict(model.named_modules())
        converted = set(model.kernjit_report.converted)
        ignored = [re.compile(pattern) for pattern in model._keys_to_ignore_on_load_unexpected or ()]
        for key in self._keys:
            name, role = rename(key)[0], self._roles.get(key)
            if name in rename.state or role == "blank":
                continue
            owner = nearest = name.rpartition(".")[0]
            while nearest not in modules:
                nearest = nearest.rpartition(".")[0]
            is_harmless = key.rpartition(".")[2] in HARMLESS or any(each.search(name) for each in ignored)
            matters = nearest in converted or (is_quantized and nearest == owner)
            if matters and (not is_harmless or (role and nearest in converted)):
                raise ValueError(f"the checkpoint has {key}, which {nearest or 'the model'} would not use")
