"""Experts under autograd."""

import copy
import functools
import pickle

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint as recomputed
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from kernjit import nn
from models import ACTIVATIONS_IN_FP8, TOKENS, checkpoint, logits
from support import all_same_bits, error, kernels_loaded, randn

TWO_FP8_FACTORS = 0.045  # Each is rounded by 2.7%, and those add in squares.


def operands(device, rows, groups=5, n=136, k=200):
    x, weight = randn(device, rows, k).requires_grad_(), randn(device, groups, n, k).requires_grad_()
    return x, weight, randn(device, rows, n)


def products(linear, x, weight, dy, sizes):
    y = linear(x, weight, torch.tensor(sizes, device=x.device))
    return y, *torch.autograd.grad(y, (x, weight), dy)


@pytest.mark.parametrize(
    "sizes", [[130, 0, 1, 128, 41], [0, 0, 300, 0, 0], [7, 0, -3, 90, 0], [200, 500, 9, 0, 0]]
)
def test_each_group_has_its_own_three_products(device, sizes):
    x, weight, dy = operands(device, 300)
    with torch.no_grad():  # A scale that spanned two groups would wipe out the second.
        x[: sizes[0]] *= 2.0**20
        dy[: sizes[0]] *= 2.0**20
    y, dx, dw = products(nn.grouped_linear, x, weight, dy, sizes)
    start = 0
    for group, size in enumerate(sizes):
        end = min(start + max(size, 0), 300)
        a, g, w = x[start:end].double(), dy[start:end].double(), weight[group].double()
        if end == start:
            assert not dw[group].any()
            continue
        for found, expected in (y[start:end], a @ w.T), (dx[start:end], g @ w), (dw[group], g.T @ a):
            assert error(found, expected) < TWO_FP8_FACTORS
        start = end
    assert not y[start:].any()
    assert not dx[start:].any()


def test_no_rows_and_a_frozen_weight(device):
    y, dx, dw = products(nn.grouped_linear, *operands(device, 0), [0] * 5)
    assert (y.shape, dx.shape, dw.any()) == ((0, 136), (0, 200), False)
    x, weight, dy = operands(device, 9)
    nn.grouped_linear(x, weight.detach(), torch.tensor([0, 9, 0, 0, 0], device=device)).backward(dy)
    assert error(x.grad, dy.double() @ weight[1].double()) < TWO_FP8_FACTORS


def test_a_wide_weight_is_quantized_in_parts(device):
    x, weight = randn(device, 20, 16), randn(device, 2, 4300, 16)
    y = nn.grouped_linear(x, weight, torch.tensor([7, 9], device=device))
    expected = torch.cat([x[:7].double() @ weight[0].double().T, x[7:16].double() @ weight[1].double().T])
    assert error(y[:16], expected) < TWO_FP8_FACTORS and not y[16:].any()


def test_an_overflow_is_seen_in_its_group_alone(device):
    x, weight, dy = operands(device, 20)
    dy[12, 3] = torch.inf
    _, dx, dw = products(nn.grouped_linear, x, weight, dy, [10, 5, 5, 0, 0])
    assert dx.isnan().any(1).nonzero().tolist() == [[12]]
    assert dw.isnan().flatten(1).any(1).tolist() == [False, True, False, False, False]


def test_compiled_and_recomputed_passes_give_the_same_bits_at_any_length(device):
    compiled = torch.compile(nn.grouped_linear, fullgraph=True, backend="aot_eager")
    for rows in 40, 150, 333:
        arguments = *operands(device, rows), [3, 0, rows - 10, 7, 0]
        before = kernels_loaded(device)
        eager = products(nn.grouped_linear, *arguments)
        assert device == "cuda" or rows == 40 or kernels_loaded(device) == before
        with torch.compiler.set_stance("fail_on_recompile" if rows > 150 else "default"):
            assert all_same_bits(products(compiled, *arguments), eager)
        again = products(lambda *a: recomputed(nn.grouped_linear, *a, use_reentrant=False), *arguments)
        assert all_same_bits(again, eager)


def test_refusals(device):
    x, weight, _ = operands(device, 4)
    sizes = torch.ones(5, dtype=torch.int32, device=device)
    for arguments in (x[:, :199], weight, sizes), (x, weight, sizes[:4]), (x[None], weight, sizes):
        with pytest.raises(ValueError, match=r"expected \[M, K\], \[G, N, K\] and \[G\]"):
            nn.grouped_linear(*arguments)
    with pytest.raises(TypeError, match="expected BlockScaling"):
        nn.grouped_linear(x, weight, sizes, nn.CurrentScaling())
    with pytest.raises(ValueError, match="group_sizes is empty"):
        nn.grouped_linear(x, weight[:0], sizes[:0])
    with pytest.raises(ValueError, match=r"expected \[G, 2 I, K\] and \[G, N, I\]"):
        nn.grouped_mlp(x, weight, weight, sizes)


