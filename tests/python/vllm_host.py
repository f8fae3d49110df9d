"""vLLM's configs, loader and models on a CPU, without its compiled extension and so without its engine."""

import contextlib
import os
import tempfile

_folder = tempfile.TemporaryDirectory()
os.environ.update(  # Before vLLM reads them. Nothing leaves this host.
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CACHE_ROOT=_folder.name,
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
)

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform


def _attend(self, query, key, value, **_):
    """One whole sequence, with no cache."""
    q, k, v = (x.reshape(len(x), -1, self.head_size).transpose(0, 1) for x in (query, key, value))
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=self.impl.scale, enable_gqa=True
    )
    return out.transpose(0, 1).flatten(1)


# The first three need vLLM's extension or triton-cpu.
Attention.forward = _attend
utils.check_cpu_sgl_kernel = lambda *_: False
CpuPlatform.check_and_update_config = classmethod(lambda *_: None)
registry._run_in_subprocess = lambda inspect: inspect()  # Or each architecture would import vLLM again.


def configure(folder, **arguments):
    """As `vllm serve folder --quantization kernjit`. EngineArgs loads the plugins."""
    defaults = {"quantization": "kernjit", "skip_tokenizer_init": True, "max_model_len": 512}
    defaults |= {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    return EngineArgs(str(folder), **defaults | arguments).create_engine_config()


@contextlib.contextmanager
def serve(config, rank=0, meeting=None):
    """The model as a worker has it after loading. Ranks find each other by the file `meeting`."""
    ranks = config.parallel_config.tensor_parallel_size
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config):
        address = f"file://{meeting or folder + '/meeting'}"
        distributed.init_distributed_environment(ranks, rank, address, rank, "gloo")
        try:
            distributed.initialize_model_parallel(ranks)
            model = get_model(vllm_config=config)
            with set_forward_context(None, config), torch.no_grad():
                yield model
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def logits(model, tokens):
    return model.compute_logits(model(input_ids=tokens, positions=torch.arange(len(tokens))))
