"""The answers of runtime/checkpoint/, which reads checkpoints' formats, as Python objects."""

import functools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

import torch

from . import _native
from .ops._options import Fields, dtype_named
from .ops._recipes import Block

Config = Mapping[str, Any]
BARE = tuple(_native.bare_tensors)
HARMLESS = frozenset(_native.harmless_tensors)


class Stored(NamedTuple):
    """One of the tensors of a matrix. The first name, dtype and shape are the usual ones."""

    role: str
    names: Sequence[str]
    dtypes: Sequence[torch.dtype]
    shapes: Sequence[tuple[int, ...]]


@functools.cache
def _in_groups(columns: int, pow2: bool) -> Fields:
    return Fields(preset="vllm_group", block=(1, columns), pow2=pow2, scale_layout="gemm")


@dataclass(frozen=True)
class Format:
    """Its fields are described in runtime/checkpoint/format.hpp."""

    codes: Literal["e4m3", "int4", "mxfp4", "nvfp4"]
    block: Block
    group: int
    zeros: bool
    scale_dtype: str
    layout: Literal["", "awq", "gptq", "gptq_v2", "gpt_oss", "modelopt"]
    reordered: bool
    scale_inv: bool
    preset: str
    columns: int
    pow2: bool
    scale_ub: float
    # Every pass reads these, so they are worked out once.
    recipe: str | Fields = field(init=False, compare=False)
    scale_suffix: str = field(init=False, compare=False)  # What a scale's name adds to its matrix's.
    static_scale: str = field(init=False, compare=False)  # Its name, or "" if activations have none.

    def __post_init__(self) -> None:
        if not isinstance(self.block, str):
            vars(self)["block"] = tuple(self.block)
        names = {stored.role: stored.names[0] for stored in self.tensors("", (1, 1))}
        vars(self).update(
            recipe=_in_groups(self.columns, self.pow2) if self.preset == "vllm_group" else self.preset,
            scale_suffix=names["scale"],
            static_scale=names.get("input_scale", ""),
        )

    @property
    def name(self) -> str:
        fp8 = "MXFP8" if self.has_exponents else "FP8"
        return {"e4m3": fp8, "int4": "int4", "mxfp4": "MXFP4", "nvfp4": "NVFP4"}[self.codes]

    @property
    def is_fp8(self) -> bool:
        return self.codes == "e4m3"

    @property
    def has_exponents(self) -> bool:
        """Whether FP8 codes keep their scales as e8m0 bytes."""
        return self.scale_dtype == "torch.uint8"

    @property
    def is_bare(self) -> bool:
        """Whether its tensors have the names in BARE, and are transposed."""
        return self.layout in ("awq", "gptq", "gptq_v2")

    @property
    def quantizes_tokens(self) -> bool:
        return self.preset != "none"

    def tensors(self, matrix: str, shape: Sequence[int]) -> Sequence[Stored]:
        """Those that stand for a module's parameter `matrix`, whose shape is [..., N, K]."""
        return _tensors(self, matrix, tuple(shape))

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return next(stored.shapes[0] for stored in self.tensors("", shape) if stored.role == "scale")


@functools.lru_cache(maxsize=1024)
def _tensors(format: Format, matrix: str, shape: tuple[int, ...]) -> Sequence[Stored]:
    native = {each.name: getattr(format, each.name) for each in fields(format) if each.init}
    return [
        Stored(role, names, [dtype_named(name) for name in dtypes], [tuple(each) for each in shapes])
        for role, names, dtypes, shapes in _native.stored_tensors(native, matrix, list(shape))
    ]


def in_whole_words(exponents: torch.Tensor) -> torch.Tensor:
    """A kernel reads e8m0 scales in place only if each of their rows begins at a multiple of 4 bytes."""
    if exponents.stride(-1) == 1 and math.gcd(*exponents.stride()[:-1]) % 4 == 0:
        return exponents
    *rows, columns = exponents.shape
    return exponents.new_zeros(*rows, columns + -columns % 4)[..., :columns].copy_(exponents)


class Group(NamedTuple):
    format: Format
    targets: Sequence[str]  # Patterns or classes of modules. With none, it is for all.
    experts_only: bool


class Declaration(NamedTuple):
    """Its fields are described in runtime/checkpoint/declaration.hpp."""

    config: Config  # As a quantization_config, wherever it was found.
    groups: Sequence[Group]
    unquantized: Sequence[str]
    list_key: str
    transposed_experts: bool


def declaration_of(config: Config, hf_quant_config: Config | None = None) -> Declaration | None:
    """From a model's whole config. None for a 16-bit model."""
    found = _native.declaration(*(json.dumps(each or {}, default=str) for each in (config, hf_quant_config)))
    if found is None:
        return None
    place, method, rows, unquantized, list_key, transposed_experts = found
    file, _, path = place.partition("$")
    declared: Any = config if file.startswith("config") else hf_quant_config
    for key in path.split(".")[1:]:
        declared = declared[key]
    flat = {**declared, **(declared.get("quantization") or {}), "quant_method": method}
    flat.pop("quantization", None)
    groups = [Group(Format(**format), targets, experts_only) for format, targets, experts_only in rows]
    return Declaration(flat, groups, unquantized, list_key, transposed_experts)


def named_format(recipe: str) -> Format:
    return Format(**_native.named_format(recipe))
