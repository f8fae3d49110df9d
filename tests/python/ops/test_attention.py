"""kernjit.attention. The tests in tests/kernels/attention hold its arithmetic to a reference at length."""

import math

import pytest
import torch

import kernjit
from attention_reference import PROMISED, attention64, paged, starts_of
from kernjit import attention
from support import E4M3, E5M2, all_same_bits, error, kernels_loaded, randn, same_bits

ROWS, LENGTHS = [1, 20, 3], [150, 20, 67]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"dtype": E5M2, "per": "head", "page": 48},
        {"dtype": torch.bfloat16, "channels": 128},
        {"per": "token_head", "shuffle": True},
    ],
    ids=str,
)
def test_it_reads_what_kv_write_stored(device, keys):
    cache, starts = paged(device, LENGTHS, **keys), starts_of(device, ROWS)
    q = randn(device, sum(ROWS), 8, keys.get("channels", 64))
    out, lse = attention(q, **cache, q_starts=starts, return_lse=True)
    assert (out.dtype, lse.dtype) == (q.dtype, torch.float32)
    for actual, expected in zip((out, lse), attention64(q, cache, starts), strict=True):
        assert error(actual, expected) < PROMISED


def test_decode_from_views_into_a_view(device):
    cache = paged(device, LENGTHS)
    expected = attention64(q := randn(device, 3, 12, 64)[:, :8], cache)[0]
    both = torch.stack([cache["k_cache"].view(torch.uint8), cache["v_cache"].view(torch.uint8)], 1).view(E4M3)
    table = cache["block_table"].long().repeat(1, 3)[:, :10]
    out = q.new_zeros(3, 16, 64)
    scales = cache["k_scale"].view(()), cache["v_scale"].view(1, 1)
    result = attention(q, both[:, 0], both[:, 1], table, cache["seq_lens"], None, *scales, out=out[:, 8:])
    assert result.data_ptr() == out[:, 8:].data_ptr() and not out[:, :8].any()
    assert error(result, expected) < PROMISED


def test_window_scale_and_sinks(device):
    cache, starts, q = paged(device, LENGTHS), starts_of(device, ROWS), randn(device, sum(ROWS), 8, 64)
    sinks = torch.arange(8.0)
    out = attention(
        q, **cache, q_starts=starts, softmax_scale=0.25, causal=False, window=9, sinks=sinks.to(device)
    )
    plain, lse = attention64(q, cache, starts, lambda s, i, j: (2 * s).where(j > i - 9, -math.inf))
    assert error(out, plain * torch.sigmoid(lse - sinks)[..., None]) < PROMISED


