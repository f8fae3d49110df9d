"""Weight gradients that are added to a float32 `weight.main_grad`, by Megatron's conventions.

Megatron's hook on a parameter needs a `grad`, and adds it to `main_grad` unless `grad_added_to_main_grad` is
set. Under `zero_out_wgrad` it adds it anyway.

Only the backward pass can know where a gradient belongs, so both eager and compiled layers decide there.
"""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..ops import Quantized, gemm
from ..ops._custom_op import CustomOp, dispatch
from ..ops._recipes import Block

_FLAG = "grad_added_to_main_grad"


def main_grad_of(weight: Any) -> Tensor | None:
    found = getattr(weight, "main_grad", None)
    # Megatron-FSDP frees this buffer between passes, and fills a new one from `grad`.
    if not isinstance(found, Tensor) or hasattr(weight, "__fsdp_param__"):
        return None
    fits = (found.dtype, found.shape, found.device) == (torch.float32, weight.shape, weight.device)
    return found if fits else None


def main_grad_of_this_pass(node: Any) -> Tensor | None:
    """`node` is where autograd sends the weight's gradient. Only a pass that would fill `grad` may add to it."""
    found = main_grad_of(weight := getattr(node, "variable", None))
    try:
        if found is None or not torch._C._will_engine_execute_node(node):
            return None
    except RuntimeError:  # torch.autograd.grad is to return this gradient.
        return None
    # DistributedDataParallel reduces `grad` from a hook that Python cannot see.
    if not hasattr(weight, _FLAG) and dist.is_available() and dist.is_initialized():
        warnings.warn(
            "in a distributed program a weight's gradient goes to its grad, and not to its main_grad. If the "
            f"program reduces main_grad itself, set weight.{_FLAG} = False",
            stacklevel=1,
        )
        return None
    return found


def add_product(main_grad: Tensor, dy_t: Quantized, x_t: Quantized) -> None:
    rows, columns = main_grad.shape
    if (rows, columns) == (len(dy_t.q), len(x_t.q)):
        gemm(dy_t, x_t, out=main_grad, accumulate=True, tokens="k")
    else:  # The product has padding.
        main_grad.add_(gemm(dy_t, x_t, dtype=torch.float32, tokens="k")[:rows, :columns])


def _flag_while_accumulating(node: Any, zeros: Tensor) -> None:
    """Spares Megatron's hook the adding of `zeros`. Left set, the flag would make it drop later gradients."""
    weight = node.variable

    def set_flag(total: tuple[Tensor | None, ...]) -> None:
        before.remove()
        # Another use of the weight, such as a tied embedding, has made the total a new tensor.
        is_zeros = total[0] is not None and total[0].data_ptr() == zeros.data_ptr()
        if is_zeros and weight.grad is None and not getattr(weight, _FLAG):
            setattr(weight, _FLAG, True)
            after.append(node.register_hook(clear_flag))  # It runs last, being the newest.

    def clear_flag(*_: object) -> None:
        after.pop().remove()
        setattr(weight, _FLAG, False)

    before, after = node.register_prehook(set_flag), list[Any]()


def stand_in(node: Any) -> Tensor | None:
    """What autograd gets in place of a gradient that is in `main_grad`: zeros if a hook will read it."""
    weight = node.variable
    has_flag = hasattr(weight, _FLAG)
    if not (has_flag or weight._backward_hooks or weight._post_accumulate_grad_hooks):
        return None
    zeros: Tensor = weight.new_zeros(()).expand_as(weight)
    if has_flag:
        _flag_while_accumulating(node, zeros)
    return zeros


def _deliver(
    dw: Tensor,
    weight: Tensor,
    dy_t: Tensor,
    dy_scale: Tensor,
    x_t: Tensor,
    x_scale: Tensor,
    run: int,
    layout: str,
) -> None:
    block: Block = (1, run) if run else "tensor"
    factors = Quantized(dy_t, dy_scale, block, layout), Quantized(x_t, x_scale, block, layout)
    with torch.inference_mode(False):  # Brings back autograd, which a custom op runs without.
        node = torch.autograd.graph.get_gradient_edge(weight).node if weight.requires_grad else None
    if (main_grad := main_grad_of_this_pass(node)) is None:
        dw.copy_(gemm(*factors, dtype=dw.dtype, tokens="k")[: dw.shape[0], : dw.shape[1]])
    else:
        add_product(main_grad, *factors)
        dw.zero_()


# It writes to a new tensor, so that two equal calls are not merged into one.
_deliver_op = CustomOp(
    "weight_gradient",
    "(Tensor(a!) dw, Tensor weight, Tensor dy_t, Tensor dy_scale, Tensor x_t, Tensor x_scale, int run, str layout) -> ()",
    _deliver,
    tags=[torch.Tag.cudagraph_unsafe],
)


def traced_gradient(weight: Tensor, dy_t: Quantized, x_t: Quantized) -> Tensor:
    """For compiled code, which must give autograd a tensor: the gradient, or zeros if that went to `main_grad`."""
    dw = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
    run = 0 if isinstance(dy_t.block, str) else dy_t.block[1]
    dispatch(_deliver, _deliver_op, dw, weight, dy_t.q, dy_t.scale, x_t.q, x_t.scale, run, dy_t.layout)
    return dw
