"""DeepGEMM's FP8 GEMMs, which write to `d`, and the casts and scale layouts that go with them.

Where it differs between GPUs, these follow Hopper: float32 scales are used as they are, so
`disable_ue8m0_cast` has no effect. What only Blackwell accepts is accepted here on every target.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..ops import Quantized, gemm, quantize
from ..ops._gate import admit
from ._blocks import (
    expect_dtype,
    expect_gemm_block,
    expect_positive,
    expect_rank,
    expect_shape,
    grid_shape,
    in_blocks,
)

Pair = tuple[Tensor, Tensor]  # Codes and scales.
Recipe = Sequence[int] | None

_GROUP_ALIGNMENT = 128
_TMA_BYTES = 16
_MANTISSA_BITS = 23
_PACKED = 4  # Exponents in an int32.


def _quantize(x: Tensor, block: str | tuple[int, int], use_ue8m0: bool) -> Pair:
    result = quantize(x, {"preset": "deepgemm_1x128", "block": block, "pow2": bool(use_ue8m0)})
    return result.q, result.scale


def _admit_matrix(x: Tensor, gran_k: int) -> None:
    admit(x=x)
    expect_rank("x", x, 2)
    expect_positive(gran_k=gran_k)


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> Pair:
    """DeepGEMM's: a scale for every `gran_k` columns of a row."""
    _admit_matrix(x, gran_k)
    if not use_packed_ue8m0:
        return _quantize(x, (1, gran_k), use_ue8m0)
    if not use_ue8m0:
        raise ValueError("use_packed_ue8m0 keeps only the exponents of the scales, so it needs use_ue8m0")
    count = grid_shape(x.shape, (1, gran_k))[1]
    if count % _PACKED != 0:
        raise ValueError(f"x has {count} scales in a row: use_packed_ue8m0 needs a multiple of {_PACKED}")
    q, scale = _quantize(x, (1, gran_k), True)
    return q, (scale.view(torch.int32) >> _MANTISSA_BITS).to(torch.uint8).view(torch.int32)


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> Pair:
    """DeepGEMM's: a scale for every `gran_k` rows of a column."""
    _admit_matrix(x, gran_k)
    if x.shape[0] % gran_k != 0:
        raise ValueError(f"x has {x.shape[0]} rows, which gran_k {gran_k} does not divide")
    return _quantize(x, (gran_k, 1), use_ue8m0)


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> Pair:
    """DeepGEMM's: a scale for each square of side `gran_k`."""
    _admit_matrix(x, gran_k)
    return _quantize(x, (gran_k, gran_k), use_ue8m0)


def per_custom_dims_cast_to_fp8(x: Tensor, dims: Sequence[int], use_ue8m0: bool) -> Pair:
    """DeepGEMM's: a scale for each index along `dims`. As there, naming every axis gives a single scale."""
    admit(x=x)
    if any(not 0 <= axis < x.dim() for axis in dims):
        raise ValueError(f"dims is {tuple(dims)}: expected axes of x, from 0 to {x.dim() - 1}")
    kept = sorted(set(dims)) if len(set(dims)) < x.dim() else []
    front = list(range(len(kept)))
    moved = x.movedim(kept, front)
    outer, inner = moved.shape[: len(kept)], moved.shape[len(kept) :]
    q, scale = _quantize(
        moved.reshape(math.prod(outer), math.prod(inner)), "row" if kept else "tensor", use_ue8m0
    )
    return q.view(moved.shape).movedim(front, kept).contiguous(), scale.view(outer).squeeze()


