"""A layer's product of DTensors, as a product of each rank's shards. DTensor does all the communication."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard


class _Split(NamedTuple):
    """How the product is divided along one axis of the mesh."""

    x: Placement
    bias: Placement
    y: Placement
    dx: Placement
    dw: Placement
    db: Placement


def _shard_axis(placement: Placement) -> int | None:
    # A subclass deals out the elements in another order.
    return placement.dim if type(placement) is Shard else None


def _split(weight: Placement, x: Placement, last: int) -> _Split:
    """The weight stays where it is, and the others follow. `last` is the axis of x's features."""
    whole, partial, features = Replicate(), Partial(), Shard(last)
    if _shard_axis(weight) == 0:
        return _Split(x=whole, bias=weight, y=features, dx=partial, dw=weight, db=weight)
    if _shard_axis(weight) == 1:
        return _Split(x=features, bias=whole, y=partial, dx=features, dw=weight, db=whole)
    if not weight.is_replicate():
        raise ValueError(f"weight has the placement {weight!r}: expected Shard(0), Shard(1) or Replicate()")
    if _shard_axis(x) not in (None, last):  # Each rank has some of the tokens.
        return _Split(x=x, bias=whole, y=x, dx=x, dw=partial, db=partial)
    return _Split(x=whole, bias=whole, y=whole, dx=whole, dw=whole, db=whole)


def _local(tensor: DTensor, placements: list[Placement], gradient: list[Placement]) -> Tensor:
    if tensor.placements != tuple(placements):
        tensor = tensor.redistribute(placements=placements)
    return tensor.to_local(grad_placements=gradient)


def on_shards(
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor],
    x: DTensor,
    weight: DTensor,
    bias: DTensor | None,
) -> DTensor:
    """Calls `linear(x, weight, bias)` on this rank's shards, under autograd."""
    mesh = weight.device_mesh
    for name, tensor in ("input", x), ("bias", bias):
        if tensor is not None and tensor.device_mesh != mesh:
            raise ValueError(f"{name} is on {tensor.device_mesh}, and weight on {mesh}: expected one mesh")
    splits = [_split(w, p, x.dim() - 1) for w, p in zip(weight.placements, x.placements, strict=True)]
    local_x = _local(x, [split.x for split in splits], [split.dx for split in splits])
    local_weight = weight.to_local(grad_placements=[split.dw for split in splits])
    if local_x.shape[-1] != local_weight.shape[1]:  # The GEMM's padding could hide it.
        raise ValueError(
            f"input has {local_x.shape[-1]} features on this rank, and weight {local_weight.shape[1]}"
        )
    local_bias = None
    if bias is not None:
        local_bias = _local(bias, [split.bias for split in splits], [split.db for split in splits])
        if any(split.y.is_partial() and mesh.get_local_rank(i) > 0 for i, split in enumerate(splits)):
            # One term of the sum holds the bias. The others add zero, and still get its whole gradient.
            local_bias = local_bias - local_bias.detach()
    y = linear(local_x, local_weight, local_bias)

    # Shards may be uneven, so the whole shape does not follow from this one.
    shape, strides = (*x.shape[:-1], weight.shape[0]), [1]
    for extent in shape[:0:-1]:
        strides.insert(0, strides[0] * extent)
    placements = [split.y for split in splits]
    return DTensor.from_local(y, mesh, placements, shape=shape, stride=tuple(strides))  # type: ignore[arg-type]
