"""Finds the rotation of a query and a key, as vLLM's models or as Transformers' write it."""

import functools
import operator
from typing import Any, NamedTuple

import torch
import vllm.ir.ops  # noqa: F401  # It defines the rotation's op.
from torch.fx import Node

from ._graph import arguments, calls, insert, item, source, value


class Rope(NamedTuple):
    """`tables` are vLLM's cos_sin and positions, or each token's own cosines and sines."""

    q: Node
    k: Node
    style: str
    tables: tuple[Node, Node]
    by_token: bool = False


def _of_vllm(q: Any, k: Any, head_size: int) -> Rope | None:
    if not (calls(q, operator.getitem) and calls(op := q.args[0], torch.ops.vllm_ir.rotary_embedding)):
        return None
    given = arguments(op)
    if (item(op, 0), item(op, 1), given["head_size"], value(given["positions"]).dim()) != (
        q,
        k,
        head_size,
        1,
    ):
        return None
    tables = given["cos_sin_cache"], given["positions"]
    return Rope(given["query"], given["key"], "neox" if given["is_neox"] else "gptj", tables)


def _operands(node: Any, target: Any, *constants: Any) -> Any:
    """The first arguments of a call whose last ones are `constants`. A mismatch fails when it is unpacked."""
    given = [*node.args, *node.kwargs.values()] if calls(node, target) else []
    count = len(given) - len(constants)
    return given[:count] if count > 0 and given[count:] == list(constants) else []


def _angles(node: Any, function: str) -> Node:
    """The table's halves must be equal, which they are if it is a function of the angles twice over."""
    (table,) = _operands(node, "unsqueeze", 1)
    inner = table
    while calls(inner, "to") or (calls(inner, operator.mul) and isinstance(inner.args[1], float)):
        inner = inner.args[0]
    (angles,) = _operands(inner, function)
    ((first, second),) = _operands(angles, torch.cat, -1)
    if first is not second:
        raise ValueError
    return table  # type: ignore[no-any-return]


def _rotated_half(node: Any, half: int) -> tuple[Node, Node, Node]:
    """x, cos and sin, from x * cos + cat((-x[..., half:], x[..., :half])) * sin with the heads before the tokens."""
    (total,) = _operands(node, "transpose", 1, 2)
    straight, crossed = _operands(total, operator.add)
    (x, cos), (swapped, sin) = _operands(straight, operator.mul), _operands(crossed, operator.mul)
    ((negated, low),) = _operands(swapped, torch.cat, -1)
    (high,) = _operands(negated, operator.neg)
    halves = [
        _operands(each, operator.getitem, (..., cut))
        for each, cut in ((low, slice(half)), (high, slice(half, None)))
    ]
    if halves != [[x], [x]] or value(x).shape[-1] != 2 * half or value(x).shape[0] != 1:
        raise ValueError
    (by_token,) = _operands(x, "transpose", 1, 2)
    return by_token, cos, sin


def _of_transformers(q: Any, k: Any, head_size: int) -> Rope | None:
    try:
        (q, *tables), (k, *same) = _rotated_half(q, head_size // 2), _rotated_half(k, head_size // 2)
        cos, sin = map(_angles, tables, ("cos", "sin"))
    except ValueError:
        return None
    return Rope(q, k, "neox", (cos, sin), by_token=True) if tables == same else None


def rope_of(query: Node, key: Node, head_size: int) -> Rope | None:
    q, k = source(query), source(key)
    return _of_vllm(q, k, head_size) or _of_transformers(q, k, head_size)


@functools.lru_cache(maxsize=4)
def _joined(cos: Node, sin: Node) -> tuple[Node, Node]:
    """Once, for all layers."""
    here, half = max(cos, sin).next, value(cos).shape[-1] // 2
    halves = [insert(here, "narrow", each, -1, 0, half) for each in (cos, sin)]
    table = insert(here, "view", insert(here, torch.cat, halves, -1), -1, 2 * half)
    tokens = insert(here, torch.ops.aten.sym_size.int, table, 0)
    return table, insert(here, torch.arange, tokens, device=value(table).device)


def table_and_positions(rope: Rope) -> tuple[Node, Node]:
    """As `kv_write` takes them."""
    return _joined(*rope.tables) if rope.by_token else rope.tables
