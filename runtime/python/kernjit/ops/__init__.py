"""Functions on PyTorch tensors. Importing this registers the custom ops `torch.ops.kernjit.*`."""

from ._attention import attention
from ._gemm import gemm
from ._kv import kv_gather, kv_write
from ._moe import moe, route
from ._pack4 import Packed4, pack4
from ._quantize import Quantized, amax, dequantize, quantize, rms_norm

__all__ = [
    "Packed4",
    "Quantized",
    "amax",
    "attention",
    "dequantize",
    "gemm",
    "kv_gather",
    "kv_write",
    "moe",
    "pack4",
    "quantize",
    "rms_norm",
    "route",
]
