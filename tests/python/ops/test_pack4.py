"""4-bit weights in the functions."""

import io

import pytest
import torch
from torch.nn.functional import silu

import kernjit
from kernjit import gemm, moe, pack4, quantize
from support import error, kernels_loaded, randn, same_bits, values

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
LIMIT = 1e-3


def checkpoint(device, *shape, group=32, dtype=torch.uint8, zeros=False, exponents=(118, 124)):
    """pack4's arguments, and the weights in float64."""
    codes, groups = torch.randint(16, shape), (*shape[:-1], shape[-1] // group)
    packed = (codes[..., ::2] + 16 * codes[..., 1::2]).to(device, torch.uint8)
    if dtype == torch.uint8:
        scales = torch.randint(*exponents, groups, dtype=dtype)
        return (packed, scales.to(device)), E2M1[codes] * (scales.double() - 127).exp2().repeat_interleave(
            32, -1
        )
    scales, points = (torch.randn(groups) / 64).to(dtype), torch.randint(16, groups, dtype=torch.uint8)
    less = points.repeat_interleave(group, -1) if zeros else 8
    weights = (codes - less) * scales.double().repeat_interleave(group, -1)
    return (packed, scales.to(device), "int4", points.to(device) if zeros else None), weights


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"exponents": (60, 190)},
        {"dtype": torch.bfloat16, "group": 96},
        {"dtype": torch.float32, "zeros": True},
    ],
)
def test_a_product_at_any_number_of_tokens(device, kind):
    arguments, weights = checkpoint(device, 75, 2880, **kind)
    packed = pack4(*arguments)
    assert packed.shape == (75, 2880)
    for tokens in 1, 5, 8:
        a = quantize(randn(device, tokens, 2880), "vllm_group")
        before = kernels_loaded(device)
        assert error(gemm(a, packed, dtype=torch.float32), values(a) @ weights.T) < LIMIT
        assert tokens == 1 or kernels_loaded(device) == before


def test_views_and_e8m0_pack_as_plain_tensors_do(device):
    (codes, scales), _ = checkpoint(device, 3, 20, 128)
    whole = pack4(codes[:, 1::2].contiguous(), scales[:, 1::2].contiguous())
    viewed = pack4(codes[:, 1::2], scales.view(torch.float8_e8m0fnu)[:, 1::2])
    assert same_bits(viewed.q, whole.q) and same_bits(viewed.scale, whole.scale) and viewed[2:] == whole[2:]
    assert same_bits(pack4(codes[2, 1::2], scales[2, 1::2]).q, whole.q[2])

    (codes, scales, _, zeros), _ = checkpoint(device, 3, 20, 128, dtype=torch.float16, zeros=True)
    parts = [tensor.mT.contiguous().mT[:2, ::2] for tensor in (codes, scales, zeros)]
    dense = [part.contiguous() for part in parts]
    assert same_bits(pack4(*parts[:2], "int4", parts[2]).q, pack4(*dense[:2], "int4", dense[2]).q)


def test_groups_with_a_bias_an_epilogue_and_fp8_output(device):
    arguments, weights = checkpoint(device, 2, 2 * 70, 256)
    a, bias, sizes = (
        quantize(randn(device, 9, 256)),
        randn(device, 2, 140),
        torch.tensor([4, 5], device=device),
    )
    keys = {"group_sizes": sizes, "activation": "swiglu"}
    rows = zip(values(a).split([4, 5]), weights, bias.cpu(), strict=True)
    gate, up = torch.cat([x @ w.T + b for x, w, b in rows]).chunk(2, dim=1)
    packed = pack4(*arguments)
    assert error(gemm(a, packed, bias, dtype=torch.float32, **keys), silu(gate) * up) < LIMIT
    wanted = quantize(gemm(a, packed, bias, **keys))
    assert same_bits(gemm(a, packed, bias, recipe="fbgemm_row", **keys).q, wanted.q)


