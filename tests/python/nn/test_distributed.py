"""Layers under DistributedDataParallel and fully_shard."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from kernjit import nn
from support import all_same_bits, error, randn, same_bits


def train(rank, device, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    layer = nn.Linear(128, 128, device=device, recipe=nn.DelayedScaling(history=4))
    model = torch.nn.parallel.DistributedDataParallel(layer)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(2):
        # Rank 1 sees the largest input, in the first of two passes; rank 0 sees the largest gradient.
        for x in (7.0 if rank else 2.0), 1.0:
            y = model(torch.full((4, 128), x, device=device))
            y.backward(torch.full_like(y, 1 if rank else 4))
        optimizer.step()
        nn.step(model)
    torch.save(layer.state_dict(), folder / f"{rank}.pt")
    reduce_beside_main_grad(rank, device)
    if device == "cpu":  # Gloo cannot gather a GPU's shards.
        train_sharded()
    dist.destroy_process_group()


def reduce_beside_main_grad(rank, device):
    """P10. Only Megatron's flag says that something reduces main_grad."""
    layer, x = nn.Linear(128, 128, device=device), torch.full((4, 128), 1.0 + rank, device=device)
    weight, model = layer.weight, torch.nn.parallel.DistributedDataParallel(layer)
    weight.main_grad = torch.zeros_like(weight)
    with pytest.warns(UserWarning, match="grad_added_to_main_grad"):
        model(x).sum().backward()
    assert weight.grad.eq(6).all() and not weight.main_grad.any()
    weight.grad_added_to_main_grad = False
    layer(x).sum().backward()
    assert weight.grad.eq(6).all() and weight.main_grad.eq(4 + 4 * rank).all()


def train_sharded():
    """The gathered weight keeps its storage and its version from step to step."""
    torch.manual_seed(0)
    whole = nn.Linear(128, 128, bias=False, recipe=nn.DelayedScaling(history=4))
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    sharded = fully_shard(copy.deepcopy(whole), mesh=mesh)
    x, outputs = randn("cpu", 16, 128, dtype=torch.float32), []
    for layer in whole, sharded:
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for _ in range(3):
            y = layer(x)
            y.square().mean().backward()
            optimizer.step()
            nn.step(layer)
        outputs.append(y)
    assert same_bits(*outputs)

    with torch.no_grad():
        for layer in whole, sharded:
            layer(x)
            layer.load_state_dict({**layer.state_dict(), "weight": layer.state_dict()["weight"] * 0})
            assert not layer(x).any()

        # A layer that was frozen while whole cannot copy the shards that it loads.
        frozen = fully_shard(nn.freeze(nn.Linear(128, 128, bias=False)), mesh=mesh)
        frozen.load_state_dict({"weight": frozen.weight * 0})
        assert not frozen(x).any()

        # A shard that changes in place, with no optimizer and no step.
        sharded.reshard()
        sharded.weight.to_local().data.fill_(1)
        assert error(sharded(x), x.sum(1, keepdim=True).expand(16, 128)) < 0.05


def test_ranks_agree_on_scales(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train, (device, tmp_path), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert all_same_bits(first.values(), second.values())
    x_multiplier, _, dy_multiplier = first["delayed._extra_state"][:, 0].tolist()
    assert (x_multiplier, dy_multiplier) == (448 / 7, 57344 / 4)
