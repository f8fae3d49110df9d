"""Lets an op write views of a tensor under torch.compile, in place and at the right address.

Given such views, PyTorch 2.11 loses an offset that is symbolic, counts that of a graph's input twice, and
copies the whole tensor if the view has another dtype. So the compiler is shown an op that writes the views'
roots, and that op makes the views again when it runs.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._subclasses.functional_tensor import FunctionalTensor, mb_unwrap_functional_tensor

from ._options import dtype_named

_library = torch.library.Library("kernjit", "FRAGMENT")


def _storage(node: object) -> torch.UntypedStorage | None:
    value = node.meta.get("example_value") if isinstance(node, torch.fx.Node) else None
    if isinstance(value, (tuple, list)) and value:  # As from unbind or split.
        value = value[0]
    return value.untyped_storage() if isinstance(value, Tensor) and value.layout == torch.strided else None


def _root(view: Any) -> Any:
    """The graph's first tensor in the line of views that leads to this one. `_base` stops at a new dtype."""
    root = node = view
    while node.args and _storage(node.args[0]) is _storage(view):
        node = node.args[0]
        if isinstance(node.meta["example_value"], Tensor):
            root = node
    return root


def _replace_views_by_roots(context: ComptimeContext) -> None:
    """In the last argument of the call that has just been traced."""
    call = next(node for node in reversed(context.graph().nodes) if str(node.target).endswith("_on_views"))
    call.update_arg(len(call.args) - 1, [_root(view) for view in call.args[-1]])


def _shares_memory_unseen(root: Tensor, others: Sequence[Tensor]) -> bool:
    """Whether these are separate inputs of the graph that lie in one allocation."""
    if not (isinstance(root, FunctionalTensor) and root.is_base_tensor()):
        return False
    storage = mb_unwrap_functional_tensor(root).untyped_storage()
    return any(mb_unwrap_functional_tensor(other).untyped_storage() is storage for other in others)


@torch.library.custom_op("kernjit::fence", mutates_args=["tensor"])
def _fence(tensor: Tensor, after: Sequence[Tensor]) -> None:
    """Does nothing, but counts as a write that follows those of `after`."""


class ViewWriter:
    """For an op whose arguments are tensors, but for the options. `written` lists the places of some."""

    def __init__(
        self,
        name: str,
        schema: str,
        options: int,
        written: list[int],
        function: Callable[..., Any],
        fake: Callable[..., Any],
    ) -> None:
        self._options, self._written, self._function = options, written, function
        self._plain = getattr(torch.ops.kernjit, name)
        arguments, results = schema.replace("=None", "").split(") -> ")
        self._on_roots = torch.library.custom_op(
            f"kernjit::{name}_on_roots",
            self._run,
            mutates_args=["roots"],
            schema="(str options, Tensor?[] read, Tensor(a!)[] roots, Tensor[] fenced, str views, "
            f"SymInt[] geometry) -> {results}",
        )
        self._on_roots.register_fake(lambda text, read, *_: fake(*read[:options], text, *read[options + 1 :]))
        _library.define(f"{name}_on_views{arguments}, Tensor(z!)[] roots) -> {results}")
        _library.impl(f"{name}_on_views", self._decompose, "CompositeImplicitAutograd")
        self._on_views = getattr(torch.ops.kernjit, f"{name}_on_views")

    def trace(self, *arguments: Any) -> Any:
        result = self._on_views(*arguments, [arguments[i] for i in self._written if arguments[i] is not None])
        comptime(_replace_views_by_roots)
        return result

    def _decompose(self, *arguments_and_roots: Any) -> Any:
        *arguments, roots = arguments_and_roots
        places = [i for i in self._written if arguments[i] is not None]
        # Of two inputs in one allocation Inductor would copy the second, if one op declared writes to both.
        # So that one is passed as if it were read, between two fences.
        declared: list[Tensor] = []
        fenced: list[Tensor] = []
        for root in {id(root): root for root in roots}.values():
            (fenced if _shares_memory_unseen(root, declared) else declared).append(root)
        if not fenced and all(arguments[i] is root for i, root in zip(places, roots, strict=True)):
            return self._plain(*arguments)

        order, views, geometry = [id(root) for root in declared + fenced], [], []
        for i, root in zip(places, roots, strict=True):
            view, arguments[i] = arguments[i], None
            views.append((i, order.index(id(root)), str(view.dtype), view.dim()))
            # Negated, because Inductor takes a bare symbolic storage_offset() for 0.
            back = root.storage_offset() * root.itemsize - view.storage_offset() * view.itemsize
            geometry += [back, *view.shape, *view.stride()]
        options, arguments[self._options] = arguments[self._options], None
        for root in fenced:
            _fence(root, [])
        result = self._on_roots(options, arguments, declared, fenced, json.dumps(views), geometry)
        for root in fenced:
            _fence(root, declared)
        return result

    def _run(
        self,
        options: str,
        read: list[Any],
        roots: list[Tensor],
        fenced: list[Tensor],
        views: str,
        geometry: list[int],
    ) -> Any:
        arguments, roots = list(read), [*roots, *fenced]
        arguments[self._options] = options
        for i, index, dtype, rank in json.loads(views):
            root, (back, *axes), geometry = roots[index], geometry[: 1 + 2 * rank], geometry[1 + 2 * rank :]
            view = root.new_empty(0, dtype=dtype_named(dtype))
            offset = (root.storage_offset() * root.itemsize - back) // view.itemsize
            arguments[i] = view.set_(root.untyped_storage(), offset, axes[:rank], axes[rank:])
        return self._function(*arguments)
