"""Makes `constant_weights` safe on weights that were just written.

Such a GEMM loads its weights while earlier kernels still run. So the first one on new weights is launched
without overlap: it starts after their writer has finished, and no later kernel can start before it does.
"""

from typing import Any

import torch

from .. import _native

# An attribute of a storage: its version at such a launch. A weak dictionary would double the check's time.
_SETTLED = "_kernjit_settled_version"
_WHOLE = ("b", "b_scale")
_PARTS = [f"b{i}{suffix}" for i in range(4) for suffix in ("", "_scale")]


def launch(kernel: _native.Kernel, tensors: dict[str, Any], workspace: object) -> None:
    weights = [
        tensors[name] for name in (_WHOLE if "b" in tensors else _PARTS) if tensors.get(name) is not None
    ]
    settled = True
    for tensor in weights:
        if tensor.is_inference():  # It has no version, so any call may have written it.
            _native.launch_checked(kernel, tensors, workspace, False)
            return
        settled = settled and getattr(tensor.untyped_storage(), _SETTLED, None) == tensor._version
    _native.launch_checked(kernel, tensors, workspace, settled)
    # An empty product launches nothing, and a captured one has not run.
    if (
        settled
        or tensors["out"].numel() == 0
        or (weights[0].is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return
    for tensor in weights:
        setattr(tensor.untyped_storage(), _SETTLED, tensor._version)
