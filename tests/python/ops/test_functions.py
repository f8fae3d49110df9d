"""quantize, dequantize, amax and gemm."""

import pytest
import torch

import kernjit
from kernjit import Quantized, gemm, quantize
from support import BF16_ROUNDING, E4M3, E5M2, error, kernels_loaded, randn, rotary_table, same_bits, values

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
        return kernels_loaded(device)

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


def test_batch_invariant(device):
    x, b = randn(device, 300, 4096), quantize(randn(device, 64, 4096))
    options = {"dtype": torch.float32, "batch_invariant": True, "constant_weights": True}
    assert same_bits(gemm(quantize(x[:3]), b, **options), gemm(quantize(x), b, **options)[:3])


def test_masked_batches(device):
    a, b = quantize(randn(device, 2, 9, 64)), quantize(randn(device, 2, 16, 64))
    out = torch.ones(2, 9, 16, device=device, dtype=torch.bfloat16)
    gemm(a, b, out=out, row_counts=torch.tensor([9, 4], device=device))
    expected = values(a) @ values(b).mT
    expected[1, 4:] = 1
    assert out[1, 4:].eq(1).all() and error(out, expected) < BF16_ROUNDING


def test_expected_rows_is_only_a_hint(device):
    a, b = quantize(randn(device, 2, 300, 64)), quantize(randn(device, 2, 16, 64))
    options = {"row_counts": torch.tensor([300, 4], device=device), "batch_invariant": True}
    plain = gemm(a, b, **options)
    assert same_bits(gemm(a, b, expected_rows=3, **options), plain)
    loaded = kernels_loaded(device)
    assert same_bits(gemm(a, b, expected_rows=5, **options), plain) and kernels_loaded(device) == loaded
    with pytest.raises(ValueError, match="expected_rows.*needs group_sizes or row_counts"):
        gemm(a, b, expected_rows=3)


def test_k15_an_output_over_an_input_is_refused_and_left_alone(device):
    memory, b = randn(device, 8, 128), quantize(randn(device, 64, 64))
    memory[:, :32].view(E4M3).copy_(randn(device, 8, 64))
    a, before = Quantized(memory[:, :32].view(E4M3), torch.ones(8, device=device)), memory.clone()
    with pytest.raises(ValueError, match="^out at .* overlaps a at .*: give out memory of its own"):
        gemm(a, b, out=memory[:, 24:88])
    assert same_bits(memory, before)
    assert same_bits(gemm(a, b, out=memory[:, 32:96]), gemm(a, b))  # Its rows only interleave with a's.


def test_k15_kv_write_takes_q_as_q_out_but_not_one_cache_twice(device):
    (q, k, v), slots = randn(device, 4, 3, 2, 32).unbind(1), torch.arange(4, device=device)
    caches = torch.zeros(2, 4, 2, 32, device=device, dtype=k.dtype)
    rope = {"q": q, "cos_sin": rotary_table(device, 4, 32), "positions": slots}
    with pytest.raises(ValueError, match="v_cache at .* overlaps k_cache"):
        kernjit.kv_write(k, v, caches[0], caches[0], slots, **rope)
    assert not caches.any()
    expected = kernjit.kv_write(k, v, *caches, slots, **rope)
    assert kernjit.kv_write(k, v, *caches, slots, q_out=q, **rope) is q and same_bits(q, expected)


@pytest.fixture
def new_memory_holds_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_p6_rows_of_no_group_are_zeros(device, new_memory_holds_nan):
    a, b = quantize(randn(device, 2, 9, 64)), quantize(randn(device, 2, 16, 64))
    counts, product = torch.tensor([4, 2], device=device), values(a) @ values(b).mT
    masked = gemm(a, b, row_counts=counts)
    assert not masked[0, 4:].any() and not masked[1, 2:].any()
    assert error(masked[1, :2], product[1, :2]) < BF16_ROUNDING
    for stacked in (
        gemm(Quantized(a.q[0], a.scale[0]), b, group_sizes=counts),
        kernjit.compat.f8f8bf16_rowwise_grouped_stacked(a.q[0], b.q, a.scale[0], b.scale, counts),
    ):
        assert not stacked[6:].any() and error(stacked[:4], product[0, :4]) < BF16_ROUNDING


def test_p6_padding_is_written(device, new_memory_holds_nan):
    counts = torch.tensor([4, 0], device=device)
    result = quantize(randn(device, 2, 9, 50), "te_1x128", row_counts=counts, pad_to=16, transpose=True)
    for part in result, result.transposed:
        assert not part.q[1].float().any() and part.scale.isfinite().all()
    cache = torch.ones(2, 4, 2, 32, device=device, dtype=torch.bfloat16)
    table, starts = torch.tensor([[0], [1]], device=device), torch.tensor([1, 7], device=device)
    k, _ = kernjit.kv_gather(cache, None, block_table=table, seq_lens=counts, seq_starts=starts, length=9)
    assert k[:, 0, 0].tolist() == [0, 1, 1, 1, 1, 0, 0, 0, 0]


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
