"""A stand-in for CUDA graphs on the CPU, and as strict: it repeats a step's operations and none of its Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

FORBIDDEN = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
}


def reads_on_the_host(op, arguments):
    if op is torch.ops.aten.index.Tensor:  # Its shape depends only on the values of a mask.
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return bool(FORBIDDEN & set(op.tags)) or op is torch.ops.aten.lift_fresh.default


class Recording(TorchDispatchMode):
    """As a capture does, it leaves every tensor that was there before as it is."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keys=None):
        assert not reads_on_the_host(op, arguments), f"a capture would fail at {op}"
        keys, copies = keys or {}, list(arguments)
        for i, (value, declared) in enumerate(zip(arguments, op._schema.arguments, strict=False)):
            if declared.is_write and value is not None:
                copies[i] = value.clone()
        result = op(*copies, **keys)
        result = arguments[0] if copies and result is copies[0] else result
        self.calls.append((op, arguments, keys, result))
        return result

    def replay(self):
        for op, arguments, keys, result in self.calls:
            for kept, new in zip(tree_leaves(result), tree_leaves(op(*arguments, **keys)), strict=True):
                if torch.is_tensor(kept) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


def record(step, _device):
    with Recording() as recording:
        result = step()

    def replay():
        recording.replay()
        return result

    return replay
