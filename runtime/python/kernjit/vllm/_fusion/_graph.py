"""Reading and editing a graph of Dynamo's, whose nodes are Python's calls and may write their arguments."""

import json
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ...ops._custom_op import FUNCTIONS
from ...ops._rehearsal import rehearsal

_RESHAPES = ("view", "reshape", "contiguous", "flatten", "unflatten", "squeeze", "unsqueeze")
_ASSIGNMENTS = (operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv)


def value(node: Node) -> Any:
    """A fake one, with symbols for the sizes that vary."""
    return node.meta.get("example_value")


def calls(node: object, *targets: Any) -> bool:
    """A method is given by its name, and an op without its overload."""
    if not isinstance(node, Node) or not node.op.startswith("call_"):
        return False
    return getattr(node.target, "overloadpacket", node.target) in targets


def schema_of(target: Any) -> Any:
    return getattr(getattr(target, "default", target), "_schema", None)


def arguments(node: Node) -> dict[str, Any]:
    """Those of an op's call, by name."""
    defaults = {each.name: each.default_value for each in schema_of(node.target).arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def amended(options: str, **keys: Any) -> str:
    return json.dumps(json.loads(options) | keys)


def same_sizes(first: Any, second: Any) -> bool:
    return statically_known_true(sym_eq(first, second))


def _is_reshape(node: object) -> bool:
    """Slices of everything and new axes count too: they keep the elements and their order."""
    if not (isinstance(node, Node) and calls(node, *_RESHAPES, operator.getitem)):
        return False
    before, after = value(node.all_input_nodes[0]), value(node)
    if calls(node, operator.getitem):
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        if not all(each is None or each is ... or isinstance(each, slice | int) for each in index):
            return False
    return (
        isinstance(before, Tensor)
        and before.dtype == after.dtype
        and same_sizes(before.numel(), after.numel())
    )


def source(node: Any) -> Any:
    """What `node` is a reshape of, or else itself."""
    while _is_reshape(node):
        node = node.args[0]
    return node


def readers(node: Node) -> list[Node]:
    """The users of a node and of its reshapes."""
    return [each for user in node.users for each in (readers(user) if _is_reshape(user) else [user])]


def item(node: Node, index: int) -> Node | None:
    found = [user for user in node.users if calls(user, operator.getitem) and user.args[1] == index]
    return found[0] if len(found) == 1 else None


def _writes(node: Node) -> bool:
    if (schema := schema_of(node.target)) is not None:
        return bool(schema.is_mutable)
    name = getattr(node.target, "__name__", node.target)
    return (
        calls(node, *_ASSIGNMENTS) or str(name).endswith("_") or bool({"out", "inplace"} & node.kwargs.keys())
    )


def nothing_writes(first: Node, last: Node, besides: Collection[Node] = ()) -> bool:
    """Between two nodes. A read may then move from the one to the other."""
    while first is not last and (first in besides or not _writes(first)):
        first = first.next
    return first is last


def private_part(results: Iterable[Node], inputs: Collection[Node], users: Collection[Node]) -> list[Node]:
    """The tensors on the way from `inputs` to `results`, in order. There are none if another than `users` reads one."""
    found: set[Node] = set()
    pending = list(results)
    while pending:
        node = pending.pop()
        if (
            node not in found
            and node not in inputs
            and not isinstance(value(node), torch.SymInt | torch.Size)
        ):
            found.add(node)
            pending += node.all_input_nodes
    is_private = all(user in found or user in users for node in found for user in node.users)
    return sorted(found) if is_private else []


def erase(nodes: list[Node]) -> None:
    for node in reversed(nodes):
        node.graph.erase_node(node)


def insert(before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """The target is a method's name, or one of PyTorch's functions or ops: vLLM can save no others."""
    graph, is_method = before.graph, isinstance(target, str)
    with graph.inserting_before(before):
        node = graph.create_node("call_method" if is_method else "call_function", target, args, kwargs)
    fakes, keywords = map_arg((args, kwargs), value)
    with next(value(each).fake_mode for each in graph.nodes if isinstance(value(each), Tensor)):
        node.meta["example_value"] = (getattr(Tensor, target) if is_method else target)(*fakes, **keywords)
    return node


def _stand_in(node: Node) -> Tensor:
    fake = value(node)
    shape = [2 if isinstance(size, torch.SymInt) else size for size in fake.shape]
    return torch.empty(shape, dtype=fake.dtype)


def accepts(function: Callable[[Any], object], tensors: Any) -> bool:
    """Whether there is a kernel for what `function` asks, given stand-ins for the nodes in `tensors`."""
    try:
        with rehearsal():
            function(map_arg(tensors, _stand_in))
    except ValueError:
        return False
    return True


def in_order(op: Any, named: dict[str, Any]) -> list[Any]:
    return [named.get(each.name) for each in op._schema.arguments]


def has_kernel(op: Any, named: dict[str, Any]) -> bool:
    """For one of kernjit's custom ops."""
    return accepts(lambda tensors: FUNCTIONS[op](*tensors), in_order(op, named))
