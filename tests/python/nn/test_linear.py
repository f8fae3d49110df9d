"""kernjit.nn."""

import copy
import dataclasses
import json
import pickle
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from kernjit import nn, ops
from support import all_same_bits, error, peak_bytes, randn, run_program, run_python, same_bits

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
    assert all_same_bits(*results)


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
    "through .data": lambda layer: layer.weight.data.neg_(),
    "through its storage": lambda layer: layer.weight.untyped_storage().fill_(0x3C),
}


@pytest.mark.parametrize("update", UPDATES)
def test_p1_weight_never_goes_stale(device, update):
    layer, x = nn.Linear(128, 128, bias=False, device=device, dtype=torch.bfloat16), randn(device, 20, 128)
    before = layer(x)
    before.sum().backward()
    UPDATES[update](layer)
    assert error(before, x @ layer.weight.T) > 2 * E4M3_PRODUCT
    assert error(layer(x), x @ layer.weight.T) < E4M3_PRODUCT


@each_training_recipe
def test_p1_both_passes_see_a_weight_that_has_grown_since_the_step(device, recipe):
    model, x = mlp(device, recipe)[:1], randn(device, 20, 128).requires_grad_()
    dy = randn(device, 20, 128)
    model(x).backward(dy)
    nn.step(model)
    weight = model[0].weight.data.mul_(-16)
    y = model(x)
    assert error(y, x @ weight.T + model[0].bias) < E4M3_PRODUCT
    assert error(torch.autograd.grad(y, x, dy)[0], dy @ weight) < MIXED_PRODUCT


@pytest.mark.parametrize("compiled", [False, True])
def test_p1_no_copy_of_the_weight_outlives_its_product(device, compiled, monkeypatch):
    torch.compiler.reset()
    ops._replay._tapes.clear()
    copies, original = [], nn._weights.quantize_weight

    def watched(*arguments):
        result = original(*arguments)
        copies.append(weakref.ref((result.transposed or result).q.untyped_storage()))
        return result

    monkeypatch.setattr(nn._weights, "quantize_weight", watched)
    layer = nn.Linear(128, 128, device=device, dtype=torch.bfloat16)
    forward = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    y = forward(randn(device, 20, 128).requires_grad_())
    assert [copy() for copy in copies] == [None]
    y.sum().backward()
    assert [copy() for copy in copies] == [None, None]


@pytest.mark.parametrize(("m", "k", "n"), [(1024, 256, 128), (256, 512, 256), (128, 512, 512)])
def test_the_backward_pass_frees_each_temporary(cpu, m, k, n):
    layer = nn.Linear(k, n, bias=False, dtype=torch.bfloat16, recipe=nn.CurrentScaling())
    x, dy = randn("cpu", m, k).requires_grad_(), randn("cpu", m, n)
    # In bytes. The copies of dy are its codes and their transpose.
    dx, dw, x_t, dy_copy, weight_copy = 2 * m * k, 2 * n * k, m * k, m * n, n * k
    forward = 2 * x_t + weight_copy + 2 * m * n
    if m >= n:
        needed = max(forward, x_t + 2 * dy_copy + dw, dw + dy_copy + weight_copy + dx)
    else:
        needed = max(forward, x_t + 2 * dy_copy + weight_copy + dx, x_t + dy_copy + dx + dw)

    def work():
        edge = torch.autograd.graph.get_gradient_edge(layer(x))  # The output itself is freed.
        torch.autograd.grad([edge], [x, layer.weight], [dy])

    for _ in "recorded", "replayed":
        assert needed <= peak_bytes(work) < needed + 4096


@each_training_recipe
def test_a_warm_step_encodes_no_options(device, recipe, monkeypatch):
    model, encoded, to_json = mlp(device, recipe), [], ops._options.to_json
    train(model, 2, device)
    monkeypatch.setattr(ops._options, "to_json", lambda value: encoded.append(value) or to_json(value))
    train(model, 1, device)
    assert not encoded


@each_training_recipe
@pytest.mark.parametrize(("m", "k", "n"), [(32, 128, 64), (21, 128, 64), (32, 100, 50)])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_replayed_pass_gives_the_bits_of_a_first_one(device, recipe, m, k, n, frozen):
    layer = nn.Linear(k, n, device=device, dtype=torch.bfloat16, recipe=recipe)
    if frozen:
        nn.freeze(layer.eval())

    def both_passes(x, dy):
        y = layer(x.requires_grad_())
        return y, *torch.autograd.grad(y, [x, *layer.parameters()], dy)

    both_passes(randn(device, m, k), randn(device, m, n))
    x, dy = randn(device, m, k) * 3, randn(device, m, n) * 5
    replayed = both_passes(x, dy)
    ops._replay._tapes.clear()
    assert all(map(torch.equal, replayed, both_passes(x, dy)))


def test_a_pass_whose_input_is_the_weight_teaches_no_other(device):
    ops._replay._tapes.clear()
    layer, x = nn.Linear(64, 64, bias=False, device=device, dtype=torch.bfloat16), randn(device, 64, 64)
    layer(layer.weight)
    assert error(layer(x), x @ layer.weight.T) < E4M3_PRODUCT


