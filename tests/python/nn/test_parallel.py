"""Layers under DTensor's parallel styles and fully_shard, beside the same layers in one process."""

import copy
import datetime
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

from kernjit import nn
from support import all_same_bits, error, same_bits

BLOCK, CURRENT, DELAYED = nn.BlockScaling(), nn.CurrentScaling(), nn.DelayedScaling(history=4)
# A scale that is a power of two rounds a shard as it rounds the whole, so only the order of sums differs.
# Any other scale rounds afresh. The input's gradient has two factors in e5m2, at 5.3%, and four in e4m3, at
# 2.7%. Over both runs those add in squares to 13%.
BOUNDS = {BLOCK: 1e-3, CURRENT: 0.13, DELAYED: 0.13}


def new_block():
    torch.manual_seed(0)
    layers = torch.nn.LayerNorm(128), torch.nn.Linear(128, 256), torch.nn.SiLU(), torch.nn.Linear(256, 128)
    torch.nn.init.normal_(layers[3].bias)  # Large, so that adding it on each rank would show.
    return torch.nn.Sequential(*layers)


def parallelize(block, mesh):
    """The block then takes and gives a part of each sequence."""
    up, down = ColwiseParallel(input_layouts=Shard(1)), RowwiseParallel(output_layouts=Shard(1))
    return parallelize_module(block, mesh, {"0": SequenceParallel(), "1": up, "3": down})


