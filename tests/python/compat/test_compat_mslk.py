"""MSLK's functions for tensors, blocks and groups against plain PyTorch."""

import pytest
import torch

from kernjit import Quantized, compat
from support import BF16_ROUNDING, E4M3, E5M2, all_same_bits, error, randn, same_bits, values


def reference(x, block, bound=torch.inf):
    """Codes and scales."""
    rows = x.cpu().float().reshape(-1, x.shape[-1])
    largest = torch.nn.functional.max_pool2d(rows.abs()[None], block, ceil_mode=True)[0]
    multiplier = torch.tensor(448.0) / largest.clamp(1e-12, bound)
    each = multiplier.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    q = (rows * each[: len(rows), : rows.shape[1]]).clamp(-448, 448).to(E4M3)
    return q.view(x.shape).to(x.device), (1 / multiplier).to(x.device)


def operand(device, *shape, block):
    q, scale = reference(randn(device, *shape) * randn(device, *shape[:-1], 1), block)
    return q, scale, values(Quantized(q.view(-1, shape[-1]), scale, block)).view(shape)


def in_runs(scale, sizes):
    return torch.cat([run.T.flatten() for run in scale.split(sizes)])


def test_quantize_block_spans_batches(device):
    x, bound = randn(device, 2, 5, 40), torch.tensor([2.0], device=device)
    x[0, :4, :16] = 0
    q, scale = reference(x, (4, 16), 2)
    assert all_same_bits(compat.quantize_fp8_block(x, 4, 16, bound, False, "cpu"), (q, scale))
    results = compat.triton_quantize_fp8_block(x, 4, 16, bound, False)
    assert all_same_bits(results, (q, scale.T)) and results[1].is_contiguous()


def test_quantize_group(device):
    x = randn(device, 2, 3, 40)
    q, scale = reference(x, (1, 16))
    assert all_same_bits(compat.quantize_fp8_group(x, 16), (q, scale))
    results = compat.triton_quantize_fp8_group(x, 16, k_major=False)
    assert all_same_bits(results, (q, scale.T)) and results[1].is_contiguous()


@pytest.mark.parametrize(
    ("sizes", "runs"), [([2, 0, 5], [2, 5]), ([3, 1], [3, 1, 3]), ([-2, 4, 9, 1], [4, 3]), ([], [7])]
)
def test_quantize_group_with_m_sizes(device, sizes, runs):
    x, sizes = randn(device, 7, 48), torch.tensor(sizes, dtype=torch.int64, device=device)
    q, scale = reference(x, (1, 16))
    for k_major, shape in (True, (7, 3)), (False, (3, 7)):
        results = compat.quantize_fp8_group(x, 16, None, sizes, k_major)
        assert all_same_bits(results, (q, in_runs(scale, runs).view(shape)))


@pytest.mark.parametrize("gain", [3, 0])
def test_quantize_tensor(device, gain):
    a = randn(device, 2, 40, 3).mT * gain
    scale = a.cpu().float().abs().max().clamp(min=1e-12) / 448
    expected = (a.cpu().float() * (1 / scale)).to(E4M3), scale
    assert all_same_bits(compat.quantize_fp8_tensor(a), expected)
    assert all_same_bits(compat.triton_quantize_fp8_tensor(a), expected)


def test_triton_quantize_row(device):
    a = randn(device, 3, 40)
    q, scale = compat.triton_quantize_fp8_row(a, None, None, 16, 1 / 512)
    a = torch.nn.functional.pad(a.cpu().float(), (0, 8))
    assert same_bits(scale, a.abs().amax(1) / 448) and same_bits(q, (a / scale.cpu()[:, None]).to(E4M3))


def test_dequantize(device):
    q, scale, _ = operand(device, 2, 3, 40, block=(1, 40))
    expected = (q.float() * scale.view(2, 3, 1)).bfloat16()
    assert same_bits(compat.dequantize_fp8_row(q, scale.view(2, 3)), expected)
    q, scale, x = operand(device, 10, 40, block=(4, 16))
    assert same_bits(compat.dequantize_fp8_block(q, scale, 4, 16), x.float().bfloat16())


