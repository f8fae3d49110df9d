"""The custom ops: opcheck, torch.compile and CUDA graphs."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kernjit
from kernjit import compat, gemm, nn, quantize
from support import E4M3, all_same_bits, kernels_loaded, randn, rotary_table, same_bits


class Recorder(TorchDispatchMode):
    """Collects the custom ops that a function calls, with their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "kernjit":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def write_and_gather(x, cache):
    q, k, v = x.view(x.shape[0], -1, 32).split([4, 2, 2], dim=1)
    slots, scale = torch.arange(x.shape[0], device=x.device), torch.full((1,), 0.5, device=x.device)
    scales = {"k_scale": scale, "v_scale": scale}
    table = rotary_table(x.device, 32, 32)
    q = kernjit.kv_write(
        k, v, cache[0], cache[1], slots, q=q, cos_sin=table, positions=slots, rope={"style": "gptj"}, **scales
    )
    return q, *kernjit.kv_gather(cache[0], cache[1], slots, **scales)


def new_cache(device):
    return torch.zeros(2, 2, 16, 2, 32, dtype=E4M3, device=device)


def attend(x, **keys):
    cache = x.repeat(2, 2).view(3, 16, 2, 64)
    table = torch.arange(3, device=x.device).repeat(6, 1)
    return kernjit.attention(x.view(6, 4, 64), cache, -cache, table, table.sum(1) * 7, **keys)


def small_moe(x, **keys):
    w1, w2 = quantize(x.expand(3, 6, 256)), quantize(x.view(3, 256, 2).repeat(1, 1, 3))
    return kernjit.moe(
        x, w1, w2, *kernjit.route(x[:, :3], 2), epilogue="y * s", inputs={"s": x[0, :6]}, **keys
    )


def in_four_bits(x):
    codes = x.view(torch.uint8)[:, :128]
    return kernjit.pack4(codes, x[:, :2], "int4", codes[:, :2] % 16)


