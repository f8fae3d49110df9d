"""Weight gradients that go into a float32 main_grad."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from kernjit import nn
from support import error, randn, same_bits

FLOAT32_SUMS = 1e-5


def new_layer(device, k=128, n=128, recipe=nn.BlockScaling()):  # noqa: B008
    layer = nn.Linear(k, n, device=device, dtype=torch.bfloat16, recipe=recipe)
    layer.weight.main_grad = torch.zeros(n, k, device=device)
    return layer


def exact_gradient(layer, x, dy):
    """The same FP8 product, not rounded to bfloat16."""
    twin = copy.deepcopy(layer).float()
    return torch.autograd.grad(twin(x), twin.weight, dy)[0]


def hook_as_megatron_does(weight):
    weight.grad_added_to_main_grad = False

    def collect(weight):
        assert weight.grad is not None
        if getattr(weight, "zero_out_wgrad", False) or not weight.grad_added_to_main_grad:
            weight.main_grad += weight.grad
        weight.grad = None

    weight.register_post_accumulate_grad_hook(collect)


@pytest.mark.parametrize("recipe", [nn.BlockScaling(), nn.DelayedScaling(history=4)], ids=repr)
@pytest.mark.parametrize(("k", "n"), [(128, 128), (200, 75)])
def test_microbatches_add_up_in_float32(device, recipe, k, n):
    layer, expected = new_layer(device, k, n, recipe), 0
    for tokens in 45, 20:
        x, dy = randn(device, tokens, k), randn(device, tokens, n)
        expected += exact_gradient(layer, x, dy)
        layer(x).backward(dy)
    layer(x[:0]).backward(dy[:0])
    assert error(layer.weight.main_grad, expected) < FLOAT32_SUMS
    assert layer.weight.grad is None and layer.bias.grad is not None


FORWARDS = {
    "eager": lambda layer, x: layer(x),
    "checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "reentrant": lambda layer, x: checkpoint(layer, x, use_reentrant=True),
}


@pytest.mark.parametrize("forward", FORWARDS)
@pytest.mark.parametrize("zero_out", [False, True])
def test_megatron_counts_the_gradient_once(device, forward, zero_out):
    plain, x, dy = new_layer(device), randn(device, 20, 128).requires_grad_(), randn(device, 20, 128)
    layer = copy.deepcopy(plain)
    layer.weight.main_grad, layer.weight.zero_out_wgrad = plain.weight.main_grad.clone(), zero_out
    hook_as_megatron_does(layer.weight)
    for _ in range(2):
        plain(x).backward(dy)
        FORWARDS[forward](layer, x).backward(dy)
    assert same_bits(layer.weight.main_grad, plain.weight.main_grad)


def test_megatron_is_spared_the_adding_of_zeros(device):
    layer, flags = new_layer(device), []
    hook_as_megatron_does(layer.weight)
    accumulator = torch.autograd.graph.get_gradient_edge(layer.weight).node  # Megatron hooks this.
    accumulator.register_hook(lambda *_: flags.append(layer.weight.grad_added_to_main_grad))
    for _ in range(2):
        layer(randn(device, 20, 128)).sum().backward()
        layer.weight.sum().backward()
    assert flags == [True, False, True, False]


@pytest.mark.parametrize("forward", FORWARDS)
def test_p10_a_tied_use_and_a_second_backward_keep_their_gradients(device, forward):
    layer, dy = new_layer(device), randn(device, 128, 128)
    weight = layer.weight
    x = weight.detach().requires_grad_()
    expected = exact_gradient(layer, x, dy) + torch.autograd.grad(layer(x), x, dy)[0] + 3
    hook_as_megatron_does(weight)
    FORWARDS[forward](layer, weight.clone()).backward(dy)
    (3 * weight.sum()).backward()
    assert error(weight.main_grad, expected) < FLOAT32_SUMS


@pytest.mark.parametrize("zero_out", [False, True])
def test_another_use_of_the_weight_keeps_its_gradient(device, zero_out):
    layer, x, dy = new_layer(device), randn(device, 20, 128), randn(device, 20, 128)
    expected = 2 * exact_gradient(layer, x, dy) + 3
    hook_as_megatron_does(layer.weight)
    layer.weight.zero_out_wgrad = zero_out
    layer(x).backward(dy)
    torch.autograd.backward([layer(x), 3 * layer.weight.sum()], [dy, None])
    assert error(layer.weight.main_grad, expected) < FLOAT32_SUMS


def test_a_hook_that_knows_no_flag_still_gets_the_sum_right(device):
    layer, x, dy = new_layer(device), randn(device, 20, 128), randn(device, 20, 128)
    expected = exact_gradient(layer, x, dy)

    def collect(weight):
        weight.main_grad += weight.grad

    layer.weight.register_post_accumulate_grad_hook(collect)
    layer(x).backward(dy)
    assert error(layer.weight.main_grad, expected) < FLOAT32_SUMS


@pytest.fixture(params=[None, "aot_eager", "inductor"])
def compiled(request):
    torch.compiler.reset()
    return lambda f: torch.compile(f, fullgraph=True, backend=request.param) if request.param else f


def test_p10_passes_that_leave_grad_alone_leave_main_grad_alone(device, compiled):
    layer, x, dy = new_layer(device), randn(device, 20, 128).requires_grad_(), randn(device, 20, 128)
    layer.bias, forward = None, compiled(layer)
    assert same_bits(
        torch.autograd.grad(forward(x), layer.weight, dy)[0], exact_gradient(layer, x, dy).bfloat16()
    )
    torch.autograd.grad(forward(x), x, dy)
    forward(x).backward(dy, inputs=[x])
    assert not layer.weight.main_grad.any()


@pytest.mark.parametrize("recipe", [nn.BlockScaling(), nn.CurrentScaling()], ids=repr)
def test_p10_each_call_adds_to_the_buffer_that_the_backward_pass_finds(device, compiled, recipe):
    layer, x, dy = new_layer(device, 200, 75, recipe), randn(device, 20, 200), randn(device, 20, 75)
    layer.bias, old = None, layer.weight.main_grad
    expected = 2 * exact_gradient(layer, x, dy)
    y = compiled(lambda x: layer(x) + layer(x))(x)
    layer.weight.main_grad = torch.zeros_like(old)
    y.backward(dy)
    assert error(layer.weight.main_grad, expected) < FLOAT32_SUMS and not old.any()


@pytest.mark.parametrize("kind", ["bfloat16", "flat", "Megatron-FSDP"])
def test_other_buffers_are_left_to_their_owner(device, kind):
    layer, x, dy = new_layer(device), randn(device, 20, 128), randn(device, 20, 128)
    weight = layer.weight
    if kind == "Megatron-FSDP":
        weight.__fsdp_param__ = True
    else:
        weight.main_grad = weight.main_grad.flatten() if kind == "flat" else weight.main_grad.bfloat16()
    layer(x).backward(dy)
    assert same_bits(weight.grad, exact_gradient(layer, x, dy).bfloat16()) and not weight.main_grad.any()


@pytest.mark.parametrize("megatron", [False, True])
def test_compiled(device, megatron):
    torch.compiler.reset()
    layer, x, dy = new_layer(device), randn(device, 20, 128), randn(device, 20, 128)
    layer.bias = None
    gradient, buffer = exact_gradient(layer, x, dy), torch.zeros(3, 128, 128, device=device)
    layer.weight.main_grad = buffer[1]  # As in a bucket of many parameters.
    if megatron:
        hook_as_megatron_does(layer.weight)
    compiled = torch.compile(layer, fullgraph=True)
    for forward in compiled, layer, compiled:
        forward(x).backward(dy)
    assert error(buffer[1], 3 * gradient) < FLOAT32_SUMS and not buffer[::2].any()
