"""The `quantization_config` of a 4-bit checkpoint. It is apart from `_formats`, which vLLM's plugin reads."""

from dataclasses import dataclass
from typing import Literal

import torch

from .._formats import FP8_METHODS, Config, Format, format_of, in_groups, only_group, require

# Transformers casts a tensor to its parameter's dtype, unless it was renamed. So the scales are, to this.
GROUP_SCALES = "_group_scales"


@dataclass(frozen=True, kw_only=True)
class PackedFormat(Format):
    codes: Literal["mxfp4", "int4"]
    codes_suffix: str
    group: int | None  # None for one scale a row.
    scale_dtype: torch.dtype
    has_zeros: bool = False

    @property
    def name(self) -> str:
        return "MXFP4" if self.codes == "mxfp4" else "int4"

    def why_not(self, depth: int) -> str | None:
        """The reason that rows of this length cannot be packed, if there is one."""
        multiple = self.group or 32
        return f"its {depth} inputs are no multiple of {multiple}" if depth % multiple != 0 else None


def _mxfp4(config: Config) -> PackedFormat:
    unquantized = config.get("modules_to_not_convert") or ()
    return PackedFormat(
        "row",
        in_groups(128),
        unquantized,
        "_scales",
        codes="mxfp4",
        codes_suffix="_blocks",
        group=32,
        scale_dtype=torch.uint8,
    )


def _int4(config: Config, dtype: torch.dtype) -> PackedFormat:
    scheme = only_group(config)
    weights, inputs = scheme.get("weights") or {}, scheme.get("input_activations")
    require(weights, "num_bits", 4)
    require(scheme if scheme.get("format") else config, "format", "pack-quantized")
    require(weights, "strategy", "group", "channel")
    # "group" and its aliases scatter a group's columns. These only change the order of calibration.
    require(weights, "actorder", None, False, "weight", "static")
    require(weights, "scale_dtype", None, "torch.bfloat16", "torch.float16", "torch.float32")
    if inputs:
        require(inputs, "dynamic", True)
    group = weights.get("group_size") if weights["strategy"] == "group" else None
    if weights["strategy"] == "group" and not (isinstance(group, int) and group > 0 and group % 32 == 0):
        raise ValueError(f"quantization_config has group_size={group!r}: expected a multiple of 32")
    return PackedFormat(
        "row",
        in_groups(128),
        config.get("ignore") or (),
        codes="int4",
        codes_suffix="_packed",
        group=group,
        scale_dtype=getattr(torch, str(weights.get("scale_dtype") or dtype).removeprefix("torch.")),
        has_zeros=not weights.get("symmetric", True),
    )


def stored_format(config: Config, dtype: torch.dtype) -> Format:
    """FP8 or 4-bit. `dtype` is the checkpoint's, which int4 scales have unless the config names another."""
    require(config, "quant_method", *FP8_METHODS, "mxfp4")
    if config["quant_method"] == "mxfp4":
        return _mxfp4(config)
    scheme = only_group(config) if config["quant_method"] == "compressed-tensors" else {}
    return _int4(config, dtype) if (scheme.get("weights") or {}).get("type") == "int" else format_of(config)
