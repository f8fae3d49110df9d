"""The specs that an engine will ask for, from vLLM's own model on the meta device."""

from . import _without_gpu  # noqa: F401

# isort: split
import contextlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter
from vllm import distributed, envs
from vllm.config import CompilationMode, get_current_vllm_config, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.kv_cache_interface import compute_layer_kv_cache_shape_bytes, compute_layout_strides

from ..ops._custom_op import FUNCTIONS
from ..ops._rehearsal import Specs, rehearsal
from ._attention import KernjitAttention, KernjitBackend
from ._fusion import fuse
from ._fusion._graph import schema_of
from ._methods import KernjitMethod
from ._options import options_of

_of_graphs: Specs = {}


class _Rehearsing(Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target in FUNCTIONS:
            return FUNCTIONS[target](*args, **kwargs)
        schema = schema_of(target)
        only_writes = schema is not None and not schema.returns  # Such an op has no meta kernel.
        return None if only_writes else target(*args, **kwargs)


def rehearsing(module: GraphModule, _inputs: object, **_options: object) -> Callable[..., Any]:
    """A backend for torch.compile, which vLLM takes by its name."""
    fuse(module, get_current_vllm_config())

    def run(*inputs: Any) -> Any:
        with rehearsal() as specs:
            outputs = _Rehearsing(module).run(*inputs)
        _of_graphs.update(specs)
        return outputs

    return run


@contextlib.contextmanager
def _as_rank(rank: int, parallel: Any) -> Iterator[None]:
    """One process stands for a rank of many. On the meta device it exchanges nothing."""
    ranks = parallel.tensor_parallel_size
    with tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/meeting", 0, "gloo")
        try:
            distributed.initialize_model_parallel()
            for group in parallel_state._TP, parallel_state._EP, parallel_state._ETP:
                if group is not None:
                    group.world_size, group.rank_in_group, group.use_custom_op_call = ranks, rank, True
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def _bind_caches(config: Any) -> list[str]:
    """Gives the names of the layers that have kernjit's attention."""
    every = config.compilation_config.static_forward_context
    layers = {
        name: each for name, each in every.items() if type(getattr(each, "impl", 0)) is KernjitAttention
    }
    current_platform.update_block_size_for_backend(config)
    layouts = [layout.name for layout in get_supported_kv_cache_layouts([KernjitBackend])]
    for layer in layers.values():
        spec = layer.get_kv_cache_config(config).spec
        strides = compute_layout_strides(spec, 2, 1, resolve_kv_cache_layout(config, [layouts]))[1:]
        cache = torch.empty_strided(compute_layer_kv_cache_shape_bytes(spec, 2), strides, dtype=torch.uint8)
        layer.bind_kv_cache(cache.view(spec.dtype))
        layer.impl.process_weights_after_loading(layer.dtype)
        layer.impl.rehearse(layer, layer.kv_cache)
    return list(layers)


def _specs_of_rank(config: Any, is_fused: bool) -> Specs:
    config.compilation_config.static_forward_context.clear()
    with rehearsal() as specs, set_default_torch_dtype(config.model_config.dtype):
        model = initialize_model(config).to("meta")  # Some layers name their device.
        for module in model.modules():
            if isinstance(method := getattr(module, "quant_method", None), KernjitMethod):
                method.process_weights_after_loading(module)
        names = _bind_caches(config)
    torch.compiler.reset()
    is_compiled = any(not getattr(module, "do_not_compile", True) for module in model.modules())
    for tokens in (2, 1) if is_fused and is_compiled else ():  # One token's views have strides of their own.
        ids = torch.empty(tokens, dtype=torch.int64, device="meta")
        positions = ids.new_empty((3, tokens) if config.model_config.uses_mrope else tokens)
        slots = dict.fromkeys(names, torch.empty_like(ids))
        with set_forward_context(None, config, slot_mapping=slots), torch.no_grad():
            model(input_ids=ids.int(), positions=positions)
    return specs | _of_graphs


def manifest(config: Any) -> dict[str, Any]:
    """It changes `config`, a VllmConfig."""
    parallel, compilation = config.parallel_config, config.compilation_config
    speculates = (
        config.speculative_config is not None
        and config.speculative_config.draft_model_config
        not in (
            None,
            config.model_config,
        )
    )
    if parallel.data_parallel_size > 1 or speculates:
        raise ValueError("with data parallelism or a draft model, start the engine once with KERNJIT_RECORD")
    is_fused = compilation.mode == CompilationMode.VLLM_COMPILE and options_of(config).fuse
    if is_fused:
        compilation.mode, compilation.backend = CompilationMode.DYNAMO_TRACE_ONCE, f"{__name__}.rehearsing"
        envs.VLLM_USE_AOT_COMPILE = False
    config.device_config.device = torch.device("meta")
    parallel.pipeline_parallel_size = 1  # Its stages have the same layers between them.
    specs: Specs = {}
    _of_graphs.clear()
    for rank in sorted(
        {0, parallel.tensor_parallel_size - 1}
    ):  # The first adds biases, and has spare experts.
        with set_current_vllm_config(config), _as_rank(rank, parallel):
            specs |= _specs_of_rank(config, is_fused)
    return {"kernels": list(specs.values())}