def converted_copy(model):
    return nn.convert(copy.deepcopy(model), skip=lambda _, layer: layer.out_features < 256, expert_rows=None)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_convert_reaches_the_experts_of_transformers(device, tmp_path, kind):
    """Those of gpt-oss are transposed and interleaved, and have biases."""
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 3} if kind == "gpt_oss" else {}
    plain = AutoModelForCausalLM.from_pretrained(checkpoint(tmp_path, kind, **sizes)).to(device).train()
    experts = plain.model.layers[0].mlp.experts
    for parameter in experts.parameters():
        parameter.data += torch.randn_like(parameter) / 50
    model = converted_copy(plain)
    assert not any("experts" in name for name in nn.coverage(model).missed)
    assert 0 < error(logits(model), logits(plain)) < ACTIVATIONS_IN_FP8
    assert torch.equal(logits(converted_copy(plain).eval()), logits(plain))
    converted = model.model.layers[0].mlp.experts
    assert type(pickle.loads(pickle.dumps(converted))) is type(converted)

    for each in model, plain:
        each(TOKENS.to(device), labels=TOKENS.to(device)).loss.backward()
    for found, expected in zip(converted.parameters(), experts.parameters(), strict=True):
        assert error(found.grad, expected.grad) < 1.5 * ACTIVATIONS_IN_FP8  # It passes the layers twice.

    x, weights = randn(device, 2, 128), torch.ones(2, 2, device=device)
    elsewhere = converted(x, torch.tensor([[3, 1], [-1, 3]], device=device), weights)
    assert torch.equal(elsewhere[0], converted(x, torch.ones_like(weights[:, :1]).long(), weights[:, :1])[0])
    assert not elsewhere[1].any()
    if converted.has_bias:
        converted.zero_grad()
        many = torch.ones(600, 1, device=device)
        converted(randn(device, 600, 128), many.long(), many).sum().backward()
        assert converted.down_proj_bias.grad[1].eq(600).all()


def new_experts(device, hidden, inner):
    with torch.device(device):
        return Qwen3MoeExperts(Qwen3MoeConfig(hidden_size=hidden, moe_intermediate_size=inner, num_experts=3))


def negated(function):
    return functools.wraps(function)(lambda *arguments: -function(*arguments))


@pytest.mark.parametrize(
    "change", ["none", "compiled", "activation", "hook", "global hook", "forward", "__call__", "gate"]
)
def test_converted_experts_are_fused_only_if_that_hides_nothing(device, change, monkeypatch, request):
    plain, fused = new_experts(device, 128, 128).bfloat16(), []
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter, std=128**-0.5)
    experts = nn.convert(copy.deepcopy(plain), expert_rows=None)
    for each in plain, experts:
        if change == "activation":
            each.act_fn = torch.nn.Tanh()
        elif change == "hook":
            each.act_fn.register_forward_hook(lambda *arguments: -arguments[-1])
    silu = type(plain.act_fn)
    if change == "global hook":
        hook = torch.nn.modules.module.register_module_forward_hook(
            lambda module, _, y: -y if isinstance(module, silu) else None
        )
        request.addfinalizer(hook.remove)
    elif change in ("forward", "__call__"):
        monkeypatch.setattr(silu, change, negated(getattr(silu, change)))
    elif change == "gate":
        plain.config._experts_implementation = "batched_mm"  # The class's own forward has the gate inline.
        monkeypatch.setattr(Qwen3MoeExperts, "_apply_gate", negated(Qwen3MoeExperts._apply_gate))
    monkeypatch.setattr(
        nn._experts, "grouped_mlp", lambda *a, **k: fused.append(1) or nn.grouped_mlp(*a, **k)
    )
    if change == "compiled":
        experts.compile(fullgraph=True, backend="aot_eager")
    x, weights = randn(device, 40, 128).requires_grad_(), randn(device, 40, 2).requires_grad_()
    ids, dy = torch.rand(40, 3).argsort()[:, :2].to(device), randn(device, 40, 128)
    results = [
        (y := each(x, ids, weights), *torch.autograd.grad(y, [x, weights, *each.parameters()], dy))
        for each in (experts, plain)
    ]
    assert all(error(*pair) < 2 * TWO_FP8_FACTORS for pair in zip(*results, strict=True))  # Two layers.
    assert bool(fused) == (change in ("none", "compiled"))


def test_convert_leaves_experts_alone_that_would_be_slower(caplog):
    sizes = {"small": (256, 128), "qwen": (2048, 768), "deepseek": (7168, 2048)}
    model = torch.nn.ModuleDict({name: new_experts("meta", *size) for name, size in sizes.items()})
    with pytest.warns(UserWarning, match=r"slower for qwen: .* rows an expert, and expert_rows is 256"):
        assert nn.coverage(nn.convert(model, expert_rows=np.int64(256))).share == 0
    with caplog.at_level("INFO", "kernjit"):
        report = nn.coverage(nn.convert(model))
    assert list(report.reasons) == ["small"] and list(report.missed) == [
        "small.gate_up_proj",
        "small.down_proj",
    ]
    assert "reasons={'small': 'the experts" in repr(report)
    assert (
        type(model.small) is Qwen3MoeExperts and "slower for small: the experts are so" in caplog.messages[-1]
    )
    report = nn.coverage(nn.convert(model, expert_rows=None))
    assert report.share == 1 and not report.reasons
    with pytest.raises(ValueError, match="expert_rows is 0"):
        nn.convert(model, expert_rows=0)
