"""What linear layers and experts share, between vLLM's loading of their weights and the first pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from vllm.model_executor.utils import replace_parameter

from .._checkpoint import Format
from .._runtime import warmup
from ..ops import Quantized
from ..ops._rehearsal import rehearsal

_UNLOADED = torch.finfo(torch.float32).min  # vLLM fills a linear layer's new scales with it.


def by_token(format: Format) -> Format:
    return replace(format, preset="mslk_row")


def _replace_scale(layer: torch.nn.Module, name: str, scale: Tensor, prefix: str) -> None:
    if (scale == _UNLOADED).any():
        raise ValueError(f"the checkpoint lacks {prefix}.{name}, or its value for one of the merged layers")
    if not scale.isfinite().all():
        raise ValueError(f"the checkpoint has NaN or infinity in {prefix}.{name}")
    replace_parameter(layer, name, scale)


@dataclass(frozen=True)
class Matrix:
    """Where a layer has FP8 codes and their scales. It holds no tensor, since vLLM may replace those."""

    prefix: str
    codes: str
    scale: str
    format: Format
    shards: Sequence[int]  # The rows of each checkpoint matrix that vLLM merges into this one.

    @classmethod
    def find(
        cls, layer: torch.nn.Module, prefix: str, codes: str, formats: Sequence[Format], shards: Sequence[int]
    ) -> "Matrix":
        """In the format whose parameters vLLM has made, since it matches targets itself."""
        is_static = getattr(layer, codes.replace("weight", "input_scale"), None) is not None
        errors = []
        for format in sorted(formats, key=lambda format: bool(format.static_scale) != is_static):
            try:
                return cls._in_format(layer, prefix, codes, format, shards)
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    @classmethod
    def _in_format(
        cls, layer: torch.nn.Module, prefix: str, codes: str, format: Format, shards: Sequence[int]
    ) -> "Matrix":
        name = codes + format.scale_suffix if isinstance(format.block, tuple) else f"{codes}_scale"
        weight, scale = getattr(layer, codes, None), getattr(layer, name, None)
        if weight is None or scale is None or weight.dtype != torch.float8_e4m3fn:
            raise ValueError(f"kernjit cannot serve {prefix}: expected an FP8 {codes} and a {name}")
        if format.block == "tensor":
            fits = scale.numel() == weight.shape[:-2].numel() * len(shards)
        else:
            fits = scale.shape == format.scale_shape(weight.shape)
        if not fits:
            raise ValueError(
                f"kernjit cannot serve {prefix}: a {name} of {list(scale.shape)} does not fit "
                f"a {codes} of {list(weight.shape)} with the block {format.block!r}"
            )
        if isinstance(format.block, tuple) and format.block[1] % 64:
            raise ValueError(
                f"kernjit cannot serve {prefix}: its scale blocks have {format.block[1]} columns on this rank, "
                "and need a multiple of 64. If tensor parallelism cut them, try fewer ranks or expert parallelism"
            )
        return cls(prefix, codes, name, format, shards)

    def finish(self, layer: torch.nn.Module) -> None:
        """Makes the scales float32. A scale for each shard becomes one for each row, so no code changes."""
        scale, rows = getattr(layer, self.scale).data.float(), getattr(layer, self.codes).shape[:-1]
        if self.format.block == "tensor" and scale.shape != (*rows, 1):
            repeats = torch.tensor(self.shards, device=scale.device)
            scale = scale.view(*rows[:-1], -1, 1).repeat_interleave(repeats, dim=-2)
        _replace_scale(layer, self.scale, scale, self.prefix)

    def of(self, layer: torch.nn.Module) -> Quantized:
        block = "row" if self.format.block == "tensor" else self.format.block
        return Quantized(getattr(layer, self.codes), getattr(layer, self.scale), block)


def merge_static_scales(layer: torch.nn.Module, name: str, prefix: str) -> None:
    """Shards or experts share one quantized input. Their largest scale clips it least."""
    _replace_scale(layer, name, getattr(layer, name).data.float().max().view(1), prefix)


def warm_up(device: torch.device, forward: Callable[[], object]) -> None:
    """Loads the kernels of `forward` for every number of tokens, so that no later pass or capture compiles."""
    with rehearsal() as specs:
        forward()
    if device.type != "cuda":
        warmup(list(specs.values()), "cpu")
        return
    with torch.cuda.device(device):
        warmup(list(specs.values()), "cuda")
        # For constant_weights: vLLM writes weights through `.data`, which their version does not count.
        torch.cuda.synchronize()
