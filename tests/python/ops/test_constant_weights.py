"""K14: gemm with constant_weights, on weights that have just been written."""

import pytest
import torch

import kernjit
from kernjit import Quantized, _native, gemm, quantize
from support import E4M3, all_same_bits, randn, same_bits


def by_torch(w, b):
    new = quantize(w)
    b.q.view(torch.uint8).copy_(new.q.view(torch.uint8))
    b.scale.copy_(new.scale)
    return b


def by_a_held_kernel(w, b):
    spec = {"op": "quantize", "x": {"dtype": w.dtype, "shape": ["M", w.shape[1]]}, "recipe": "fbgemm_row"}
    kernjit.get_kernel(spec, w.device.type)(x=w, q=b.q, scale=b.scale)
    return b


def in_inference_mode(w, b):
    with torch.inference_mode():
        return quantize(w)


WRITERS = [lambda w, b: quantize(w), by_torch, by_a_held_kernel, in_inference_mode]
each_writer = pytest.mark.parametrize("write", WRITERS, ids=["quantize", "torch", "held", "inference"])


@pytest.fixture
def overlaps(monkeypatch):
    """Runs a product, and says whether it was allowed to start before earlier kernels had finished."""
    seen, original = [], _native.launch_checked

    def launch(kernel, tensors, workspace, overlap=True):
        seen.append(overlap)
        original(kernel, tensors, workspace, overlap)

    def product(a, b):
        with monkeypatch.context() as patch:
            patch.setattr(_native, "launch_checked", launch)
            gemm(a, b, constant_weights=True)
        return seen.pop()

    return product


@each_writer
def test_only_weights_that_a_product_has_waited_for_load_early(device, write, overlaps):
    a, w = quantize(randn(device, 5, 64)), randn(device, 16, 64)
    b = quantize(w)
    assert [overlaps(a, b), overlaps(a, b), overlaps(a, Quantized(b.q[:], b.scale[:, None]))] == [
        False,
        True,
        True,
    ]
    b = write(w, b)
    assert not overlaps(Quantized(a.q[:0], a.scale[:0]), b)  # It launches nothing, and so waits for nothing.
    assert [overlaps(a, b), overlaps(a, b)] == [False, write is not in_inference_mode]


def test_each_part_counts(device, overlaps):
    a, *parts = (quantize(randn(device, rows, 64)) for rows in (5, 16, 8))
    assert [overlaps(a, parts), overlaps(a, parts)] == [False, True]
    by_torch(randn(device, 8, 64), parts[1])
    assert [overlaps(a, parts), overlaps(a, parts)] == [False, True]


def test_scales_count_as_weights(device, overlaps):
    a, b = quantize(randn(device, 5, 64)), quantize(randn(device, 16, 64))
    overlaps(a, b)
    b.scale.mul_(2)
    narrow = b._replace(scale=b.scale.bfloat16())  # Each call converts these anew.
    assert [overlaps(a, b), overlaps(a, narrow), overlaps(a, narrow)] == [False] * 3


def test_a_capture_waits_for_nothing(gpu, overlaps):
    a, w = quantize(randn(gpu, 5, 64)), randn(gpu, 16, 64)
    warm, cold = quantize(w), quantize(w)
    overlaps(a, warm)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        captured = [overlaps(a, b) for b in (warm, cold, cold)]
    assert captured == [True, False, False] and not overlaps(a, cold)


@each_writer
def test_results_are_those_of_the_new_weights(gpu, write):
    """The weights take far longer to write than the product takes to start."""
    a, weights = quantize(randn(gpu, 16, 4096)), torch.randn(2, 4096, 4096, device=gpu).bfloat16()
    expected = []
    for w in weights:
        b = quantize(w)
        torch.cuda.synchronize()
        expected.append(gemm(a, b, constant_weights=True))
    assert not same_bits(*expected)
    b = Quantized(torch.zeros_like(weights[0], dtype=E4M3), torch.zeros(4096, device=gpu))

    def products(rounds):
        return [gemm(a, write(w, b), constant_weights=True) for w in [*weights] * rounds]

    products(1)
    torch.cuda._sleep(20_000_000)  # The host gets ahead, so that the kernels follow each other closely.
    assert all_same_bits(products(25), expected * 25)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = products(5)
    for _ in range(3):
        graph.replay()
        assert all_same_bits(captured, expected * 5)
