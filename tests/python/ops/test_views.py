"""P8: under torch.compile, functions write views in place, and at the right address."""

import pytest
import torch

import kernjit
from kernjit import _native, compat, gemm, quantize
from support import E4M3, all_same_bits, randn, same_bits


def write(k, k_cache, v_cache, slots, scales):
    kernjit.kv_write(k, k, k_cache, v_cache, slots, k_scale=scales[0], v_scale=scales[1])
    return kernjit.kv_gather(k_cache, v_cache, slots, k_scale=scales[0], v_scale=scales[1])


def flash(k, k_cache, v_cache, slots, scales):
    compat.reshape_and_cache_flash(k, k, k_cache, v_cache, slots, "fp8", *scales)
    return ()


def whole(memory):
    return (memory,)


# From uint8 [layers, 2, blocks, B, H, D] to the graph's inputs; from those to the caches; and the store.
CACHES = {
    "unbound": (lambda m: (m[0].view(E4M3),), lambda kv: kv.unbind(0), write),
    "of a later layer": (lambda m: (m[1].view(E4M3),), lambda kv: kv.unbind(0), write),
    "blocks first": (lambda m: (m[1].view(E4M3).transpose(0, 1),), lambda kv: kv.unbind(1), write),
    "viewed as FP8": (whole, lambda m: m.view(E4M3)[1].unbind(0), write),
    "each viewed as FP8": (whole, lambda m: [cache.view(E4M3) for cache in m[1]], write),
    "unbound outside": (lambda m: m[1].view(E4M3).unbind(0), lambda k, v: (k, v), write),
    "drop-in": (lambda m: (m[1],), lambda kv: kv.unbind(0), flash),
    "drop-in, unbound outside": (lambda m: m[1].unbind(0), lambda k, v: (k, v), flash),
}


@pytest.fixture
def addresses(monkeypatch):
    """Of the caches in each launch."""
    seen, original = [], _native.launch_checked

    def launch(kernel, tensors, workspace):
        seen.append([tensors[name].data_ptr() for name in ("k_cache", "v_cache")])
        original(kernel, tensors, workspace)

    monkeypatch.setattr(kernjit.ops._call, "_calls", {})
    monkeypatch.setattr(_native, "launch_checked", launch)
    return seen


@pytest.mark.parametrize(
    ("name", "inference"), [*((name, False) for name in CACHES), ("viewed as FP8", True)], ids=str
)
def test_caches_are_written_where_they_lie(device, name, inference, addresses):
    torch.compiler.reset()
    inputs_of, caches_of, store = CACHES[name]

    def work(k, slots, scales, *inputs):
        return store(k, *caches_of(*inputs), slots, scales)

    compiled = torch.compile(work, fullgraph=True, dynamic=True)
    scales = torch.tensor([[0.5], [0.125]], device=device).unbind()
    for tokens, blocks in (5, 3), (9, 7):
        k, slots = randn(device, tokens, 2, 32), torch.randperm(blocks * 8)[:tokens].to(device)
        memory = torch.zeros(2, 2, blocks, 8, 2, 32, dtype=torch.uint8, device=device)
        addresses.clear()
        with torch.inference_mode(inference):
            expected, in_place = [*work(k, slots, scales, *inputs_of(memory)), memory.clone()], [*addresses]
            memory.zero_()
            addresses.clear()
            with torch.compiler.set_stance("fail_on_recompile" if tokens == 9 else "default"):
                assert all_same_bits([*compiled(k, slots, scales, *inputs_of(memory)), memory], expected)
        assert memory.any() and addresses == in_place


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("axis", [0, 1])
def test_reads_around_the_write_keep_their_order(device, backend, axis):
    torch.compiler.reset()

    def work(k, slots, k_cache, v_cache):
        before = v_cache.clone()
        kernjit.kv_write(k, k, k_cache, v_cache, slots)
        return before, v_cache.clone()

    k, slots, memory = randn(device, 5, 2, 32), torch.arange(5, device=device), randn(device, 2, 2, 8, 2, 32)
    results = []
    for function in work, torch.compile(work, fullgraph=True, backend=backend):
        kv = memory.clone()
        results.append([*function(k, slots, *kv.unbind(axis)), kv])
    assert all_same_bits(*results) and not same_bits(*results[0][:2])


def test_other_outputs_that_are_views(device):
    weight, gamma = quantize(randn(device, 64, 64)), randn(device, 64)

    def work(x, buffers):
        residual, out = buffers[1:].unbind(0)
        gemm(quantize(x, weight=gamma, residual=residual), weight, out=out)

    compiled = torch.compile(work, fullgraph=True, dynamic=True)
    for tokens in 5, 9:
        x, memory = randn(device, tokens, 64), randn(device, 2, 3, tokens, 64)
        expected = memory.clone()
        work(x, expected[1])
        compiled(x, memory[1])
        assert same_bits(memory, expected)
