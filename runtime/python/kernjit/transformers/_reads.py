"""The layers whose weight a model uses without calling them. It would take their codes for values."""

import ast
import fnmatch
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

_SETUP = re.compile(r"(^|_)(init|tie|resize|reset)(_|$)")


def _path(node: ast.expr) -> list[str]:
    """From `self`, with a wildcard for what the source does not tell."""
    if isinstance(node, ast.Attribute | ast.Subscript):
        return [*_path(node.value), node.attr if isinstance(node, ast.Attribute) else "*"]
    return [] if isinstance(node, ast.Name) and node.id == "self" else ["*"]


def _needs_training(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(map(_needs_training, test.values))
    return _path(test) == ["training"]


def _reads_in(node: ast.AST, in_training: bool = False) -> Iterator[tuple[str, bool]]:
    """A weight's dtype counts too, since models cast their inputs to it."""
    if isinstance(node, ast.Attribute):
        if node.attr in ("device", "shape"):
            return
        if node.attr == "weight" and (path := ".".join(_path(node.value))) != "*":
            yield path, in_training
    guarded = node.body if isinstance(node, ast.If) and _needs_training(node.test) else ()
    for child in ast.iter_child_nodes(node):
        yield from _reads_in(child, in_training or child in guarded)


@functools.cache
def _reads_by(kind: type) -> set[tuple[str, bool]]:
    """Patterns of modules' paths, each with whether it is read only in training."""
    reads: set[tuple[str, bool]] = set()
    for base in set(kind.__mro__) - set(PreTrainedModel.__mro__):
        for name, member in vars(base).items() if issubclass(base, torch.nn.Module) else ():
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function) and not _SETUP.search(name):
                reads.update(_reads_of(inspect.unwrap(function)))
    return reads


def _reads_of(function: Any) -> Iterator[tuple[str, bool]]:
    try:
        source = textwrap.dedent(inspect.getsource(function))
    except OSError:  # It was typed in or generated.
        return iter(())
    # A string of several lines may have kept it from being dedented.
    return _reads_in(ast.parse(f"if True:\n{source}" if source[0].isspace() else source))


def readers(model: Any, name: str) -> list[tuple[torch.nn.Module, bool]]:
    """The modules that read this one's weight, each with whether it does so only in training."""
    found, parts = [], name.split(".")
    for depth in range(len(parts)):
        parent, path = model.get_submodule(".".join(parts[:depth])), ".".join(parts[depth:])
        found += [
            (parent, only) for each, only in _reads_by(parent.__class__) if fnmatch.fnmatchcase(path, each)
        ]
    return found


def keep_to_inference_path(module: torch.nn.Module, _: object) -> None:
    """A hook for Mamba's mixers, which in training hand their layers' weights to one fused kernel."""
    module.training = False