def test_score_and_mask(device):
    cache, q, slope = paged(device, LENGTHS), randn(device, 3, 8, 64), torch.rand(8) / 4
    chunk = torch.tensor([[41.0]] * 3)
    out = attention(
        q,
        **cache,
        score="3 * tanh(s / 3) + slope * (kv_pos - q_pos)",
        mask="floor(q_pos / chunk) == floor(kv_pos / chunk)",
        inputs={"slope": slope.to(device), "chunk": chunk.to(device)},
    )

    def logits(s, i, j):
        return (3 * (s / 3).tanh() + slope[:, None] * (j - i)).where(i // 41 == j // 41, -math.inf)

    assert error(out, attention64(q, cache, None, logits)[0]) < PROMISED


def test_latent(device):
    cache = paged(device, LENGTHS, heads=1, channels=576, page=64) | {"v_cache": None, "v_scale": None}
    q = randn(device, 3, 16, 576)
    assert error(attention(q, **cache, v_channels=512), attention64(q, cache)[0][..., :512]) < PROMISED


@pytest.mark.parametrize(
    ("recipe", "scalar"), [("te_1x128", None), ("static", "out_scale"), ("te_delayed", "multiplier")]
)
def test_a_recipe_gives_what_quantize_would(device, recipe, scalar):
    cache, q = paged(device, LENGTHS), randn(device, 3, 8, 64)
    given = {scalar: torch.full((1,), 0.5, device=device)} if scalar else {}
    wide, lse = attention(q, **cache, return_lse=True)
    actual, same_lse = attention(q, **cache, recipe=recipe, return_lse=True, **given)
    expected = kernjit.quantize(
        wide.flatten(1), recipe, **{k.removeprefix("out_"): v for k, v in given.items()}
    )
    assert all_same_bits((actual.q, actual.scale, same_lse), (expected.q, expected.scale, lse))
    assert (actual.block, actual.layout) == (expected.block, expected.layout)
    assert scalar != "multiplier" or same_bits(actual.amax, expected.amax)


def test_no_new_size_asks_for_a_new_spec(device):
    def specs_of(rows, lengths):
        cache, starts = paged(device, lengths), starts_of(device, rows)
        q, by_row = randn(device, sum(rows), 8, 64), randn(device, sum(rows), 1)
        with kernjit.ops._rehearsal.rehearsal() as specs:
            attention(q, **cache, q_starts=starts, score="s * t", inputs={"t": by_row})
        return list(specs)

    assert specs_of([1], [1]) == specs_of(ROWS, LENGTHS) == specs_of([300, 0], [400, 7])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"q": t["q"].float()}, r"q\.dtype"),
        (lambda t: {"q": t["q"][:, :3]}, "multiple of k_cache's 2"),
        (lambda t: {"q": t["q"][..., :32]}, "k_cache have 64 channels"),
        (lambda t: {"q": t["q"][:2]}, "without q_starts"),
        (lambda t: {"q_starts": t["seq_lens"]}, r"q_starts has shape \[3\]"),
        (lambda t: {"seq_lens": t["seq_lens"][:2]}, r"seq_lens has shape \[2\]"),
        (lambda t: {"block_table": t["block_table"].float()}, r"block_table\.dtype"),
        (lambda t: {"block_table": None}, "block_table is None"),
        (lambda t: {"v_cache": None}, "v_channels"),
        (lambda t: {"k_scale": None}, "k_scale"),
        (lambda t: {"sinks": t["k_scale"]}, r"sinks has shape \[1\]"),
        (lambda t: {"out": t["q"]}, "out at .* overlaps q"),
        (lambda t: {"out": t["q"].half()}, r"out\.dtype"),
        (lambda t: {"out": t["q"].clone(), "recipe": "te_1x128"}, "give no out"),
        (lambda t: {"out_scale": t["k_scale"]}, "need a recipe"),
        (lambda t: {"mask": "s > 0"}, "only .score. can use s"),
    ],
)
def test_refusals(device, change, message):
    tensors = {"q": randn(device, 3, 8, 64), **paged(device, LENGTHS)}
    with pytest.raises(ValueError, match=message):
        attention(**tensors | change(tensors))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_once_for_any_batch(device, backend):
    def work(q, cache, starts):
        out = q.new_zeros(q.shape[0], 16, 64)
        _, lse = attention(q, **cache, q_starts=starts, out=out[:, 8:], return_lse=True)
        cast = attention(q, **cache, q_starts=starts, window=30, recipe="te_1x128")
        return out, lse, cast.q, cast.scale, attention(q, **cache, q_starts=starts, softmax_scale=0.1) + 1

    torch.compiler.reset()
    compiled = torch.compile(work, fullgraph=True, dynamic=True, backend=backend)
    for rows, lengths in (ROWS, LENGTHS), ([2, 2, 1, 4, 1], [9, 70, 33, 4, 100]):
        arguments = randn(device, sum(rows), 8, 64), paged(device, lengths), starts_of(device, rows)
        with torch.compiler.set_stance("default" if rows is ROWS else "fail_on_recompile"):
            assert all_same_bits(compiled(*arguments), work(*arguments))


def test_a_graph_serves_other_lengths(gpu):
    cache, starts, q = paged(gpu, [3000] * 3), starts_of(gpu, ROWS), randn(gpu, sum(ROWS), 8, 64)
    attention(q, **cache, q_starts=starts)
    loaded, graph = kernels_loaded(gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention(q, **cache, q_starts=starts)
    for rows, lengths in (ROWS, LENGTHS), ([22, 1, 1], [2999, 1, 3000]):
        starts.copy_(starts_of(gpu, rows))
        cache["seq_lens"].copy_(torch.tensor(lengths))
        graph.replay()
        assert loaded == kernels_loaded(gpu)
        assert error(out, attention64(q, cache, starts)[0]) < PROMISED
        loaded = kernels_loaded(gpu)