def get_mk_alignment_for_contiguous_layout() -> int:
    """DeepGEMM's default: the number of rows that its callers pad each group to."""
    return _GROUP_ALIGNMENT


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """DeepGEMM's: `x` elements, rounded up to 16 bytes."""
    if element_size < 1 or _TMA_BYTES % element_size != 0:
        raise ValueError(f"element_size is {element_size}: expected a divisor of {_TMA_BYTES}")
    return x + -x % (_TMA_BYTES // element_size)


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """DeepGEMM's: the same scales in padded columns, which load fastest. It copies only if it must."""
    admit(sf=sf)
    expect_rank("sf", sf, 2, 3)
    expect_dtype("sf", sf, torch.float32)
    pitch = get_tma_aligned_size(sf.shape[-2], sf.element_size())
    strides = (pitch * sf.shape[-1], 1, pitch)[-sf.dim() :]
    return sf if sf.stride() == strides else sf.new_empty_strided(sf.shape, strides).copy_(sf)


def _integers(name: str, recipe: Any, count: int) -> tuple[int, ...]:
    if not isinstance(recipe, tuple | list) or len(recipe) != count:
        raise ValueError(f"{name} is {recipe!r}: expected {count} integers")
    return tuple(recipe)


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Tensor:
    """DeepGEMM's. `recipe` is a GEMM's if `is_sfa` says which operand this is, and else the operand's own."""
    admit(sf=sf)
    expect_dtype("sf", sf, torch.float32, torch.int32)
    if is_sfa is None:
        rows, columns = _integers("recipe, without is_sfa,", recipe, 2)
    else:
        a_rows, b_rows, columns = _integers("recipe, with is_sfa,", recipe, 3)
        rows = a_rows if is_sfa else b_rows
    expect_gemm_block("recipe", rows, columns)
    packed = sf.dtype == torch.int32
    shape = [mn, k] if num_groups is None else [num_groups, mn, k]
    wanted = grid_shape(shape, (rows, columns * _PACKED if packed else columns))
    expect_shape("sf", sf, wanted, "by mn, k, recipe and num_groups")
    return get_mn_major_tma_aligned_tensor(sf) if rows == 1 and not packed else sf


def _operand(name: str, pair: Pair, rank: int, block: tuple[int, int]) -> Quantized:
    codes, scale = pair
    expect_rank(f"{name}[0]", codes, rank)
    expect_dtype(f"{name}[0]", codes, torch.float8_e4m3fn)
    expect_dtype(f"{name}[1]", scale, torch.float32, torch.int32)
    if scale.dtype == torch.int32:
        in_blocks(codes, f"{name}[1], which is packed,", scale, (block[0], block[1] * _PACKED))
        shifts = torch.arange(0, 8 * _PACKED, 8, dtype=torch.int32, device=scale.device)
        exponents = (scale[..., None] >> shifts & 0xFF).flatten(-2)
        scale = (exponents << _MANTISSA_BITS).view(torch.float32)[..., : grid_shape(codes.shape, block)[-1]]
    return in_blocks(codes, f"{name}[1]", scale, block)


def _admit_pairs(a: Pair, b: Pair) -> None:
    for name, pair in ("a", a), ("b", b):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"{name} is a {type(pair).__name__}: expected a pair of codes and scales")
    admit(**{"a[0]": a[0], "a[1]": a[1], "b[0]": b[0], "b[1]": b[1]})


def _operands(
    a: Pair, b: Pair, d: Tensor, ranks: tuple[int, int], recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe
) -> tuple[Quantized, Quantized]:
    """Checks them against each other and `d`, before anything is written."""
    _admit_pairs(a, b)
    admit(d=d)
    if recipe_a is None and recipe_b is None:
        default = (1, 1 if b[1].dtype == torch.int32 else 128, 128)
        a_rows, b_rows, a_columns = _integers("recipe", default if recipe is None else recipe, 3)
        b_columns, a_source, b_source = a_columns, "recipe", "recipe"
    else:
        a_rows, a_columns = _integers("recipe_a", recipe_a, 2)
        b_rows, b_columns = _integers("recipe_b", recipe_b, 2)
        a_source, b_source = "recipe_a", "recipe_b"
        if recipe is not None:
            raise ValueError("give either recipe, or recipe_a and recipe_b")
    expect_gemm_block(a_source, a_rows, a_columns)
    expect_gemm_block(b_source, b_rows, b_columns)
    x, w = _operand("a", a, ranks[0], (a_rows, a_columns)), _operand("b", b, ranks[1], (b_rows, b_columns))
    if x.q.shape[-1] != w.q.shape[-1]:
        raise ValueError(f"K is {x.q.shape[-1]} in a, and {w.q.shape[-1]} in b")
    expect_shape("d", d, [*x.q.shape[:-1], w.q.shape[-2]], "by a and b")
    expect_dtype("d", d, torch.bfloat16, torch.float32)
    for name, tensor in ("a[0]", x.q), ("a[1]", x.scale), ("b[0]", w.q), ("b[1]", w.scale):
        if tensor.device != d.device:
            raise ValueError(f"{name} is on {tensor.device}, and d on {d.device}")
    return x, w


def _transposed(name: str, pair: Pair, rank: int) -> Pair:
    expect_rank(f"{name}[0]", pair[0], rank)
    expect_rank(f"{name}[1]", pair[1], rank)
    return pair[0].mT, pair[1].mT


def fp8_gemm_nt(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
) -> None:
    """DeepGEMM's: d = alpha · a · bᵀ + c, for [M, K] and [N, K].

    `recipe` is the rows of a and of b, and the elements of K, that share a scale: by default (1, 128, 128).
    If `compiled_dims` has "m" and no "k", then K may vary with no new compile. Otherwise M may.
    """
    x, w = _operands(a, b, d, (2, 2), recipe, recipe_a, recipe_b)
    if alpha is not None:
        w = Quantized(w.q, w.scale * alpha, w.block)
    if c is not None and c is not d:
        admit(c=c)
        expect_shape("c", c, d.shape, "that of d")
        expect_dtype("c", c, d.dtype)
        with torch.no_grad():
            d.copy_(c)
    tokens = "k" if "m" in compiled_dims and "k" not in compiled_dims else "m"
    gemm(x, w, out=d, accumulate=c is not None, tokens=tokens)


