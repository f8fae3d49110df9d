"""kernjit.nn.freeze and unfreeze."""

import copy
import weakref

import pytest
import torch

from kernjit import nn
from support import all_same_bits, error, randn, same_bits

RECIPES = [nn.BlockScaling(), nn.CurrentScaling(), nn.DelayedScaling(history=4), nn.Rowwise()]
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: type(recipe).__name__)


def new_layer(device, recipe=RECIPES[0]):
    return nn.Linear(200, 75, device=device, dtype=torch.bfloat16, recipe=recipe)


@each_recipe
def test_copies_last_until_the_next_freeze_or_unfreeze(device, recipe):
    model, x = torch.nn.Sequential(new_layer(device, recipe)).eval(), randn(device, 45, 200)
    weight, keys = model[0].weight.data, list(model.state_dict())
    first = model(x)
    weight.neg_()
    second = model(x)
    assert nn.freeze(model) is model and list(model.state_dict()) == keys
    weight.neg_()
    nn.step(model)
    assert same_bits(model(x), second) and not same_bits(first, second)
    nn.freeze(model)
    weight.neg_()
    assert same_bits(model(x), first)
    memory = weakref.ref(model[0]._frozen.q.untyped_storage())
    assert nn.unfreeze(model) is model and memory() is None
    assert error(model(x), second) < 0.045


@pytest.mark.parametrize("recipe", RECIPES[:3], ids=lambda recipe: type(recipe).__name__)
@pytest.mark.parametrize("training", [False, True])
def test_gradients_come_from_the_copies(device, recipe, training):
    layer = new_layer(device, recipe).train(training)
    x, dy = randn(device, 45, 200).requires_grad_(), randn(device, 45, 75)
    expected = torch.autograd.grad(layer(x), [x, *layer.parameters()], dy)
    with torch.inference_mode():
        nn.freeze(layer)
    assert (layer._frozen.transposed is not None) == training
    layer.weight.data.zero_()
    assert all_same_bits(torch.autograd.grad(layer(x), [x, *layer.parameters()], dy), expected)


@each_recipe
@pytest.mark.parametrize("assign", [False, True])
def test_p10_a_frozen_layer_uses_the_weights_that_it_loads(device, recipe, assign):
    source, model = (torch.nn.Sequential(new_layer(device, recipe)) for _ in range(2))
    x = randn(device, 45, 200)
    source[0].weight.data.div_(3)
    source(x), nn.step(source)
    address = nn.freeze(model)[0]._frozen.q.data_ptr()
    model.load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
    assert model[0]._frozen.q.data_ptr() == address  # CUDA graphs hold it.
    model[0].weight.data.zero_()
    assert same_bits(model(x), source(x))


def test_a_backward_pass_notices_a_freeze_after_its_forward(device):
    layer = nn.freeze(new_layer(device))
    y = layer(randn(device, 45, 200).requires_grad_())
    nn.freeze(layer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_copies_follow_the_model(device):
    layer, x = nn.freeze(new_layer(device)), randn(device, 45, 200)
    expected = layer(x)
    layer.weight.data.zero_()
    moved = copy.deepcopy(layer).cpu().float().to(device, torch.bfloat16)
    assert same_bits(moved(x), expected)
    assert same_bits(nn.convert(moved)(x), layer.bias.expand(45, 75))  # A new recipe drops them.


@pytest.mark.parametrize("training", [False, True])
def test_compiled_code_follows_freeze_and_unfreeze(device, training):
    torch.compiler.reset()
    layer, x = new_layer(device).train(training), randn(device, 45, 200).requires_grad_()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for change in nn.freeze, nn.freeze, nn.unfreeze:
        change(layer).weight.data.mul_(-2)
        actual, expected = ((y, *torch.autograd.grad(y.sum(), x)) for y in (compiled(x), layer(x)))
        assert all_same_bits(actual, expected)


@each_recipe
def test_a_cuda_graph_reads_the_copies_and_follows_the_next_freeze(gpu, recipe):
    layer, x = new_layer(gpu, recipe).eval().requires_grad_(False), randn(gpu, 45, 200)
    first = nn.freeze(layer)(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = layer(x)
    layer.weight.mul_(-2)
    graph.replay()
    assert same_bits(captured, first)
    second = nn.freeze(layer)(x)
    graph.replay()
    assert same_bits(captured, second) and not same_bits(first, second)

    # The graph holds the copies' address, so they must not go back to the allocator.
    memory = weakref.ref(layer._frozen.q.untyped_storage())
    nn.unfreeze(layer).weight.div_(-2)
    assert memory() is not None and same_bits(layer(x), first)
    nn.freeze(layer)
    graph.replay()
    assert same_bits(captured, first)
