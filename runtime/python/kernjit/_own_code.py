"""Tells a library's own function from a user's replacement."""

from typing import Any


def is_own(function: Any, file: str | None, name: str) -> bool:
    """By its code, since a wrapper may have taken the original's names. torch.compile also traces this."""
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename == file and code.co_name == name
