"""Proves that what a fused pass would go around is still the libraries' own code, with no hooks."""

import itertools
import operator
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch.nn.modules import module as modules
from torch.utils import _contextlib
from transformers.utils import output_capturing

from .._own_code import is_own

_PACKAGES = ("transformers.", "torch.nn.", "kernjit.")
_METHODS = ("forward", "_norm")
_TABLES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_STOCK_FILES = (
    *(os.path.dirname(file) + os.sep for file in (transformers.__file__, torch.nn.__file__, __file__)),
    _contextlib.__file__,  # torch.no_grad
)


def has_own(source: Any, *names: str) -> bool:
    """Whether these functions of a Python module are the ones that it defined."""
    for name in names:
        if not is_own(getattr(source, name), source.__file__, name):
            return False
    return True


def is_stock(function: Any) -> bool:
    """For one that the libraries decorate: whether every layer of it is their code."""
    code = getattr(function, "__code__", None)
    if code is None or not code.co_filename.startswith(_STOCK_FILES):
        return False
    return not hasattr(function, "__wrapped__") or is_stock(function.__wrapped__)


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
    members = module.__dict__
    if members["_forward_pre_hooks"] or "forward" in members or "_norm" in members:
        return True
    if not (hooks := members["_forward_hooks"]):
        return False
    file = output_capturing.__file__
    return not (is_called and all(is_own(hook, file, "output_capturing_hook") for hook in hooks.values()))


def _is_stock_class(kind: type) -> bool:
    names = ("__call__", *_METHODS)
    return all(is_stock(vars(base)[name]) for base in kind.__mro__ for name in names if name in vars(base))


def _is_plain(module: torch.nn.Module) -> bool:
    if _is_hooked(module, True) or module._compiled_call_impl is not None:
        return False
    return all(each is None or type(each) is torch.nn.Parameter for each in module._parameters.values())


def runs_as_written(module: torch.nn.Module) -> bool:
    """Whether calling it runs none of the user's code, its children aside."""
    return _is_plain(module) and _is_stock_class(type(module))


def first_changed(children: Mapping[str, Any]) -> str | None:
    """The name of a module, among these and their descendants, that does not run as it was written."""
    kinds: dict[type, bool] = {}
    for path, child in children.items():
        for name, module in child.named_modules(prefix=path) if child is not None else ():
            if (kind := type(module)) not in kinds:
                kinds[kind] = _is_stock_class(kind)
            if not (kinds[kind] and _is_plain(module)):
                return str(name)
    return None


class Snapshot:
    """Notices any assignment in a model's modules, their classes and their config, and any weight that moves.

    It keeps the old values alive, so a graph that was captured from them reads no freed memory.
    """

    def __init__(self, model: Any) -> None:
        parts = list(model.modules())
        kinds = {base for kind in set(map(type, parts)) for base in kind.__mro__}
        holders = *parts, *kinds, model.config, sys.modules[type(model).__module__]
        tables: list[Any] = [
            *map(vars, holders),
            modules._global_forward_hooks,
            modules._global_forward_pre_hooks,
        ]
        tables += [vars(part)[name] for part in parts for name in _TABLES]
        self._views = [table.values() for table in tables]
        self._values = list(itertools.chain.from_iterable(self._views))
        self._tensors = [value for value in self._values if type(value) in (torch.Tensor, torch.nn.Parameter)]
        self._memory = [tensor.data for tensor in self._tensors]
        self._addresses = list(map(torch.Tensor.data_ptr, self._memory))

    def holds(self) -> bool:
        values = list(itertools.chain.from_iterable(self._views))
        if len(values) != len(self._values) or not all(map(operator.is_, values, self._values)):
            return False
        return list(map(torch.Tensor.data_ptr, self._tensors)) == self._addresses


def _owners(modules: Sequence[Any]) -> list[str | None]:
    """A layer of the same class that was swapped in may have another format."""
    return [None if each is None else each.__dict__.get("made_for") for each in modules]


class Unchanged:
    """Remembers the classes of some modules, and of the block whose `forward` stands for them."""

    def __init__(self, bypassed: Sequence[Any], *others: type) -> None:
        self._types = [type(module) for module in bypassed]
        self._kinds = list(dict.fromkeys(self._types))
        methods = (method for kind in (*self._kinds, *others) for method in _methods(kind))
        self._methods = list(dict.fromkeys(methods))
        self._owners = _owners(bypassed)

    def holds(self, bypassed: Sequence[Any], called: Any = None) -> bool:
        """`called` is the one among them that the fused pass still calls. Generators would double its time."""
        if modules._global_forward_hooks or modules._global_forward_pre_hooks:
            return False
        if list(map(type, bypassed)) != self._types or _owners(bypassed) != self._owners:
            return False
        for module in bypassed:
            if _is_hooked(module, module is called):
                return False
        for kind in self._kinds:
            if kind.__call__ is not torch.nn.Module.__call__:
                return False
        for kind, name, file in self._methods:
            if not is_own(getattr(kind, name), file, name):
                return False
        return True
