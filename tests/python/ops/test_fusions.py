"""SwiGLU and RMSNorm in quantize, and SwiGLU in gemm."""

import pytest
import torch

import kernjit
from kernjit import gemm, quantize
from support import BF16_ROUNDING, error, randn, same_bits, values

E4M3_ROUNDING = 0.03  # It costs 2.7% in norm.


def swiglu(x):
    gate, up = x.double().chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def rms_norm(x, weight, eps):
    return torch.nn.functional.rms_norm(x.double(), weight.shape, weight.double(), eps)


@pytest.mark.parametrize("recipe", ["fbgemm_row", "te_1x128"])
def test_quantize_swiglu(device, recipe):
    x = randn(device, 37, 400)
    result = quantize(x, recipe, activation="swiglu", transpose=True)
    assert error(values(result), swiglu(x)) < E4M3_ROUNDING
    assert error(values(result.transposed), swiglu(x).T) < E4M3_ROUNDING


@pytest.mark.parametrize(
    ("norm", "eps", "shift"), [(None, 1e-6, 0), ({"eps": 0.5, "weight": "one_plus"}, 0.5, 1)]
)
def test_norm(device, norm, eps, shift):
    x, weight = randn(device, 37, 256), randn(device, 257)[1:]  # An unaligned weight.
    result = quantize(x, "vllm_group", weight=weight, norm=norm)
    assert error(values(result), rms_norm(x, weight.double() + shift, eps)) < E4M3_ROUNDING


def test_norm_in_16_bits_is_what_quantize_casts(device):
    x, weight, residual = randn(device, 37, 256), randn(device, 256), randn(device, 37, 256)
    total, norm = x + residual, {"eps": 0.5}
    fused = quantize(x, weight=weight, norm=norm, residual=residual.clone())
    result = kernjit.rms_norm(x, weight, norm=norm, residual=residual)
    assert result.dtype == x.dtype
    assert same_bits(residual, total)
    assert error(result, rms_norm(total, weight, 0.5)) < BF16_ROUNDING
    assert same_bits(quantize(result).q, fused.q)
    assert kernjit.rms_norm(x.float(), weight, dtype=torch.float16).dtype == torch.float16
    with pytest.raises(ValueError, match="call rms_norm"):
        quantize(x, "none", weight=weight)


def test_residual_is_updated_in_place(device):
    x, weight, whole = randn(device, 37, 256), randn(device, 256), randn(device, 37, 512)
    residual, untouched, version = whole[:, 256:], whole[:, :256].clone(), whole._version
    total = x + residual
    result = quantize(x, weight=weight, residual=residual)
    assert same_bits(residual, total) and same_bits(whole[:, :256], untouched) and whole._version > version
    assert error(values(result), rms_norm(total, weight, 1e-6)) < E4M3_ROUNDING


def test_gemm_swiglu(device):
    a, b, bias = quantize(randn(device, 37, 256)), quantize(randn(device, 272, 256)), randn(device, 272)
    expected = swiglu(values(a) @ values(b).T + bias.cpu())
    assert error(gemm(a, b, bias, activation="swiglu"), expected) < BF16_ROUNDING


def test_compiled_mlp_equals_eager(device):
    weight = randn(device, 128)
    up, down = (quantize(randn(device, *shape) / 8, "te_128x128") for shape in ((512, 128), (128, 128)))

    def mlp(x, residual):
        hidden = gemm(quantize(x, "te_1x128", weight=weight, residual=residual), up, activation="swiglu")
        return gemm(quantize(hidden, "te_1x128", activation="swiglu"), down)

    compiled = torch.compile(mlp, fullgraph=True)
    for tokens in 5, 9:
        x, residuals = randn(device, tokens, 128), randn(device, tokens, 128).repeat(2, 1, 1)
        first, second = map(torch.clone, residuals)
        assert same_bits(compiled(x, first), mlp(x, second))
        assert same_bits(first, second) and not same_bits(first, residuals[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: quantize(x[:, :63], activation="swiglu"), "the last axis of x"),
        (lambda x: quantize(x, activation="gelu"), "swiglu"),
        (lambda x: quantize(x, norm={"eps": 1e-5}), "weight is not passed"),
        (lambda x: quantize(x, weight=x[0, :32]), "weight.shape"),
        (lambda x: quantize(x, residual=x.clone()), 'needs "norm"'),
        (lambda x: quantize(x, weight=x[0], residual=x.float()), "residual.dtype"),
        (lambda x: quantize(x, weight=x[0], residual=x[:2].clone()), "residual has shape"),
        (lambda x: gemm(quantize(x), quantize(x[:3]), activation="swiglu"), "the rows of b"),
    ],
)
def test_bad_input(device, call, message):
    with pytest.raises(ValueError, match=message):
        call(randn(device, 4, 64))
