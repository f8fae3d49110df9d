"""A checkpoint's list of unquantized modules, which Transformers may know by other names."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping

from .._formats import names_module


class Unquantized:
    def __init__(self, model: Any, patterns: Sequence[str]) -> None:
        transforms = get_model_conversion_mapping(model)
        renamed = [f"{pattern}." for pattern in patterns if not pattern.startswith("re:")]
        for transform in transforms:
            renamed = [transform.rename_source_key(pattern)[0] for pattern in renamed]
        self._patterns = [*dict.fromkeys([*patterns, *(pattern.removesuffix(".") for pattern in renamed)])]
        self._stored_patterns = patterns
        self._undo = [transform.reverse_transform() for transform in reversed(transforms)]

    def _stored_module(self, key: str) -> str:
        """The checkpoint's name for the owner of a weight. Of stacked experts, it is that of the first."""
        for transform in self._undo:
            key = transform.rename_source_key(key)[0]
        return key.replace("*", "0").rpartition(".")[0]

    def names(self, name: str, module: torch.nn.Module) -> bool:
        if any(names_module(pattern, name) for pattern in self._patterns):
            return True
        # A regular expression cannot be renamed, so the module is.
        weights = [role for role, weight in module.named_parameters(recurse=False) if weight.dim() > 1]
        stored = {self._stored_module(f"{name}.{role}") for role in weights}
        return bool(stored) and all(
            any(names_module(pattern, each) for pattern in self._stored_patterns) for each in stored
        )
