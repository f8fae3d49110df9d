"""Weight gradients that are added to a float32 `weight.main_grad`, by Megatron's conventions.

Megatron's hook on a parameter needs a `grad`, and adds it to `main_grad` unless `grad_added_to_main_grad` is
set. Under `zero_out_wgrad` it adds it anyway.
"""

from typing import Any

import torch
from torch import Tensor

from ..ops import Quantized, gemm


def _main_grad(weight: Any) -> Tensor | None:
    found = getattr(weight, "main_grad", None)
    # Megatron-FSDP frees this buffer between passes, and fills a new one from `grad`.
    if not isinstance(found, Tensor) or hasattr(weight, "__fsdp_param__"):
        return None
    fits = (found.dtype, found.shape, found.device) == (torch.float32, weight.shape, weight.device)
    return found if fits else None


def main_grad_when_traced(weight: Tensor) -> Tensor | None:
    """Compiled code cannot set the flag. While that is unset, Megatron's hook does the adding."""
    return _main_grad(weight) if getattr(weight, "grad_added_to_main_grad", True) else None


def main_grad_of_this_pass(node: Any) -> Tensor | None:
    """`node` is where autograd sends the weight's gradient. Only a pass that would fill `grad` may add to it."""
    found = _main_grad(getattr(node, "variable", None))
    try:
        return found if found is not None and torch._C._will_engine_execute_node(node) else None
    except RuntimeError:  # torch.autograd.grad is to return this gradient.
        return None


def add_product(main_grad: Tensor, dy_t: Quantized, x_t: Quantized) -> None:
    rows, columns = main_grad.shape
    if (rows, columns) == (len(dy_t.q), len(x_t.q)):
        gemm(dy_t, x_t, out=main_grad, accumulate=True, tokens="k")
    else:  # The product has padding.
        main_grad.add_(gemm(dy_t, x_t, dtype=torch.float32, tokens="k")[:rows, :columns])


def stand_in(node: Any) -> Tensor | None:
    """What autograd gets in place of a gradient that is in `main_grad`: zeros if a hook will read it."""
    weight = node.variable
    has_flag = hasattr(weight, "grad_added_to_main_grad")
    if not (has_flag or weight._backward_hooks or weight._post_accumulate_grad_hooks):
        return None
    zeros: Tensor = weight.new_zeros(()).expand_as(weight)

    def set_flag(total: tuple[Tensor | None, ...]) -> None:
        # Another use of the weight, such as a tied embedding, has made the total a new tensor. With the flag
        # set, Megatron would drop that use's gradient.
        handle.remove()
        weight.grad_added_to_main_grad = total[0] is not None and total[0].data_ptr() == zeros.data_ptr()

    if has_flag:
        handle = node.register_prehook(set_flag)
    return zeros
