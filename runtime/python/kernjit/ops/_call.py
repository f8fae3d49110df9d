"""The path that every function takes: find the kernel for these tensors, allocate its outputs, launch."""

import json
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._runtime import dependents, runtime, to_json
from . import _constant_weights
from ._gate import resolved
from ._rehearsal import rehearse, rehearsed
from ._spec import DTYPES, Conversion, SpecBuilder, Tensors

Describe = Callable[[Tensors, dict[str, Any]], SpecBuilder]


class Call(NamedTuple):
    kernel: _native.Kernel
    launch: Callable[[_native.Kernel, Tensors, object], None]
    device: torch.device
    conversions: list[Conversion]
    allocations: list[tuple[str, tuple[int, ...], tuple[int, ...], torch.dtype, bool]]
    workspace_bytes: int
    written: list[str]


# Keyed by exact shapes and strides, so an entry cannot go stale. Losing one costs a parse and no compile.
_calls: dict[tuple[Describe, str, bytes], Call] = {}
MOST_CALLS = 1 << 15
dependents.append(_calls)

# Is told of each launch, with its tensors.
watcher: ContextVar[Callable[[Call, Tensors], None] | None] = ContextVar("watcher", default=None)
# Are told of a canonical spec and its device, before the first launch in each shape.
spec_watchers: list[Callable[[str, torch.device], None]] = []

modes_are_on = torch._C._is_torch_function_mode_enabled


def _prepare(describe: Describe, options: str, tensors: Tensors) -> Call:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor | None):
            raise ValueError(f"{name} is a {type(tensor).__name__}: expected a torch.Tensor")  # noqa: TRY004
    device = next(tensor.device for tensor in tensors.values() if tensor is not None)
    builder = describe(tensors.copy(), json.loads(options))
    index = device.index if device.type == "cuda" else -1
    target = _native.device_target(index) if index >= 0 else "cpu"
    spec = to_json(builder.spec)
    for watch in spec_watchers:
        watch(_native.canonical(spec), device)
    kernel = runtime(target).get_kernel(spec, index)
    operands = kernel.operands(**builder.dims)
    allocations = [
        (
            new.name,
            tuple(new.shape),
            tuple(new.strides),
            DTYPES[new.dtype],
            new.name in builder.partly_written,
        )
        for new in operands
        if new.access == "write" and tensors.get(new.name) is None
    ]
    written = [old.name for old in operands if old.access != "read" and tensors.get(old.name) is not None]
    launch = _constant_weights.launch if builder.spec.get("constant_weights") else _native.launch_checked
    workspace_bytes = kernel.workspace_bytes_for(**builder.dims)
    return Call(kernel, launch, device, builder.conversions, allocations, workspace_bytes, written)


def _find(describe: Describe, options: str, tensors: Tensors) -> Call:
    key = (describe, options, _native.signature(tensors))
    call = _calls.get(key)
    if call is None:
        if len(_calls) >= MOST_CALLS:
            _calls.clear()
        call = _calls[key] = _prepare(describe, options, tensors)
    return call


def _run_resolved(describe: Describe, options: str, tensors: Tensors) -> Tensors:
    plain = {name: resolved(tensor) for name, tensor in tensors.items()}
    for name in _find(describe, options, plain).written:
        if not hasattr(tensors[name], "trigger_wait"):
            _native.signature({name: tensors[name]})  # Writing to a copy would not do.
    return run(describe, options, plain)


def run(describe: Describe, options: str, tensors: Tensors) -> Tensors:
    """Launches the kernel, and returns the tensors that it took, with the outputs that were not passed."""
    if modes_are_on():  # Such as that of torch.set_default_device. It would slow every step below.
        with torch._C.DisableTorchFunction():
            if (specs := rehearsed.get()) is not None:
                return rehearse(specs, describe(tensors, json.loads(options)))
            return run(describe, options, tensors)
    try:
        call = _find(describe, options, tensors)
    except _native.NotInMemory:
        return _run_resolved(describe, options, tensors)
    for name, convert in call.conversions:
        tensors[name] = convert(tensors[name], tensors)
    launch_call(call, tensors)
    if (watch := watcher.get()) is not None:
        watch(call, tensors)
    return tensors


def launch_call(call: Call, tensors: Tensors) -> None:
    """Adds the new outputs to `tensors`."""
    kernel, launch, device, _, allocations, workspace_bytes, _ = call
    for name, shape, strides, dtype, cleared in allocations:
        tensors[name] = new = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        if cleared:
            new.zero_()
    workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=device) if workspace_bytes else None
    launch(kernel, tensors, workspace)


def mark_written(*tensors: Tensor | None) -> None:
    """Lets autograd notice that a tensor it saved has changed."""
    for tensor in tensors:
        if tensor is not None:
            torch.autograd.graph.increment_version(tensor)
