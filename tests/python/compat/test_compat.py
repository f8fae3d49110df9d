"""Each function against the formula of its original."""

import pytest
import torch

from kernjit import compat
from support import (
    BF16_ROUNDING,
    E4M3,
    E5M2,
    error,
    kernels_loaded,
    norm_and_rope,
    randn,
    rotary_table,
    same_bits,
)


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


@pytest.mark.parametrize(("eps_opt", "floor"), [(1 / 512, 1 / 512), (None, 1e-12)])
def test_p5_quantize_fp8_row_with_the_floor_of_mslk(device, eps_opt, floor):
    a = randn(device, 3, 40) * torch.tensor([[1], [1e-5], [0]], device=device, dtype=torch.bfloat16)
    q, scale = compat.quantize_fp8_row(a, None, None, True, None, None, eps_opt)
    expected = a.cpu().float().abs().amax(-1).clamp(min=floor) / torch.tensor([448.0])
    assert same_bits(scale, expected) and same_bits(q, (a.cpu().float() / expected[:, None]).to(E4M3))


def test_quantize_fp8_row_jagged(device):
    a = randn(device, 2, 5, 32)
    q, _ = compat.quantize_fp8_row(a, zero_start_index_M=torch.tensor([[5, 2]], device=device))
    a[1, 2:] = 0
    assert same_bits(q, compat.quantize_fp8_row(a)[0])


def test_f8f8bf16_rowwise(device):
    (xq, xs, x), (wq, ws, w), bias = rowwise(device, 2, 5, 64), rowwise(device, 16, 64), randn(device, 16)
    out = compat.f8f8bf16_rowwise(xq, wq, xs.flatten(), ws[:, None], bias)
    assert out.dtype == torch.bfloat16 and error(out, x @ w.T + bias) < BF16_ROUNDING


def test_p5_f8f8bf16_rowwise_of_one_token_without_its_axis(device):
    (xq, xs, x), (wq, ws, w) = rowwise(device, 64), rowwise(device, 16, 64)
    assert error(compat.f8f8bf16_rowwise(xq, wq, xs, ws), w @ x) < BF16_ROUNDING


def test_p4_rowwise_functions_take_one_scale_for_each_expert(device):
    (xq, xs, x), (wq, _, _) = rowwise(device, 9, 64), rowwise(device, 3, 16, 64)
    ws, sizes = torch.tensor([0.5, 1, 2], device=device), torch.tensor([4, 0, 5], device=device)
    out = compat.f8f8bf16_rowwise_grouped_stacked(xq, wq, xs, ws.bfloat16(), sizes)
    assert error(out, torch.cat([x[:4] @ wq[0].float().T / 2, x[4:] @ wq[2].float().T * 2])) < BF16_ROUNDING
    with pytest.raises(ValueError, match=r"w_scale has shape \[2\]"):
        compat.f8f8bf16_rowwise_grouped_stacked(xq, wq, xs, ws[:2], sizes)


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


def test_p5_bmm_fp8_never_takes_row_scales_for_batch_scales(device):
    a, b = randn(device, 4, 4, 64, dtype=E4M3), randn(device, 4, 4, 64, dtype=E4M3).mT
    scale, one = torch.tensor([1.0, 2, 3, 4], device=device), torch.ones(1, device=device)
    for shape in (4,), (4, 1), (1, 4), (1, 4, 1), (1, 1, 4):
        with pytest.raises(ValueError, match=r"A_scale has shape .* or \[4, 1, 1\]"):
            compat.bmm_fp8(a, b, scale.view(shape), one, torch.float16)
        with pytest.raises(ValueError, match="B_scale has shape"):
            compat.bmm_fp8(a, b, one, scale.view(shape), torch.float16)
    out = compat.bmm_fp8(a, b, one, scale.view(4, 1, 1), torch.float16, None, "cublas")
    assert error(out, a.float() @ b.float() * scale.view(4, 1, 1)) < 1e-3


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


def test_p5_the_floor_under_ue8m0(device):
    x = torch.tensor([0, 1e-9, 1e-6], device=device).repeat_interleave(64)
    q, scale = compat.per_token_group_quant_fp8(x, 64, use_ue8m0=True)
    assert scale.tolist() == [2**-33, 2**-33, 2**-28]  # The least power of two above 1e-10.
    assert same_bits(q, (x / scale.repeat_interleave(64)).to(E4M3))
    with pytest.raises(ValueError, match=r"out_q has shape \[2, 192\]"):
        compat.per_token_group_quant_fp8(x, 64, out_q=torch.empty(2, 192, dtype=E4M3, device=device))


def test_per_token_group_quant_fp8_takes_any_batch_with_one_kernel(device):
    x = randn(device, 3, 4, 128)
    flat = compat.per_token_group_quant_fp8(x.view(12, 128), 64)
    loaded = kernels_loaded(device)
    for count in 2, 3:
        results = compat.per_token_group_quant_fp8(x[:count], 64)
        assert all(same_bits(a, b.view(3, 4, -1)[:count]) for a, b in zip(results, flat, strict=True))
    assert kernels_loaded(device) == loaded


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


def with_ties():
    """Every bfloat16 from 2^-9 to 2^7. Some land on a tie, where a reciprocal's rounding would show."""
    return torch.arange(0x3B00, 0x4300, dtype=torch.int16).view(torch.bfloat16).view(32, 1, 64)


