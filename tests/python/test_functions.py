"""quantize, dequantize, amax and gemm."""

import pytest
import torch

import kernjit
from kernjit import Quantized, gemm, quantize
from support import BF16_ROUNDING, E5M2, error, randn, same_bits, values

GEMM_ERROR = 4e-4  # What the kernel promises before it rounds its output.


@pytest.mark.parametrize("recipe", ["fbgemm_row", "vllm_group", "te_1x128", "te_128x128", "te_current"])
def test_round_trip(device, recipe):
    x = randn(device, 37, 200)
    result = quantize(x, recipe, transpose=True)
    assert error(values(result), x) < 0.03
    assert error(values(result.transposed), x.T) < 0.03
    assert same_bits(kernjit.dequantize(result, torch.float32), values(result).float())


def test_recipe_fields_and_padding(device):
    result = quantize(randn(device, 3, 50), {"preset": "te_1x128", "format": E5M2}, pad_to=64, pad_rows_to=8)
    assert (result.q.dtype, result.q.shape, result.block, result.layout) == (E5M2, (8, 64), (1, 128), "gemm")


def test_given_scales(device):
    x, half = randn(device, 5, 64), torch.tensor([0.5], device=device)
    static = quantize(x, "static", scale=half)
    assert static.scale is half
    assert same_bits(static.q, (x * 2).to(static.q.dtype))
    delayed = quantize(x, "te_delayed", multiplier=1 / half)
    assert same_bits(delayed.q, static.q) and same_bits(delayed.scale, half)
    assert delayed.amax.item() == kernjit.amax(x).item() == x.abs().max().item()
    assert quantize(x, "te_current", amax=half * 448).scale.item() == 0.5


def test_a_view_never_meets_the_kernel_of_another(device):
    whole = randn(device, 80, 80)
    flat = whole.flatten()
    views = [
        flat[:1024].view(32, 32),
        whole[:32, :32],
        whole[:32, :32].T,
        whole[1:33, 1:33],
        whole[:64:2, :64:2],
    ]
    views += [
        flat[1:1025].view(32, 32),
        whole[:1, :32].expand(32, 32),
        whole[:32, :48],
        whole[:9, :32],
        whole[:0],
    ]
    for x in views * 2:
        actual, expected = quantize(x), quantize(x.clone(memory_format=torch.contiguous_format))
        assert same_bits(actual.q, expected.q) and same_bits(actual.scale, expected.scale)


def test_token_count_causes_no_compile(device):
    weight = quantize(randn(device, 32, 128), "te_128x128")

    def work(tokens):
        gemm(quantize(randn(device, tokens, 128), "te_1x128"), weight)
        quantize(randn(device, 128, tokens + 1).T)  # Its stride grows with the tokens.
        return kernjit.counters(device).compiles

    assert work(6000) == work(6003)


@pytest.mark.parametrize("recipes", [("fbgemm_row",) * 2, ("te_1x128", "te_128x128"), ("te_current",) * 2])
def test_gemm(device, recipes):
    a, b = quantize(randn(device, 37, 256), recipes[0]), quantize(randn(device, 130, 256), recipes[1])
    bias = randn(device, 130)
    expected = values(a) @ values(b).T + bias.cpu()
    assert error(gemm(a, b, bias, dtype=torch.float32), expected) < GEMM_ERROR


def test_gemm_accumulates_into_a_view(device):
    a, b = quantize(randn(device, 9, 64)), quantize(randn(device, 16, 64))
    whole = torch.ones(9, 48, device=device)
    version = whole._version
    gemm(a, b, out=whole[:, 16:32], accumulate=True)
    assert error(whole[:, 16:32], values(a) @ values(b).T + 1) < GEMM_ERROR
    assert whole[:, :16].eq(1).all() and whole[:, 32:].eq(1).all()
    assert whole._version > version


def test_batch_invariant_with_constant_weights(device):
    x, b = randn(device, 300, 4096), quantize(randn(device, 64, 4096))
    b.scale.cpu()  # Now no kernel still writes b.
    options = {"dtype": torch.float32, "batch_invariant": True, "constant_weights": True}
    assert same_bits(gemm(quantize(x[:3]), b, **options), gemm(quantize(x), b, **options)[:3])


def test_masked_batches(device):
    a, b = quantize(randn(device, 2, 9, 64)), quantize(randn(device, 2, 16, 64))
    out = torch.zeros(2, 9, 16, device=device, dtype=torch.bfloat16)
    gemm(a, b, out=out, row_counts=torch.tensor([9, 4], device=device))
    expected = values(a) @ values(b).mT
    expected[1, 4:] = 0
    assert error(out, expected) < BF16_ROUNDING


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, a: quantize(x, "te_1x129"), "did you mean"),
        (lambda x, a: quantize(x.int()), "x.dtype"),
        (lambda x, a: quantize(x[0, 0]), "x.shape"),
        (lambda x, a: quantize(x, "static"), "scale is not passed"),
        (lambda x, a: quantize(x, scale=a.scale), 'input of the rule "static"'),
        (lambda x, a: gemm(a, quantize(x[:, :32])), "its K is 32 while that of a is 64"),
        (lambda x, a: gemm(a, Quantized(a.q, a.scale, "tensor")), "b_scale has shape"),
        (lambda x, a: gemm(a, a, accumulate=True), "needs an out"),
        (lambda x, a: gemm(a, a, out=x, dtype=torch.float16), "out is torch.bfloat16"),
        (lambda x, a: gemm(a, a, out=x), "out.shape"),
    ],
)
def test_bad_input(device, call, message):
    x = randn(device, 4, 64)
    with pytest.raises(ValueError, match=message):
        call(x, quantize(x))
