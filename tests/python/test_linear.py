"""kernjit.nn."""

import copy
import dataclasses
import json

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from kernjit import nn
from support import error, randn, run_program, run_python, same_bits

TRAINING = [nn.BlockScaling(), nn.CurrentScaling(), nn.DelayedScaling(history=4)]
each_training_recipe = pytest.mark.parametrize("recipe", TRAINING, ids=lambda recipe: type(recipe).__name__)

# Rounding to e4m3 costs 2.7% in norm and to e5m2 5.3%; those of two factors add in squares.
E4M3_PRODUCT, MIXED_PRODUCT = 0.045, 0.07


def mlp(device, recipe):
    layers = [torch.nn.Linear(128, 128), torch.nn.ReLU(inplace=True), torch.nn.Linear(128, 128)]
    return nn.convert(torch.nn.Sequential(*layers), recipe).to(device, torch.bfloat16)


def train(model, steps, device):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        model(randn(device, 20, 128)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        nn.step(model)


@each_training_recipe
@pytest.mark.parametrize(("k", "n"), [(128, 128), (200, 75)])
def test_matches_torch(device, recipe, k, n):
    reference = torch.nn.Linear(k, n, device=device, dtype=torch.bfloat16)
    x, dy = randn(device, 3, 15, k).requires_grad_(), randn(device, 3, 15, n)
    results = []
    for layer in reference, nn.convert(copy.deepcopy(reference), recipe):
        y = layer(x)
        results.append([y, *torch.autograd.grad(y, [x, layer.weight, layer.bias], dy)])
    backward = E4M3_PRODUCT if recipe.gradient_format == "e4m3" else MIXED_PRODUCT
    for expected, actual, bound in zip(*results, [E4M3_PRODUCT, backward, backward, 2**-8], strict=True):
        assert actual.dtype == expected.dtype and error(actual, expected) < bound


def test_rowwise_is_for_inference(device):
    layer, x = (
        nn.Linear(200, 75, device=device, dtype=torch.bfloat16, recipe=nn.Rowwise()),
        randn(device, 5, 200),
    )
    y = layer(x)
    assert error(y, torch.nn.functional.linear(x, layer.weight, layer.bias)) < E4M3_PRODUCT
    with pytest.raises(RuntimeError, match="Rowwise is for inference"):
        y.sum().backward()


@each_training_recipe
def test_no_tokens(device, recipe):
    model = mlp(device, recipe)
    model(randn(device, 0, 128)).sum().backward()
    assert all(parameter.grad.eq(0).all() for parameter in model.parameters())


def test_autocast(device):
    layer, x = (
        nn.Linear(128, 128, device=device),
        randn(device, 20, 128, dtype=torch.float32).requires_grad_(),
    )
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
    y.sum().backward()
    assert (y.dtype, x.grad.dtype) == (torch.bfloat16, torch.float32)
    assert error(layer.weight.grad, x.sum(0).expand(128, 128)) < E4M3_PRODUCT


@each_training_recipe
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(device, recipe, reentrant):
    start = mlp(device, recipe)
    train(start, 2, device)
    results = []
    for checkpointed in False, True:
        model = copy.deepcopy(start)
        torch.manual_seed(1)
        inputs = [(randn(device, rows, 128) * rows).requires_grad_() for rows in (5, 20)]
        outputs = [
            checkpoint(model, x, use_reentrant=reentrant) if checkpointed else model(x) for x in inputs
        ]
        for y in outputs:  # Both forwards come before either backward.
            y.square().mean().backward()
        nn.step(model)
        gradients = [tensor.grad for tensor in (*inputs, *model.parameters())]
        results.append([*outputs, *gradients, *model.state_dict().values()])
    assert all(map(same_bits, *results))


@pytest.fixture
def quantized_weights(monkeypatch):
    calls, original = [], nn._weights._quantize
    monkeypatch.setattr(nn._weights, "_quantize", lambda *arguments: calls.append(1) or original(*arguments))
    return calls


@each_training_recipe
@pytest.mark.parametrize("compiled", [False, True])
def test_weight_is_quantized_once_per_update(device, recipe, compiled, quantized_weights):
    torch.compiler.reset()
    layer = nn.Linear(128, 128, device=device, dtype=torch.bfloat16, recipe=recipe)
    forward = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for update in 1, 2:
        for _ in range(3):
            forward(randn(device, 20, 128).requires_grad_()).sum().backward()
        assert len(quantized_weights) == update
        optimizer.step()
        nn.step(layer)


def test_a_frozen_weight_outlasts_the_steps_of_others(device, quantized_weights):
    model = mlp(device, nn.BlockScaling())
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(randn(device, 20, 128)).sum().backward()
        optimizer.step()
    assert len(quantized_weights) == 1 + 3


def step_a_master_copy(layer):
    master = layer.weight.detach().float()
    master.grad = layer.weight.grad.float()
    torch.optim.SGD([master], lr=0.1).step()
    layer.weight.data.copy_(master)


UPDATES = {
    "master copy": step_a_master_copy,
    "in place": lambda layer: layer.weight.detach().mul_(2),
    "fused optimizer": lambda layer: torch.optim.AdamW(layer.parameters(), lr=0.1, fused=True).step(),
    "load_state_dict": lambda layer: layer.load_state_dict({"weight": -layer.weight}),
    "new data": lambda layer: setattr(layer.weight, "data", -layer.weight.data),
    "new parameter": lambda layer: setattr(layer, "weight", torch.nn.Parameter(-layer.weight)),
    "transposed data": lambda layer: setattr(layer.weight, "data", layer.weight.data.T),
    "through .data, then step": lambda layer: (layer.weight.data.neg_(), nn.step(layer)),
}


@pytest.mark.parametrize("update", UPDATES)
def test_weight_never_goes_stale(device, update):
    layer, x = nn.Linear(128, 128, bias=False, device=device, dtype=torch.bfloat16), randn(device, 20, 128)
    before = layer(x)
    before.sum().backward()
    UPDATES[update](layer)
    assert not same_bits(layer(x), before)
    assert same_bits(layer(x), copy.deepcopy(layer)(x))


def test_training_after_inference_mode(device):
    model, x = mlp(device, nn.DelayedScaling()), randn(device, 20, 128)
    with torch.inference_mode():
        expected = model(x)
        assert same_bits(copy.deepcopy(model)(x), expected)
    y = model(x)
    y.sum().backward()
    assert same_bits(y, expected)


def test_delayed_state_moves_only_in_step(device):
    layer = nn.Linear(128, 128, device=device, recipe=nn.DelayedScaling(history=2, margin=1))
    torch.nn.init.constant_(layer.weight, 0.5)
    seen = []
    for amax in 7.0, 3.5, 1.75:
        before = torch.cat(layer.delayed.multipliers)
        for x in amax, 1.0:
            y = layer(torch.full((4, 128), x, device=device))
            y.backward(torch.full_like(y, 2))
        layer.eval()(torch.full((4, 128), 100.0, device=device))
        assert torch.equal(torch.cat(layer.delayed.multipliers), before)
        nn.step(layer.train())
        seen.append(torch.cat(layer.delayed.multipliers).tolist())
    assert seen == [[32, 448, 14336], [32, 448, 14336], [64, 448, 14336]]


@each_training_recipe
def test_state_dict_round_trip(device, recipe, tmp_path):
    model, resumed = mlp(device, recipe), mlp(device, recipe)
    train(model, 3, device)
    model(randn(device, 20, 128) * 9)  # An amax that no step has taken yet.
    torch.save(model.state_dict(), tmp_path / "model.pt")
    resumed.load_state_dict(torch.load(tmp_path / "model.pt", map_location="cpu"))
    for each in model, resumed:
        torch.manual_seed(1)
        train(each, 2, device)
    assert all(map(same_bits, model.state_dict().values(), resumed.state_dict().values()))


def test_made_on_the_meta_device(device):
    layer = nn.Linear(128, 128, device="meta", recipe=nn.DelayedScaling()).to_empty(device=device)
    assert torch.cat(layer.delayed.multipliers).tolist() == [1, 1, 1]


def test_convert(device):
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 8), torch.nn.Linear(8, 8), torch.nn.MultiheadAttention(8, 1)
    )
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert nn.convert(model, skip=lambda name, layer: name == "1") is model
    assert [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)] == ["0"]
    assert list(map(id, model.parameters())) == list(map(id, parameters)) and list(model.state_dict()) == keys


