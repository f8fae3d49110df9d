"""The mixture-of-experts layer, its router, and vLLM's drop-in."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import gelu, silu

from kernjit import Quantized, compat, moe, quantize, route
from support import E4M3, all_same_bits, error, kernels_loaded, randn, same_bits, values

E, H, I = 6, 256, 128
TWO_QUANTIZES = 0.06  # Each leaves an error of about 2.7%, and a gate doubles the first.


def swiglu(y, expert):
    gate, up = y.chunk(2)
    return silu(gate) * up


def layer(x, w1, w2, ids, weights, activate=swiglu):
    """In float64, on weights' values, with nothing else quantized."""
    out = torch.zeros(x.shape, dtype=torch.float64)
    for token, row in enumerate(ids.tolist()):
        for j, expert in enumerate(row):
            if 0 <= expert < len(w1):
                hidden = activate(w1[expert] @ x[token].cpu().double(), expert)
                out[token] += weights[token, j].item() * (w2[expert] @ hidden)
    return out


def experts(device, recipe="deepgemm_128x128", rows=2 * I):
    return quantize(randn(device, E, rows, H) / 16, recipe), quantize(randn(device, E, H, I), recipe)


@pytest.mark.parametrize(
    ("weights_by", "recipe"), [("te_128x128", "vllm_group"), ("fbgemm_row", "fbgemm_row")]
)
def test_a_routed_layer(device, weights_by, recipe):
    x, (w1, w2) = randn(device, 9, H), experts(device, weights_by)
    ids, weights = route(randn(device, 9, E), 2, renormalize=True)
    actual = moe(x, w1, w2, ids, weights, recipe=recipe)
    assert error(actual, layer(x, values(w1), values(w2), ids, weights)) < TWO_QUANTIZES
    assert moe(x, w1, w2, ids, weights, recipe=recipe, out=x) is x
    assert same_bits(x, actual)


def test_an_epilogue_with_an_input_for_each_expert(device):
    x, (w1, w2), gain = randn(device, E, H), experts(device, rows=I), randn(device, E, I)
    ids, weights = route(randn(device, E, E), 3)
    actual = moe(x, w1, w2, ids, weights, epilogue="gelu(y) * gain", inputs={"gain": gain})
    expected = layer(x, values(w1), values(w2), ids, weights, lambda y, e: gelu(y) * gain[e].cpu())
    assert error(actual, expected) < TWO_QUANTIZES


def test_route_as_deepseek_does(device):
    logits, bias = randn(device, 20, 64, dtype=torch.float32), randn(device, 64, dtype=torch.float32) / 4
    ids, weights = route(logits, 4, "sigmoid", True, bias, groups=8, top_groups=2, scale=2.5)
    scores = logits.sigmoid()
    ranked = (scores + bias).view(20, 8, 8)
    worst = ranked.topk(2).values.sum(-1).topk(6, largest=False).indices
    expected = ranked.scatter(1, worst[..., None].expand(20, 6, 8), -100).flatten(1).topk(4).indices
    assert ids.dtype == torch.int32
    assert torch.equal(ids.long(), expected)
    chosen = scores.gather(1, expected)
    torch.testing.assert_close(weights, 2.5 * chosen / chosen.sum(-1, keepdim=True))


def test_compiled_with_any_number_of_tokens(device):
    def work(x, w1, w2):
        ids, weights = route(x[:, :E], 2)
        return moe(x, w1, w2, ids, weights), ids, weights

    w1, w2 = experts(device)
    compiled = torch.compile(work, fullgraph=True, dynamic=True, backend="aot_eager")
    loaded = []
    for tokens in 9, 11, 14:
        x = randn(device, tokens, H)
        with torch.compiler.set_stance("fail_on_recompile" if loaded else "default"):
            assert all_same_bits(compiled(x, w1, w2), work(x, w1, w2))
        loaded.append(kernels_loaded(device))
    assert loaded[0] == loaded[-1]


def test_a_cuda_graph_sees_new_ids(gpu):
    x, (w1, w2) = randn(gpu, 8, H), experts(gpu)
    ids, weights = route(randn(gpu, 8, E), 2)
    moe(x, w1, w2, ids, weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = moe(x, w1, w2, ids, weights)
    ids.copy_(torch.randint_like(ids, -1, E + 1))
    graph.replay()
    assert same_bits(out, moe(x, w1, w2, ids, weights))


def vllm_config(**fields):
    names = ("block_shape", "a1_scale", "a2_scale", "w1_bias", "w2_bias", "per_act_token_quant")
    return SimpleNamespace(**{"use_fp8_w8a8": True, **dict.fromkeys(names), **fields})


@pytest.mark.parametrize("kind", ["block", "channel", "tensor", "static"])
def test_vllms_fused_experts(device, kind):
    x, ids = randn(device, 7, H), torch.randint(0, 2 * E, (7, 4), device=device)
    weights = randn(device, 7, 4, dtype=torch.float32)
    here = torch.tensor([-1, *range(E), *[-1] * (E - 1)], dtype=torch.int32, device=device)
    codes = [randn(device, E, 2 * I, H).to(E4M3), randn(device, E, H, I).to(E4M3)]
    shapes = {"block": [(E, 2, 2), (E, 2, 1)], "channel": [(E, 2 * I, 1), (E, H, 1)]}.get(kind, [(E,), (E,)])
    scales = [(1 + torch.rand(shape, device=device)) / 24 for shape in shapes]
    static = torch.tensor(0.05, device=device) if kind == "static" else None
    config = vllm_config(
        w1_scale=scales[0],
        w2_scale=scales[1],
        a1_scale=static,
        a2_scale=static,
        block_shape=[128, 128] if kind == "block" else None,
        per_act_token_quant=kind == "channel",
    )
    actual = compat.fused_experts(x, *codes, weights, ids, expert_map=here, quant_config=config)

    def widened(q, scale):
        if kind == "block":
            return values(Quantized(q, scale, (128, 128)))
        return (q.double() * scale.view(E, -1, 1)).cpu()

    assert error(actual, layer(x, *map(widened, codes, scales), here[ids], weights)) < TWO_QUANTIZES


def test_refusals(device):
    x, (w1, w2) = randn(device, 4, H), experts(device)
    ids, weights = route(randn(device, 4, E), 2)
    config = vllm_config(w1_scale=w1.scale, w2_scale=w2.scale, block_shape=[128, 128])
    for call, cause in [
        (lambda: moe(x, w2, w1, ids, weights), "w1 is"),
        (lambda: moe(x, w1, w2, ids[:3], weights), "ids has shape"),
        (lambda: moe(x, w1, w2, weights, ids), "ids.dtype"),
        (lambda: moe(x, w1, w2, ids, weights, recipe="static"), "x_scale"),
        (lambda: route(x, 300), "top_k"),
        (lambda: compat.fused_experts(x, w1.q, w2.q, weights, ids), "use_fp8_w8a8"),
        (
            lambda: compat.fused_experts(x, w1.q, w2.q, weights, ids, "swigluoai", quant_config=config),
            "swigluoai",
        ),
        (
            lambda: compat.fused_experts(x, w1.q, w2.q, weights, ids, "silu", True, quant_config=config),
            "apply_router",
        ),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
