"""A checkpoint's tensors, before any is loaded. Each is used, known to be harmless, or refused by name."""

import collections
import dataclasses
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.modeling_utils import load_state_dict

from .._checkpoint import BARE, HARMLESS, Format, Stored
from .._four_bits import as_found, fullest, has_whole_groups, rows_in
from ._tensors import described, holds_values, misfit

_MATRIX = re.compile(r"(weight|\w+?_proj)(?=_|$)")
_STACKING = (loading.MergeModulelist, loading.Concatenate, loading.Transpose)
_SLICING = (loading.Chunk, loading.Concatenate)


def stacks_experts(operations: Sequence[Any]) -> bool:
    """And does no more than that, and put gate's rows before up's."""
    stack, *others = operations
    joins = all(type(each) is loading.Concatenate and each.dim == 1 for each in others)
    return isinstance(stack, loading.MergeModulelist) and stack.dim == 0 and joins


def read_tensors(files: Sequence[str]) -> dict[str, Tensor]:
    """The files are mapped, so only the values that are looked at are read."""
    tensors: dict[str, Tensor] = {}
    with torch.device("cpu"):
        for file in map(os.fspath, files):
            tensors.update(load_file(file) if file.endswith(".safetensors") else load_state_dict(file))
    return tensors


class _Renamer:
    """Gives a stored tensor the names that Transformers will."""

    def __init__(self, model: Any, conversions: Sequence[Any]) -> None:
        self.state, self._prefix = model.state_dict(), model.base_model_prefix
        self._renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
        self._by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}

    def __call__(self, key: str) -> tuple[list[str], Any]:
        """Also gives the converter that the tensor goes through, if there is one. It may make several of it."""
        name, pattern = loading.rename_source_key(
            key, self._renamings, self._converters, self._prefix, self.state
        )
        if name not in self.state and key in self.state:
            return [key], None
        converter = self._by_pattern.get(pattern or "")
        ends = converter.target_patterns if converter else [""]
        return [name.replace(ends[0], end) for end in ends], converter


class Matrix(NamedTuple):
    """As it is stored. It may be a part of the model's parameter, as an expert is, or several of them."""

    module: str
    name: str
    tensors: Mapping[str, Tensor]  # All of its module's.
    operations: Sequence[Any]  # Transformers', on its way to the parameter.
    scales_follow: bool  # They go through the same.

    def companions(self) -> list[str]:
        """The names of its scales and the like."""
        bare = BARE if self.name == "weight" else ()
        own = [name for name in self.tensors if name.startswith(f"{self.name}_") or name in bare]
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
            is_expert = stacks_experts(self.operations)  # A second operation joins gate and up.
            shape = shape[-2] // len(self.operations) if is_expert else rows_in(format, codes), shape[-1]
        for stored in format.tensors(self.name, shape):
            name = next((name for name in stored.names if name in self.tensors), None)
            # Its axes have the model's order only once it is loaded.
            if name and is_whole and len(shape) > 2:
                stored = stored._replace(shapes=[tuple(self.tensors[name].shape)])
            yield name, stored

    def by_role(self, format: Format) -> dict[str, Tensor]:
        """Those that it has of the format's tensors."""
        row = format.tensors(self.name, (1, 1))
        return {each.role: self.tensors[name] for each in row for name in each.names if name in self.tensors}

    def survives_loading(self, format: Format, shape: Sequence[int]) -> bool:
        """Transformers does to scales what it does to codes, which is right only where no block is cut."""
        if not self.operations or not self.scales_follow:
            return not self.operations
        if format.is_bare:  # It is transposed, and only experts have conversions for that.
            return self.name == "weight" and stacks_experts(self.operations)
        if len(shape) > 2 and all(isinstance(each, _STACKING) for each in self.operations):
            return True
        if format.codes == "nvfp4":  # One of its scales has no rows.
            return False
        for each in self.operations:
            if isinstance(each, loading.Transpose) or getattr(each, "dim", 0) != len(shape) - 2:
                return False
        if isinstance(format.block, str) and not format.zeros:
            return format.block == "row" and not format.reordered
        together = 8 if isinstance(format.block, str) else format.block[0]  # Eight rows' zeros share a word.
        rows = shape[-2], len(self.by_role(format).get("codes", ()))
        is_uncut = all(count % together == 0 for count in rows) and not format.reordered
        return is_uncut and all(isinstance(each, _SLICING) for each in self.operations)

    def problem(self, format: Format, shape: Sequence[int], known: Collection[str]) -> str | None:
        """Why it is not in this format. `known` has the names of all that such a matrix may have."""
        for name, stored in self.row(format, shape):
            if name is None and stored.role != "blank":
                return f"the checkpoint lacks {self.module}.{stored.names[0]}"
            if name and (wrong := misfit(f"{self.module}.{name}", self.tensors[name], stored)):
                return f"the checkpoint has {wrong}"
            if name and stored.role == "order" and not has_whole_groups(format, self.tensors[name]):
                return f"the checkpoint has {self.module}.{name}, whose groups are not all of one size"
        if unused := [name for name in self.companions() if name not in known]:
            return (
                f"the checkpoint has {self.module}.{unused[0]}, which its {format.name} layer would not use"
            )
        if not self.survives_loading(format, shape):
            return f"the checkpoint has {self.module} in {format.name}, and Transformers rearranges its rows"
        return None