def test_bad_input():
    layer = nn.Linear(8, 8, recipe=nn.DelayedScaling(history=4))
    with pytest.raises(dataclasses.FrozenInstanceError):
        layer.recipe.margin = 1
    with pytest.raises(AttributeError):
        layer.recipe = nn.Rowwise()
    with pytest.raises(TypeError, match="expected BlockScaling"):
        nn.convert(layer, "block")
    with pytest.raises(ValueError, match=r"expected \[..., 8\]"):
        layer(torch.ones(2, 16))
    with pytest.raises(ValueError, match="saved history has 4 steps, and the recipe 1024"):
        nn.Linear(8, 8, recipe=nn.DelayedScaling()).load_state_dict(layer.state_dict())


def test_odd_token_count_stays_on_wgmma_with_no_compile(device, tmp_path):
    code = """
        import sys, torch, kernjit
        layer = kernjit.nn.Linear(128, 256, device=sys.argv[1], dtype=torch.bfloat16)
        for tokens in 6000, 6003:
            layer(torch.ones(tokens, 128).to(layer.weight).requires_grad_()).sum().backward()
            print(kernjit.counters(sys.argv[1]).compiles)
    """
    record, spec_file = tmp_path / "record.json", tmp_path / "spec.json"
    first, second = run_python(
        code, device, KERNJIT_RECORD=str(record), KERNJIT_CACHE_DIR=str(tmp_path / "cache")
    ).split()
    assert first == second != "0"
    products = [spec for spec in json.loads(record.read_text())["kernels"] if spec["op"] == "gemm"]
    assert len(products) == 3
    for spec in products:
        spec.setdefault("dims", {}).setdefault("M", {}).update(min=6000, max=6016)
        spec_file.write_text(json.dumps(spec))
        explained = run_program("explain", spec_file, "--target", "sm_90a")
        assert "wgmma" in explained and "TMA cannot" not in explained


def test_a_stream_never_reads_a_copy_that_another_has_yet_to_write(gpu):
    layer, x = nn.Linear(128, 128, device=gpu, recipe=nn.Rowwise()).requires_grad_(False), randn(gpu, 5, 128)
    layer(x)
    layer.weight.neg_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late = layer(x)
    early = layer(x)
    torch.cuda.synchronize()
    assert same_bits(early, late)
