"""How the extension reads tensors whose type lacks DLPack's C exchange API, as in older PyTorch."""

import sys
from typing import Any

_FP8_CODES = {"torch.float8_e4m3fn": 10, "torch.float8_e5m2": 12}


def _is_torch(tensor: object) -> bool:
    return "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor)


def export(tensor: Any) -> tuple[object, int | None]:
    """A DLPack capsule, and the type code to read it with if that is not its own."""
    if not _is_torch(tensor):
        return tensor.__dlpack__(), None
    torch = sys.modules["torch"]
    code = _FP8_CODES.get(str(tensor.dtype))  # Older versions refuse to export FP8.
    return torch.utils.dlpack.to_dlpack(tensor if code is None else tensor.view(torch.uint8)), code


def current_stream(tensor: Any) -> int:
    if not _is_torch(tensor):
        return 0  # The stream for which __dlpack__ made the data ready.
    return int(sys.modules["torch"].cuda.current_stream(tensor.device).cuda_stream)
