"""Other libraries' functions, with their arguments and results, so that switching is one changed import."""

from ._aiter import fused_qk_norm_rope_cache_pts_quant_shuffle
from ._deepgemm import (
    fp8_gemm_nn,
    fp8_gemm_nt,
    fp8_gemm_tn,
    fp8_gemm_tt,
    get_mk_alignment_for_contiguous_layout,
    get_mn_major_tma_aligned_tensor,
    get_tma_aligned_size,
    m_grouped_fp8_gemm_nn_contiguous,
    m_grouped_fp8_gemm_nt_contiguous,
    m_grouped_fp8_gemm_nt_masked,
    per_block_cast_to_fp8,
    per_channel_cast_to_fp8,
    per_custom_dims_cast_to_fp8,
    per_token_cast_to_fp8,
    transform_sf_into_required_layout,
)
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
    "fp8_gemm_nn",
    "fp8_gemm_nt",
    "fp8_gemm_tn",
    "fp8_gemm_tt",
    "fused_experts",
    "fused_qk_norm_rope_cache_pts_quant_shuffle",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_tensor",
    "get_tma_aligned_size",
    "m_grouped_fp8_gemm_nn_contiguous",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp8",
    "per_token_group_quant_fp8",
    "quantize_fp8_row",
    "reshape_and_cache_flash",
    "transform_sf_into_required_layout",
]
