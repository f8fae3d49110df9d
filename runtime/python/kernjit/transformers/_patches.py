"""Tells whether a user has changed what a fused pass would go around."""

import os
from typing import Any

import torch
import transformers

_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, transformers.__file__, __file__))


def is_patched(function: Any) -> bool:
    """By where its code is, since a wrapper may have taken the names of the original."""
    return not (hasattr(function, "__code__") and function.__code__.co_filename.startswith(_FOLDERS))


def is_hooked(module: torch.nn.Module) -> bool:
    has_hooks = bool(module._forward_hooks or module._forward_pre_hooks)
    return has_hooks or "forward" in module.__dict__ or is_patched(type(module).forward)
