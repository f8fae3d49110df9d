"""How a layer turns any of its tensors into FP8."""

from torch import Tensor

from ..ops import Quantized, amax, quantize

# FP8 rows of a multiple of this length are on the GEMM's fast path. Any axis may become the summed one.
PAD = 16


def cast(
    x: Tensor, preset: str, format: str, multiplier: Tensor | None, *, pad_rows: bool, transpose: bool
) -> Quantized:
    """Without a `multiplier`, delayed scaling uses the tensor's own amax, and still reports it."""
    own = amax(x) if preset == "te_delayed" and multiplier is None else None
    # The presets saturate an infinity, and loss scaling would then never learn of the overflow.
    recipe = {"preset": preset if own is None else "te_current", "format": format, "inf_to_nan": True}
    rows = PAD if pad_rows else 1
    result = quantize(
        x, recipe, pad_to=PAD, pad_rows_to=rows, transpose=transpose, multiplier=multiplier, amax=own
    )
    return result if own is None else result._replace(amax=own)