def test_p5_aiter_divides_by_the_scale(device):
    qkv, weight, scale = with_ties().repeat(1, 3, 1).to(device), randn(device, 64), torch.tensor([7.0])
    caches, index = torch.zeros(2, 32, 1, 64, dtype=E4M3, device=device), torch.arange(32, device=device)
    compat.fused_qk_norm_rope_cache_pts_quant_shuffle(
        qkv, weight, weight, rotary_table(device, 32, 64), index, 32, 1, 1, 1, 64, True, 1e-6,
        randn(device, 32, 64), *caches, index, scale, scale, None, None, False, False, 0, 0,
    )  # fmt: skip
    assert same_bits(caches[1], (with_ties() / scale).to(E4M3))


def test_p5_reshape_and_cache_flash_divides_by_each_scale(device):
    x = with_ties().repeat(1, 2, 1)
    scales = torch.tensor([[7.0, 1.75], [0.4375, 15.0]])
    caches = torch.zeros(2, 2, 16, 2, 64, dtype=torch.uint8, device=device)
    k, slots = x.to(device), torch.arange(32, device=device)
    compat.reshape_and_cache_flash(k, k, *caches, slots, "fp8", *scales.to(device))
    for cache, scale in zip(caches, scales[..., None], strict=True):
        assert same_bits(cache.view(E4M3).flatten(0, 1), (x / scale).to(E4M3))
        assert not same_bits((x * (1 / scale)).to(E4M3), (x / scale).to(E4M3))


def test_p5_aiter_normalizes_v_and_returns_k_in_16_bits(device):
    qkv, weights, table = randn(device, 3, 8 * 32) * 5, randn(device, 2, 32), rotary_table(device, 50, 32)
    positions, slots = torch.tensor([3, 49, 0], device=device), torch.tensor([17, -1, 31], device=device)
    k_cache, v_cache = torch.zeros(2, 32, 2, 32, dtype=E4M3, device=device)
    q_out, k_out, half = randn(device, 3, 128), torch.ones_like(qkv[:, :64]), torch.tensor(0.5)

    def write(v_out):
        compat.fused_qk_norm_rope_cache_pts_quant_shuffle(
            qkv, *weights, table, positions, 3, 4, 2, 2, 32, True, 1e-6, q_out, k_cache, v_cache, slots,
            half, half, k_out, v_out, True, False, 0, 0, v_norm=True,
        )  # fmt: skip

    with pytest.raises(ValueError, match="v_out"):
        write(torch.ones_like(k_out))
    assert k_out.eq(1).all() and not k_cache.float().any()
    write(None)
    _, k, v = qkv.view(3, 8, 32)[::2].split([4, 2, 2], dim=1)
    expected = norm_and_rope(k, weights[1], table, positions[::2])
    assert error(k_out[::2], expected.flatten(1)) < BF16_ROUNDING and k_out[1].eq(1).all()
    assert same_bits(k_cache[17].flatten(), (k_out[0] * 2).to(E4M3))
    assert error(v_cache.float()[slots[::2]] / 2, torch.nn.functional.rms_norm(v.float(), [32])) < 0.04


@pytest.mark.parametrize(("shuffle", "block_size"), [(False, 0), (False, 16), (True, 16)])
def test_p5_aiter_refuses_a_shape_that_contradicts_its_integers(device, shuffle, block_size):
    qkv, weights, table = randn(device, 3, 8 * 32), randn(device, 2, 32), rotary_table(device, 50, 32)
    slots, one = torch.tensor([17, 2, 31], device=device), torch.ones(1)

    def write(k_shape, v_shape=None, q_shape=(3, 4, 32), table=table):
        caches = [torch.zeros(shape, dtype=E4M3, device=device) for shape in (k_shape, v_shape or k_shape)]
        compat.fused_qk_norm_rope_cache_pts_quant_shuffle(
            qkv, *weights, table, slots, 3, 4, 2, 2, 32, True, 1e-6, randn(device, *q_shape), *caches, slots,
            one, one, None, None, False, shuffle, block_size, 16 * shuffle,
        )  # fmt: skip
        return torch.cat([cache.flatten().view(torch.uint8) for cache in caches])

    paged, k_shuffled, v_shuffled = (2, 16, 2, 32), (2, 2, 2, 16, 16), (2, 2, 1, 32, 16)
    expected = write(paged)
    for shapes in [[(32, 2, 32)], [(32, 64)], [(2048,)], *[[k_shuffled, v_shuffled]] * shuffle]:
        assert expected.any() and same_bits(write(*shapes), expected)
    for shape in [(2, 2, 16, 32), (16, 4, 32), v_shuffled, *[(4, 8, 2, 32)] * bool(block_size)]:
        with pytest.raises(ValueError, match="k_cache has shape"):
            write(shape, paged)
    with pytest.raises(ValueError, match="v_cache has shape"):
        write(paged, (2, 2, 32, 16))
    with pytest.raises(ValueError, match="q_out has shape"):
        write(paged, q_shape=(4, 3, 32))
    with pytest.raises(ValueError, match="cos_sin has shape"):
        write(paged, table=rotary_table(device, 50, 64))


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
