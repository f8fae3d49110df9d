"""The path that every function takes: find the kernel for these tensors, allocate its outputs, launch."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from .. import _native
from .._runtime import dependents, runtime, to_json
from ._spec import SpecBuilder

Tensors = dict[str, Any]  # A Tensor or None for each operand; an op always lists them in one order.
Describe = Callable[[Tensors, dict[str, Any]], SpecBuilder]
_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])

DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "i32": torch.int32,
    "i64": torch.int64,
}


class _Call(NamedTuple):
    kernel: _native.Kernel
    device: torch.device
    allocations: list[tuple[str, tuple[int, ...], tuple[int, ...], torch.dtype]]


# Keyed by exact shapes and strides, so an entry cannot go stale. Losing one costs a parse and no compile.
_calls: dict[tuple[Describe, str, bytes], _Call] = {}
_MOST_CALLS = 1 << 15
dependents.append(_calls)


def _prepare(describe: Describe, options: str, tensors: Tensors) -> _Call:
    device = next(tensor.device for tensor in tensors.values() if tensor is not None)
    builder = describe(tensors, json.loads(options))
    index = device.index if device.type == "cuda" else -1
    target = _native.device_target(index) if index >= 0 else "cpu"
    kernel = runtime(target).get_kernel(to_json(builder.spec), index)
    allocations = [
        (operand.name, tuple(operand.shape), tuple(operand.strides), DTYPES[operand.dtype])
        for operand in kernel.operands(**builder.dims)
        if operand.access == "write" and tensors.get(operand.name) is None
    ]
    if kernel.workspace_bytes:
        allocations.append(("workspace", (kernel.workspace_bytes,), (1,), torch.uint8))
    return _Call(kernel, device, allocations)


def run(describe: Describe, options: str, tensors: Tensors) -> Tensors:
    """Launches the kernel, and returns `tensors` with the outputs that were not passed."""
    key = (describe, options, _native.signature(tensors))
    call = _calls.get(key)
    if call is None:
        if len(_calls) >= _MOST_CALLS:
            _calls.clear()
        call = _calls[key] = _prepare(describe, options, tensors)
    for name, shape, strides, dtype in call.allocations:
        tensors[name] = torch.empty_strided(shape, strides, dtype=dtype, device=call.device)
    call.kernel(**tensors)
    return tensors


def mark_written(*tensors: Tensor | None) -> None:
    """Lets autograd notice that a tensor it saved has changed."""
    for tensor in tensors:
        if tensor is not None:
            torch.autograd.graph.increment_version(tensor)


def dispatch(function: Callable[..., _Result], op: Callable[..., Any], *arguments: Any) -> _Result:
    """Calls a function, or its custom op if PyTorch is watching. The op costs more than the launch."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        with torch.no_grad():
            return cast(_Result, op(*arguments))
    return function(*arguments)


def constant(function: _Function) -> _Function:
    """For a pure function of options: torch.compile calls it while tracing, and keeps the result."""
    return cast(_Function, torch.compiler.assume_constant_result(function))


@functools.lru_cache(maxsize=1024, typed=True)
def _encode_hashable(**options: Any) -> str:
    return to_json(options)


def _specialized(value: Any) -> Any:
    """torch.compile may make any number symbolic, and a kernel needs an option's value."""
    if isinstance(value, Mapping):
        return {key: _specialized(member) for key, member in value.items()}
    if isinstance(value, (tuple, list)):
        return [_specialized(item) for item in value]
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value


@constant
def _encode_constant(options: dict[str, Any]) -> str:
    return to_json(options)


def encode(**options: Any) -> str:
    """A call's options as text, which can be both a key and an argument of a custom op."""
    if torch.compiler.is_compiling():
        return _encode_constant(_specialized(options))
    try:
        return _encode_hashable(**options)
    except TypeError:
        return to_json(options)


def dtype_named(name: str) -> torch.dtype:
    """Undoes `encode`."""
    return cast(torch.dtype, getattr(torch, name.removeprefix("torch.")))
