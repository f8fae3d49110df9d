"""State dicts of release 0.1.0, where each 4-bit layer of a fused block has its neighbours' rows as well."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._packed import PackedLinear, text_of

_JOINED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
# Version 1 of the layout is [steps of K, units, bytes]. A unit has its rows' codes, then their scales, then
# any zeros, and then padding.
_STEP, _UNIT_ROWS = 128, 8


def _rows(units: Tensor, first: int, layer: PackedLinear) -> Tensor:
    own = layer.matrix()
    slices = _STEP // math.gcd(own.group, _STEP)
    result, at = units.new_zeros(own.q.shape), 0
    for width in _STEP // 2, slices * own.scale_dtype.itemsize, slices * own.has_zeros:
        field = slice(at, at + _UNIT_ROWS * width)
        kept = units[..., field].flatten(1)[:, first * width : (first + layer.out_features) * width]
        padded = functional.pad(kept, (0, -layer.out_features % _UNIT_ROWS * width))
        result[..., field], at = padded.view(*own.q.shape[:2], _UNIT_ROWS * width), field.stop
    return result


def keep_own_rows(state: dict[str, Any], modules: Mapping[str, torch.nn.Module]) -> None:
    """`modules` are by their prefix in `state`. Entries of any other form are left for the checks to judge."""
    for path, layer in modules.items():
        keys = [f"{path}weight{suffix}" for suffix in ("", "_scale", "_layout")]
        if not isinstance(layer, PackedLinear) or not all(key in state for key in keys):
            continue
        roles = next((roles for roles in _JOINED if layer.role in roles), (layer.role,))
        parent = path.rpartition(layer.role)[0]
        sizes = [getattr(modules.get(f"{parent}{role}."), "out_features", 0) for role in roles]
        first, total, rows = sum(sizes[: roles.index(layer.role)]), sum(sizes), layer.out_features
        codes, scale, layout = (state[key] for key in keys)
        own = layer.get_buffer("weight_layout")
        if total <= rows or text_of(layout) != text_of(own).replace(f"[{rows}, ", f"[{total}, "):
            continue
        steps, _, width = layer.weight.shape
        if scale.shape == (total,) and codes.shape == (steps, -(total // -_UNIT_ROWS), width):
            # They are copies, since `assign=True` keeps them.
            tensors = _rows(codes, first, layer), scale[first : first + rows].clone(), own.clone()
            state.update(zip(keys, tensors, strict=True))
