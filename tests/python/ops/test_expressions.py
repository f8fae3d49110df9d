"""Epilogues and prologues."""

import pytest
import torch
from torch.nn.functional import gelu, silu

from kernjit import gemm, get_kernel, quantize
from support import BF16_ROUNDING, all_same_bits, error, kernels_loaded, randn, same_bits, values


def test_an_epilogue_with_broadcast_inputs(device):
    a, b = quantize(randn(device, 3, 20, 128)), quantize(randn(device, 3, 48, 128))
    inputs = {
        "gain": randn(device, 48, dtype=torch.float32),
        "r": randn(device, 48, 20).T,
        "by_batch": randn(device, 3, 1, 1, dtype=torch.float16),
        "by_row": randn(device, 20, 1).expand(20, 48),
        "one": randn(device, 1)[0],
    }
    actual = gemm(a, b, epilogue="gelu_tanh(y) * gain + r * by_batch - by_row / one", inputs=inputs)
    gain, r, by_batch, by_row, one = (tensor.cpu().double() for tensor in inputs.values())
    expected = gelu(values(a) @ values(b).mT, approximate="tanh") * gain + r * by_batch - by_row / one
    assert error(actual, expected) < BF16_ROUNDING


def test_a_gated_epilogue_over_groups(device):
    a, b = quantize(randn(device, 12, 128), "te_1x128"), quantize(randn(device, 2, 64, 128), "te_128x128")
    sizes, weights = torch.tensor([5, 7], device=device), randn(device, 12, 1)
    epilogue = "silu(min(gate, 10)) * clamp(up, -10, 10) * weights"
    actual = gemm(a, b, group_sizes=sizes, epilogue=epilogue, inputs={"weights": weights})
    gate, up = torch.cat([values(a)[:5] @ values(b)[0].T, values(a)[5:] @ values(b)[1].T]).chunk(2, -1)
    assert error(actual, silu(gate.clamp(max=10)) * up.clamp(-10, 10) * weights.cpu()) < BF16_ROUNDING


def test_a_prologue_gives_the_bits_of_its_result(device):
    x, smooth = randn(device, 9, 256), randn(device, 256, dtype=torch.float32)
    actual = quantize(x, "mslk_row", prologue="x * smooth", inputs={"smooth": smooth})
    assert all_same_bits(actual[:2], quantize((x * smooth).bfloat16(), "mslk_row")[:2])


def test_a_residual_of_any_length_takes_one_kernel(device):
    b = quantize(randn(device, 32, 128))
    loaded = []
    for tokens in 1, 2, 7:
        a, r = quantize(randn(device, tokens, 128)), randn(device, tokens, 32)
        actual = gemm(a, b, epilogue="y + r", inputs={"r": r})
        assert error(actual, values(a) @ values(b).T + r.cpu()) < BF16_ROUNDING
        loaded.append(kernels_loaded(device))
    assert loaded[0] == loaded[-1]


def test_an_input_whose_rows_equal_a_named_k(device):
    a, b, r = quantize(randn(device, 64, 64)), quantize(randn(device, 32, 64)), randn(device, 64, 32)
    actual = gemm(a, b, epilogue="y + r", inputs={"r": r}, tokens="k")
    assert error(actual, values(a) @ values(b).T + r.cpu()) < BF16_ROUNDING


def test_under_torch_compile(device):
    def work(x, residual, gain, weight, out):
        smoothed = {"prologue": "x * gain", "inputs": {"gain": gain}}
        first = quantize(x, weight=gain, residual=residual, **smoothed)
        hidden = gemm(first, weight, epilogue="gelu(gate) * up + r", inputs={"r": x})
        gemm(quantize(hidden, **smoothed), weight, out=out[:, 8:], epilogue="y * s", inputs={"s": gain[:1]})
        return hidden

    gain, weight = randn(device, 64), quantize(randn(device, 128, 64))
    compiled = torch.compile(work, fullgraph=True, backend="aot_eager")
    for tokens in 5, 9, 14:
        x, first = randn(device, tokens, 64), [randn(device, tokens, 64), randn(device, tokens, 136)]
        second = [tensor.clone() for tensor in first]
        assert same_bits(
            compiled(x, first[0], gain, weight, first[1]), work(x, second[0], gain, weight, second[1])
        )
        assert all_same_bits(first, second)


def test_a_cuda_graph_sees_new_inputs(gpu):
    a, b, r = quantize(randn(gpu, 8, 128)), quantize(randn(gpu, 32, 128)), randn(gpu, 8, 32)
    gemm(a, b, epilogue="y + r", inputs={"r": r})
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = gemm(a, b, epilogue="y + r", inputs={"r": r})
    r.copy_(randn(gpu, 8, 32))
    graph.replay()
    assert same_bits(out, gemm(a, b, epilogue="y + r", inputs={"r": r}))


