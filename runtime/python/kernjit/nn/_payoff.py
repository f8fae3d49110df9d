"""Whether experts train faster in FP8: their products save time, and their casts cost some."""

import math
from collections.abc import Sequence

# An H100's rates: bf16's grouped products, those in FP8, and a cast's bytes.
_BF16_FLOPS, _FP8_FLOPS, _BYTES = 670e12, 1140e12, 2.8e12


def why_slower(first: Sequence[int], second: Sequence[int], fused: bool, rows: int) -> str | None:
    """For an expert with matrices of these shapes, [N, K], that gets `rows` rows in a pass."""
    weights = math.prod(first) + math.prod(second)
    # A cast reads two bytes of an element, and writes one each way. A fused activation's casts move as many
    # bytes as the activation alone would.
    cast = first[1] + second[0] + (0 if fused else first[0] + second[1])
    saved_by_row = 6 * weights * (1 / _BF16_FLOPS - 1 / _FP8_FLOPS) - 4 * cast / _BYTES
    if saved_by_row <= 0:
        return "the experts are so small that to quantize their rows would take longer than FP8 saves"
    needed = math.ceil(6 * weights / _BYTES / saved_by_row)  # Each pass casts each weight one way.
    if rows < needed:
        return f"FP8 pays for quantizing the weights from about {needed} rows an expert, and expert_rows is {rows}"
    return None
