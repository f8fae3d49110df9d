"""Patterns of modules, which may use the model's names or the checkpoint's."""

import contextlib
import fnmatch
import re
from collections.abc import Sequence
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping

from .._checkpoint import Group

_PLAIN = re.compile(r"[\w.]*")


def names_module(pattern: str, name: str) -> bool:
    """A pattern is whole parts of a dotted name, a glob, or a regular expression for its first parts.

    After "re:" it is a regular expression for any beginning of the name.
    """
    if pattern.startswith("re:"):
        try:
            return re.match(pattern[3:], name) is not None
        except re.error as error:
            raise ValueError(f"{pattern!r} is no regular expression: {error}") from None
    if _PLAIN.fullmatch(pattern):
        return f".{pattern.removesuffix('.')}." in f".{name}."
    with contextlib.suppress(re.error):  # A glob need not be one.
        if re.match(rf"(?:{pattern})(\.|$|(?<=\.))", name):
            return True
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


class Names:
    def __init__(self, model: Any) -> None:
        self._undo = [each.reverse_transform() for each in reversed(get_model_conversion_mapping(model))]

    def _stored(self, name: str, module: torch.nn.Module) -> set[str]:
        """The checkpoint's names for the owners of its matrices. Of stacked experts, those of the first."""
        keys = [
            f"{name}.{role}" for role, weight in module.named_parameters(recurse=False) if weight.dim() > 1
        ]
        for transform in self._undo:
            keys = [transform.rename_source_key(key)[0] for key in keys]
        return {key.replace("*", "0").rpartition(".")[0] for key in keys} or {name}

    def lists(self, patterns: Sequence[str], name: str, module: torch.nn.Module) -> bool:
        def is_listed(each: str) -> bool:
            return any(names_module(pattern, each) for pattern in patterns)

        return bool(patterns) and (is_listed(name) or all(map(is_listed, self._stored(name, module))))

    def claim(self, group: Group, name: str, module: torch.nn.Module, is_experts: bool) -> int:
        """How closely a group targets a module, or 0. As in compressed-tensors, a class counts for least."""
        if group.experts_only and not is_experts:
            return 0
        if self.lists(group.targets, name, module):
            return 2 if self._stored(name, module).isdisjoint(group.targets) else 3
        # Tools take stacked experts apart into linear layers.
        classes = {"Linear", *(kind.__name__ for kind in type(module).__mro__)}
        return int(not group.targets or not classes.isdisjoint(group.targets))