def test_a_warm_pass_is_replayed(device, monkeypatch):
    layer = nn.Linear(128, 64, device=device, dtype=torch.bfloat16)
    x = randn(device, 21, 128).requires_grad_()
    layer(x).sum().backward()
    first = x.grad.clone()
    monkeypatch.delattr(ops._call, "_find")
    layer(x).sum().backward()
    assert torch.equal(x.grad, 2 * first)


def test_a_retained_graph_keeps_what_it_saved(device):
    layer, x = nn.Linear(128, 128, device=device), randn(device, 20, 128).requires_grad_()
    loss = layer(x).sum()
    first = torch.autograd.grad(loss, [x, layer.weight], retain_graph=True)
    assert all_same_bits(torch.autograd.grad(loss, [x, layer.weight]), first)


@pytest.mark.parametrize("recipe", [*TRAINING, nn.Rowwise()], ids=lambda recipe: type(recipe).__name__)
@pytest.mark.parametrize("stepped", [False, True])
def test_p3_an_infinity_reaches_every_result_that_depends_on_it(device, recipe, stepped):
    model, trains = mlp(device, recipe)[:1], recipe.gradient_format is not None
    train(model, int(stepped and trains), device)
    layer, x, dy = model[0], randn(device, 20, 128), randn(device, 20, 128)
    overflowed = x.clone()
    overflowed[3, 5] = -torch.inf
    y = layer(overflowed)
    assert not y[3].isfinite().any() and y[4:].isfinite().all()
    if trains:
        assert not torch.autograd.grad(y, layer.weight, dy)[0][:, 5].isfinite().any()
        dx, dw = torch.autograd.grad(layer(x.requires_grad_()), [x, layer.weight], overflowed)
        assert not dx[3].isfinite().any() and not dw[5].isfinite().any()
    layer.weight.data[7, 0] = torch.inf
    assert not layer(x)[:, 7].isfinite().any()


