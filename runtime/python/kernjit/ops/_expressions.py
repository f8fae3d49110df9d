"""Expressions: their inputs as arguments of a custom op, and as operands of a spec."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from ._spec import SpecBuilder, Tensors

_MOST_INPUTS = 8
# A slot for each, since ViewWriter cannot take a list. Their names travel in the options.
INPUTS_SCHEMA = ", ".join(f"Tensor? input{i}=None" for i in range(_MOST_INPUTS))


def split_inputs(inputs: Mapping[str, Tensor]) -> tuple[tuple[str, ...], tuple[Tensor, ...]]:
    """Into names and tensors."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs is a {type(inputs).__name__}: expected a dict of tensors by name")
    if len(inputs) > _MOST_INPUTS:
        raise ValueError(f"inputs has {len(inputs)} entries: there are at most {_MOST_INPUTS} inputs")
    for name, tensor in inputs.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise TypeError(f"inputs[{name!r}] is a {type(tensor).__name__}: expected a name and a tensor")
    return tuple(inputs), tuple(inputs.values())


def add_inputs(tensors: Tensors, names: Sequence[str], inputs: Sequence[Tensor | None]) -> None:
    for name, tensor in zip(names, inputs, strict=False):
        if name in tensors:
            raise ValueError(f'inputs["{name}"]: the op has an operand of this name; give the input another')
        tensors[name] = tensor


def describe_inputs(builder: SpecBuilder, names: Sequence[str], tokens: int | None, dim: str = "M") -> None:
    """`tokens` is the result's number of rows, if that is bound to `dim`. Inputs with as many follow it."""
    for name in names:
        shape = builder.tensors[name].shape
        by_token = len(shape) > 1 and shape[-2] == tokens
        builder.data(name, -2 if by_token else None, dim, within="inputs")
