"""The plugin's rewriting of traced graphs: what it fuses is right, and what it cannot is left alone."""

import pytest
import torch

import vllm_host as host  # First, since it sets up vLLM.

# isort: split
import vllm
from vllm.model_executor.layers import activation, layernorm
from vllm.model_executor.layers.linear import ReplicatedLinear

from kernjit.vllm import _hooks
from kernjit.vllm._fusion import fuse
from support import error, kernels_loaded, randn, same_bits
from vllm_checkpoints import KINDS, STATIC_SCALE, quantized, twin_logits, typical_error, write

F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("cpu")
# A fused step rounds to 16 bits less often, which moves a few FP8 codes to their neighbours.
ROUNDED_ONCE = 0.03


def launches(module):
    """The graph's custom ops, with a mark on a quantize that has a norm."""
    names = []
    for node in module.graph.nodes:
        namespace, _, name = str(node.target).removesuffix(".default").partition(".")
        if namespace in ("kernjit", "vllm", "vllm_ir"):
            has_norm = name == "quantize" and node.args[7] is not None
            names.append("norm+quantize" if has_norm else name.removesuffix(".maybe_inplace"))
    return " ".join(names)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("static")
    write(folder, KINDS["fp8_static"], "qwen3", num_hidden_layers=1)
    return folder


@pytest.fixture
def layers(folder):
    with host.serve(host.configure(folder), load=False), vllm.ir.enable_torch_wrap(True):
        config = vllm.config.get_current_vllm_config()

        def linear(rows, input_scale=STATIC_SCALE):
            layer = ReplicatedLinear(
                256, rows, False, params_dtype=torch.bfloat16, quant_config=config.quant_config
            )
            layer.weight.data, layer.weight_scale[0], _ = quantized(torch.randn(rows, 256) / 16, "tensor")
            layer.input_scale[0], layer.return_bias = input_scale, False
            layer.quant_method.process_weights_after_loading(layer)
            return layer

        made = {"wide": linear(512), "one": linear(256), "other": linear(256, 0.02)}
        made |= {
            "norm": layernorm.RMSNorm(256, dtype=torch.bfloat16),
            "gemma": layernorm.GemmaRMSNorm(256).bfloat16(),
        }
        for name in "norm", "gemma":
            made[name].weight.data += torch.randn(256) / 4
        yield torch.nn.ModuleDict(made)


def check(function, layers, expected):
    """Gives the inputs' bits back too, since a residual sum must overwrite nothing of the caller's."""
    graphs = []

    def backend(module, _):
        fuse(module, vllm.config.get_current_vllm_config())
        graphs.append(launches(module))
        return module

    torch.compiler.reset()
    x = randn("cpu", 9, 256)
    torch._dynamo.mark_dynamic(given := x.clone(), 0)
    found = torch.compile(function, backend=backend, fullgraph=True)(layers, given)
    assert graphs == [expected]
    assert same_bits(given, x)
    for ours, theirs in zip(found, function(layers, x), strict=True):
        assert error(ours, theirs) < ROUNDED_ONCE