CALLS = {
    "rows": lambda x: kernjit.dequantize(quantize(x.view(2, 3, 256), pad_to=96)),
    "groups": lambda x: quantize(x, "te_1x128", transpose=True, pad_rows_to=7),
    "blocks": lambda x: quantize(x, "te_128x128", transpose=True),
    "one row": lambda x: quantize(x[0], "vllm_group"),
    "static": lambda x: quantize(x, "static", scale=kernjit.amax(x), transpose=True),
    "delayed": lambda x: quantize(x, "te_delayed", multiplier=x.new_ones(1).float(), transpose=True),
    "swiglu": lambda x: quantize(x, "te_1x128", activation="swiglu", pad_to=96, transpose=True),
    "norm": lambda x: quantize(x, weight=x[0], norm={"eps": 1e-5}),
    "residual": lambda x: quantize(x, weight=x[0], residual=x.clone()),
    "rms_norm": lambda x: kernjit.rms_norm(x, x[0], dtype=torch.float32),
    "rms_norm residual": lambda x: kernjit.rms_norm(x, x[0], residual=x.clone()),
    "delayed residual": lambda x: quantize(
        x, "te_delayed", multiplier=x.new_ones(1).float(), weight=x[0], residual=x.clone()
    ),
    "gemm swiglu": lambda x: gemm(quantize(x), quantize(x), activation="swiglu"),
    "gemm": lambda x: gemm(quantize(x), quantize(x), x[0, :6]),
    "gemm_out": lambda x: gemm(quantize(x), quantize(x), out=x.new_ones(6, 6), accumulate=True),
    "prologue": lambda x: quantize(x, prologue="gate * s", inputs={"s": x[0, :128]}),
    "prologue and residual": lambda x: quantize(
        x, prologue="x * s", inputs={"s": x[0]}, weight=x[0], residual=x.clone()
    ),
    "epilogue": lambda x: gemm(quantize(x), quantize(x), epilogue="up + r", inputs={"r": x[:, :3]}),
    "epilogue into out": lambda x: gemm(
        quantize(x), quantize(x), out=x.new_ones(6, 6), epilogue="y + r", inputs={"r": x[:, :6]}
    ),
    "gemm to fp8": lambda x: gemm(quantize(x), quantize(x), recipe="te_1x128"),
    "gemm of 4 bits": lambda x: gemm(quantize(x), in_four_bits(x), activation="swiglu"),
    "gemm in parts": lambda x: gemm(quantize(x), [quantize(x), quantize(x[:2])], [None, x[0, :2]]),
    "parts of 4 bits to fp8": lambda x: gemm(
        quantize(x), [in_four_bits(x)] * 2, epilogue="up + r", inputs={"r": x[:, :6]}, recipe="te_1x128"
    ),
    "moe": small_moe,
    "moe into out": lambda x: small_moe(x, out=x.clone()),
    "kv": lambda x: write_and_gather(x, new_cache(x.device)),
    "attention": lambda x: attend(x, score="s * t", inputs={"t": x[0, :4]}, return_lse=True),
    "attention into out": lambda x: attend(x, out=x.new_ones(6, 4, 64), return_lse=True),
    "attention to fp8": lambda x: attend(x, recipe="te_delayed", multiplier=x.new_ones(1).float()),
    "linear": lambda x: nn.Linear(256, 32, device=x.device).requires_grad_(False)(x),
    "experts": lambda x: nn.grouped_linear(x, x.view(2, 3, 256), torch.tensor([1, 4], device=x.device)),
}


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(device, name, monkeypatch):
    # opcheck looks for changed inputs with allclose, which PyTorch lacks for FP8. Widening is exact.
    allclose = torch.allclose
    monkeypatch.setattr(
        torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options)
    )
    with Recorder() as recorder:
        CALLS[name](randn(device, 6, 256))
    assert recorder.calls
    for op, arguments in recorder.calls:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_fullgraph_with_any_number_of_tokens(device):
    def work(x, weight, cache):
        y = gemm(quantize(x, "te_1x128"), weight)
        return *write_and_gather(y, cache), *compat.per_token_group_quant_fp8(
            y, 128, column_major_scales=True
        )

    weight = quantize(randn(device, 256, 128), "te_128x128")
    compiled = torch.compile(work, fullgraph=True, backend="aot_eager")
    for tokens in 5, 9, 14, 23:
        x, caches = randn(device, tokens, 128), [new_cache(device), new_cache(device)]
        with torch.compiler.set_stance("fail_on_recompile" if tokens > 9 else "default"):
            assert all_same_bits(compiled(x, weight, caches[0]), work(x, weight, caches[1]))
        assert same_bits(*caches)


def test_inductor_with_dynamic_shapes(device):
    def work(x, weight, cache):
        q, scale = compat.per_token_group_quant_fp8(x, 128)
        y = gemm(kernjit.Quantized(q, scale, (1, 128)), weight)
        k, v = y.view(-1, 4, 32).chunk(2, dim=1)
        one = torch.ones((), device=x.device)
        slots = torch.arange(x.shape[0], device=x.device)
        compat.reshape_and_cache_flash(k, v, cache[0], cache[1], slots, "fp8", one, one)
        return y

    x, weight = randn(device, 5, 256), quantize(randn(device, 128, 256), "deepgemm_128x128")
    caches = [new_cache(device).view(torch.uint8) for _ in range(2)]
    assert same_bits(
        torch.compile(work, fullgraph=True, dynamic=True)(x, weight, caches[0]), work(x, weight, caches[1])
    )
    assert same_bits(*caches)


