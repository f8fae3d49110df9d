"""Specs in, kernels out. Nothing here needs PyTorch."""

import json
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import _native, _nvrtc

Spec = Mapping[str, Any]
Manifest = Spec | Sequence[Spec] | str | os.PathLike[str]
Progress = Callable[[int, int], object] | None

_runtimes: dict[str, _native.Runtime] = {}
_tuning: str | None = None
_lock = threading.Lock()
# What holds kernels of these runtimes, and so has to let go of them when they are replaced.
dependents: list[dict[Any, Any]] = []


def runtime(target: str) -> _native.Runtime:
    """The process's one runtime for a target. It reads the KERNJIT_* settings when it is made."""
    if target == "cuda":
        target = _native.device_target()
    with _lock:
        if target not in _runtimes:
            if target != "cpu":
                _nvrtc.preload()
            _runtimes[target] = _native.Runtime(target, _tuning)
        return _runtimes[target]


def use_tuning(file: str | os.PathLike[str] | None) -> None:
    """Follows a file from `kernjit tune` in place of KERNJIT_TUNING; None undoes that. Counters restart.

    A Kernel or CUDA graph that already exists keeps its plans.
    """
    global _tuning
    tuning = None if file is None else os.path.abspath(file)
    _native.Runtime("cpu", tuning)  # A bad file fails here, and changes nothing.
    with _lock:
        _tuning = tuning
        for kernels in _runtimes, *dependents:
            kernels.clear()


def _plain(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return value.tolist()
    return str(value)  # A torch.dtype becomes its name, which specs accept.


to_json = json.JSONEncoder(default=_plain).encode


def _manifest_text(manifest: Manifest) -> str:
    if isinstance(manifest, str | os.PathLike):
        return Path(manifest).read_text(encoding="utf-8")
    return to_json(manifest if isinstance(manifest, Mapping) else {"kernels": list(manifest)})


def _checked(report: _native.Report, check: bool) -> _native.Report:
    if check and report.failed:
        raise RuntimeError(
            "\n".join([f"{report.failed} of {report.kernels} kernels failed:", *report.errors])
        )
    return report


def get_kernel(spec: Spec | str, target: str = "cuda") -> _native.Kernel:
    """The kernel for a spec, a dict or JSON text: from memory, else the cache, else the compiler."""
    return runtime(target).get_kernel(spec if isinstance(spec, str) else to_json(spec))


def precompile(
    manifest: Manifest, target: str, *, jobs: int = 0, check: bool = True, progress: Progress = None
) -> _native.Report:
    """Puts every variant of a spec, a list of specs, a manifest or its file into the cache. Needs no GPU.

    A failure stops no other kernel. It is raised at the end, or with `check=False` only reported.
    `progress(done, total)` is called on this thread as kernels become ready.
    """
    return _checked(runtime(target).precompile(_manifest_text(manifest), jobs, progress), check)


def warmup(
    manifest: Manifest, target: str = "cuda", *, jobs: int = 0, check: bool = True, progress: Progress = None
) -> _native.Report:
    """As `precompile`, and makes the variants resident on the current device."""
    return _checked(runtime(target).warmup(_manifest_text(manifest), jobs, progress), check)


def counters(target: str = "cuda") -> _native.Counters:
    """This process's cache hits, misses and compiles so far."""
    return runtime(target).counters()
