"""Captures CUDA graphs in the middle of a user's program, where other threads may be at work."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

Step = Callable[[], Tensor]

_lock = threading.RLock()
_generations = 0
# A graph's own pool would stay reserved after it, so all use the first one's. That graph keeps the pool alive.
_first: dict[torch.device, tuple[torch.cuda.CUDAGraph, torch.cuda.Stream]] = {}
_invalidated: list[torch.cuda.CUDAGraph] = []  # PyTorch's allocators still point to these.


@contextlib.contextmanager
def generation() -> Iterator[None]:
    """Counts the loops that are running. A new one waits for a capture to end."""
    global _generations
    with _lock:
        _generations += 1
    try:
        yield
    finally:
        with _lock:
            _generations -= 1


def _begin(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> None:
    """A capture locks the default generator against other threads, and for good if it fails. It gets a copy."""
    generator = torch.cuda.default_generators[device.index]
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        graph.capture_begin(pool, capture_error_mode="thread_local")
    finally:
        generator.graphsafe_set_state(state)


def _end(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        _invalidated.append(graph)
        # Or `empty_cache` would never free memory again. Later versions of PyTorch have done it already.
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device.index, pool)
        raise


def _record(step: Step, device: torch.device) -> Step | None:
    """Not by `torch.cuda.graph`, which would wait for the device and empty the allocator's cache."""
    if device.type != "cuda":
        return None
    graph = torch.cuda.CUDAGraph()
    first, stream = _first.pop(device, (graph, torch.cuda.Stream(device)))  # A failure spoils them.
    pool = torch.cuda.graph_pool_handle() if first is graph else first.pool()
    with torch.cuda.stream(stream):
        _begin(graph, pool, device)
        try:
            result = step()
        finally:
            _end(graph, pool, device)
    _first[device] = first, stream

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def captured(step: Step, device: torch.device) -> Step | None:
    """What stands for `step` from now on, within a `generation`. A capture runs nothing, even if it raises.

    It is None on the CPU, and while another generation is running. So only one graph at a time uses the pool.
    """
    with _lock:
        return _record(step, device) if _generations == 1 else None
