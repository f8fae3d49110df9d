"""P4 and P7: arguments as checkpoints and engines hold them."""

import numpy as np
import pytest
import torch

import kernjit
from kernjit import Quantized, _native, compat, gemm, nn, quantize
from support import E4M3, all_same_bits, error, kernels_loaded, randn, rotary_table, same_bits

GEMM_ERROR = 4e-4
E8M0 = torch.float8_e8m0fnu

NARROW = {
    "bf16": lambda scale: scale.bfloat16(),
    "f16": lambda scale: scale.half(),
    "e8m0": lambda scale: scale.cpu().to(E8M0).to(scale.device),
    "e8m0 as uint8": lambda scale: scale.cpu().to(E8M0).view(torch.uint8).to(scale.device),
}


def powers(device, *shape):
    """Scales that every narrow dtype holds exactly."""
    return torch.randint(-4, 4, shape).float().exp2().to(device)


def product(a, b, **options):
    return gemm(a, b, dtype=torch.float32, **options)


@pytest.mark.parametrize("narrow", NARROW.values(), ids=NARROW)
def test_narrow_scales(device, narrow):
    a = Quantized(randn(device, 5, 256, dtype=E4M3), powers(device, 5, 2), (1, 128))
    b = Quantized(randn(device, 130, 256, dtype=E4M3), powers(device, 2, 2), [128, 128])
    held = [x._replace(scale=narrow(x.scale)) for x in (a, b)]
    assert same_bits(product(*held), product(a, b))
    assert same_bits(kernjit.dequantize(held[1]), kernjit.dequantize(b))
    held[1].scale.view(torch.uint8).copy_(narrow(b.scale * 2).view(torch.uint8))  # No converted copy is kept.
    assert same_bits(product(*held), product(a, b) * 2)


@pytest.mark.parametrize("form", [lambda s: s[0], lambda s: s[None], *NARROW.values()])
def test_single_values_of_quantize(device, form):
    x, value = randn(device, 5, 64), torch.tensor([0.25], device=device)
    for recipe, key in (
        ("static", "scale"),
        ("fbgemm_row", "scale_ub"),
        ("te_delayed", "multiplier"),
        ("te_current", "amax"),
    ):
        actual, expected = (quantize(x, recipe, **{key: given}) for given in (form(value), value))
        assert same_bits(kernjit.dequantize(actual), kernjit.dequantize(expected)), key


@pytest.fixture
def launched(monkeypatch):
    """The tensors of the last launch."""
    seen, original = {}, _native.launch_checked
    monkeypatch.setattr(kernjit.ops._call, "_calls", {})
    monkeypatch.setattr(_native, "launch_checked", lambda *call: seen.update(call[1]) or original(*call))
    return seen


# The rows of the codes, the scale's shape and block, and the shape in which it multiplies the codes.
SHAPES = [
    ((16,), (16, 1), "row", (16, 1)),
    ((16,), (1, 16), "row", (16, 1)),
    ((16,), (), "row", ()),
    ((16,), (), "tensor", ()),
    ((16,), (1, 1), "tensor", ()),
    ((3, 16), (3, 16, 1), "row", (3, 16, 1)),
    ((3, 16), (3, 1, 16), "row", (3, 16, 1)),
    ((3, 16), (1, 16, 1), "row", (16, 1)),
    ((3, 16), (3,), "row", (3, 1, 1)),
    ((3, 16), (3, 1), "tensor", (3, 1, 1)),
    ((3, 3), (3,), "tensor", (3, 1, 1)),
    ((3, 3), (3, 1, 1), "row", (3, 1, 1)),
]


@pytest.mark.parametrize(("rows", "shape", "block", "meaning"), SHAPES, ids=str)
def test_shapes_of_scales_are_read_in_place(device, rows, shape, block, meaning, launched):
    codes, scale = randn(device, *rows, 64, dtype=E4M3), (torch.rand(shape) + 0.5).to(device)
    x, exact = Quantized(codes, scale, block), codes.cpu().double() * scale.cpu().double().view(meaning)
    assert same_bits(kernjit.dequantize(x, torch.float32), exact.float())
    assert error(product(x, x), exact @ exact.mT) < 1e-3  # The diagonal is a sum of positive products.
    assert launched["a_scale"].data_ptr() == launched["b_scale"].data_ptr() == scale.data_ptr()


