"""16-bit tokens by each format of weights, and FP8 in blocks of 32, against float64."""

import pytest
import torch
from torch.nn.functional import silu
from torch.profiler import profile

from kernjit import Quantized, gemm, moe, pack4, quantize
from support import E4M3, E5M2, error, kernels_loaded, randn, same_bits, values

BF16, F16, F32, E8M0 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
LIMIT, INT4_LIMIT = 1e-3, 4e-3
FORMATS = ["plain", "row", "e5m2", "128x128", "32x32", "mxfp8", "mxfp4", "int4", "awq", "int4-f32", "nvfp4"]


def four_bits(device, format, shape):
    codes = torch.randint(16, shape)
    group = {"nvfp4": 16, "awq": 64}.get(format, 32)
    groups = (*shape[:-1], shape[-1] // group)
    packed = (codes[..., ::2] + 16 * codes[..., 1::2]).to(device, torch.uint8)

    def spread(terms):
        return terms.double().repeat_interleave(group, -1)

    if format == "mxfp4":
        scales = torch.randint(116, 123, groups, dtype=torch.uint8).view(E8M0)
        return pack4(packed, scales.to(device)), E2M1[codes] * spread(scales)
    if format == "nvfp4":
        scales, whole = torch.randint(127, groups, dtype=torch.uint8).view(E4M3), torch.rand(shape[:-2]) / 4e3
        weights = E2M1[codes] * spread(scales) * whole.double()[..., None, None]
        return pack4(packed, scales.to(device), "nvfp4", tensor_scale=whole.to(device)), weights
    scales = (torch.randn(groups) / 64).to({"int4": BF16, "awq": F16, "int4-f32": F32}[format])
    zeros = torch.randint(17, groups, dtype=torch.uint8) if format == "awq" else None
    weights = (codes - (8 if zeros is None else spread(zeros))) * spread(scales)
    return pack4(packed, scales.to(device), "int4", None if zeros is None else zeros.to(device)), weights


def weights_in(format, device, *shape, dtype=BF16):
    """As gemm takes them, and in float64."""
    if "4" in format or format == "awq":
        return four_bits(device, format, shape)
    if format == "plain":
        weights = randn(device, *shape, dtype=dtype) / 16
        return weights, weights.cpu().double()
    codes = torch.randn(shape).to(device, E5M2 if format == "e5m2" else E4M3)
    block = {"128x128": (128, 128), "32x32": (32, 32), "mxfp8": (1, 32)}.get(format, "row")
    grid = (
        shape[:-1] if block == "row" else (*shape[:-2], -(shape[-2] // -block[0]), -(shape[-1] // -block[1]))
    )
    scales = torch.rand(grid) / 8
    if format == "mxfp8":
        scales = torch.randint(120, 126, grid, dtype=torch.uint8).view(E8M0)
    weights = Quantized(codes, scales.to(device), block)
    return weights, values(weights)


def limit_of(format):
    return INT4_LIMIT if format in ("int4", "awq") else LIMIT


def exact(x):
    return x.cpu().double()


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("format", FORMATS)
def test_a_product_at_any_number_of_tokens(device, format, dtype):
    b, weights = weights_in(format, device, 75, 448 if dtype == F16 else 384, dtype=dtype)
    for tokens in 1, 5, 8, 150:
        x, before = randn(device, tokens, weights.shape[1], dtype=dtype), kernels_loaded(device)
        assert error(gemm(x, b, dtype=F32), exact(x) @ weights.T) < limit_of(format)
        assert tokens in (1, 150) or kernels_loaded(device) == before


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8", "int4", "awq"])
def test_only_int4_is_rounded_and_only_to_the_dtype_of_its_scales(device, format, dtype):
    b, weights = weights_in(format, device, 75, 384)
    rounded = (format, dtype) in (("int4", BF16), ("awq", F16))
    each_weight = gemm(torch.eye(384, dtype=dtype, device=device), b, dtype=F32)
    assert torch.equal(each_weight.cpu(), weights.T.to(dtype if rounded else F32).float())


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_exponents_far_apart_in_one_row_round_no_weight(device, dtype):
    codes, scales = (
        torch.randint(16, (70, 256)),
        torch.randint(60, 190, (70, 8), dtype=torch.uint8).view(E8M0),
    )
    weights = E2M1[codes] * scales.double().repeat_interleave(32, -1)
    packed = pack4((codes[:, ::2] + 16 * codes[:, 1::2]).to(device, torch.uint8), scales.to(device))
    for b in packed, Quantized(E2M1[codes].to(device, E4M3), scales.to(device), (1, 32)):
        assert torch.equal(exact(gemm(torch.eye(256, dtype=dtype, device=device), b, dtype=F32)), weights.T)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_each_nvfp4_code_under_each_scale(device, dtype):
    """A row has one scale in one of its 16 groups, and the codes begin at another place in each row."""
    rows = torch.arange(16 * 256)
    codes = (torch.arange(256) + rows[:, None] // 16 + rows[:, None]) % 16
    scales = torch.full((len(rows), 16), 0x38, dtype=torch.uint8)
    scales[rows, rows % 16] = (rows // 16).byte()
    weights = E2M1[codes] * scales.view(E4M3).double().repeat_interleave(16, -1) / 4
    weights[weights.isnan().any(1)] = torch.nan
    pairs, quarter = (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), torch.tensor(0.25, device=device)
    b = pack4(pairs.to(device), scales.view(E4M3).to(device), "nvfp4", tensor_scale=quarter)
    found = gemm(torch.eye(256, dtype=dtype, device=device), b, dtype=F32)
    torch.testing.assert_close(exact(found).T, weights, rtol=0, atol=0, equal_nan=True)


def test_nvfp4_with_a_k_that_ends_within_a_chunk(device):
    b, weights = weights_in("nvfp4", device, 2, 9, 144)
    x = randn(device, 2, 3, 144)
    assert b.shape == (2, 9, 144)
    assert error(gemm(x, b, dtype=F32), exact(x) @ weights.mT) < LIMIT


@pytest.mark.parametrize("format", ["plain", "mxfp8", "nvfp4"])
def test_groups_with_a_bias_an_epilogue_and_fp8_output(device, format):
    b, weights = weights_in(format, device, 2, 2 * 72, 256)
    x, bias, sizes = randn(device, 9, 256), randn(device, 2, 144), torch.tensor([4, 5], device=device)
    keys = {"group_sizes": sizes, "activation": "swiglu"}
    rows = zip(exact(x).split([4, 5]), weights, bias.cpu(), strict=True)
    gate, up = torch.cat([part @ w.T + term for part, w, term in rows]).chunk(2, dim=1)
    assert error(gemm(x, b, bias, dtype=F32, **keys), silu(gate) * up) < LIMIT
    keys["batch_invariant"] = True  # So that both plans sum in one order.
    actual, wanted = (
        gemm(x, b, bias, recipe="vllm_group", **keys),
        quantize(gemm(x, b, bias, **keys), "vllm_group"),
    )
    assert same_bits(actual.q, wanted.q) and same_bits(actual.scale, wanted.scale)


@pytest.mark.parametrize("format", ["plain", "mxfp8", "nvfp4"])
def test_weights_in_parts_eager_and_compiled(device, format):
    parts, weights = zip(*(weights_in(format, device, rows, 128, dtype=F16) for rows in (40, 7)), strict=True)

    def work(x, parts):
        return gemm(x, list(parts), constant_weights=True)

    compiled = torch.compile(work, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 6, 9:
        x = randn(device, tokens, 128, dtype=F16)
        assert work(x, parts).dtype == F16
        assert error(work(x, parts), exact(x) @ torch.cat(weights).T) < LIMIT
        with torch.compiler.set_stance("fail_on_recompile" if tokens > 6 else "default"):
            assert same_bits(compiled(x, parts), work(x, parts))
    torch.compiler.reset()


def test_packing_nvfp4_compiles(device):
    def work(x, codes, scales, whole):
        return gemm(x, pack4(codes, scales, "nvfp4", tensor_scale=whole))

    codes, scales = torch.randint(256, (8, 32), dtype=torch.uint8), torch.rand(8, 4).to(E4M3)
    arguments = randn(device, 3, 64), codes.to(device), scales.to(device), torch.tensor(0.3, device=device)
    assert same_bits(torch.compile(work, fullgraph=True, backend="aot_eager")(*arguments), work(*arguments))


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [("plain", "32x32", F16), ("nvfp4", "mxfp8", BF16), ("mxfp4", "plain", BF16)],
)
def test_a_layer_with_the_recipe_none(device, first, second, dtype):
    (w1, up), (w2, down) = (
        weights_in(first, device, 3, 256, 160, dtype=dtype),
        weights_in(second, device, 3, 160, 128, dtype=dtype),
    )
    x = randn(device, 160, 7, dtype=dtype).T  # Its strides may be any.
    ids, shares = torch.randint(-1, 3, (7, 2)), torch.rand(7, 2)
    gate, linear = torch.einsum("th,tjih->tji", exact(x), up[ids]).chunk(2, dim=-1)
    y = torch.einsum("tji,tjhi->tjh", (silu(gate) * linear).to(dtype).double(), down[ids]).to(dtype)
    wanted = (y.double() * (shares * (ids >= 0))[..., None]).sum(1).to(dtype)

    def layer(x, ids, shares):
        return moe(x, w1, w2, ids, shares, recipe="none")

    arguments = x, ids.to(device), shares.to(device)
    assert error(layer(*arguments), wanted) < LIMIT
    assert same_bits(torch.compile(layer, fullgraph=True, backend="aot_eager")(*arguments), layer(*arguments))


@pytest.mark.parametrize(
    ("format", "columns"), [("mxfp8", 32), ("32x32", 128), ("128x128", 32), ("mxfp4", 32)]
)
def test_fp8_tokens_with_blocks_of_32(device, format, columns):
    b, weights = weights_in(format, device, 75, 384 if format == "mxfp8" else 352)
    a = quantize(randn(device, 20, weights.shape[1]), {"preset": "vllm_group", "block": [1, columns]})
    assert error(gemm(a, b, dtype=F32), values(a) @ weights.T) < LIMIT


def test_a_layer_in_blocks_of_32_is_its_two_products(device):
    w1, w2 = weights_in("mxfp8", device, 3, 256, 128)[0], weights_in("mxfp8", device, 3, 128, 128)[0]
    x, recipe = randn(device, 6, 128), {"preset": "vllm_group", "block": [1, 32]}
    keys = {"group_sizes": torch.full((3,), 2, device=device), "batch_invariant": True}
    expected = gemm(quantize(gemm(quantize(x, recipe), w1, activation="swiglu", **keys), recipe), w2, **keys)
    ids, ones = torch.arange(6, device=device)[:, None] // 2, torch.ones(6, 1, device=device)
    assert same_bits(moe(x, w1, w2, ids, ones, recipe=recipe, batch_invariant=True), expected)


@pytest.mark.parametrize("rows", [1, 32])
def test_e8m0_is_read_in_place_and_its_padding_is_not(device, rows):
    padded = torch.full((64 // rows, 8), 255, dtype=torch.uint8, device=device)
    padded[:, :5] = torch.randint(120, 130, (64 // rows, 5))
    b = Quantized(randn(device, 64, 160).to(E4M3), padded[:, :5].view(E8M0), (rows, 32))
    x = randn(device, 3, 160)
    assert error(gemm(x, b, dtype=F32), exact(x) @ values(b).T) < LIMIT
    with profile(activities=[torch.profiler.ProfilerActivity.CPU]) as calls:
        gemm(x, b, dtype=F32)
    names = {call.name for call in calls.events()}
    assert "aten::view" in names and "aten::copy_" not in names
    padded[0, 4] = 255
    assert torch.equal(gemm(x, b, dtype=F32).isnan().cpu(), (torch.arange(64) < rows).expand(3, 64))


def test_mistakes_are_named(device):
    x, plain, a = randn(device, 2, 64), randn(device, 8, 64), quantize(randn(device, 2, 64))
    codes, scales = (
        torch.zeros(8, 32, dtype=torch.uint8, device=device),
        torch.ones(8, 4, device=device).to(E4M3),
    )
    one, ids = torch.ones(1, 1, device=device), torch.zeros(2, 1, dtype=torch.int32, device=device)
    w1, w2 = weights_in("nvfp4", device, 1, 32, 64)[0], randn(device, 1, 64, 16)
    for message, call in {
        "same dtype, and those are f16": lambda: gemm(x.half(), plain),
        "those are e4m3: give a in 16 bits": lambda: gemm(a, plain),
        "need 16-bit tokens: give a": lambda: gemm(a, pack4(codes, scales, "nvfp4", tensor_scale=one)),
        'use the recipe "none"': lambda: moe(x, w1, w2, ids, ids.float()),
        "x is bf16 or f16": lambda: moe(x.float(), w1, w2, ids, ids.float(), recipe="none"),
        "a is bf16, which takes no scale": lambda: gemm(Quantized(x, a.scale), plain),
        "parts must be alike": lambda: gemm(x, [plain, quantize(plain)]),
        "a multiple of 32": lambda: gemm(x, Quantized(plain.to(E4M3), scales.float(), (1, 16))),
        "nvfp4 needs this": lambda: pack4(codes, scales, "nvfp4"),
        "tensor_scale.shape": lambda: pack4(codes, scales, "nvfp4", tensor_scale=one.expand(1, 8)),
        "int4 has no tensor_scale": lambda: pack4(codes, scales[:, :2].float(), "int4", tensor_scale=one),
        "a group of nvfp4 has 16": lambda: pack4(codes, scales[:, :2], "nvfp4", tensor_scale=one),
        "scales of nvfp4 are e4m3": lambda: pack4(codes, scales.float(), "nvfp4", tensor_scale=one),
        'such scales is "nvfp4"': lambda: pack4(codes, scales),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    for arguments in (x.float(), plain), (x, plain.to(E4M3)), (x, None):
        with pytest.raises(TypeError, match="bfloat16 or float16 tensor"):
            gemm(*arguments)