class Inventory:
    def __init__(self, tensors: Mapping[str, Tensor], model: Any, conversions: Sequence[Any]) -> None:
        self._tensors = {key: tensors[key] for key in sorted(tensors, key=loading.dot_natural_key)}
        self._matrices: dict[str, list[Matrix]] = collections.defaultdict(list)  # By the parameter's name.
        self._roles: dict[str, str] = {}  # Of the tensors that formats have claimed.
        self.other_names: dict[str, str] = {}  # Those that the checkpoint has, and the layers' for them.
        modules: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
        for key, tensor in self._tensors.items():
            module, _, name = key.rpartition(".")
            modules[module][name] = tensor
        rename = _Renamer(model, conversions)
        for module, own in modules.items():
            names = [match[0] for match in map(_MATRIX.match, own) if match]
            for name in dict.fromkeys([*names, "weight"] if BARE[0] in own else names):
                key = f"{module}.{name}"
                targets, converter = rename(key)
                follow = converter is None or rename(f"{key}_scale")[1] is converter
                matrix = Matrix(module, name, own, converter.operations if converter else (), follow)
                for target in targets:
                    self._matrices[target].append(matrix)

    def matrices(self, parameter: str) -> Sequence[Matrix]:
        return self._matrices.get(parameter, ())

    def claim(self, shapes: Mapping[str, Sequence[int]], formats: Sequence[Format]) -> Format:
        """The first of `formats` that all these parameters are in. Else it raises the first one's problem."""
        parts = [(matrix, shape) for name, shape in shapes.items() for matrix in self.matrices(name)]
        problems = []
        for declared in formats:
            full = fullest(declared)
            format = as_found(declared, [matrix.by_role(full) for matrix, _ in parts])
            known = [{name for name, _ in matrix.row(full, shape) if name} for matrix, shape in parts]
            found = (m.problem(format, shape, names) for (m, shape), names in zip(parts, known, strict=True))
            if (problem := next(filter(None, found), None)) is None:
                for (matrix, _), names in zip(parts, known, strict=True):
                    self._roles.update({f"{matrix.module}.{name}": "blank" for name in names})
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
                if stored.role == "input_scale" and matrix.name != "weight":
                    self.other_names[name] = f"{matrix.name}_static.{format.static_scale}"
                elif name != stored.names[0]:
                    self.other_names[name] = stored.names[0]
                if stored.role == "scale":
                    dtypes.setdefault(matrix.tensors[name].dtype, f"{matrix.module}.{name}")
        if len(dtypes) > 1:  # Stacking them would mix exponents with numbers.
            raise ValueError(f"the checkpoint has {' and '.join(dtypes.values())} in different dtypes")
        return dataclasses.replace(format, scale_dtype=str(*dtypes)) if format.codes == "int4" else format

    def _is_harmless(self, key: str) -> bool:
        """AutoGPTQ gives every layer a bias, of zeros if it had none."""
        name = key.rpartition(".")[2]
        return name in HARMLESS or (name == "bias" and not self._tensors[key].any())

    def account(self, model: Any, conversions: Sequence[Any], is_quantized: bool) -> None:
        """Once the model has its layers, refuses the tensors that loading would drop though they may matter.

        Those of modules that the model lacks, such as a head for multi-token prediction, do not.
        """
        rename, modules = _Renamer(model, conversions), dict(model.named_modules())
        converted = set(model.kernjit_report.converted)
        ignored = [re.compile(pattern) for pattern in model._keys_to_ignore_on_load_unexpected or ()]
        filled = set()
        for key in self._tensors:
            targets, role = rename(key)[0], self._roles.get(key)
            filled.update(targets)
            if (name := targets[0]) in rename.state or role == "blank":
                continue
            owner = nearest = name.rpartition(".")[0]
            while nearest not in modules:
                nearest = nearest.rpartition(".")[0]
            is_harmless = self._is_harmless(key) or any(each.search(name) for each in ignored)
            matters = nearest in converted or (is_quantized and (nearest == owner or role is not None))
            if matters and (not is_harmless or (role and nearest in converted)):
                raise ValueError(f"the checkpoint has {key}, which {nearest or 'the model'} would not use")
        # Transformers would leave such a parameter as uninitialized memory.
        for path in model.kernjit_report.converted if is_quantized else ():
            for name, _ in modules[path].named_parameters(path):
                if name not in filled:
                    raise ValueError(f"the checkpoint lacks {name}")
