"""QK-norm and RoPE, inside the write to the cache."""

import functools
import json
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name, direct_register_custom_op

from ...ops import kv_write
from ...ops._custom_op import FUNCTIONS
from ...ops._options import Fields
from .._attention import KernjitAttention
from ._graph import accepts, arguments, calls, erase, insert, nothing_writes, private_part, source, value
from ._norm import RMS_NORM, Norm, norm_of
from ._rope import rope_of, table_and_positions


@functools.cache
def _keywords(options: str) -> dict[str, Fields]:
    return {key: Fields(fields) for key, fields in json.loads(options).items()}


def _store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer_name: LayerNameType,
    options: str,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    cos_sin: Tensor | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    """Gives the new q. Attention reads that, which keeps it after this."""
    _, layer, kv_cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    q_out = q.new_empty(q.shape)
    if slots is None:  # vLLM measures its memory, and has no cache yet.
        return q_out.zero_()
    tensors = {"q_weight": q_weight, "k_weight": k_weight, "cos_sin": cos_sin, "positions": positions}
    tensors["positions"] = None if positions is None else positions[: len(q)]  # vLLM's RoPE allows more.
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    layer.impl.do_kv_cache_update(
        layer, k, v, kv_cache, slots, q=q, q_out=q_out, **given, **_keywords(options)
    )
    return q_out


direct_register_custom_op("kernjit_store", _store, fake_impl=lambda q, *_, **__: q.new_empty(q.shape))
_STORE = torch.ops.vllm.kernjit_store.default
FUNCTIONS[_STORE] = _store


def _head_norm(node: Node, head_size: int) -> tuple[Any, Norm] | None:
    node = source(node)
    if not calls(node, RMS_NORM) or value(node).shape[-1] != head_size or (norm := norm_of(node)) is None:
        return None
    return node.args[0], norm


def _layer_of(name: Any, vllm_config: Any) -> Any:
    name = name if isinstance(name, str) else getattr(value(name), "real_obj", value(name)).value
    return vllm_config.compilation_config.static_forward_context[name]


def _rehearse(options: dict[str, Any], tensors: Any) -> None:
    q, k, weights, tables = tensors
    slots = torch.empty(len(k), dtype=torch.int64)
    rope = {"cos_sin": tables[0].flatten(0, -2), "positions": slots} if tables else {}
    kv_write(k, None, k[:, None].clone(), None, slots, q=q, **weights, **rope, **options)


def split_at_stores(vllm_config: Any) -> None:
    """Like vLLM's own write, this one runs between the graphs of pieces."""
    splitting = vllm_config.compilation_config.splitting_ops or []
    if "vllm::unified_kv_cache_update" in splitting and _STORE.name() not in splitting:
        splitting.append(_STORE.name())


def fuse_store(node: Node, vllm_config: Any) -> bool:
    if not calls(node, torch.ops.vllm.unified_kv_cache_update) or list(node.users) != [node.next]:
        return False
    attend, update = node.next, arguments(node)
    layer = _layer_of(update["layer_name"], vllm_config)
    if (
        not calls(attend, torch.ops.vllm.unified_attention_with_output)
        or type(layer.impl) is not KernjitAttention
    ):
        return False
    q, k = query, key = arguments(attend)["query"], update["key"]
    options: dict[str, Any] = {}
    weights: dict[str, Node] = {}
    if rope := rope_of(q, k, layer.head_size):
        q, k, options["rope"] = rope.q, rope.k, {"style": rope.style}
    first, second = _head_norm(q, layer.head_size), _head_norm(k, layer.head_size)
    if first and second and first[1].keys == second[1].keys:
        (q, q_norm), (k, k_norm) = first, second
        options["norm"], weights = q_norm.keys, {"q_weight": q_norm.weight, "k_weight": k_norm.weight}
    inputs = [q, k, *weights.values(), *(rope.tables if rope else ())]
    replaced = private_part([query, key], inputs, [node, attend]) if options else []
    if (
        not replaced
        or not nothing_writes(replaced[0], node, replaced)
        or value(q).dtype != value(query).dtype
    ):
        return False
    if not accepts(functools.partial(_rehearse, options), (query, key, weights, rope and rope.tables)):
        return False

    q, k = (insert(node, "reshape", x, (-1, *value(like).shape[1:])) for x, like in ((q, query), (k, key)))
    tables = dict(zip(("cos_sin", "positions"), table_and_positions(rope), strict=True)) if rope else {}
    store = insert(
        node, _STORE, q, k, update["value"], update["layer_name"], json.dumps(options), **weights, **tables
    )
    attend.replace_input_with(query, store)
    attend.replace_input_with(key, k)
    attend.update_kwarg("kv_cache_dummy_dep", None)
    erase([*replaced, node])
    return True
