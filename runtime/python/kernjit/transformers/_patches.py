"""Proves that what a fused pass would go around is still the libraries' own code, with no hooks."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.modules import module as modules
from transformers.utils import output_capturing

_PACKAGES = ("transformers.", "torch.nn.", "kernjit.")
_METHODS = ("forward", "_norm")


def is_own(function: Any, file: str | None, name: str) -> bool:
    """By its code, since a wrapper may have taken the original's names. torch.compile also traces this."""
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename == file and code.co_name == name


def has_own(source: Any, *names: str) -> bool:
    """Whether these functions of a Python module are the ones that it defined."""
    return all(is_own(getattr(source, name), source.__file__, name) for name in names)


def _methods(kind: type) -> list[tuple[type, str, str | None]]:
    """Of a class and its bases: each method, with the file that its own code is in."""
    found = []
    for base in kind.__mro__:
        for name in _METHODS:
            owner = next((each for each in base.__mro__ if name in vars(each)), torch.nn.Module)
            if owner is not torch.nn.Module:
                file = (
                    sys.modules[owner.__module__].__file__ if owner.__module__.startswith(_PACKAGES) else None
                )
                found.append((base, name, file))
    return found


def _is_hooked(module: torch.nn.Module, is_called: bool) -> bool:
    """Transformers never removes the hooks that record outputs. They only need the module to be called."""
    if module._forward_pre_hooks or "forward" in module.__dict__ or "_norm" in module.__dict__:
        return True
    hooks = module._forward_hooks.values()
    return not all(
        is_called and is_own(hook, output_capturing.__file__, "output_capturing_hook") for hook in hooks
    )


def _kinds(modules: Sequence[Any]) -> list[tuple[type, str | None]]:
    return [(type(each), None if each is None else each.__dict__.get("made_for")) for each in modules]


class Unchanged:
    """Remembers the classes of some modules, and of the block whose `forward` stands for them."""

    def __init__(self, bypassed: Sequence[Any], *others: type) -> None:
        self._types = [type(module) for module in bypassed]
        self._kinds = _kinds(bypassed)
        kinds = dict.fromkeys([*self._types, *others])
        self._methods = list(dict.fromkeys(method for kind in kinds for method in _methods(kind)))

    def holds(self, bypassed: Sequence[Any], called: Any = None) -> bool:
        """`called` is the one among them that the fused pass still calls."""
        if modules._global_forward_hooks or modules._global_forward_pre_hooks:
            return False
        if _kinds(bypassed) != self._kinds:
            return False
        if any(_is_hooked(module, module is called) for module in bypassed):
            return False
        if any(kind.__call__ is not torch.nn.Module.__call__ for kind in self._types):
            return False
        return all(is_own(getattr(kind, name), file, name) for kind, name, file in self._methods)