@pytest.mark.parametrize(("size", "shape"), [(256, (2, 1, 2, 1)), (128, ())])
def test_block_scales_with_more_or_fewer_axes_of_extent_one(device, size, shape, launched):
    b = quantize(randn(device, size, size), "deepgemm_128x128")
    expected = kernjit.dequantize(b)
    assert same_bits(kernjit.dequantize(b._replace(scale=b.scale.view(shape))), expected)
    assert launched["scale"].data_ptr() == b.scale.data_ptr()


def test_a_numpy_array_is_no_scale(device):
    with pytest.raises(ValueError, match="^scale is a ndarray: expected a torch.Tensor"):
        quantize(randn(device, 3, 7), "static", scale=np.ones(1, np.float32))


def test_one_scale_for_each_expert(device):
    a, b = randn(device, 9, 64, dtype=E4M3), randn(device, 3, 16, 64, dtype=E4M3)
    scales, sizes = (
        torch.tensor([[0.5, 1, 3], [2, 7, 0.25]], device=device),
        torch.tensor([4, 0, 5], device=device),
    )
    out = product(Quantized(a, scales[0], "tensor"), Quantized(b, scales[1]), group_sizes=sizes)
    a, b = a.cpu().double(), b.cpu().double()
    assert error(out, torch.cat([a[:4] @ b[0].T, a[4:] @ b[2].T * 0.75])) < GEMM_ERROR


@pytest.mark.parametrize(
    ("codes", "shape", "message"),
    [
        ((16, 16, 64), (16,), r"each matrix or for each row: give it the shape \[16, 1, 1\] or \[1, 16, 1\]"),
        ((16, 16, 64), (16, 1), "each matrix or for each row"),
        ((64, 64), (1, 64), r"each row or for each column: for rows, give it the shape \[64, 1\]"),
        ((16, 64), (1, 64), r"expected \[16\] for each row, or one value"),
        ((16, 64), (2, 8), r"expected \[16\]"),
        ((3, 16, 64), (16, 3), r"expected \[3, 16\] for each row, \[3, 1, 1\] for each matrix"),
    ],
)
def test_a_scale_with_two_readings_or_none(device, codes, shape, message):
    b = Quantized(randn(device, *codes, dtype=E4M3), powers(device, *shape))
    with pytest.raises(ValueError, match=f"^b_scale has shape .*{message}"):
        gemm(quantize(randn(device, *codes)), b)


@pytest.mark.parametrize(
    "form", [lambda s: s.view(-1, 1), lambda s: s.view(1, -1, 1), torch.squeeze, NARROW["bf16"]]
)
def test_scales_of_a_cache(device, form):
    k, slots = randn(device, 4, 2, 32), torch.tensor([5, 0, 2, 7], device=device)
    clean = {"k_scale": torch.tensor([0.25], device=device), "v_scale": torch.tensor([0.5, 2], device=device)}
    results = []
    for scales in {name: form(scale.clone()) for name, scale in clean.items()}, clean:
        caches = torch.zeros(2, 2, 4, 2, 32, dtype=E4M3, device=device)
        kernjit.kv_write(k, k, *caches, slots, **scales)
        results.append([caches, *kernjit.kv_gather(*caches, slots, **scales)])
    assert all_same_bits(*results)