@pytest.mark.parametrize(
    "recipe", [nn.BlockScaling(), nn.CurrentScaling(), nn.DelayedScaling(history=4)], ids=repr
)
def test_compiled_training_equals_eager(device, recipe):
    torch.compiler.reset()
    eager = nn.Linear(128, 48, bias=False, device=device, recipe=recipe)
    other = copy.deepcopy(eager)
    results = []
    for layer, forward in (eager, eager), (other, torch.compile(other, fullgraph=True)):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for _ in range(3):
            x = randn(device, 21, 128).requires_grad_()
            forward(x).backward(randn(device, 21, 48))
            optimizer.step()
            nn.step(layer)
        results.append([x.grad, *layer.state_dict().values()])
    assert all_same_bits(*results)


def test_a_compiled_layer_does_not_save_an_input_that_follows_from_saved_tensors(device):
    first, second = (
        nn.Linear(*sizes, device=device, dtype=torch.bfloat16) for sizes in [(128, 384), (384, 128)]
    )
    x, dy, saved = randn(device, 64, 128).requires_grad_(), randn(device, 64, 128), []

    def mlp(x):
        return second(first(x).square())

    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = torch.compile(mlp, fullgraph=True, backend="aot_eager_decomp_partition")(x)
    assert [t.dtype for t in saved if t.numel() == 64 * 384] == [torch.bfloat16]
    weights = [first.weight, second.weight]
    assert all(
        map(torch.equal, torch.autograd.grad(y, weights, dy), torch.autograd.grad(mlp(x), weights, dy))
    )


def test_compiled_training_with_any_number_of_tokens_needs_no_further_kernel(device):
    layer = nn.Linear(128, 64, device=device, dtype=torch.bfloat16)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")

    def both_passes(tokens):
        x = randn(device, tokens, 128).requires_grad_()
        torch._dynamo.mark_dynamic(x, 0)
        compiled(x).sum().backward()

    both_passes(20)
    before = kernels_loaded(device)
    both_passes(27)
    assert kernels_loaded(device) == before


def test_cuda_graph_sees_new_inputs_and_weights(gpu):
    layer, x, cache = (
        nn.Linear(128, 256, device=gpu).requires_grad_(False),
        randn(gpu, 5, 128),
        new_cache(gpu),
    )
    slots, scale = torch.arange(5, device=gpu), torch.ones(1, device=gpu)

    def work():
        y = layer(x)
        k, v = y[:, :128].view(5, 4, 32).chunk(2, dim=1)
        kernjit.kv_write(k, v, *cache, slots, k_scale=scale, v_scale=scale)
        return quantize(y, "te_current").q, *kernjit.kv_gather(*cache, slots, k_scale=scale, v_scale=scale)

    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = work()
    x.normal_(), layer.weight.normal_()
    graph.replay()
    assert all_same_bits(captured, work())


def test_p1_an_eager_call_sees_the_steps_of_a_graph(gpu):
    layer, x = nn.Linear(128, 128, False, gpu, torch.bfloat16), randn(gpu, 16, 128)
    with torch.no_grad():
        before = layer(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            layer(x)
            layer.weight.mul_(2)
        for factor in 2, 4:
            graph.replay()
            assert same_bits(layer(x), before * factor)


def test_cuda_graphs_of_torch_compile(gpu):
    weight = quantize(randn(gpu, 256, 128))
    layer = nn.Linear(256, 128, device=gpu, dtype=torch.bfloat16, recipe=nn.Rowwise()).requires_grad_(False)

    def work(x):
        return layer(gemm(quantize(x), weight))

    compiled = torch.compile(work, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # It warms up, records, and then replays.
        x = randn(gpu, 5, 128)
        layer.weight.normal_()
        assert same_bits(compiled(x), work(x))


def test_options_that_change_between_calls(device):
    def work(x, group_size, eps):
        return compat.per_token_group_quant_fp8(x, group_size, eps)

    compiled, x = torch.compile(work, fullgraph=True, backend="aot_eager"), randn(device, 5, 128)
    for options in (128, 1e-10), (64, 8.0), (64, 16.0):
        assert all_same_bits(compiled(x, *options), work(x, *options))
