"""The three places where vLLM offers a plugin no way in. None changes a model that kernjit does not serve.

vLLM takes one attention backend for a whole model, and fails on a layer that it does not support. It runs a
plugin's compiler passes only after it has cut the graph at each write to the cache. And it reloads weights into
their first memory, unless their method is on its own list of those that give that memory up.
"""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm.compilation.backends import VllmBackend
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader.reload import direct
from vllm.platforms import current_platform
from vllm.v1.attention import selector

from ..ops._attention import FAST_HEAD_SIZES
from ._attention import KernjitBackend
from ._fusion import fuse
from ._fusion._store import split_at_stores
from ._methods import KernjitMethod
from ._models import needs_vllms_attention
from ._options import options_of
from ._warm_up import warm_up_at_first_use


class ServedByKernjit:
    """A mark on a quantization config."""


def _is_served(vllm_config: Any) -> bool:
    return isinstance(vllm_config.quant_config, ServedByKernjit)


def _is_faster(layer: Any) -> bool:
    capability = current_platform.get_device_capability()
    return (
        capability == (9, 0)
        and layer.head_size in FAST_HEAD_SIZES
        and not KernjitBackend.validate_configuration(device_capability=capability, **layer._asdict())
    )


def _choosing_attention(stock: Callable[..., Any]) -> Callable[..., Any]:
    def choose(backend: Any, attn_selector_config: Any, **others: Any) -> Any:
        config = get_current_vllm_config()
        is_free = (
            backend is None
            and _is_served(config)
            and not needs_vllms_attention(config.model_config.hf_config)
        )
        if is_free and _is_faster(attn_selector_config):
            return KernjitBackend
        return stock(backend, attn_selector_config, **others)

    return choose


def _fusing(stock: Callable[..., Any]) -> Callable[..., Any]:
    def compile(backend: Any, module: Any, *others: Any, **keywords: Any) -> Any:
        if _is_served(backend.vllm_config) and options_of(backend.vllm_config).fuse:
            fuse(module, backend.vllm_config)
        return stock(backend, module, *others, **keywords)

    return compile


def _refusing_direct_reloads(stock: Callable[..., Any]) -> Callable[..., Any]:
    def refusal(model: Any) -> Any:
        for name, module in model.named_modules():
            method = getattr(module, "quant_method", None)
            if isinstance(method, KernjitMethod) and method.replaces_weights:
                return f"a layer that kernjit packs or quantizes ({name})"
        return stock(model)

    return refusal


@functools.cache
def _install() -> str:
    """Gives a digest of the code that decides what a compiled graph holds."""
    selector._cached_get_attn_backend = _choosing_attention(selector._cached_get_attn_backend)
    VllmBackend.__call__ = _fusing(VllmBackend.__call__)
    direct._module_refusal = _refusing_direct_reloads(direct._module_refusal)
    warm_up_at_first_use()
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def prepare(vllm_config: Any) -> None:
    vllm_config.additional_config["kernjit_source"] = _install()  # It is in the key of vLLM's compile cache.
    split_at_stores(vllm_config)