@each_training_recipe
def test_p3_loss_scaling_skips_the_step_and_recovers(device, recipe):
    layer = nn.Linear(128, 128, bias=False, device=device, recipe=recipe)
    x, start = randn(device, 20, 128, dtype=torch.float32), layer.weight.detach().clone()
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**17, backoff_factor=2.0**-37)
    for skipped in True, False:
        with torch.autocast(device, torch.float16):
            scaler.scale(layer(x).float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        nn.step(layer)
        assert torch.equal(layer.weight, start) == skipped
    assert error(start - layer.weight, x.sum(0).expand(128, 128)) < MIXED_PRODUCT
    if layer.delayed is not None:  # The infinity has not stayed in the history.
        assert layer.delayed.multipliers[2].item() == 57344 * 2**20


def gradients(layer, x, dy):
    return torch.autograd.grad(layer(x.requires_grad_()), [x, layer.weight], dy)


@pytest.mark.parametrize("start", ["new", "trained", "meta"])
def test_p9_delayed_scaling_starts_from_a_plain_checkpoint(device, start):
    current, delayed = mlp(device, nn.CurrentScaling())[:1], mlp(device, nn.DelayedScaling(history=4))[:1]
    train(delayed, int(start == "trained"), device)
    checkpoint = copy.deepcopy(current.state_dict())
    (delayed.to("meta") if start == "meta" else delayed).load_state_dict(checkpoint, assign=start == "meta")
    assert list(checkpoint) == ["0.weight", "0.bias"]
    x, dy = randn(device, 20, 128) * 1e-4, randn(device, 20, 128) * 1e-7
    for scale in 0, 1:  # A gradient of zeros, as behind a new adapter, tells nothing about the next.
        assert all_same_bits(gradients(delayed[0], x, dy * scale), gradients(current[0], x, dy * scale))
        nn.step(delayed)
    # From here on the scales come from the history, and so larger gradients saturate.
    assert error(gradients(delayed[0], x, dy * 64)[1], dy.T @ x * 64) > 0.5


def test_p9_a_partial_load_leaves_other_layers_their_state(device):
    model = mlp(device, nn.DelayedScaling(history=4))
    train(model, 1, device)
    before = model[0].delayed.get_extra_state()
    missing = model.load_state_dict({"2.weight": model[2].weight}, strict=False).missing_keys
    assert same_bits(model[0].delayed.get_extra_state(), before) and "0.delayed._extra_state" in missing


def test_saved_state_keeps_its_format(device):
    layer = nn.Linear(128, 128, bias=False, device=device, recipe=nn.DelayedScaling(history=2))
    # For the input, the weight and the gradient: the multiplier, the amax since the step, and the history.
    state = torch.tensor([[64.0, 3, 7, 0], [448, 0, 1, 1], [1, 0, 0, 0]], device=device)
    layer.load_state_dict({"weight": torch.eye(128), "delayed._extra_state": state})
    assert same_bits(layer.state_dict()["delayed._extra_state"], state)
    assert error(layer(torch.full((4, 128), 100.0, device=device)), torch.full((4, 128), 7.0)) < 1e-6


def test_a_model_that_an_earlier_release_pickled_keeps_its_scales(device):
    model, x = mlp(device, nn.DelayedScaling(history=4))[:1], randn(device, 20, 128) * 9
    train(model, 1, device)
    expected = model(x)
    del model[0]._frozen, model[0]._captured, model[0].delayed.known
    assert same_bits(pickle.loads(pickle.dumps(model))(x), expected)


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


def test_a_model_steps_as_its_layers_would_alone(device):
    recipes = nn.DelayedScaling(history=3), nn.DelayedScaling(history=2, margin=1, algorithm="most_recent")
    model = torch.nn.Sequential(*(nn.Linear(32, 32, device=device, recipe=recipes[i // 3]) for i in range(5)))
    model[2].bfloat16()
    alone, multipliers = copy.deepcopy(model), list(model[3].delayed.multipliers)
    for step in range(4):
        for index, layers in enumerate(zip(model, alone, strict=True)):
            x = randn(device, 4, 32, dtype=layers[0].weight.dtype) * (index + 1) / (step + 1)
            for layer in layers:
                layer(x).square().sum().backward()
            nn.step(layers[1])
        nn.step(model)
        assert all_same_bits(model.state_dict().values(), alone.state_dict().values())
    assert all(
        old is new and old != 1 for old, new in zip(multipliers, model[3].delayed.multipliers, strict=True)
    )


def test_a_step_leaves_other_models_alone_and_its_launches_do_not_grow(device, monkeypatch):
    recipe, x = nn.DelayedScaling(history=5), randn(device, 4, 16)
    layers = torch.nn.Sequential(*(nn.Linear(16, 16, device=device, recipe=recipe) for _ in range(9)))
    layers(x).sum().backward()
    before = [layer.delayed.get_extra_state() for layer in layers]
    launches, run = [], nn._bank.run
    monkeypatch.setattr(nn._bank, "run", lambda *arguments: launches.append(run(*arguments)))
    nn.step(torch.nn.Sequential(*layers[1:8], layers[3]))
    assert len(launches) == 3
    kept = [
        same_bits(layer.delayed.get_extra_state(), old) for layer, old in zip(layers, before, strict=True)
    ]
    assert kept == [True, *[False] * 7, True]
    assert all(layer.delayed.histories[0].count_nonzero() == 1 for layer in layers[1:8])


def test_ranks_reduce_amaxes_in_the_order_of_the_layers(device, monkeypatch):
    layers = [nn.Linear(16, 16, device=device, recipe=nn.DelayedScaling(history=1 + i % 2)) for i in range(4)]
    for index, layer in enumerate(layers):
        torch.nn.init.constant_(layer.weight, index)
        layer(torch.zeros(1, 16, device=device))
    reduced = []
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda amaxes, *_: reduced.append(amaxes.tolist()))
    nn.step(torch.nn.Sequential(*layers), group=object())
    assert reduced == [[[0] * 4, [0, 1, 2, 3], [0] * 4]]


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
    assert all_same_bits(model.state_dict().values(), resumed.state_dict().values())


def test_made_on_the_meta_device(device):
    layer = nn.Linear(128, 128, device="meta", recipe=nn.DelayedScaling()).to_empty(device=device)
    assert torch.cat(layer.delayed.multipliers).tolist() == [1, 1, 1]


def test_bad_input():
    layer = nn.Linear(8, 8, recipe=nn.DelayedScaling(history=4))
    with pytest.raises(dataclasses.FrozenInstanceError):
        layer.recipe.margin = 1
    with pytest.raises(AttributeError):
        layer.recipe = nn.Rowwise()
    with pytest.raises(TypeError, match="expected BlockScaling"):
        nn.convert(layer, 128)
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


@pytest.mark.parametrize("name", ["input", "weight", "bias"])
def test_p11_a_refusal_names_the_layers_own_tensor(device, name):
    layer = nn.Linear(100, 32, device=device)
    good = {"input": randn(device, 4, 100), "weight": layer.weight.data, "bias": layer.bias.data}
    wrong = [
        good[name].double(),
        good[name].to(torch.float8_e4m3fn),
        good[name].to("meta"),
        good[name][..., 1:],
    ]
    for tensor in wrong + [good[name].cpu()] * (device != "cpu"):
        tensors = good | {name: tensor}
        x = tensors.pop("input")
        with pytest.raises(ValueError, match=name):
            torch.func.functional_call(layer, tensors, x)


def test_p11_so_does_one_of_freeze_or_of_a_grouped_layer(device):
    with pytest.raises(ValueError, match=r"^0\.weight is torch\.float64"):
        nn.freeze(torch.nn.Sequential(nn.Linear(16, 16, device=device, dtype=torch.float64)))
    good = {
        "x": randn(device, 4, 16),
        "weight": randn(device, 1, 16, 16),
        "group_sizes": torch.tensor([4], device=device),
    }
    for name, tensor in good.items():
        with pytest.raises(ValueError, match=rf"^{name} is torch\.float64"):
            nn.grouped_linear(**good | {name: tensor.double()})
