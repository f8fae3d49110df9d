"""A checkpoint's `quantization_config`, as what the layers need to know."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .ops._options import Fields
from .ops._recipes import Block

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Format:
    block: Block  # Of the weights.
    recipe: str | Mapping[str, Any]  # Of the activations.
    unquantized: Sequence[str]  # Patterns of module names; see `names_module`.
    # In the checkpoint: what the name of a weight's scale adds to the weight's, and a static scale's name.
    scale_suffix: str = "_scale"
    static_scale: str = "input_scale"
    scale_ub: float | None = None
    # Whether experts that the model holds as [E, K, N] are quantized too. Tools disagree on how to store them.
    transposed_experts: bool = False

    @property
    def name(self) -> str:
        return "FP8"

    def scale_shape(self, weight: Sequence[int]) -> tuple[int, ...]:
        *experts, rows, columns = weight
        if isinstance(self.block, str):
            return (*experts, rows, 1) if self.block == "row" else ()
        return (*experts, -(rows // -self.block[0]), -(columns // -self.block[1]))


def names_module(pattern: str, name: str) -> bool:
    """A pattern is a regular expression after "re:", a glob, or whole parts of a dotted name."""
    if pattern.startswith("re:"):
        return re.match(pattern[3:], name) is not None
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def require(config: Config, key: str, *allowed: object) -> None:
    if config.get(key) not in allowed:
        expected = " or ".join(repr(value) for value in allowed if value is not None) or "none"
        raise ValueError(f"quantization_config has {key}={config.get(key)!r}: expected {expected}")


def in_groups(columns: int, pow2: bool = False) -> Fields:
    return Fields(preset="vllm_group", block=(1, columns), pow2=pow2, scale_layout="gemm")


def _fp8(config: Config) -> Format:
    require(config, "fmt", None, "e4m3")
    require(config, "activation_scheme", None, "dynamic", "static")
    block = config.get("weight_block_size")
    dynamic = in_groups(block[1], config.get("scale_fmt") == "ue8m0") if block else "mslk_row"
    return Format(
        tuple(block) if block else "tensor",
        "static" if config.get("activation_scheme") == "static" else dynamic,
        config.get("modules_to_not_convert") or config.get("ignored_layers") or (),
        "_scale_inv",
        "activation_scale",
    )


def _fbgemm(config: Config) -> Format:
    bound = config.get("activation_scale_ub", 1200.0)
    return Format("row", "fbgemm_row", config.get("modules_to_not_convert") or (), scale_ub=bound)


def _modelopt(config: Config) -> Format:
    require(config, "quant_algo", "FP8")
    return Format("tensor", "static", config.get("ignore") or config.get("exclude_modules") or ())


def only_group(config: Config) -> Config:
    """Of a compressed-tensors config."""
    groups: list[Config] = list((config.get("config_groups") or {}).values())
    if len(groups) != 1:
        raise ValueError(f"quantization_config has {len(groups)} config_groups: expected one")
    require(config, "transform_config", None, {})
    require(groups[0], "targets", ["Linear"])
    return groups[0]


def _compressed_tensors(config: Config) -> Format:
    group = only_group(config)
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    if not inputs:
        raise ValueError("quantization_config has no input_activations: expected FP8 weights and activations")
    for side in weights, inputs:
        require(side, "type", "float")
        require(side, "num_bits", 8)
    require(weights, "strategy", "tensor", "channel", "block")
    require(inputs, "strategy", "tensor", *(("token", "group") if inputs.get("dynamic") else ()))

    recipe: str | dict[str, Any] = "te_current" if inputs.get("dynamic") else "static"
    if inputs["strategy"] != "tensor":
        recipe = "mslk_row" if inputs["strategy"] == "token" else in_groups(inputs["group_size"])
    whole = {"tensor": "tensor", "channel": "row"}
    return Format(
        whole.get(weights["strategy"]) or tuple(weights["block_structure"]),
        recipe,
        config.get("ignore") or (),
    )


_READERS = {
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
}
FP8_METHODS = tuple(_READERS)


def format_of(config: Config) -> Format:
    require(config, "quant_method", *FP8_METHODS)
    return _READERS[config["quant_method"]](config)


# For a 16-bit checkpoint: the weights' block and the activations' recipe.
_RECIPES: dict[str, tuple[Block, str | Config]] = {
    "block": ((128, 128), in_groups(128)),
    "rowwise": ("row", "fbgemm_row"),
    "tensor": ("tensor", "te_current"),
    "fbgemm_row": ("row", "fbgemm_row"),
    "mslk_row": ("row", "mslk_row"),
    "vllm_group": ((128, 128), in_groups(128)),
    "deepgemm_1x128": ((128, 128), "deepgemm_1x128"),
    "deepgemm_128x128": ((128, 128), "deepgemm_1x128"),
    "te_1x128": ((128, 128), "te_1x128"),
    "te_128x128": ((128, 128), "te_1x128"),
    "te_current": ("tensor", "te_current"),
}


def format_for(recipe: str) -> Format:
    if recipe not in _RECIPES:
        raise ValueError(f"recipe is {recipe!r}: expected one of {', '.join(_RECIPES)}")
    block, activations = _RECIPES[recipe]
    suffix = "_scale" if block == "row" else "_scale_inv"
    return Format(block, activations, (), suffix, transposed_experts=True)


def config_for(format: Format, unquantized: list[str]) -> dict[str, Any]:
    """What `save_pretrained` writes for a model that was quantized while it loaded."""
    if format.block != "row":
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": None if format.block == "tensor" else list(format.block),
            "modules_to_not_convert": unquantized,
        }
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**fp8, "strategy": "channel", "dynamic": False},
        "input_activations": {**fp8, "strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": unquantized,
    }
