"""Finds the NVRTC of NVIDIA's Python packages, on which PyTorch's wheels depend."""

import ctypes
import os
import sys
from pathlib import Path

_PLACES = ("nvidia/cu13/lib/libnvrtc.so.13", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12")


def libraries() -> list[Path]:
    """The first on the module path for each major version of CUDA."""
    found = ([path for root in sys.path if (path := Path(root, place)).is_file()] for place in _PLACES)
    return [paths[0].absolute() for paths in found if paths]


def preload() -> None:
    """The C++ library asks for NVRTC by soname, which matches one that is already loaded."""
    if not os.environ.get("KERNJIT_NVRTC"):
        for library in libraries():
            ctypes.CDLL(str(library))
