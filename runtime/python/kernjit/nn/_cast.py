"""How a layer turns any of its tensors into FP8."""

import functools

from torch import Tensor
from torch.compiler import is_compiling

from ..ops import Quantized, amax, quantize
from ..ops._options import Fields

# FP8 rows of a multiple of this length are on the GEMM's fast path. Any axis may become the summed one.
PAD = 16


@functools.cache
def _recipe(preset: str, format: str) -> Fields:
    return Fields(recipe_fields(preset, format))


def recipe_fields(preset: str, format: str) -> dict[str, object]:
    # The presets saturate an infinity, and loss scaling would then never learn of the overflow.
    return {"preset": preset, "format": format, "inf_to_nan": True}


def first_rows(x: Tensor, count: int) -> Tensor:
    """Drops the rows of padding. A slice takes microseconds, and a comparison would make compiled code guard."""
    return x[:count] if is_compiling() or x.shape[0] != count else x


def cast(
    x: Tensor, preset: str, format: str, multiplier: Tensor | None, *, pad_rows: bool, transpose: bool
) -> Quantized:
    """Without a `multiplier`, delayed scaling uses the tensor's own amax, and still reports it."""
    own = amax(x) if preset == "te_delayed" and multiplier is None else None
    recipe = (recipe_fields if is_compiling() else _recipe)(preset if own is None else "te_current", format)
    rows = PAD if pad_rows else 1
    result = quantize(
        x, recipe, pad_to=PAD, pad_rows_to=rows, transpose=transpose, multiplier=multiplier, amax=own
    )
    return result if own is None else result._replace(amax=own)
