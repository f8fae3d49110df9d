"""DeepGEMM's functions against plain PyTorch."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from kernjit import Quantized, compat
from support import BF16_ROUNDING, E4M3, E5M2, error, kernels_loaded, randn, same_bits, values

N, K = 136, 256
GEMM_ERROR = 4e-4


def operand(device, *shape, block=(1, 128)):
    """Random codes and scales, and what they stand for."""
    grid = [*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])]
    pair = torch.randn(shape).to(device, E4M3), (torch.rand(grid) + 0.25).to(device)
    return pair, values(Quantized(*pair, block))


def weights(device, *groups):
    return operand(device, *groups, N, K, block=(128, 128))


def transposed(pair):
    return pair[0].mT, pair[1].mT


def integers(device, numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def scale_of(largest, ue8m0):
    scale = largest.clamp(min=1e-4) * torch.tensor(1 / 448)
    return scale.double().log2().ceil().exp2().float() if ue8m0 else scale


@pytest.mark.parametrize(
    ("cast", "block", "rows", "ue8m0"),
    [
        (compat.per_token_cast_to_fp8, (1, 32), 5, False),
        (compat.per_block_cast_to_fp8, (32, 32), 40, True),
        (compat.per_channel_cast_to_fp8, (32, 1), 64, False),
    ],
)
def test_casts(device, cast, block, rows, ue8m0):
    x = randn(device, rows, 72)
    x[:32, :32] = 0
    q, scale = cast(x, ue8m0, 32)
    x = x.cpu().float()
    expected = scale_of(torch.nn.functional.max_pool2d(x.abs()[None], block, ceil_mode=True)[0], ue8m0)
    each = expected.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :72]
    assert same_bits(scale, expected) and same_bits(q, (x * (1 / each)).to(E4M3))
    assert q.is_contiguous() and scale.is_contiguous()


@pytest.mark.parametrize(("dims", "reduced"), [((2, 0), (1,)), ((0, 1, 2), (0, 1, 2))])
def test_cast_along_chosen_axes(device, dims, reduced):
    x = randn(device, 2, 8, 3)
    q, scale = compat.per_custom_dims_cast_to_fp8(x, dims, False)
    expected = scale_of(x.cpu().float().abs().amax(reduced, keepdim=True), False)
    assert same_bits(scale, expected.squeeze()) and same_bits(q, (x.cpu() * (1 / expected)).to(E4M3))


def test_packed_exponents(device):
    x = randn(device, 3, 512) * torch.tensor([[1e-3], [1], [1e4]], device=device).bfloat16()
    q, packed = compat.per_token_cast_to_fp8(x, True, use_packed_ue8m0=True)
    scale = scale_of(x.cpu().float().view(3, 4, 128).abs().amax(-1), True)
    assert packed.dtype == torch.int32
    assert same_bits(packed.view(torch.uint8), (scale.log2() + 127).to(torch.uint8))
    pair, d = (q[:, :384], packed), randn(device, 3, 3, dtype=torch.float32)
    compat.fp8_gemm_nt(pair, pair, d)
    exact = values(Quantized(pair[0], scale, (1, 128)))
    norms = exact.norm(dim=1)
    assert error(d.cpu() / norms.outer(norms), exact @ exact.T / norms.outer(norms)) < 1e-3


def test_scale_layouts(device):
    sf = torch.rand(2, 5, 3, device=device)
    aligned = compat.get_mn_major_tma_aligned_tensor(sf)
    assert aligned.stride() == (24, 1, 8) and torch.equal(aligned, sf)
    assert compat.get_mn_major_tma_aligned_tensor(aligned) is aligned
    assert compat.transform_sf_into_required_layout(sf[0], 5, 300, (1, 128)).stride() == (1, 8)
    assert compat.transform_sf_into_required_layout(sf, 600, 300, (1, 128, 128), 2, False) is sf
    assert [compat.get_tma_aligned_size(17, size) for size in (1, 4)] == [32, 20]
    assert compat.get_mk_alignment_for_contiguous_layout() == 128


@pytest.mark.parametrize("form", ["nt", "nn", "tn", "tt"])
def test_dense_forms(device, form):
    (a, x), (b, w), d = operand(device, 5, K), weights(device), randn(device, 5, N)
    a = a[0], compat.get_mn_major_tma_aligned_tensor(a[1])
    a, b = transposed(a) if form[0] == "t" else a, transposed(b) if form[1] == "n" else b
    assert getattr(compat, f"fp8_gemm_{form}")(a, b, d, alpha=-0.5) is None
    assert error(d, x @ w.T / -2) < BF16_ROUNDING


def test_weight_gradient_accumulates_at_any_k_with_one_kernel(device):
    loaded = []
    for k, pick in (256, lambda d: d), (384, lambda d: d[:]), (512, lambda d: d + 1):
        (a, x), (b, w) = operand(device, k, 16, block=(128, 1)), operand(device, k, 8, block=(128, 1))
        d = randn(device, 16, 8, dtype=torch.float32)
        c = pick(d)
        before = c.clone()
        compat.fp8_gemm_tn(a, b, d, c, recipe=(1, 1, 128))
        assert error(d, x.T @ w + before.cpu()) < GEMM_ERROR
        assert c.data_ptr() == d.data_ptr() or torch.equal(c, before)
        loaded.append(kernels_loaded(device))
    assert loaded[0] == loaded[-1]


def test_a_recipe_for_each_operand(device):
    (a, x), (b, w), d = operand(device, 5, K, block=(1, 64)), weights(device), randn(device, 5, N)
    compat.fp8_gemm_nt(a, b, d, recipe_a=(1, 64), recipe_b=(128, 128))
    assert error(d, x @ w.T) < BF16_ROUNDING


def by_index(x, w, indices):
    indices = indices.cpu().long()
    return (x @ w.mT)[indices, torch.arange(len(x))].masked_fill(indices[:, None] < 0, 0)


@pytest.mark.parametrize(
    "runs",
    [
        [(0, 100), (-1, 28), (2, 130), (-1, 254)],
        [(-1, 128), (2, 128), (0, 3), (-1, 125), (2, 128)],
        [(-1, 512)],
    ],
    ids=["ascending", "any order", "only padding"],
)
def test_contiguous(device, runs):
    (a, x), (b, w), d = operand(device, 512, K), weights(device, 3), randn(device, 512, N)
    indices = integers(device, [group for group, rows in runs for _ in range(rows)])
    a[1][indices < 0] = torch.nan  # Engines leave their padding uninitialized.
    compat.m_grouped_fp8_gemm_nt_contiguous(a, b, d, indices)
    expected = by_index(x, w, indices)
    assert (d.cpu() - expected).norm() <= BF16_ROUNDING * expected.norm() and not d[indices < 0].any()
    again = torch.ones_like(d)
    compat.m_grouped_fp8_gemm_nn_contiguous(a, transposed(b), again, m_indices=indices)
    assert same_bits(again, d)


def test_contiguous_by_the_ends_of_groups(device):
    (a, x), (b, w), d = operand(device, 512, K), weights(device, 3), randn(device, 512, N)
    before, ends = d.clone(), integers(device, [100, 128, 258])
    compat.m_grouped_fp8_gemm_nt_contiguous(
        a, b, d, ends, use_psum_layout=True, expected_m_for_psum_layout=80
    )
    assert error(d[:384], torch.cat([x[:128] @ w[0].T, x[128:384] @ w[2].T])) < BF16_ROUNDING
    assert same_bits(d[384:], before[384:])


def test_masked(device):
    (a, x), (b, w), d = operand(device, 3, 8, K), weights(device, 3), randn(device, 3, 8, N)
    before, counts = d.clone(), integers(device, [8, 0, 3])
    compat.m_grouped_fp8_gemm_nt_masked(a, b, d, counts, 100)
    written = torch.arange(8, device=device) < counts[:, None]
    assert error(d[written], (x @ w.mT)[written.cpu()]) < BF16_ROUNDING
    assert same_bits(d[~written], before[~written])


def test_refusals_leave_d_alone(device):
    (a, _), (b, _), d = operand(device, 5, K), weights(device), randn(device, 5, N)
    before, c = d.clone(), torch.ones_like(d)
    for message, changes in [
        (r"b\[1\] has shape \[2, 2\]: expected \[136, 2\]", {"recipe": (1, 1, 128)}),
        ("recipe gives blocks of 1 x 16", {"recipe": (1, 1, 16)}),
        ("recipe_a is 'nk'", {"recipe_a": "nk"}),
        ("recipe_b is None", {"recipe_a": (1, 128)}),
        ("either recipe", {"recipe": (1, 128, 128), "recipe_a": (1, 128), "recipe_b": (128, 128)}),
        (r"a\[0\] is torch.float8_e5m2", {"a": (a[0].view(E5M2), a[1])}),
        ("expected a pair", {"a": a[0]}),
        ("K is 128 in a, and 256 in b", {"a": (a[0][:, :128], a[1][:, :1])}),
        ("c has shape", {"c": c[0]}),
        ("c is torch.float32", {"c": c.float()}),
    ]:
        with pytest.raises(ValueError, match=message):
            compat.fp8_gemm_nt(**{"a": a, "b": b, "d": d, "c": c} | changes)
    experts, indices = (b[0][None], b[1][None]), integers(device, [0] * 5)
    with pytest.raises(ValueError, match=r"m_indices has shape \[4\]"):
        compat.m_grouped_fp8_gemm_nt_contiguous(a, experts, d, m_indices=indices[:4])
    with pytest.raises(ValueError, match="expected_m is 0"):
        compat.m_grouped_fp8_gemm_nt_masked((a[0][None], a[1][None]), experts, d[None], indices[:1], 0)
    assert same_bits(d, before)


def test_nothing_is_read_back():
    """A fake tensor has no values to read."""
    with FakeTensorMode():
        a = compat.per_token_cast_to_fp8(torch.empty(128, K), False)
        b, d = (torch.empty(1, N, K, dtype=E4M3), torch.empty(1, 2, 2)), torch.empty(128, N)
        indices = torch.empty(128, dtype=torch.int32)
        compat.m_grouped_fp8_gemm_nt_contiguous(a, b, d, indices)
        compat.m_grouped_fp8_gemm_nt_contiguous(a, b, d, indices[:1], use_psum_layout=True)
        compat.m_grouped_fp8_gemm_nt_masked((a[0][None], a[1][None]), b, d[None], indices[:1], 64)


def test_compiled(device):
    def layer(x, b, d, indices):
        q, scale = compat.per_token_cast_to_fp8(x, False)
        a = q, compat.get_mn_major_tma_aligned_tensor(scale)
        compat.m_grouped_fp8_gemm_nt_contiguous(a, b, d, indices)
        compat.fp8_gemm_nt(a, (b[0][0], b[1][0]), d, d)
        return a

    x, (b, w), d = randn(device, 512, K), weights(device, 3), randn(device, 512, N)
    indices = integers(device, [2, -1, 0, 1]).repeat_interleave(128)
    a = torch.compile(layer, fullgraph=True, backend="aot_eager")(x, b, d, indices)
    x = values(Quantized(*a, (1, 128)))
    assert error(d, by_index(x, w, indices) + x @ w[0].T) < BF16_ROUNDING
