"""gemm with a list of matrices as its weights."""

import pytest
import torch

from kernjit import gemm, pack4, quantize
from support import BF16_ROUNDING, all_same_bits, error, randn, same_bits, values

K = 256


def fp8_parts(device, recipe, *rows):
    return [quantize(randn(device, n, K) * (i + 1), recipe) for i, n in enumerate(rows)]


@pytest.mark.parametrize("recipe", ["fbgemm_row", "te_current", "te_128x128", "te_1x128"])
def test_parts_count_as_joined(device, recipe):
    a, parts = quantize(randn(device, 5, K), "te_1x128"), fp8_parts(device, recipe, 192, 17, 0, 1)
    biases = [randn(device, 192), None, randn(device, 0), randn(device, 1)]
    bias = torch.cat([biases[0], biases[0].new_zeros(17), biases[3]]).cpu()
    expected = values(a) @ torch.cat([values(part) for part in parts]).T + bias
    assert error(gemm(a, parts, biases), expected) < BF16_ROUNDING


def test_a_list_of_one_is_its_matrix(device):
    a, (b,), bias = quantize(randn(device, 5, K)), fp8_parts(device, "fbgemm_row", 24), randn(device, 24)
    assert same_bits(gemm(a, [b], [bias]), gemm(a, b, bias))


def test_two_parts_are_gate_and_up(device):
    a, parts = quantize(randn(device, 5, K), "te_1x128"), fp8_parts(device, "te_128x128", 200, 200)
    gate, up = (values(a) @ values(part).T for part in parts)
    h = gemm(a, parts, activation="swiglu", batch_invariant=True)
    assert error(h, torch.nn.functional.silu(gate) * up) < BF16_ROUNDING
    cast = gemm(a, parts, activation="swiglu", batch_invariant=True, recipe="vllm_group")
    assert all_same_bits(cast[:2], quantize(h, "vllm_group")[:2])


def test_four_bit_parts_give_the_bits_of_the_joined_matrix(device):
    codes = torch.randint(256, (61, K // 2), dtype=torch.uint8).to(device)
    a, scales, rows = quantize(randn(device, 5, K)), randn(device, 61, 2), [35, 17, 9]
    parts = [pack4(*pair, "int4") for pair in zip(codes.split(rows), scales.split(rows), strict=True)]
    joined = pack4(codes, scales, "int4")
    assert same_bits(gemm(a, parts, batch_invariant=True), gemm(a, joined, batch_invariant=True))


def test_compiled_with_any_number_of_tokens(device):
    def work(x, parts, bias, out):
        a = quantize(x)
        gemm(
            a, parts, [bias, None, None], out=out, accumulate=True, epilogue="y * s", inputs={"s": x[0, :56]}
        )
        return gemm(a, parts), *gemm(a, parts[1:], [None, bias[:16]], activation="swiglu", recipe="te_1x128")[
            :2
        ]

    parts, bias = fp8_parts(device, "fbgemm_row", 24, 16, 16), randn(device, 24)
    compiled = torch.compile(work, fullgraph=True, backend="aot_eager")
    for tokens in 5, 9, 14:
        x, outs = randn(device, tokens, K), [torch.ones(tokens, 56, device=device) for _ in range(2)]
        with torch.compiler.set_stance("fail_on_recompile" if tokens > 9 else "default"):
            assert all_same_bits(compiled(x, parts, bias, outs[0]), work(x, parts, bias, outs[1]))
        assert same_bits(*outs)


def test_refusals(device):
    a, parts = quantize(randn(device, 5, K)), fp8_parts(device, "fbgemm_row", 16, 8)
    for b, keys, message in [
        ([], {}, "0 parts"),
        (parts * 3, {}, "6 parts"),
        (parts, {"bias": randn(device, 24)}, "a tensor or None for each"),
        (parts, {"bias": [None]}, "a tensor or None for each"),
        (parts, {"bias": [None, randn(device, 16)]}, r"b\[1\].bias"),
        (parts, {"activation": "swiglu"}, "as many rows each"),
        (parts, {"tokens": "k"}, "weights in parts have a fixed K"),
        (parts, {"epilogue": "y + b1", "inputs": {"b1": randn(device, 24)}}, "b1"),
        ([parts[0], *fp8_parts(device, "te_128x128", 8)], {}, "parts must be alike"),
    ]:
        with pytest.raises(ValueError, match=message):
            gemm(a, b, **keys)
    with pytest.raises(TypeError, match="a list of those"):
        gemm(a, [parts[0], parts[1].q])
