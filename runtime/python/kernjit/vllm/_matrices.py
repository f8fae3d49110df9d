"""From the parameters that vLLM has loaded to the weights that the kernels take."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Parameter
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.utils import replace_parameter

from .. import _native
from .._checkpoint import Format, in_whole_words
from .._four_bits import pack_stored
from ..ops import Packed4, Quantized, quantize

_UNLOADED = torch.finfo(torch.float32).min  # vLLM fills a linear layer's new scales with it.
_NAN = 255  # In e8m0.
_OF_SHARDS = ("factor", "divisor")  # The roles of NVFP4's scale for a whole matrix.

Arrange = Callable[[Tensor], Tensor]  # Reorders the rows of [..., N, columns].


@dataclass(frozen=True)
class Place:
    """A matrix of a layer. It holds no tensor, since vLLM may replace those."""

    prefix: str
    name: str
    shape: tuple[int, ...]
    shards: Sequence[int]  # The rows of each checkpoint matrix that vLLM merges into this one.
    arrange: Arrange | None = None

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"kernjit cannot serve {self.prefix}: {reason}")


class Matrix(Protocol):
    format: Format

    def finish(self, layer: Any) -> bool:
        """Tells whether the tensors were still as loaded: vLLM may ask again, or share finished ones."""

    def of(self, layer: Any) -> Quantized | Packed4: ...


def by_token(format: Format) -> Format:
    return replace(format, preset="mslk_row")


def _mark_unloaded(scale: Tensor) -> None:
    """vLLM leaves some scales uninitialized, and would not notice that a checkpoint lacks them."""
    scale.data.fill_({torch.uint8: _NAN, torch.float32: _UNLOADED}.get(scale.dtype, torch.nan))


def _load_without_casting(scale: Any, name: str) -> None:
    """vLLM copies a stored scale into its parameter by value, which confuses exponent bytes with numbers."""
    load, dtype, e8m0 = scale.weight_loader, scale.dtype, torch.float8_e8m0fnu

    @functools.wraps(load)
    def loader(param: Tensor, loaded_weight: Tensor, *rest: Any, **keywords: Any) -> Any:
        if loaded_weight.dtype in (torch.uint8, e8m0) and dtype != torch.float8_e4m3fn:
            loaded_weight = loaded_weight.view(torch.uint8 if dtype == torch.uint8 else e8m0)
        elif dtype in (torch.uint8, torch.float8_e4m3fn) and loaded_weight.dtype != dtype:
            raise ValueError(f"the checkpoint has {name} in {loaded_weight.dtype}, where {dtype} is expected")
        return load(param, loaded_weight, *rest, **keywords)

    scale.weight_loader = loader


def _check_scale(scale: Tensor, name: str) -> None:
    if scale.is_meta:
        return
    if scale.itemsize < 4:
        if (scale == _NAN if scale.dtype == torch.uint8 else scale.isnan()).any():
            raise ValueError(f"the checkpoint lacks {name} or a part of it, or has NaN there")
    elif (scale == _UNLOADED).any():
        raise ValueError(f"the checkpoint lacks {name}, or its value for one of the merged layers")
    if scale.itemsize > 1 and not scale.isfinite().all():
        raise ValueError(f"the checkpoint has NaN or infinity in {name}")


def merge_static_scales(layer: Any, name: str, prefix: str) -> None:
    """Shards or experts share one quantized input. Their largest scale clips it least."""
    scale = getattr(layer, name).data.float().max().view(1)
    _check_scale(scale, f"{prefix}.{name}")
    replace_parameter(layer, name, scale)


def _for_each_row(scale: Tensor, place: Place) -> Tensor:
    """[..., N, 1], from a scale for each shard."""
    batch = place.shape[:-2]
    shards = zip(scale.view(*batch, -1, 1).split(1, -2), place.shards, strict=True)
    return torch.cat([one.expand(*batch, count, 1) for one, count in shards], -2)


class _Fp8:
    def __init__(self, layer: Any, place: Place, format: Format) -> None:
        codes = place.name
        name = codes + format.scale_suffix if isinstance(format.block, tuple) else f"{codes}_scale"
        weight, scale = getattr(layer, codes, None), getattr(layer, name, None)
        if weight is None or scale is None or weight.dtype != torch.float8_e4m3fn:
            raise place.refusal(f"expected an FP8 {codes} and a {name}")
        if format.block == "tensor":
            fits = scale.numel() == weight.shape[:-2].numel() * len(place.shards)
        else:
            fits = scale.shape == format.scale_shape(weight.shape)
        if not fits or format.has_exponents != (scale.dtype == torch.uint8):
            raise place.refusal(
                f"a {name} of {list(scale.shape)} does not fit "
                f"a {codes} of {list(weight.shape)} with the block {format.block!r}"
            )
        if isinstance(format.block, tuple) and format.block[1] % 32:
            raise place.refusal(
                f"its scale blocks have {format.block[1]} columns on this rank, and need a multiple of 32. "
                "If tensor parallelism cut them, try fewer ranks or expert parallelism"
            )
        if place.arrange is not None:
            raise place.refusal("its FP8 rows of gate and up are interleaved")
        self.place, self.format, self.scale = place, format, name
        if isinstance(format.block, tuple):
            _load_without_casting(scale, f"{place.prefix}.{name}")
        if format.has_exponents:
            _mark_unloaded(scale)

    def finish(self, layer: Any) -> bool:
        """A scale for each shard becomes one for each row, so no code changes."""
        scale = getattr(layer, self.scale).data
        scale = in_whole_words(scale) if self.format.has_exponents else scale.float()
        _check_scale(scale, f"{self.place.prefix}.{self.scale}")
        if self.format.block == "tensor" and scale.shape != (*self.place.shape[:-1], 1):
            scale = _for_each_row(scale, self.place)
        replace_parameter(layer, self.scale, scale)
        return False

    def of(self, layer: Any) -> Quantized:
        block = "row" if self.format.block == "tensor" else self.format.block
        return Quantized(getattr(layer, self.place.name), getattr(layer, self.scale), block)


def _hold(layer: Any, tensors: dict[str, Tensor | None]) -> None:
    """`replace_parameter` would keep the memory of the larger tensors that these replace."""
    for name, tensor in tensors.items():
        setattr(layer, name, None if tensor is None else Parameter(tensor, requires_grad=False))


class QuantizedAtLoad:
    def __init__(self, place: Place, format: Format) -> None:
        self.place, self.format, self.scale = place, format, f"{place.name}_scale"

    def finish(self, layer: Any) -> bool:
        weight = getattr(layer, self.place.name).data
        if weight.itemsize == 1:
            return False
        if not (weight.is_meta or weight.isfinite().all()):
            raise ValueError(f"the checkpoint has NaN or infinity in {self.place.prefix}.{self.place.name}")
        # vLLM leaves zeros where a checkpoint has no tensor.
        loading = get_layerwise_info(layer)
        is_partial = not weight.is_meta and loading.load_numel < (loading.load_numel_total or 0)
        shards = weight.split(list(self.place.shards), -2)
        if is_partial and not all(shard.flatten(-2).any(-1).all() for shard in shards):
            raise ValueError(f"the checkpoint lacks {self.place.prefix}.{self.place.name}, or a part of it")
        if self.place.arrange is not None:
            weight = self.place.arrange(weight)
        codes = quantize(weight, {"preset": "vllm_group", "block": self.format.block})
        _hold(layer, {self.place.name: codes.q, self.scale: codes.scale})
        return True

    def of(self, layer: Any) -> Quantized:
        return Quantized(getattr(layer, self.place.name), getattr(layer, self.scale), self.format.block)


class _FourBits:
    def __init__(self, layer: Any, place: Place, format: Format) -> None:
        self.place, self.format, self.names = place, format, {}
        for stored in format.tensors("weight", place.shape):
            name, shape = place.name.removesuffix("weight") + stored.names[0], stored.shapes[0]
            if format.layout == "gpt_oss":  # vLLM has names of its own, and no axis for the groups of codes.
                is_codes = stored.role == "codes"
                name = place.name if is_codes else f"{place.name}_scale"
                shape = (*shape[:-2], shape[-2] * shape[-1]) if is_codes else shape
            found = getattr(layer, name, None)
            if stored.role in _OF_SHARDS:
                shape = (*place.shape[:-2], len(place.shards))
                found = found if found is None else found.data.view(*place.shape[:-2], -1)
            if found is None or found.shape != shape:
                raise place.refusal(f"expected {format.name} weights with a {name} of {list(shape)}")
            self.names[stored.role] = name
        if format.codes != "int4" and format.layout != "gpt_oss":
            if place.arrange is not None:
                raise place.refusal(f"its {format.name} rows of gate and up are interleaved")
            _load_without_casting(
                getattr(layer, self.names["scale"]), f"{place.prefix}.{self.names['scale']}"
            )
        for role in self.names.keys() - {"codes", "zeros"} if format.layout != "gpt_oss" else ():
            _mark_unloaded(getattr(layer, self.names[role]))
        depth, scale_dtype = place.shape[-1], getattr(layer, self.names["scale"]).dtype
        self.fields = (
            format.codes,
            depth,
            format.group or depth,
            scale_dtype,
            format.zeros,
            _native.packing_version,
        )

    def finish(self, layer: Any) -> bool:
        held: dict[str, Tensor | None] = dict.fromkeys(self.names.values())
        stored = {role: getattr(layer, name) for role, name in self.names.items()}
        codes, scale = stored["codes"], stored["scale"]
        if is_loaded := scale.dim() == len(self.place.shape):
            tensors = {role: each.data for role, each in stored.items()}
            for role in tensors.keys() & {"scale", *_OF_SHARDS}:
                _check_scale(tensors[role], f"{self.place.prefix}.{self.names[role]}")
                if role == "divisor" and not scale.is_meta and (1 / tensors[role]).isinf().any():
                    raise ValueError(f"{self.place.prefix}.{self.names[role]} is too near 0 to divide by")
                if role in _OF_SHARDS:
                    tensors[role] = _for_each_row(tensors[role], self.place)
            codes, scale = pack_stored(self.format, tensors, self.place.arrange)[:2]
        _hold(layer, held | {self.names["codes"]: codes, self.names["scale"]: scale})
        return bool(is_loaded)

    def of(self, layer: Any) -> Packed4:
        return Packed4(getattr(layer, self.names["codes"]), getattr(layer, self.names["scale"]), *self.fields)


def find_matrix(layer: Any, place: Place, formats: Sequence[Format]) -> Matrix:
    """In the format whose parameters vLLM has made, since it matches a config's targets itself."""

    def has(suffix: str) -> bool:
        return getattr(layer, place.name.replace("weight", suffix), None) is not None

    def differences(format: Format) -> int:
        """A format that lacks one of these would fit too, and leave it unused."""
        return (bool(format.static_scale) != has("input_scale")) + (format.zeros != has("weight_zero_point"))

    errors = []
    # The parameters do not tell whether tokens are rounded. If both kinds fit, they are not.
    for format in sorted(formats, key=lambda each: (differences(each), each.quantizes_tokens)):
        try:
            return (_Fp8 if format.is_fp8 else _FourBits)(layer, place, format)
        except ValueError as error:
            errors.append(error)
    raise errors[0]