def test_numpy_numbers_as_options(device):
    x, slots, table = randn(device, 4, 64), torch.arange(4, device=device), rotary_table(device, 8, 32)

    def results(whole, real, flag):
        recipe = {
            "preset": "vllm_group",
            "block": (whole(1), whole(32)),
            "amax_floor": real(0.5),
            "pow2": flag(1),
        }
        a = quantize(x, recipe, pad_to=whole(48), transpose=flag(1))
        b = quantize(x, weight=x[0], norm={"eps": real(0.5)})
        cache = torch.zeros(4, 2, 32, device=device, dtype=x.dtype)
        rope = {"channels": [whole(0), whole(32)]}
        kernjit.kv_write(
            x.view(4, 2, 32),
            None,
            cache,
            None,
            slots,
            cos_sin=table,
            positions=slots,
            rope=rope,
            padding_slot=whole(2),
        )
        layer = nn.Linear(64, 8, device=device, recipe=nn.DelayedScaling(whole(4), whole(1)))
        layer(x)
        nn.step(layer)
        groups = compat.per_token_group_quant_fp8(x, whole(32), real(0.5))
        block = Quantized(a.q, a.scale, np.array([1, 32]) if whole is np.int64 else (1, 32))
        y = gemm(b, b, fast_accum=flag(1))
        return a.transposed.q, kernjit.dequantize(block), y, cache, *groups, layer.delayed.multipliers[0]

    assert all_same_bits(results(np.int64, np.float32, np.bool_), results(int, float, bool))
    spec = {"op": "amax", "x": {"dtype": "bf16", "shape": ["M", np.int32(64)]}}
    assert kernjit.get_kernel(spec, device).operands(M=np.int64(3))[0].shape == [3, 64]


def test_numpy_numbers_under_compile(device):
    compiled = torch.compile(lambda x, n: quantize(x, pad_to=n).q, backend="aot_eager")
    assert [compiled(randn(device, 3, 50), np.int64(n)).shape[1] for n in (16, 20)] == [64, 60]


def last_of(x):
    return Quantized(x.q[:, -1], x.scale[:, -1])


def store(k, v, slots, q=None):
    caches = torch.zeros(2, 32, *k.shape[1:], device=k.device, dtype=k.dtype)
    kernjit.kv_write(k, v, *caches, slots, q=q)
    return caches


# Each takes [3, length, 96] and slots of [3, length], and `view`, which it applies to its views.
LAST_TOKENS = {
    "rows": lambda x, slots, view: quantize(view(x[:, -1])).q,
    "axis kept": lambda x, slots, view: quantize(view(x[:, -1:])).q,
    "odd width": lambda x, slots, view: quantize(view(x[..., :45].contiguous()[:, -1])).q,
    "channels first": lambda x, slots, view: kernjit.amax(view(x.mT.contiguous()[..., -1])),
    "one sequence": lambda x, slots, view: quantize(view(x[:1, :, :40])).q,
    "residual": lambda x, slots, view: (
        quantize(view(x[:, 0]), weight=x[0, 0], residual=view(x.clone()[:, -1])).q
    ),
    "gemm": lambda x, slots, view: gemm(
        *[Quantized(*map(view, last_of(quantize(x))[:2]))] * 2, out=view(x.new_zeros(3, x.shape[1], 3)[:, -1])
    ),
    "linear": lambda x, slots, view: torch.func.functional_call(
        nn.Linear(96, 3, False), {"weight": x[:, 0].contiguous()}, view(x[:, -1:])
    ),
    "projection": lambda x, slots, view: store(
        *map(view, x[:, -1].view(3, 3, 32).chunk(3, 1)[1:]), view(slots[:, -1]), view(x[:, -1, None, :32])
    ),
    "heads first": lambda x, slots, view: store(
        *[view(x.view(3, -1, 3, 32).transpose(1, 2).contiguous()[:, :, -1])] * 2, view(slots[:, -1])
    ),
}


@pytest.mark.parametrize("work", LAST_TOKENS.values(), ids=LAST_TOKENS)
def test_p7_a_new_length_needs_no_new_kernel(device, work):
    loaded = []
    for length in 3, 2, 4, 5, 8:
        x, slots = randn(device, 3, length, 96), torch.arange(3 * length, device=device).view(3, length)
        expected = work(x, slots, torch.Tensor.contiguous)
        assert same_bits(work(x, slots, lambda view: view), expected)
        loaded.append(kernels_loaded(device))
    assert loaded == loaded[:1] * 5
