"""Other libraries' functions, with their arguments and results, so that switching is one changed import."""

from ._aiter import fused_qk_norm_rope_cache_pts_quant_shuffle
from ._fbgemm import (
    f8f8bf16_rowwise,
    f8f8bf16_rowwise_batched,
    f8f8bf16_rowwise_grouped_stacked,
    quantize_fp8_row,
)
from ._flashinfer import bmm_fp8
from ._vllm import per_token_group_quant_fp8, reshape_and_cache_flash
from ._vllm_moe import fused_experts

__all__ = [
    "bmm_fp8",
    "f8f8bf16_rowwise",
    "f8f8bf16_rowwise_batched",
    "f8f8bf16_rowwise_grouped_stacked",
    "fused_experts",
    "fused_qk_norm_rope_cache_pts_quant_shuffle",
    "per_token_group_quant_fp8",
    "quantize_fp8_row",
    "reshape_and_cache_flash",
]
