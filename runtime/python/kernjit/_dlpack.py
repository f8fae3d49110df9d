"""What the extension asks about a tensor, where DLPack's C exchange API does not say or is missing."""

import sys
from typing import Any

_FP8_CODES = {"torch.float8_e4m3fn": 10, "torch.float8_e5m2": 12}


def is_torch(kind: type) -> bool:
    return "torch" in sys.modules and issubclass(kind, sys.modules["torch"].Tensor)


def is_wrapper(kind: Any) -> bool:
    """Whether a subclass of torch.Tensor carries out operations itself, so that its memory means nothing."""
    return kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def wrapper_refusal(name: str, tensor: object) -> str:
    remedy = "expected a plain torch.Tensor"
    if hasattr(tensor, "placements"):
        remedy = f"pass {name}.to_local() or {name}.full_tensor()"
    elif hasattr(tensor, "trigger_wait"):
        remedy = f"pass {name}.wait()"
    return f"{name} is a {type(tensor).__name__}, which has no memory of its own: {remedy}"


def is_neg_without_modes(tensor: Any) -> bool:
    """A mode, such as that of torch.set_default_device, would take microseconds to pass the question on."""
    with sys.modules["torch"]._C.DisableTorchFunction():
        return bool(tensor.is_neg())


def export(tensor: Any) -> tuple[object, int | None]:
    """A DLPack capsule, and the type code to read it with if that is not its own."""
    if not is_torch(type(tensor)):
        return tensor.__dlpack__(), None
    torch = sys.modules["torch"]
    code = _FP8_CODES.get(str(tensor.dtype))  # Older versions refuse to export FP8.
    return torch.utils.dlpack.to_dlpack(tensor if code is None else tensor.view(torch.uint8)), code


def current_stream(tensor: Any) -> int:
    if not is_torch(type(tensor)):
        return 0  # The stream for which __dlpack__ made the data ready.
    return int(sys.modules["torch"].cuda.current_stream(tensor.device).cuda_stream)
