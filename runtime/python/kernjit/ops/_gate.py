"""Tensors whose value is not their memory. The extension refuses them all; some can be resolved first."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_compiling

from .. import _native
from .._dlpack import wrapper_refusal


def is_traced() -> bool:
    """Whether torch.compile or a dispatch mode is watching. Tensors may then be fake."""
    return is_compiling() or _len_torch_dispatch_stack() > 0


def resolved(tensor: Any) -> Any:
    """The same value in plain memory, where that takes no decision of the caller's. Else `tensor` itself."""
    if hasattr(tensor, "trigger_wait"):  # The result of a collective that may still be running.
        tensor = tensor.trigger_wait()
    # PyTorch cannot negate FP8.
    if isinstance(tensor, Tensor) and (tensor._is_zerotensor() or (tensor.is_neg() and tensor.itemsize > 1)):
        return tensor.clone()
    return tensor


def refuse_distributed(tensors: Iterable[tuple[str, Any]]) -> None:
    """While tracing. PyTorch resolves the other kinds before it calls a custom op."""
    for name, tensor in tensors:
        if isinstance(tensor, Tensor) and hasattr(tensor, "placements"):
            raise ValueError(wrapper_refusal(name, tensor))


def admit(**tensors: Tensor | None) -> None:
    """For a caller that reshapes or renames its tensors: refuses now, by these names, what a launch would."""
    if is_traced():
        refuse_distributed(tensors.items())
        return
    try:
        _native.signature(tensors)
    except _native.NotInMemory:
        _native.signature({name: resolved(tensor) for name, tensor in tensors.items()})