def test_tensorwise(device):
    xq, wq = randn(device, 2, 3, 64).to(E4M3), randn(device, 16, 64).to(E4M3)
    for scale in 0.3, torch.tensor([0.3], device=device), torch.tensor(0.3, dtype=torch.float64):
        out = compat.f8f8bf16_tensorwise(xq, wq, scale)
        assert out.dtype == torch.bfloat16 and error(out, xq.float() @ wq.float().T * 0.3) < BF16_ROUNDING


def test_blockwise(device):
    xq, xs, x = operand(device, 2, 70, 272, block=(128, 128))
    wq, ws, w = operand(device, 136, 272, block=(128, 128))
    out = compat.f8f8bf16_blockwise(xq, wq, xs, ws)
    assert out.dtype == torch.bfloat16 and error(out, x @ w.T) < BF16_ROUNDING
    assert compat.f8f8bf16_blockwise(xq[:0], wq, xs[:0], ws).shape == (0, 70, 136)


def test_blocks_of_32(device):
    (xq, xs, x), (wq, ws, w) = (operand(device, 40, 96, block=(rows, 32)) for rows in (1, 32))
    assert error(compat.f8f8bf16_blockwise(xq, wq, xs, ws, 1, 32, 32), x @ w.T) < BF16_ROUNDING


def test_matmul_fp8_block(device):
    (a, a_scale, x), (b, b_scale, w) = (operand(device, n, 512, block=(256, 256)) for n in (260, 8))
    out = compat.matmul_fp8_block(a, b, a_scale, b_scale, dot_out_dtype=torch.float32)
    assert out.dtype == torch.float32 and error(out, x @ w.T) < 4e-4


def test_groupwise(device):
    xq, xs, x = operand(device, 2, 3, 256, block=(1, 128))
    wq, ws, w = operand(device, 256, 256, block=(128, 128))
    out = compat.f8f8bf16_groupwise(xq, wq, xs.T.contiguous(), ws.T.contiguous())
    assert error(out, x @ w.T) < BF16_ROUNDING


@pytest.mark.parametrize("compiled", [False, True])
def test_groupwise_grouped(device, compiled):
    def layer(x, wq, ws, sizes):
        xq, xs = compat.quantize_fp8_group(x, m_sizes=sizes)
        return compat.f8f8bf16_groupwise_grouped(xq, wq, xs, ws, sizes)

    if compiled:  # A whole graph also shows that the sizes are not read back.
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    x, (wq, ws, w) = randn(device, 9, 256), operand(device, 3, 256, 256, block=(128, 128))
    out = layer(x, wq, ws.view(3, 2, 2).mT.contiguous(), torch.tensor([2, 0, 5], device=device))
    x = values(Quantized(*reference(x, (1, 128)), (1, 128)))
    assert error(out[:7], torch.cat([x[:2] @ w[0].T, x[2:7] @ w[2].T])) < BF16_ROUNDING and not out[7:].any()


def test_refusals(device):
    xq, xs, _ = operand(device, 3, 256, block=(1, 128))
    wq, ws, _ = operand(device, 128, 256, block=(128, 128))
    x, sizes = randn(device, 3, 40), torch.tensor([3], device=device)
    for message, call in [
        (
            r"x_scale has shape \[3, 2\]: .* k_major=False",
            lambda: compat.f8f8bf16_groupwise(xq, wq, xs, ws.T),
        ),
        ("x_scale has strides", lambda: compat.f8f8bf16_groupwise(xq, wq, xs.T, ws.T)),
        (r"x_scale has shape \[3, 2\]: expected \[1, 2\]", lambda: compat.f8f8bf16_blockwise(xq, wq, xs, ws)),
        ("block_k gives blocks of 1 x 16", lambda: compat.f8f8bf16_blockwise(xq, wq, xs, ws, 1, 128, 16)),
        ("WQ is torch.float8_e5m2", lambda: compat.f8f8bf16_tensorwise(xq, wq.view(E5M2), 1.0)),
        ("scale has shape", lambda: compat.f8f8bf16_tensorwise(xq, wq, xs)),
        ("x_scale has shape", lambda: compat.dequantize_fp8_block(xq, xs)),
        ("x_scale has shape", lambda: compat.dequantize_fp8_row(xq, xs)),
        ("group_size 16 must divide", lambda: compat.quantize_fp8_group(x, 16, m_sizes=sizes)),
        ("block_m is 0", lambda: compat.quantize_fp8_block(x, 0)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
