"""An expert's two layers as one function, and the kernels that it adds."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import kernjit
from kernjit import nn
from kernjit.nn._grouped import ROWS, cast_rows
from kernjit.ops._k_groups import clear_rows, spread_groups
from support import all_same_bits, error, peak_bytes, randn, same_bits

SEVEN_ROUNDINGS = 0.08  # As many reach a gradient. Each costs 2.7%, and they add in squares.
SIZES = [130, 0, 17, 128, 20]


def operands(device, rows=300, groups=5, hidden=256, inner=128):
    weights = (randn(device, groups, n, k) * k**-0.5 for n, k in ((2 * inner, hidden), (hidden, inner)))
    return [each.requires_grad_() for each in (randn(device, rows, hidden), *weights)], randn(
        device, rows, hidden
    )


def passes(layer, leaves, dy, sizes=SIZES):
    y = layer(*leaves, torch.tensor(sizes, device=dy.device))
    return y, *torch.autograd.grad(y, [leaf for leaf in leaves if leaf.requires_grad], dy)


def in_float64(x, gate_up, down, sizes):
    *groups, rest = x.double().split([*sizes.tolist(), len(x) - int(sizes.sum())])
    halves = [(rows @ weight.T).chunk(2, 1) for rows, weight in zip(groups, gate_up.double(), strict=True)]
    ys = [(g * g.sigmoid() * u) @ weight.T for (g, u), weight in zip(halves, down.double(), strict=True)]
    return torch.cat([*ys, torch.zeros_like(rest)])


@pytest.fixture
def poisoned():
    """New tensors hold NaN, so a result shows it if unwritten memory reaches it."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore:.*[dD]eterministic")
@pytest.mark.parametrize("inner", [128, 72])
def test_each_expert_has_its_own_results(device, poisoned, inner):
    leaves, dy = operands(device, inner=inner)
    dy[: SIZES[0]] *= 2.0**20  # A scale that spanned two groups would wipe out the second.
    leaves[0].data[sum(SIZES) :] = dy[sum(SIZES) :] = torch.nan
    for found, expected in zip(
        passes(nn.grouped_mlp, leaves, dy), passes(in_float64, leaves, dy), strict=True
    ):
        if found.dim() == 2:
            found, expected = (each.split([*SIZES, 300 - sum(SIZES)]) for each in (found, expected))
        for a, b in zip(found, expected, strict=True):
            assert error(a, b) < SEVEN_ROUNDINGS if b.any() else not a.any()


def test_no_way_of_running_it_changes_a_bit(device):
    compiled = torch.compile(nn.grouped_mlp, fullgraph=True, backend="aot_eager")
    for rows in 300, 333:
        leaves, dy = operands(device, rows)
        expected = passes(nn.grouped_mlp, leaves, dy)
        recomputed = partial(checkpoint, nn.grouped_mlp, use_reentrant=False)
        for layer in compiled, recomputed, partial(nn.grouped_mlp, save_fp8=True):
            assert all_same_bits(passes(layer, leaves, dy), expected)
    for wanted in range(3):
        some = [leaf if i == wanted else leaf.detach() for i, leaf in enumerate(leaves)]
        assert all_same_bits(passes(nn.grouped_mlp, some, dy), [expected[0], expected[1 + wanted]])


def test_no_rows(device):
    y, dx, *weights = passes(nn.grouped_mlp, *operands(device, 0), [0] * 5)
    assert y.shape == dx.shape == (0, 256) and not any(dw.any() for dw in weights)


def test_the_peak_is_no_higher_than_that_of_bf16(cpu):
    """In the proportions of Qwen3-30B's experts."""

    def in_bf16(x, gate_up, down, sizes):
        gate, up = (x @ gate_up[0].T).chunk(2, 1)
        return (torch.nn.functional.silu(gate) * up) @ down[0].T

    arguments = *operands("cpu", 4096, 1, 336, 128), [4096]
    fp8, bf16 = (peak_bytes(partial(passes, layer, *arguments)) for layer in (nn.grouped_mlp, in_bf16))
    assert fp8 <= bf16


@pytest.mark.parametrize(
    ("rows", "ends"),
    [
        (1300, [0, 1, 129, 129, 1299]),
        (301, [128, 256, 256, 900, 901]),
        (500, [0, 0, 7, 7, 100]),
        (0, [0] * 5),
    ],
)
@pytest.mark.parametrize("prologue", [None, "gate * up * r"])
def test_one_cast_gives_the_bits_of_two(device, poisoned, rows, ends, prologue):
    x, r = randn(device, rows, 512 if prologue else 200), randn(device, rows, 256)
    x *= 2.0 ** torch.randint(-9, 9, (rows, 1)).to(device)
    values = (x[:, :256].float() * x[:, 256:] * r).bfloat16() if prologue else x
    inputs = {"r": r} if prologue else {}
    q, scale, q_t, scale_t = cast_rows(x, torch.tensor(ends, device=device), prologue, **inputs)
    assert all_same_bits([q, scale], kernjit.quantize(values, ROWS, pad_to=16)[:2])
    codes, scales = spread_groups(values, torch.tensor([*ends, rows], device=device), ROWS)
    assert all_same_bits([q_t, scale_t], [codes[:, :-128], scales[:-1]])


def test_what_groups_of_rows_refuse(device):
    spec = {"op": "quantize", "x": {"dtype": "bf16", "shape": ["M", 128]}, "recipe": "te_1x128"}
    spec |= {"transpose": True, "k_ends": {"dtype": "i32", "shape": [2]}}
    for keys, cause in (
        ({"recipe": "te_128x128"}, "blocks of one row"),
        ({"pad_rows_to": 16}, "pads the rows"),
    ):
        with pytest.raises(ValueError, match=cause):
            kernjit.get_kernel(spec | keys, device)


@pytest.mark.parametrize("columns", [2056, 75])
def test_clear_rows(device, columns):
    for count in -5, 3, 599, 2**40:
        whole = randn(device, 600, columns + 8)
        expected = whole.clone()
        expected[max(count, 0) :, :columns] = 0
        clear_rows(whole[:, :columns], torch.tensor(count, device=device))
        assert same_bits(whole, expected)
