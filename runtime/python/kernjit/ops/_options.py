"""A call's options as text, which can be both a key and an argument of a custom op."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch

from .._runtime import to_json

_Function = TypeVar("_Function", bound=Callable[..., Any])


def constant(function: _Function) -> _Function:
    """For a pure function of options: torch.compile calls it while tracing, and keeps the result."""
    return cast(_Function, torch.compiler.assume_constant_result(function))


class Fields(dict[str, Any]):
    """A recipe or a norm that never changes. Its options are then found in a cache, and not encoded again."""

    __hash__ = object.__hash__  # type: ignore[assignment]


@functools.lru_cache(maxsize=1024, typed=True)
def _encode_hashable(names: str, *values: Any) -> str:
    return to_json(dict(zip(names.split(), values, strict=True)))


def _specialized(value: Any) -> Any:
    """torch.compile may make any number symbolic, and a kernel needs an option's value."""
    if isinstance(value, Mapping):
        return {key: _specialized(member) for key, member in value.items()}
    if isinstance(value, (tuple, list)):
        return [_specialized(item) for item in value]
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    if hasattr(value, "tolist"):  # It traces a NumPy number as a tensor.
        return _specialized(value.tolist())
    return value


@constant
def _encode_any(names: str, values: Sequence[Any]) -> str:
    return _encode_hashable.__wrapped__(names, *values)


def encode_values(names: str, *values: Any) -> str:
    """`encode` for a hot path, where keywords would cost microseconds. Spaces separate the names."""
    if torch.compiler.is_compiling():
        return _encode_any(names, _specialized(values))
    try:
        return _encode_hashable(names, *values)
    except TypeError:
        return _encode_any(names, values)


def encode(**options: Any) -> str:
    return encode_values(" ".join(options), *options.values())


@functools.lru_cache(maxsize=1024)
def decoded(options: str) -> Mapping[str, Any]:
    """Undoes `encode`. Callers share the result."""
    return cast(Mapping[str, Any], json.loads(options))


def dtype_named(name: str) -> torch.dtype:
    """Undoes `encode`."""
    return cast(torch.dtype, getattr(torch, name.removeprefix("torch.")))
