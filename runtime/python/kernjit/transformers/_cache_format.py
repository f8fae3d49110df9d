"""What `kv_cache` and a checkpoint say about the cache that `generate` keeps."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ._tensors import described, widened

_SCALE = re.compile(r"(?:(?:model|language_model)\.)*layers\.(\d+)\.self_attn\.(?:\w+\.)?(k|v|kv)_scale")


class CacheFormat(NamedTuple):
    is_fp8: bool
    # By layer and "k" or "v": one value, or one for each head. They are no tensors, which `to` would round.
    scales: Mapping[tuple[int, str], list[float]]


def checked_kv_cache(kv_cache: str | None) -> str | None:
    if kv_cache not in (None, "fp8"):
        raise ValueError(f'kv_cache is {kv_cache!r}: expected "fp8", or None for the model\'s dtype')
    return kv_cache


def _scheme(declared: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """As compressed-tensors has it. Other tools give only a word."""
    scheme = declared.get("kv_cache_scheme") or declared.get("kv_cache_quant_algo")
    if isinstance(scheme, str):
        return {"type": "float" if scheme.lower() in ("fp8", "static") else scheme}
    return scheme


def _values(key: str, tensor: Tensor, heads: int) -> list[float]:
    if tensor.numel() not in (1, heads):
        found = described(tensor.dtype, tensor.shape)
        raise ValueError(
            f"the checkpoint has {key} as {found}: expected one value, or one for each of {heads} heads"
        )
    values = widened(tensor).flatten()
    if not (values.isfinite() & (values > 0)).all():
        raise ValueError(f"the checkpoint has {key}, which is not a finite number above 0")
    return values.tolist()


def cache_format(
    kv_cache: str | None, config: Any, declared: Mapping[str, Any], tensors: Mapping[str, Tensor] | None
) -> CacheFormat:
    """With no tensors, the scales that `declared` promises are ones. That will do for a manifest."""
    scheme, text = _scheme(declared), config.get_text_config()
    is_for_fp8 = not scheme or (scheme.get("type", "float"), scheme.get("num_bits", 8)) == ("float", 8)
    if kv_cache is None or not is_for_fp8:
        return CacheFormat(kv_cache is not None, {})
    heads, scales = getattr(text, "num_key_value_heads", 1), {}
    if tensors is None and scheme and not scheme.get("dynamic"):
        ones = [1.0] * (heads if scheme.get("strategy") == "attn_head" else 1)
        scales = {(layer, part): ones for layer in range(text.num_hidden_layers) for part in "kv"}
    for key, tensor in (tensors or {}).items():
        if match := _SCALE.fullmatch(key):
            scales.update({(int(match[1]), part): _values(key, tensor, heads) for part in match[2]})
    return CacheFormat(True, scales)
