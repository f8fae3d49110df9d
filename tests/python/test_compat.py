"""Each function against the formula of its original."""

import pytest
import torch

import kernjit
from kernjit import compat
from support import BF16_ROUNDING, E4M3, E5M2, error, norm_and_rope, randn, rotary_table, same_bits


def rowwise(device, *shape):
    q, scale = compat.quantize_fp8_row(randn(device, *shape))
    return q, scale, q.float() * scale[..., None]


@pytest.mark.parametrize("shape", [(40,), (3, 40), (2, 3, 5, 40)])
def test_quantize_fp8_row(device, shape):
    a = randn(device, *shape)
    q, scale = compat.quantize_fp8_row(
        a, torch.tensor([2.0], device=device), output_device="cpu", align_rows_to=16
    )
    a = torch.nn.functional.pad(a.cpu().float(), (0, 8))
    multiplier = torch.tensor(448.0) / a.abs().amax(-1).clamp(max=2)
    assert q.is_cpu and same_bits(scale, 1 / multiplier)
    assert same_bits(q, (a * multiplier[..., None]).clamp(-448, 448).to(E4M3))


def test_quantize_fp8_row_jagged(device):
    a = randn(device, 2, 5, 32)
    q, _ = compat.quantize_fp8_row(a, zero_start_index_M=torch.tensor([[5, 2]], device=device))
    a[1, 2:] = 0
    assert same_bits(q, compat.quantize_fp8_row(a)[0])


def test_f8f8bf16_rowwise(device):
    (xq, xs, x), (wq, ws, w), bias = rowwise(device, 2, 5, 64), rowwise(device, 16, 64), randn(device, 16)
    out = compat.f8f8bf16_rowwise(xq, wq, xs.flatten(), ws[:, None], bias)
    assert out.dtype == torch.bfloat16 and error(out, x @ w.T + bias) < BF16_ROUNDING


def test_f8f8bf16_rowwise_batched(device):
    (xq, xs, x), (wq, ws, w), bias = (
        rowwise(device, 2, 5, 64),
        rowwise(device, 2, 16, 64),
        randn(device, 2, 16),
    )
    output = randn(device, 2, 5, 16)
    assert compat.f8f8bf16_rowwise_batched(xq, wq, xs, ws, bias, output=output) is output
    assert error(output, x @ w.mT + bias[:, None]) < BF16_ROUNDING


def test_f8f8bf16_rowwise_grouped_stacked(device):
    (xq, xs, x), (wq, ws, w) = rowwise(device, 9, 64), rowwise(device, 3, 16, 64)
    out = compat.f8f8bf16_rowwise_grouped_stacked(xq, wq, xs, ws, torch.tensor([4, 0, 5], device=device))
    assert error(out, torch.cat([x[:4] @ w[0].T, x[4:] @ w[2].T])) < BF16_ROUNDING


@pytest.mark.parametrize("scale", [0.5, [0.5, 3.0]])
def test_bmm_fp8(device, scale):
    a, b = randn(device, 2, 5, 64, dtype=E4M3), randn(device, 2, 16, 64, dtype=E5M2).mT
    scale = torch.tensor(scale, device=device)
    out = compat.bmm_fp8(a, b, scale, torch.tensor(2.0, device=device), torch.float16)
    assert out.dtype == torch.float16
    assert error(out, a.float() @ b.float() * scale.view(-1, 1, 1) * 2) < 1e-3


@pytest.mark.parametrize(
    ("options", "strides"),
    [
        ({}, (3, 1)),
        ({"column_major_scales": True}, (1, 5)),
        ({"column_major_scales": True, "tma_aligned_scales": True, "use_ue8m0": True}, (1, 8)),
    ],
)
def test_per_token_group_quant_fp8(device, options, strides):
    x = randn(device, 5, 192)
    q, scale = compat.per_token_group_quant_fp8(x, 64, **options)
    groups = x.cpu().float().view(5, 3, 64)
    expected = groups.abs().amax(-1) / torch.tensor([448.0])
    if "use_ue8m0" in options:
        expected = expected.log2().ceil().exp2()
    assert scale.stride() == strides and same_bits(scale, expected)
    assert same_bits(q, (groups / expected[..., None]).to(E4M3).view(5, 192))
    out_q = torch.empty_like(q)
    assert compat.per_token_group_quant_fp8(x, 64, out_q=out_q, **options)[0] is out_q and same_bits(out_q, q)


def test_per_token_group_quant_fp8_takes_any_batch_with_one_kernel(device):
    x = randn(device, 3, 4, 128)
    flat = compat.per_token_group_quant_fp8(x.view(12, 128), 64)
    compiles = kernjit.counters(device).compiles
    for count in 2, 3:
        results = compat.per_token_group_quant_fp8(x[:count], 64)
        assert all(same_bits(a, b.view(3, 4, -1)[:count]) for a, b in zip(results, flat, strict=True))
    assert kernjit.counters(device).compiles == compiles


@pytest.mark.parametrize(("name", "dtype"), [("auto", torch.bfloat16), ("fp8", E4M3), ("fp8_e5m2", E5M2)])
def test_reshape_and_cache_flash(device, name, dtype):
    k, v = randn(device, 2, 4, 2, 32)
    caches = torch.zeros(2, 3, 16, 2, 32, dtype=dtype if name == "auto" else torch.uint8, device=device)
    scale = torch.tensor(0.25, device=device)
    compat.reshape_and_cache_flash(
        k, v, *caches, torch.tensor([20, -1, 3], device=device), name, scale, scale
    )
    expected = torch.zeros(2, 48, 2, 32, device=device)
    expected[:, [20, 3]] = torch.stack([k, v])[:, [0, 2]].float() * (1 if name == "auto" else 4)
    assert same_bits(caches.view(dtype).flatten(1, 2), expected.to(dtype))


@pytest.mark.parametrize("shuffle", [False, True])
def test_aiter_fused_write(device, shuffle):
    qkv, weights, table = randn(device, 3, 8 * 32), randn(device, 2, 32), rotary_table(device, 50, 16)
    positions, slots = torch.tensor([3, 49, 0], device=device), torch.tensor([17, 2, 31], device=device)
    k_cache, v_cache = torch.zeros(2, 32, 2, 32, dtype=E4M3, device=device)
    q_out, (k_out, v_out) = randn(device, 3, 4, 32), torch.zeros(2, 3, 2, 32, dtype=E4M3, device=device)
    compat.fused_qk_norm_rope_cache_pts_quant_shuffle(
        qkv, *weights, table, positions, 3, 4, 2, 2, 32, True, 1e-6, q_out, k_cache, v_cache, slots,
        torch.tensor(0.04), torch.tensor(0.5), k_out, v_out, True, shuffle, 16 * shuffle, 16 * shuffle, 16,
    )  # fmt: skip
    q, k, v = qkv.view(3, 8, 32).split([4, 2, 2], dim=1)
    assert error(q_out, norm_and_rope(q, weights[0], table, positions)) < BF16_ROUNDING
    assert error(k_out.float() * 0.04, norm_and_rope(k, weights[1], table, positions)) < 0.04
    assert same_bits(v_out, (v * 2).to(E4M3))
    k_cache, v_cache = k_cache.float(), v_cache.float()
    if shuffle:
        k_cache = k_cache.view(2, 2, 2, 16, 16).permute(0, 3, 1, 2, 4).reshape(32, 2, 32)
        v_cache = v_cache.view(2, 2, 1, 32, 16).permute(0, 2, 4, 1, 3).reshape(32, 2, 32)
    assert torch.equal(k_cache[slots], k_out.float()) and torch.equal(v_cache[slots], v_out.float())
