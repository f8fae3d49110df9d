"""State dicts of release 0.1.0, where each 4-bit layer of a fused block has its neighbours' rows as well."""

from collections.abc import Mapping
from typing import Any

import torch

from ._packed import PackedLinear, text_of

_JOINED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_UNIT_ROWS = 8  # In version 1 of the layout, which is [steps of K, units, bytes].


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
        if first % _UNIT_ROWS or scale.shape != (total,) or codes.shape[1:2] != (-(total // -_UNIT_ROWS),):
            continue
        units = codes[:, first // _UNIT_ROWS : -((first + rows) // -_UNIT_ROWS)]
        for key, tensor in zip(keys, (units, scale[first : first + rows], own), strict=True):
            state[key] = tensor.clone(memory_format=torch.contiguous_format)  # `assign=True` keeps these.
