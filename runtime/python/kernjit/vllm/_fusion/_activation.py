"""Whatever elementwise math stands between a GEMM and a quantize, as that GEMM's epilogue with FP8 output."""

import json
import math
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from ._graph import (
    amended,
    arguments,
    calls,
    erase,
    has_kernel,
    in_order,
    insert,
    private_part,
    same_sizes,
    source,
    value,
)

_GEMM, _GEMM_FP8, _QUANTIZE = (
    torch.ops.kernjit.gemm,
    torch.ops.kernjit.gemm_fp8.default,
    torch.ops.kernjit.quantize,
)
_SPELLINGS = {
    "({} * {})": (operator.mul, torch.mul),
    "({} + {})": (operator.add, torch.add),
    "({0} * {0})": (torch.square, "square"),
    "silu({})": (functional.silu,),
    "gelu({})": (functional.gelu,),
    "relu({})": (functional.relu, torch.relu, "relu"),
    "sigmoid({})": (functional.sigmoid, torch.sigmoid, "sigmoid"),
}
_DEFAULTS = {"inplace": False, "approximate": "none", "min": None, "max": None}


class _NoMatch(Exception):
    pass


def _columns(node: Node, gemms: set[Node]) -> str:
    """The epilogue's name for a view of a GEMM's result."""
    gemm: Any = node
    while calls(gemm := source(gemm), operator.getitem, "chunk", "split", torch.chunk, torch.split):
        gemm = gemm.args[0]
    if not calls(gemm, _GEMM):
        raise _NoMatch
    gemms.add(gemm)
    view, whole = value(node), value(gemm)
    width = whole.shape[-1]
    names = {(0, width): "y", (0, width / 2): "gate", (width / 2, width / 2): "up"}
    layout = (view.storage_offset(), view.shape[-1])
    is_view = view.untyped_storage() is whole.untyped_storage() and view.stride(-1) == 1
    if not (is_view and all(isinstance(each, int) for each in layout) and layout in names):
        raise _NoMatch
    has_every_row = same_sizes(view.numel() * width, whole.numel() * layout[1])
    if not (has_every_row and view.dim() > 1 and same_sizes(view.stride(-2), width)):
        raise _NoMatch
    return names[layout]


def _expression(node: Any, gemms: set[Node]) -> str:
    if isinstance(node, int | float) and math.isfinite(node):
        return f"({node:.9g})"
    if not isinstance(node, Node) or not isinstance(value(node), torch.Tensor):
        raise _NoMatch
    keywords = {key: each for key, each in node.kwargs.items() if (key, each) not in _DEFAULTS.items()}
    if calls(node, torch.clamp, "clamp"):
        text = _expression(node.args[0], gemms)
        for bound, limit in (dict(zip(("min", "max"), node.args[1:], strict=False)) | keywords).items():
            if limit is not None:
                text = f"{'max' if bound == 'min' else 'min'}({text}, {_expression(limit, gemms)})"
        return text
    spelling = next((text for text, targets in _SPELLINGS.items() if calls(node, *targets)), None)
    if spelling is None:
        return _columns(node, gemms)
    if (spelling, keywords) == ("gelu({})", {"approximate": "tanh"}):
        spelling = "gelu_tanh({})"
    elif keywords or len(node.args) != max(spelling.count("{}"), 1):
        raise _NoMatch
    return spelling.format(*(_expression(each, gemms) for each in node.args))


def fuse_activation(node: Node, vllm_config: Any) -> bool:
    if not calls(node, _QUANTIZE):
        return False
    cast, gemms = arguments(node), set[Node]()
    try:
        epilogue = _expression(source(cast["x"]), gemms)
    except _NoMatch:
        return False
    gemm, *others = gemms
    between = private_part([cast["x"]], [gemm], [node])
    if others or not between or not set(gemm.users) <= set(between):
        return False
    given, scalars = arguments(gemm), {"out_scale": cast["scale"], "scale_ub": cast["scale_ub"]}
    is_in_place = all(scalar is None or scalar < gemm for scalar in scalars.values())
    if not (is_in_place and same_sizes(value(cast["x"]).shape[:-1], value(gemm).shape[:-1])):
        return False
    if value(gemm).dtype != torch.bfloat16 or cast["weight"] is not None:  # FP8 output rounds through bf16.
        return False
    recipe = json.loads(cast["options"])["recipe"]
    given |= {"options": amended(given["options"], epilogue=epilogue, recipe=recipe), **scalars}
    if not has_kernel(_GEMM_FP8, given):
        return False
    node.replace_all_uses_with(insert(gemm, _GEMM_FP8, *in_order(_GEMM_FP8, given)))
    erase([gemm, *between, node])
    return True