ACTIVATIONS = {
    "swiglu": activation.SiluAndMul.forward_native,
    "gelu": lambda y: F.gelu(y[:, :256], approximate="tanh") * y[:, 256:],
    "up first": lambda y: F.silu(y.chunk(2, -1)[1]) * y.chunk(2, -1)[0],
    "clamped": lambda y: (
        torch.sigmoid(1.7 * y[:, :256].clamp(max=0.5)) * (torch.clamp(y[:, 256:], -1, 1) + 1)
    ),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_becomes_an_epilogue(name, layers):
    check(lambda m, x: [m.other(ACTIVATIONS[name](m.wide(x)))], layers, "quantize gemm_fp8 gemm")


def test_an_activation_needs_no_gate(layers):
    check(lambda m, x: [m.other(torch.square(F.relu(m.one(x))))], layers, "quantize gemm_fp8 gemm")


def also_returned(m, x):
    h = F.silu(m.one(x))
    return m.other(h), h


def overwritten(m, x):
    y = m.wide(x)
    y[:, :7] = 3
    return [m.other(ACTIVATIONS["swiglu"](y))]


@pytest.mark.parametrize(
    "function",
    [
        also_returned,
        overwritten,
        lambda m, x: [m.other(F.silu(m.one(x)[:, list(range(255, -1, -1))]))],
        lambda m, x: [m.other(F.silu(m.wide(x).view(-1, 256)[: len(x)]))],
        lambda m, x: [m.other(F.softplus(m.one(x)))],
        lambda m, x: [m.other(F.silu(m.one(x)) * x)],
        lambda m, x: [m.other(F.silu((y := m.wide(x))[:, ::2]) * y[:, 1::2])],
        lambda m, x: [m.other(F.silu((y := m.wide(x))[:, 128:384]) * y[:, 256:])],
        lambda m, x: [m.other(F.silu((y := m.wide(x))[:1, :256]) * y[:, 256:])],
        lambda m, x: [m.other(torch.add((y := m.wide(x))[:, :256], y[:, 256:], alpha=3))],
    ],
)
def test_other_math_stays_between_the_layers(function, layers):
    check(function, layers, "quantize gemm quantize gemm")


def residual_in_the_norm(m, x, norm="norm"):
    h, residual = m[norm](m.one(x), x + 1)
    return m.other(h), residual


def residual_before_the_norm(m, x):
    residual = x[None] + m.one(x)[None]
    return m.other(m.norm(residual)), residual


def result_is_also_returned(m, x):
    y = m.one(x)
    return m.other(m.norm(x + y)), y


def input_changes_after_the_norm(m, x):
    x = x + 1
    h = m.norm(x)
    x *= torch.arange(256)
    return m.one(h), x


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: [m.one(m.norm(x))], "norm+quantize gemm"),
        (lambda m, x: [m.one(m.gemma(x))], "norm+quantize gemm"),
        (lambda m, x: [m.one(h := m.norm(x)), m.one(h)], "norm+quantize gemm gemm"),
        (input_changes_after_the_norm, "norm+quantize gemm"),
        (residual_in_the_norm, "quantize gemm quantize_residual gemm"),
        (lambda m, x: residual_in_the_norm(m, x, "gemma"), "quantize gemm quantize_residual gemm"),
        (residual_before_the_norm, "quantize gemm quantize_residual gemm"),
        (result_is_also_returned, "quantize gemm norm+quantize gemm"),
        # The layers' static scales differ, or the norm's result is needed in 16 bits.
        (lambda m, x: [m.one(h := m.norm(x)), m.other(h)], "rms_norm quantize gemm quantize gemm"),
        (lambda m, x: [m.one(h := m.norm(x)), h], "rms_norm quantize gemm"),
    ],
)
def test_a_norm_moves_into_a_quantize_that_alone_reads_it(function, expected, layers):
    check(function, layers, expected)


ATTENTION = "gemm kernjit_store unified_attention_with_output quantize gemm"
MLP = "quantize_residual gemm_fp8 gemm"


@pytest.mark.parametrize(
    ("family", "name", "second_mlp", "last_norm"),
    [
        ("qwen3_moe", "fp8_block", "fused_add_rms_norm moe_forward", "fused_add_rms_norm"),
        ("llama", "compressed_channel", MLP, "rms_norm"),  # Through vLLM's Transformers backend.
    ],
)
def test_one_fused_graph_serves_every_length(family, name, second_mlp, last_norm, tmp_path, monkeypatch):
    graphs = []
    monkeypatch.setattr(
        _hooks, "fuse", lambda module, config: (fuse(module, config), graphs.append(launches(module)))
    )
    write(tmp_path, KINDS[name], family)
    tokens = torch.randint(256, [300])
    expected = twin_logits(tmp_path, tokens)
    with host.serve(host.configure(tmp_path, **host.compiled())) as model:
        host.logits(model, tokens[:64])
        loaded = kernels_loaded("cpu")
        for length in 1, 7, 300:
            assert typical_error(host.logits(model, tokens[:length]), expected[:length]) < 0.1
        assert kernels_loaded("cpu") == loaded
    assert graphs == [
        f"norm+quantize {ATTENTION} {MLP} quantize_residual {ATTENTION} {second_mlp} {last_norm}"
    ]