@pytest.mark.parametrize(
    ("epilogue", "make_inputs", "kind", "cause"),
    [
        ("y + gian", lambda r: {"gain": r}, ValueError, 'column 5.*did you mean "gain"'),
        ("y + r", lambda r: {"r": r[:3]}, ValueError, "does not broadcast"),
        ("y + r", lambda r: {"r": r.double()}, ValueError, "inputs.r.dtype"),
        ("y + bias", lambda r: {"bias": r}, ValueError, "give the input another"),
        ("y + dims", lambda r: {"dims": r}, ValueError, "give the input another"),
        ("y + r", lambda r: {"r": 2.0}, TypeError, "is a float"),
        ("y + r", lambda r: [r], TypeError, "is a list"),
        ("y", lambda r: dict.fromkeys("cdefghijk", r), ValueError, "at most 8"),
    ],
)
def test_refusals(device, epilogue, make_inputs, kind, cause):
    a = quantize(randn(device, 8, 128))
    with pytest.raises(kind, match=cause):
        gemm(a, a, epilogue=epilogue, inputs=make_inputs(randn(device, 8, 8)))


@pytest.mark.parametrize(
    "recipe", ["vllm_group", "te_1x128", "fbgemm_row", "te_current", "static", "te_delayed"]
)
def test_a_recipe_gives_what_quantize_gives(device, recipe):
    a, b = quantize(randn(device, 21, 128)), quantize(randn(device, 2 * 144, 128))
    scalar = torch.tensor([0.5], device=device)
    multiplier = {"multiplier": scalar} if recipe == "te_delayed" else {}
    static = scalar if recipe == "static" else None
    expected = quantize(gemm(a, b, activation="swiglu"), recipe, scale=static, **multiplier)

    def work(a, b):
        return gemm(a, b, recipe=recipe, out_scale=static, **multiplier, activation="swiglu")

    for actual in work(a, b), torch.compile(work, fullgraph=True, dynamic=True, backend="aot_eager")(a, b):
        assert all_same_bits(actual[:2], expected[:2])
        assert actual[2:5] == expected[2:5]
        assert same_bits(actual.amax, expected.amax) if multiplier else actual.amax is None


def test_rows_of_no_group_are_zeros_in_fp8_too(device):
    a, b = quantize(randn(device, 12, 128)), quantize(randn(device, 2, 128, 128))
    sizes = torch.tensor([5, 3], device=device)
    for recipe in "vllm_group", "fbgemm_row":
        expected = quantize(gemm(a, b, group_sizes=sizes), recipe)
        assert torch.equal(values(gemm(a, b, group_sizes=sizes, recipe=recipe)), values(expected))


def test_traced_shapes_follow_a_symbolic_number_of_tokens(device):
    def work(x, weight):
        hidden = gemm(quantize(x), weight, activation="swiglu", recipe="te_1x128")
        padded = quantize(x, "te_128x128", prologue="gate * up", pad_to=48, pad_rows_to=16, transpose=True)
        results = (*hidden[:2], *padded[:2], *padded.transposed[:2])
        return [tuple(tensor.shape) for tensor in results]

    weight = quantize(randn(device, 272, 64))
    compiled = torch.compile(work, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 5, 130, 257:
        x = randn(device, tokens, 64)
        assert compiled(x, weight) == work(x, weight)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (lambda t: {"recipe": "vllm_group", "out": t}, "give no out or dtype"),
        (lambda t: {"recipe": "vllm_group", "out_scale": t}, 'input of the rule "static" alone'),
        (lambda t: {"recipe": "static"}, "out_scale"),
        (lambda t: {"multiplier": t}, "need a recipe"),
    ],
)
def test_refusals_of_a_recipe(device, keys, cause):
    a = quantize(randn(device, 8, 128))
    with pytest.raises(ValueError, match=cause):
        gemm(a, a, **keys(torch.ones(1, device=device)))


@pytest.mark.parametrize("name", ["stream", "workspace", "max_sms", "overlap", "self", "operands", "r" * 64])
def test_p11_an_input_may_have_any_name(device, name):
    x, r = randn(device, 5, 64), randn(device, 5, 3, 64)[:, -1]
    keys = {"recipe": "te_current", "prologue": f"x + {name}"}  # This recipe needs a workspace.
    expected = quantize(x + r, "te_current")
    assert same_bits(quantize(x, **keys, inputs={name: r}).q, expected.q)

    entry = {"dtype": "bf16", "shape": [5, 64]}
    kernel = get_kernel({"op": "quantize", "x": entry, **keys, "inputs": {name: entry}}, device)
    q, scale, r = torch.zeros_like(expected.q), torch.zeros_like(expected.scale), r.contiguous()
    workspace = torch.empty(kernel.workspace_bytes, dtype=torch.uint8, device=device)
    kernel({name: r}, x=x, q=q, scale=scale, workspace=workspace, max_sms=1, overlap=False, stream=None)
    assert same_bits(q, expected.q)

    spec = {"op": "quantize", "x": entry, **keys, "recipe": "fbgemm_row", "inputs": {name: entry}}
    get_kernel(spec, device)(x=x, q=q, scale=scale.new_empty(5), **{name: r})
    assert same_bits(q, quantize(x + r).q)
