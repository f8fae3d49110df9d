"""vLLM on a CPU, without its compiled extension. The engine has the GPU's model runner, with Triton interpreted."""

import contextlib
import gc
import multiprocessing
import operator
import os
import tempfile
from unittest import mock

_folder = tempfile.TemporaryDirectory()
os.environ.update(  # Before vLLM reads them. Nothing leaves this host.
    VLLM_CACHE_ROOT=_folder.name,
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    TRITON_INTERPRET="1",
    CUDA_VISIBLE_DEVICES="",  # vLLM then keeps Triton, though it has no driver.
)

import kernjit.vllm._without_gpu  # noqa: F401

# isort: split
import torch
import vllm
from torch.fx.passes import split_module
from vllm import distributed
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model, utils
from vllm.utils.torch_utils import set_default_torch_dtype

from kernjit.vllm._attention import Batch


def _split_into_tuples(*arguments, tuple_return, stock=split_module.split_module, **keywords):
    """vLLM asks for a newer PyTorch, whose pieces can always return tuples."""
    whole = stock(*arguments, **keywords)
    for call in list(whole.graph.nodes):
        if call.op != "call_module":
            continue
        piece = whole.get_submodule(call.target)
        result = piece.graph.output_node()
        if isinstance(result.args[0], torch.fx.Node):
            result.args = (result.args,)
            piece.recompile()
            with whole.graph.inserting_after(call):
                first = whole.graph.call_function(operator.getitem, (call, 0))
            call.replace_all_uses_with(first, lambda user, first=first: user is not first)
    whole.recompile()
    return whole


split_module.split_module = _split_into_tuples
torch.accelerator.empty_host_cache = lambda: None
FixFunctionalizationPass.__call__ = lambda *_: None  # It is for the ops of vLLM's extension.

_DEFAULTS = {
    "quantization": "kernjit",
    "skip_tokenizer_init": True,
    "max_model_len": 512,
    "enforce_eager": True,
}
_DEFAULTS["compilation_config"] = {"custom_ops": ["none"]}


def compiled(backend="eager"):
    """Arguments under which vLLM traces the model and cuts it into pieces, as it does on a GPU."""
    torch.compiler.reset()
    return {
        "enforce_eager": False,
        "compilation_config": {
            "backend": backend,
            "custom_ops": ["none"],
            "compile_sizes": [],
            "ir_enable_torch_wrap": True,
        },
    }


def configure(folder, **arguments):
    """As `vllm serve folder --quantization kernjit`. EngineArgs loads the plugins."""
    return EngineArgs(str(folder), **_DEFAULTS | arguments).create_engine_config()


@contextlib.contextmanager
def serve(config, rank=0, meeting=None, load=True):
    """The model as a worker has it after loading. Ranks find each other by the file `meeting`."""
    ranks = config.parallel_config.tensor_parallel_size
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config):
        address = f"file://{meeting or folder + '/meeting'}"
        distributed.init_distributed_environment(ranks, rank, address, rank, "gloo")
        try:
            distributed.initialize_model_parallel(ranks)
            with set_default_torch_dtype(config.model_config.dtype):
                model = get_model(vllm_config=config) if load else utils.initialize_model(config)
            with set_forward_context(None, config), torch.no_grad():
                yield model
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def on_two_ranks(work):
    gc.collect()  # A rank that freed an earlier test's process group would wait for threads that it lacks.
    ranks = [multiprocessing.get_context("fork").Process(target=work, args=[r], daemon=True) for r in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
    assert [rank.exitcode for rank in ranks] == [0, 0]


def from_processed(config, tensors):
    """A second model on the tensors of a first, as vLLM's loader for shared weights builds it."""
    listed = {
        "tensors": {
            name: {"is_param": isinstance(each, torch.nn.Parameter)} for name, each in tensors.items()
        }
    }
    with mock.patch.object(utils, "_load_device", lambda *_: (torch.device("cpu"), 0)):
        return utils.build_model_from_processed_weights(
            config, config.model_config, "", tensors, listed, {}, {}, config.load_config
        )


def logits(model, tokens):
    """Of one whole sequence."""
    layers = {each.layer_name: each for each in model.modules() if isinstance(each, Attention)}
    layers |= {each.layer_name: each for each in getattr(model, "attention_instances", {}).values()}
    blocks, positions = -(len(tokens) // -16), torch.arange(len(tokens))
    for layer in layers.values():
        shape = (blocks, 16, layer.num_kv_heads, 2 * layer.head_size)
        layer.bind_kv_cache(torch.empty(shape, dtype=layer.kv_cache_torch_dtype).transpose(1, 2))
    ends = torch.tensor([0, len(tokens)], dtype=torch.int32)
    batch = Batch(torch.arange(blocks, dtype=torch.int32)[None], ends[1:], ends, False)
    config = vllm.config.get_current_vllm_config()
    with set_forward_context(batch, config, slot_mapping=dict.fromkeys(layers, positions)):
        return model.compute_logits(model(input_ids=tokens, positions=positions))


@contextlib.contextmanager
def engine(folder, **arguments):
    """`vllm.LLM`. It patches PyTorch for good, as a worker on a CPU does."""
    from vllm.v1.worker.cpu_worker import CPUWorker

    torch.ops._C.init_cpu_memory_env = lambda _: None
    CPUWorker._maybe_get_memory_pool_context = lambda *_, **__: contextlib.nullcontext()
    small = {
        "kv_cache_memory_bytes": 1 << 22,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 32,
        "block_size": 16,
        "max_logprobs": -1,
    }
    small |= {"worker_cls": "vllm.v1.worker.cpu_worker.CPUWorker", "async_scheduling": False}
    small |= {"kernel_config": {"enable_jit_warmup": False}}
    llm = vllm.LLM(str(folder), **_DEFAULTS | small | arguments)
    try:
        yield llm
    finally:
        vars(llm).clear()  # Whenever its engine is collected, that ends the process groups.
        gc.collect()
