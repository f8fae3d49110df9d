"""Into and out of a paged KV cache."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from . import _scales
from ._call import mark_written, run
from ._custom_op import CustomOp, dispatch
from ._options import encode
from ._spec import SpecBuilder, Tensors

_SHUFFLED_RANK = 5


def _is_per_token(scale: Tensor, cache: Tensor | None) -> bool:
    """Whether a scale has a value for each slot, and so is no [heads] with further axes of extent 1."""
    if scale.dim() < 2:
        return False
    if sum(extent != 1 for extent in scale.shape) > 1:
        return True
    return cache is not None and cache.dim() != _SHUFFLED_RANK and scale.shape == cache.shape[:-1]


def describe_caches(builder: SpecBuilder, tensors: Tensors) -> None:
    builder.spec["shuffle"] = tensors["k_cache"].dim() == _SHUFFLED_RANK
    for cache, scale in ("k_cache", "k_scale"), ("v_cache", "v_scale"):
        if tensors[cache] is not None:
            # With one head, a layout may differ from the dense one only in a stride that is never used.
            builder.data(cache, 0, "blocks", strides=tensors[cache].stride())
        if tensors[scale] is None:
            continue
        if _is_per_token(tensors[scale], tensors[cache]):
            per = "token_head"
            if builder.spec["op"] != "kv_write":  # kv_write stores these, so a copy would not do.
                _scales.widen(builder, scale)
        else:
            per = "head" if tensors[scale].numel() > 1 else "tensor"
            _scales.as_vector(builder, scale)
        builder.small(scale)
        builder.spec[scale]["per"] = per


def describe_table(builder: SpecBuilder) -> None:
    builder.small("block_table", "seq_lens")
    if (table := builder.tensors["block_table"]) is not None:
        names = zip(("sequences", "columns"), table.shape, strict=False)
        builder.spec["block_table"]["shape"] = [builder.name(name, extent) for name, extent in names]


def token_shape(cache: Tensor, keys: bool) -> tuple[int, ...]:
    """The heads and channels of the K or the V cache."""
    if cache.dim() != _SHUFFLED_RANK:
        return tuple(cache.shape[-2:])
    return cache.shape[1], cache.shape[2] * cache.shape[4] if keys else cache.shape[3]


def _projection_pitch(q: Tensor | None, k: Tensor, v: Tensor | None) -> int | None:
    """The width of q, k and v together, if they are the parts of one projection."""
    if q is None or v is None or not all(x.dim() == 3 and x[:1].is_contiguous() for x in (q, k, v)):
        return None
    widths = [x.shape[1] * x.shape[2] for x in (q, k, v)]
    if len(k) == 1:  # PyTorch forgets the pitch of a view of one token.
        parts = [k.storage_offset() - q.storage_offset(), v.storage_offset() - k.storage_offset()] == widths[
            :2
        ]
    else:
        parts = all(x.stride(0) == sum(widths) for x in (q, k, v))
    return sum(widths) if parts else None


def _describe_write(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    return_kv = tensors["k_out"] is not None or tensors["v_out"] is not None
    builder = SpecBuilder("kv_write", tensors, return_kv=return_kv, **options)
    if tensors["k_weight"] is not None:
        builder.spec.setdefault("norm", {})
    if tensors["cos_sin"] is not None:
        builder.spec.setdefault("rope", {})
    pitch = _projection_pitch(tensors["q"], tensors["k"], tensors["v"])
    for name in "k", "v", "q":
        builder.data(name, 0, strides=(pitch, tensors[name].shape[2], 1) if pitch else None)
    for name in "q_out", "k_out", "v_out":
        builder.data(name, 0)
    builder.data("cos_sin", 0, "P")
    builder.small("slots", "positions", "q_weight", "k_weight")
    describe_caches(builder, tensors)
    return builder


# A schema says for good whether an argument is written, so those that can be either appear twice.
_READ = ("k", "v", "q", "slots", "k_scale", "v_scale", "q_weight", "k_weight", "cos_sin", "positions")
_WRITTEN = (
    "k_cache",
    "v_cache",
    "q_out",
    "k_out",
    "v_out",
    "written_q",
    "written_k_scale",
    "written_v_scale",
)


def _kv_write(options: str, *arguments: Tensor | None) -> None:
    tensors = dict(zip(_READ + _WRITTEN, arguments, strict=True))
    for name in "q", "k_scale", "v_scale":
        if (written := tensors.pop(f"written_{name}")) is not None:
            tensors[name] = written
    run(_describe_write, options, tensors)
    mark_written(*arguments[len(_READ) :])


_kv_write_op = CustomOp(
    "kv_write",
    "(str options, {}, {}) -> ()".format(
        ", ".join(f"Tensor? {name}" for name in _READ),
        ", ".join(f"Tensor(a{i}!)? {name}" for i, name in enumerate(_WRITTEN)),
    ),
    _kv_write,
    writes_views=True,
)


def _read_or_written(scale: Tensor | None, cache: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    return (None, scale) if isinstance(scale, Tensor) and _is_per_token(scale, cache) else (scale, None)


def kv_write(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    *,
    q: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    norm: Mapping[str, Any] | None = None,
    cos_sin: Tensor | None = None,
    positions: Tensor | None = None,
    rope: Mapping[str, Any] | None = None,
    padding_slot: int | None = None,
    in_place: bool = False,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    v_out: Tensor | None = None,
    scale_rule: Literal["reciprocal", "divisor"] | None = None,
) -> Tensor | None:
    """Normalizes and rotates q and k, stores k and v in their slots, and returns the new q, if there is one.

    `k_weight` switches the norm on and `cos_sin` RoPE; `norm` and `rope` hold their further fields.
    The caches' strides give their layout, and the scales' shapes say what they are per.
    """
    if q is not None and q_out is None and not in_place:
        q_out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    k_scale, written_k_scale = _read_or_written(k_scale, k_cache)
    v_scale, written_v_scale = _read_or_written(v_scale, v_cache)
    read = (k, v, None if in_place else q, slots, k_scale, v_scale, q_weight, k_weight, cos_sin, positions)
    written = (
        k_cache,
        v_cache,
        q_out,
        k_out,
        v_out,
        q if in_place else None,
        written_k_scale,
        written_v_scale,
    )
    options = encode(
        norm=norm, rope=rope, padding_slot=padding_slot, in_place=in_place, scale_rule=scale_rule
    )
    dispatch(_kv_write, _kv_write_op, options, *read, *written)
    return q if in_place else q_out


def _describe_gather(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    builder = SpecBuilder("kv_gather", tensors, **options)
    for name in "k", "v":
        if tensors[name] is None:
            continue
        builder.data(name, -3)
        if tensors[name].dim() == 4:
            builder.spec[name]["shape"][0] = builder.name("sequences", len(tensors[name]))
    describe_caches(builder, tensors)
    describe_table(builder)
    builder.small("slots", "seq_starts")
    return builder


def _gathered(cache: Tensor, keys: bool, rows: list[int], dtype: torch.dtype) -> Tensor:
    return torch.empty((*rows, *token_shape(cache, keys)), dtype=dtype, device=cache.device)


def _kv_gather(
    k_cache: Tensor,
    v_cache: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    slots: Tensor | None,
    block_table: Tensor | None,
    seq_lens: Tensor | None,
    seq_starts: Tensor | None,
    k: Tensor,
    v: Tensor | None,
    options: str,
) -> None:
    caches = {"k_cache": k_cache, "v_cache": v_cache, "k_scale": k_scale, "v_scale": v_scale}
    lookup = {"slots": slots, "block_table": block_table, "seq_lens": seq_lens, "seq_starts": seq_starts}
    run(_describe_gather, options, {**caches, **lookup, "k": k, "v": v})


_kv_gather_op = CustomOp(
    "kv_gather",
    "(Tensor k_cache, Tensor? v_cache, Tensor? k_scale, Tensor? v_scale, Tensor? slots, Tensor? block_table, "
    "Tensor? seq_lens, Tensor? seq_starts, Tensor(a!) k, Tensor(b!)? v, str options) -> ()",
    _kv_gather,
)


def kv_gather(
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor | None = None,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    block_table: Tensor | None = None,
    seq_lens: Tensor | None = None,
    seq_starts: Tensor | None = None,
    length: int | None = None,
    padding_slot: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> tuple[Tensor, Tensor | None]:
    """Reads k and v back, dequantized: the tokens in `slots`, or the sequences of a block table.

    Sequences come as [sequences, length, heads, D], or with `seq_starts` packed into [length, heads, D].
    """
    if slots is not None:
        rows = list(slots.shape)
    elif block_table is None or length is None:
        raise ValueError("give either slots, or block_table with seq_lens and length")
    else:
        rows = [block_table.shape[0], length] if seq_starts is None else [length]
    k = _gathered(k_cache, True, rows, dtype)
    v = None if v_cache is None else _gathered(v_cache, False, rows, dtype)
    inputs = (k_cache, v_cache, k_scale, v_scale, slots, block_table, seq_lens, seq_starts)
    dispatch(_kv_gather, _kv_gather_op, *inputs, k, v, encode(padding_slot=padding_slot))
    return k, v