def fp8_gemm_nn(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
) -> None:
    """DeepGEMM's: [M, K] by [K, N]. The scales of b are transposed with it."""
    _admit_pairs(a, b)
    fp8_gemm_nt(a, _transposed("b", b, 2), d, c, recipe, recipe_a, recipe_b, compiled_dims, alpha=alpha)


def fp8_gemm_tn(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
) -> None:
    """DeepGEMM's: [K, M] by [K, N]."""
    _admit_pairs(a, b)
    fp8_gemm_nn(_transposed("a", a, 2), b, d, c, recipe, recipe_a, recipe_b, compiled_dims, alpha=alpha)


def fp8_gemm_tt(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
) -> None:
    """DeepGEMM's: [K, M] by [N, K]."""
    _admit_pairs(a, b)
    fp8_gemm_nt(_transposed("a", a, 2), b, d, c, recipe, recipe_a, recipe_b, compiled_dims, alpha=alpha)


def _expect_counts(name: str, counts: Tensor, length: int, reason: str, d: Tensor) -> None:
    admit(**{name: counts})
    expect_dtype(name, counts, torch.int32, torch.int64)
    expect_shape(name, counts, [length], reason)
    if counts.device != d.device:
        raise ValueError(f"{name} is on {counts.device}, and d on {d.device}")


def _sizes(ends: Tensor) -> Tensor:
    return ends.diff(prepend=ends.new_zeros(1))


def _gemm_by_index(x: Quantized, w: Quantized, d: Tensor, indices: Tensor) -> None:
    """Groups may come in any order, and `gemm` takes them ascending. The host cannot look, so it always sorts."""
    groups = w.q.shape[0]
    indices, order = indices.masked_fill(indices < 0, groups).sort()
    ends = torch.searchsorted(indices, torch.arange(groups, dtype=indices.dtype, device=d.device), right=True)
    codes = x.q.view(torch.uint8).index_select(0, order).view(x.q.dtype)
    rows, columns = cast(tuple[int, int], x.block)
    scale = x.scale.mT.index_select(1, order // rows if rows > 1 else order).mT  # Columns load fastest.
    result = gemm(Quantized(codes, scale, (1, columns)), w, dtype=d.dtype, group_sizes=_sizes(ends))
    with torch.no_grad():
        d.index_copy_(0, order, result)


def m_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    *,
    m_indices: Tensor | None = None,
) -> None:
    """DeepGEMM's: each row of [M, K] by its group's matrix of [G, N, K].

    `grouped_layout`, which earlier versions call `m_indices`, holds each row's group. Rows of -1 become zeros.
    With `use_psum_layout` it holds where each group ends, and the next starts at a multiple of 128. The rows
    between are multiplied too, so zeros there give zeros. That layout needs no copy of a or d.
    """
    layout = m_indices if grouped_layout is None else grouped_layout
    if layout is None or (m_indices is not None and grouped_layout is not None):
        raise ValueError("give one of grouped_layout and m_indices, which is its earlier name")
    name = "m_indices" if grouped_layout is None else "grouped_layout"
    x, w = _operands(a, b, d, (2, 3), recipe, recipe_a, recipe_b)
    if use_psum_layout:
        _expect_counts(name, layout, w.q.shape[0], "the end of each group", d)
        sizes = _sizes(layout + -layout % _GROUP_ALIGNMENT)
        gemm(x, w, out=d, group_sizes=sizes, expected_rows=expected_m_for_psum_layout or None)
    elif expected_m_for_psum_layout is not None:
        raise ValueError("expected_m_for_psum_layout needs use_psum_layout")
    else:
        _expect_counts(name, layout, x.q.shape[0], "a group for each row of a", d)
        _gemm_by_index(x, w, d, layout)


def m_grouped_fp8_gemm_nn_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    *,
    m_indices: Tensor | None = None,
) -> None:
    """DeepGEMM's: the same, for a b of [G, K, N]."""
    _admit_pairs(a, b)
    b = _transposed("b", b, 3)
    m_grouped_fp8_gemm_nt_contiguous(
        a,
        b,
        d,
        grouped_layout,
        recipe,
        recipe_a,
        recipe_b,
        use_psum_layout=use_psum_layout,
        m_indices=m_indices,
    )


def m_grouped_fp8_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """DeepGEMM's: the first `masked_m` rows of each matrix of [G, M, K], by [G, N, K].

    `expected_m` is their typical number. It only guides the choice of a plan.
    """
    x, w = _operands(a, b, d, (3, 3), recipe, recipe_a, recipe_b)
    _expect_counts("masked_m", masked_m, x.q.shape[0], "a count for each group", d)
    expect_positive(expected_m=expected_m)
    gemm(x, w, out=d, row_counts=masked_m, expected_rows=expected_m)