def test_a_layer_is_its_two_products(device):
    w1, w2 = pack4(*checkpoint(device, 3, 192, 160)[0]), pack4(*checkpoint(device, 3, 160, 96)[0])
    x, sizes = randn(device, 6, 160), torch.full((3,), 2, device=device)
    hidden = gemm(quantize(x), w1, group_sizes=sizes, activation="swiglu", batch_invariant=True)
    expected = gemm(quantize(hidden), w2, group_sizes=sizes, batch_invariant=True)
    ids, ones = torch.arange(6, device=device)[:, None] // 2, torch.ones(6, 1, device=device)
    assert same_bits(moe(x, w1, w2, ids, ones, recipe="fbgemm_row", batch_invariant=True), expected)


def test_compiled_with_any_number_of_tokens(device):
    def work(x, codes, scales, packed):
        return gemm(gemm(quantize(x), pack4(codes, scales), activation="swiglu", recipe="vllm_group"), packed)

    arguments = *checkpoint(device, 128, 96)[0], pack4(*checkpoint(device, 10, 64, dtype=torch.float16)[0])
    compiled = torch.compile(work, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 5, 9:
        x = randn(device, tokens, 96)
        with torch.compiler.set_stance("fail_on_recompile" if tokens > 5 else "default"):
            assert same_bits(compiled(x, *arguments), work(x, *arguments))


def test_a_saved_weight_keeps_its_version(device):
    packed, a, file = pack4(*checkpoint(device, 16, 64)[0]), quantize(randn(device, 2, 64)), io.BytesIO()
    torch.save(packed._asdict(), file)
    file.seek(0)
    loaded = kernjit.Packed4(**torch.load(file))
    assert same_bits(gemm(a, loaded), gemm(a, packed))
    with pytest.raises(ValueError, match="b_packing.version is 2.*version 1"):
        gemm(a, loaded._replace(version=2))


def test_mistakes_are_named(device):
    (codes, scales), _ = checkpoint(device, 16, 128)
    packed, a = pack4(codes, scales), quantize(randn(device, 2, 128))
    for message, call in {
        "codes.dtype": lambda: pack4(codes.int(), scales),
        "scales.dtype": lambda: pack4(codes, scales.float()),
        "scales.dtype.*bf16": lambda: pack4(codes, scales.view(torch.float8_e8m0fnu), "int4"),
        "scales is a list": lambda: pack4(codes, [127]),
        "codes.shape": lambda: pack4(codes.view(1, 16, 4, 16), scales),
        "has 32 elements": lambda: pack4(codes, scales[:, :2]),
        "mxfp4 has no zeros": lambda: pack4(codes, scales, zeros=scales),
        "zeros holds 17": lambda: pack4(codes, scales.float(), "int4", torch.full_like(scales, 17)),
        'format is "int8"': lambda: pack4(codes, scales, "int8"),
        "its K is 128": lambda: gemm(quantize(randn(device, 2, 64)), packed),
        "b.shape": lambda: gemm(a, packed._replace(q=packed.q[:, :1])),
        "b_scale.dtype": lambda: gemm(a, packed._replace(scale=packed.scale.bfloat16())),
        "fixed K": lambda: gemm(a, packed, tokens="k"),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="must come from"):
        gemm(packed, packed)


@pytest.mark.parametrize("rows", [12, 200])
def test_k18_no_plan_writes_the_rows_of_no_group(device, rows):
    codes = torch.randint(256, (2, 128, 64), dtype=torch.uint8, device=device)
    b = pack4(codes, torch.full((2, 128, 4), 127, dtype=torch.uint8, device=device))
    a, sizes = quantize(randn(device, rows, 128)), torch.tensor([5, 3], device=device)
    actual = gemm(a, b, group_sizes=sizes, recipe="vllm_group")
    expected = quantize(gemm(a, b, group_sizes=sizes), "vllm_group")
    assert same_bits(actual.q, expected.q) and same_bits(actual.scale[:8], expected.scale[:8])
    assert not actual.scale[8:].any() and expected.scale[8:].all()
