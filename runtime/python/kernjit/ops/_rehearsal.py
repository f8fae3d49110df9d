"""Calls that launch nothing, and only tell which specs they would ask for."""

import contextlib
import json
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from .. import _native
from .._runtime import to_json
from ._spec import DTYPES, SpecBuilder, Tensors

Specs = dict[str, dict[str, Any]]  # By their canonical text.
rehearsed: ContextVar[Specs | None] = ContextVar("rehearsed", default=None)


@contextlib.contextmanager
def rehearsal() -> Iterator[Specs]:
    """Within it, new tensors are on the meta device. That is a mode, and `run` only looks here under one."""
    specs: Specs = {}
    token = rehearsed.set(specs)
    try:
        with torch.device("meta"), torch.no_grad():
            yield specs
    finally:
        rehearsed.reset(token)


def rehearse(specs: Specs, builder: SpecBuilder) -> Tensors:
    """Gives the call's tensors, with its outputs on the meta device."""
    text = _native.canonical(to_json(builder.spec))
    specs.setdefault(text, json.loads(text))
    for name, dtype, shape in _native.output_shapes(text, builder.dims):
        builder.tensors[name] = torch.empty(shape, dtype=DTYPES[dtype], device="meta")
    return builder.tensors
