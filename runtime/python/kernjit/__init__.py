"""FP8 kernels, generated just in time for their shapes, strides and recipe."""

import importlib
from typing import TYPE_CHECKING

from ._native import Counters, Kernel, Operand, Report
from ._native import version as __version__
from ._runtime import counters, get_kernel, precompile, use_tuning, warmup

if TYPE_CHECKING:
    from . import compat, nn, ops
    from .ops import (
        Packed4,
        Quantized,
        amax,
        attention,
        dequantize,
        gemm,
        kv_gather,
        kv_write,
        moe,
        pack4,
        quantize,
        rms_norm,
        route,
    )
else:
    # These need PyTorch, which a build machine may lack and the program should not wait for.
    def __getattr__(name):
        if name in ("compat", "nn", "ops", "transformers"):
            return importlib.import_module(f".{name}", __name__)
        if name not in __all__:
            raise AttributeError(f"module 'kernjit' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(".ops", __name__), name)
        return globals()[name]


__all__ = [
    "Counters",
    "Kernel",
    "Operand",
    "Packed4",
    "Quantized",
    "Report",
    "__version__",
    "amax",
    "attention",
    "compat",
    "counters",
    "dequantize",
    "gemm",
    "get_kernel",
    "kv_gather",
    "kv_write",
    "moe",
    "nn",
    "ops",
    "pack4",
    "precompile",
    "quantize",
    "rms_norm",
    "route",
    "use_tuning",
    "warmup",
]
