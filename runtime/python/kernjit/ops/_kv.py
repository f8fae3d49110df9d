"""Into and out of a paged KV cache."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ._call import Tensors, dispatch, encode, mark_written, run
from ._spec import SpecBuilder

_SHUFFLED_RANK = 5


def _describe_caches(builder: SpecBuilder, tensors: Tensors) -> None:
    builder.spec["shuffle"] = tensors["k_cache"].dim() == _SHUFFLED_RANK
    for cache, scale in ("k_cache", "k_scale"), ("v_cache", "v_scale"):
        if tensors[cache] is not None:
            # With one head, a layout may differ from the dense one only in a stride that is never used.
            builder.data(cache, 0, "blocks", strides=tensors[cache].stride())
        if tensors[scale] is not None:
            builder.small(scale)
            builder.spec[scale]["per"] = (
                "token_head"
                if tensors[scale].dim() > 1
                else "head"
                if tensors[scale].numel() > 1
                else "tensor"
            )


def _pitch_of_one_token(q: Tensor | None, k: Tensor, v: Tensor | None) -> int | None:
    """PyTorch forgets the pitch of a view of one token. If q, k and v lie side by side, it is their width."""
    if (
        q is None
        or v is None
        or not all(x.dim() == 3 and len(x) == 1 and x.is_contiguous() for x in (q, k, v))
    ):
        return None
    if all(
        second.storage_offset() == first.storage_offset() + first.numel()
        for first, second in ((q, k), (k, v))
    ):
        return q.numel() + k.numel() + v.numel()
    return None


def _describe_write(tensors: Tensors, options: dict[str, Any]) -> SpecBuilder:
    builder = SpecBuilder("kv_write", tensors, return_kv=tensors["k_out"] is not None, **options)
    if tensors["k_weight"] is not None:
        builder.spec.setdefault("norm", {})
    if tensors["cos_sin"] is not None:
        builder.spec.setdefault("rope", {})
    pitch = _pitch_of_one_token(tensors["q"], tensors["k"], tensors["v"])
    for name in "k", "v", "q":
        builder.data(name, 0, strides=(pitch, tensors[name].shape[2], 1) if pitch else None)
    for name in "q_out", "k_out", "v_out":
        builder.data(name, 0)
    builder.data("cos_sin", 0, "P")
    builder.small("slots", "positions", "q_weight", "k_weight")
    _describe_caches(builder, tensors)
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


_kv_write_op = torch.library.custom_op(
    "kernjit::kv_write",
    _kv_write,
    mutates_args=_WRITTEN,
    schema="(str options, {}, {}) -> ()".format(
        ", ".join(f"Tensor? {name}" for name in _READ),
        ", ".join(f"Tensor(a{i}!)? {name}" for i, name in enumerate(_WRITTEN)),
    ),
)


def _read_or_written(scale: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    return (None, scale) if scale is not None and scale.dim() > 1 else (scale, None)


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
) -> Tensor | None:
    """Normalizes and rotates q and k, stores k and v in their slots, and returns the new q, if there is one.

    `k_weight` switches the norm on and `cos_sin` RoPE; `norm` and `rope` hold their further fields.
    The caches' strides give their layout, and the scales' shapes say what they are per.
    """
    if q is not None and q_out is None and not in_place:
        q_out = q.new_empty(q.shape)
    k_scale, written_k_scale = _read_or_written(k_scale)
    v_scale, written_v_scale = _read_or_written(v_scale)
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
    options = encode(norm=norm, rope=rope, padding_slot=padding_slot, in_place=in_place)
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
    _describe_caches(builder, tensors)
    builder.small("slots", "block_table", "seq_lens", "seq_starts")
    if (table := tensors["block_table"]) is not None:
        names = zip(("sequences", "columns"), table.shape, strict=False)
        builder.spec["block_table"]["shape"] = [builder.name(name, extent) for name, extent in names]
    return builder


def _gathered(cache: Tensor, keys: bool, rows: list[int], dtype: torch.dtype) -> Tensor:
    if cache.dim() != _SHUFFLED_RANK:
        return cache.new_empty((*rows, *cache.shape[-2:]), dtype=dtype)
    channels = cache.shape[2] * cache.shape[4] if keys else cache.shape[3]
    return cache.new_empty((*rows, cache.shape[1], channels), dtype=dtype)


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


_kv_gather_op = torch.library.custom_op("kernjit::kv_gather", _kv_gather, mutates_args=["k", "v"])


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