def gathered(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def results(model, x, dy, forward=None):
    model.zero_grad()
    x = x.detach().requires_grad_()
    y = (forward or model)(x)
    gathered(y).backward(dy)
    return [gathered(tensor) for tensor in (y, x.grad, *(each.grad for each in model.parameters()))]


def assert_close(actual, expected, bound):
    errors = [error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(each < bound for each in errors), errors


def assert_trains_alike(model, recipe, part, *, replicas=1, forward=None, lengths=(32, 48)):
    """`part` gives this rank's share of a batch. fully_shard averages the gradients of its replicas."""
    whole = nn.convert(new_block(), recipe)
    for length in lengths:
        x, dy = torch.randn(2, 2, length, 128)
        y, dx, *gradients = results(whole, x, dy)
        expected = [part(y), part(dx), *(gradient / replicas for gradient in gradients)]
        assert_close(results(model, part(x), part(dy), forward), expected, BOUNDS[recipe])
        for each in whole, model:
            nn.step(each)
            for weight in each[1].weight, each[3].weight:
                weight.detach().neg_()


def sequence_part(mesh):
    return lambda x: x.chunk(mesh.size(), 1)[mesh.get_local_rank()].contiguous()


def styles_in_either_order(mesh):
    for recipe in BOUNDS:
        first = parallelize(nn.convert(new_block(), recipe), mesh)
        second = nn.convert(parallelize(new_block(), mesh), recipe)
        for model in first, second:
            assert_trains_alike(model, recipe, sequence_part(mesh))
        assert first[3].bias.grad.placements == (Replicate(),)
    states = [torch.empty(3, 6) for _ in range(2)]
    dist.all_gather(states, first.state_dict()["3.delayed._extra_state"])
    assert same_bits(*states) and (states[0][:, 0] != 1).all()


def checkpointing_changes_no_bit(mesh):
    model = parallelize(nn.convert(new_block(), DELAYED), mesh)
    x, dy = map(sequence_part(mesh), torch.randn(2, 2, 32, 128))
    results(model, x, dy)
    nn.step(model)
    again = results(model, x, dy, lambda x: checkpoint(model, x, use_reentrant=False))
    assert all_same_bits(again, results(model, x, dy))


def serving_under_autocast(mesh):
    whole, part = nn.convert(new_block(), nn.Rowwise()), sequence_part(mesh)
    model, x = nn.freeze(parallelize(copy.deepcopy(whole), mesh)), torch.randn(2, 32, 128)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        y, expected = model(part(x)), part(whole(x))
    assert y.dtype == torch.bfloat16 and error(y, expected) < 0.054  # Two e4m3 factors, in both runs.


def compiled(mesh):
    for recipe in BLOCK, DELAYED:
        torch.compiler.reset()
        model = parallelize(nn.convert(new_block(), recipe), mesh)
        forward = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert_trains_alike(model, recipe, sequence_part(mesh), forward=forward)


def distributed_layer(whole, mesh, weight, bias):
    layer = copy.deepcopy(whole)
    layer.weight = torch.nn.Parameter(distribute_tensor(whole.weight.detach(), mesh, [weight]))
    layer.bias = torch.nn.Parameter(distribute_tensor(whole.bias.detach(), mesh, [bias]))
    return layer


def any_placements(mesh):
    """Of the first layer's shards only one needs padding. Of the second's, one is empty."""
    for k, n in (31, 32), (1, 1):
        whole, x, dy = nn.Linear(k, n), torch.randn(3, 5, k), torch.randn(3, 5, n)
        inputs = [distribute_tensor(x, mesh, [each]) for each in (Replicate(), Shard(0), Shard(1), Shard(2))]
        inputs.append(DTensor.from_local(x / 2, mesh, [Partial()]))
        for input, *placements in itertools.product(
            inputs, (Shard(0), Shard(1), Replicate()), (Shard(0), Replicate())
        ):
            layer = distributed_layer(whole, mesh, *placements)
            assert_close(results(layer, input, dy), results(whole, x, dy), BOUNDS[BLOCK])


def refusals(mesh):
    layer, x = distributed_layer(nn.Linear(30, 16), mesh, Shard(1), Replicate()), torch.randn(4, 30)
    with pytest.raises(ValueError, match="^weight is a DTensor"):
        layer(x)
    with pytest.raises(ValueError, match="^input is on .* expected one mesh"):
        layer(DTensor.from_local(x, init_device_mesh("cpu", (1, 2))))
    with pytest.raises(ValueError, match="^input has 14 features on this rank, and weight 15"):
        layer(DTensor.from_local(x[:, :14], mesh, [Shard(1)], shape=x.shape, stride=x.stride()))
    layer.weight = torch.nn.Parameter(DTensor.from_local(torch.ones(16, 30), mesh, [Partial()]))
    with pytest.raises(ValueError, match="^weight has the placement Partial"):
        layer(DTensor.from_local(x, mesh))


def frozen(mesh):
    model = parallelize(nn.freeze(nn.convert(new_block())), mesh)
    x, dy = map(sequence_part(mesh), torch.randn(2, 2, 32, 128))
    with pytest.raises(ValueError, match="call freeze again"):
        model(x)
    expected = results(nn.unfreeze(model), x, dy)
    nn.freeze(model)
    model[1].weight.detach().zero_()
    assert all_same_bits(results(model, x, dy), expected)
    with pytest.raises(ValueError, match=r"^1\.weight is a DTensor"):
        nn.freeze(fully_shard(nn.convert(new_block()), mesh=mesh))


def fully_sharded(mesh):
    for recipe in BOUNDS:
        model = fully_shard(nn.convert(new_block(), recipe), mesh=mesh)
        assert_trains_alike(model, recipe, lambda x: x.chunk(2)[mesh.get_local_rank()], replicas=2)


def styles_under_fully_shard(_):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))

    def part(x):
        return sequence_part(mesh["tensor"])(x.chunk(2)[mesh["data"].get_local_rank()])

    for recipe, compiles in (DELAYED, False), (BLOCK, True):
        model = parallelize(nn.convert(new_block(), recipe), mesh["tensor"])
        if compiles:
            model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
        fully_shard(model, mesh=mesh["data"])
        assert_trains_alike(model, recipe, part, replicas=2, lengths=(32, 32))


def run_rank(rank, ranks, checks, folder):
    torch.manual_seed(0)
    store, patience = f"file://{folder}/rendezvous", datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks, timeout=patience)
    for check in checks:
        check(init_device_mesh("cpu", (ranks,)))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture
def on_ranks(cpu, tmp_path, monkeypatch):
    """Processes are slow to start, so several checks share them."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return lambda ranks, *checks: torch.multiprocessing.spawn(run_rank, (ranks, checks, tmp_path), ranks)


def test_two_ranks_match_one(on_ranks):
    on_ranks(
        2,
        styles_in_either_order,
        checkpointing_changes_no_bit,
        refusals,
        frozen,
        serving_under_autocast,
        fully_sharded,
        any_placements,
        compiled,
    )


def test_a_mesh_of_two_by_two_matches_one_rank(on_ranks):
    on_ranks(4, styles_under_fully_shard)
