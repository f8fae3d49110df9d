"""RMSNorm, and the residual sum before it, inside the quantize that follows."""

import operator
from typing import Any, NamedTuple

import torch
import vllm.ir.ops  # noqa: F401  # It defines the norms' ops.
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ._graph import (
    amended,
    arguments,
    calls,
    has_kernel,
    in_order,
    insert,
    item,
    nothing_writes,
    readers,
    same_sizes,
    source,
    value,
)

RMS_NORM, _ADD_RMS_NORM = torch.ops.vllm_ir.rms_norm, torch.ops.vllm_ir.fused_add_rms_norm
_QUANTIZE, _QUANTIZE_RESIDUAL = torch.ops.kernjit.quantize, torch.ops.kernjit.quantize_residual


class Norm(NamedTuple):
    weight: Node
    keys: dict[str, Any]


def norm_of(node: Node) -> Norm | None:
    given = arguments(node)
    weight, kind = given["weight"], "plain"
    if weight is None or given["variance_size"] is not None or value(weight).dim() != 1:
        return None
    if calls(weight, operator.add) and weight.args[1] == 1 and calls(weight.args[0], "float"):
        weight, kind = weight.args[0].args[0], "one_plus"
    return Norm(weight, {"eps": given["epsilon"], "weight": kind})


def _is_scratch(term: Node, total: Node) -> bool:
    """Whether `term` is new rows that nothing else reads, so that the sum may replace them."""
    rows = source(term)
    fake = value(rows)
    inputs = [each for node in rows.all_input_nodes for each in tree_leaves(value(node))]
    storages = [each.untyped_storage() for each in inputs if isinstance(each, torch.Tensor)]
    return (
        rows.op == "call_function"
        and readers(rows) == [total]
        and fake.shape[1:] == value(term).shape[-1:]
        and fake.is_contiguous()
        and not any(fake.untyped_storage() is storage for storage in storages)
    )


def _terms(total: Node, norm: Node, vllm_config: Any) -> tuple[Node, Node] | None:
    """Of a residual sum: the one to read, and the one to overwrite. That is a layer's result."""
    terms: Any = total.args[:2]
    if not all(isinstance(term, Node) and isinstance(value(term), torch.Tensor) for term in terms):
        return None
    first, second = map(value, terms)
    if first.dtype != second.dtype or not same_sizes(first.shape, second.shape):
        return None
    if total is not norm and not (all(user >= norm for user in total.users) and nothing_writes(total, norm)):
        return None
    if vllm_config.compilation_config.pass_config.fuse_allreduce_rms:  # vLLM's kernel for that saves more.
        if any(calls(source(term), torch.ops.vllm.all_reduce) for term in terms):
            return None
    orders = sorted([terms, terms[::-1]], key=lambda order: source(order[1]), reverse=True)
    return next(((read, written) for read, written in orders if _is_scratch(written, total)), None)


def fuse_norm(node: Node, vllm_config: Any) -> bool:
    if not calls(node, RMS_NORM, _ADD_RMS_NORM) or (norm := norm_of(node)) is None:
        return False
    x: Any = node.args[0]
    adds, width = calls(node, _ADD_RMS_NORM), value(x).shape[-1]
    normed = item(node, 0) if adds else node
    if normed is None or not (quantizes := readers(normed)):
        return False
    if not all(calls(each, _QUANTIZE) for each in quantizes):
        return False
    # Several layers may read one norm. They can share a quantize if they differ in nothing else.
    given, *others = (arguments(each) | {"x": value(arguments(each)["x"]).shape[1:]} for each in quantizes)
    scalars = [each for each in given.values() if isinstance(each, Node)]
    if any(other != given for other in others) or given["x"] != (width,) or given["weight"] is not None:
        return False
    total = node if adds else x if calls(x, operator.add) else None
    terms = None if total is None else _terms(total, node, vllm_config)
    if (adds and terms is None) or not all(scalar < node for scalar in scalars):
        return False

    given |= {
        "x": quantizes[0].args[1],
        "weight": norm.weight,
        "options": amended(given["options"], norm=norm.keys),
    }
    op = _QUANTIZE.default if terms is None else _QUANTIZE_RESIDUAL.default
    if terms is not None:
        x, given["residual"] = terms[0], source(terms[1])
    if not has_kernel(op, given):
        return False
    given["x"] = insert(node, "contiguous", insert(node, "reshape", x, (-1, width)))
    fused = insert(node, op, *in_order(op, given))
    for quantize in quantizes:
        quantize.replace_all_uses_with(fused)
        node.graph.erase_node(quantize)
    if terms is not None and (summed := item(node, 1) if adds else total) is not None:
        summed.replace_all_uses_with(terms[1])
        node.graph.erase_node(summed)
    normed.replace_all_uses_with(x)  # Only reshapes are left, which nothing reads.
    for each in dict.fromkeys([normed, node]):
        node.graph.erase_node(each)
    return True
