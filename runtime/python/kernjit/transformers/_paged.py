"""The paged KV cache of one call of `generate`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import attention, kv_gather, kv_write
from ._cache_format import CacheFormat
from ._layers import FP8

PAGE = 16  # Tokens.


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def angle_table(cos: Tensor, sin: Tensor, batch: int) -> Tensor:
    """A row of `cos_sin` for each token."""
    rows, _, size = cos.shape
    halves = [cos[..., : size // 2], sin[..., : size // 2]]
    return torch.cat(halves if rows == batch else [x.expand(batch, -1, -1) for x in halves], -1).flatten(0, 1)


class _Layer:
    """Its tensors are by the names that the kernels have for them."""

    def __init__(self, index: int, heads: Sequence[int], format: CacheFormat, like: Tensor) -> None:
        self.tensors: dict[str, Any] = {}
        for part in "kv":
            dtype = FP8 if format.is_fp8 else like.dtype
            self.tensors[f"{part}_cache"] = like.new_empty((0, PAGE, *heads), dtype=dtype)
            if values := format.scales.get((index, part)):
                self.tensors[f"{part}_scale"] = like.new_tensor(values, dtype=torch.float32)
            elif format.is_fp8:
                self.tensors[f"{part}_scale"] = like.new_empty((0, PAGE, heads[0]), dtype=torch.float32)

    def grow(self, pages: int) -> None:
        for name, old in self.tensors.items():
            if old.dim() > 1 and len(old) < pages:
                self.tensors[name] = new = old.new_empty((pages, *old.shape[1:]))
                if len(old) > 0:
                    new[: len(old)] = old


class _Places(NamedTuple):
    """Where the tokens are, in the layers that have one window."""

    table: Tensor  # [batch, columns]
    slots: Tensor  # [batch, columns · PAGE]


class PagedCache:
    """The sequences take turns in memory, a page each, so that growing leaves every token in its slot.

    A layer with a window stops growing once it holds the prompt and the window, and then reuses its pages.
    """

    def __init__(
        self,
        windows: Sequence[int | None],
        heads: Sequence[int],
        format: CacheFormat,
        prompts: Sequence[int],
        like: Tensor,
    ) -> None:
        """`heads` is their number and size, `prompts` has the lengths, and `like` the dtype and the device."""
        self.windows, self.capacity = windows, 0
        self.layers = [_Layer(index, heads, format, like) for index in range(len(windows))]
        self.places: dict[int | None, _Places] = {}
        self.lengths = like.new_tensor(prompts, dtype=torch.int32)
        self._prompts, self._dtype = prompts, like.dtype
        self._sequences = self._range(len(prompts))

    def _range(self, *bounds: int) -> Tensor:
        return torch.arange(*bounds, dtype=torch.int32, device=self.lengths.device)

    def reserve(self, tokens: int) -> None:
        """For each sequence. The tensors move, so a captured pass is void."""
        columns, batch = _pages_for(tokens), len(self._prompts)
        self.capacity, pages = columns * PAGE, {}
        for window in set(self.windows):
            most = columns if window is None else _pages_for(max(*self._prompts, window + PAGE))
            pages[window] = min(columns, most)
            table = self._range(columns) % pages[window] * batch + self._sequences[:, None]
            self.places[window] = _Places(table, (table[..., None] * PAGE + self._range(PAGE)).flatten(1))
        for layer, window in zip(self.layers, self.windows, strict=True):
            layer.grow(pages[window] * batch)

    def prefill(self) -> "Pass":
        """Its rows are the prompts' tokens, end to end."""
        rows = sum(self._prompts)
        starts = torch.nn.functional.pad(self.lengths.cumsum(0, dtype=torch.int32), (1, 0))
        sequences = self._sequences.repeat_interleave(self.lengths, output_size=rows)
        return Pass(self, sequences, self._range(rows) - starts[sequences], starts)

    def decode(self) -> "Pass":
        """Adds a token to each sequence. It changes nothing on the host, so it can be captured."""
        step = Pass(self, self._sequences, self.lengths, None)
        self.lengths += 1
        return step

    def drop_token(self) -> None:
        """Undoes a decode step."""
        self.lengths -= 1

    def move_into(self, dynamic: Any, width: int) -> None:
        """Fills one of Transformers' caches, as if it had seen `width` tokens with padding on the left."""
        for index, window in enumerate(self.windows):
            positions = self.lengths[:, None] + self._range(-min(width, window or width), 0)
            slots = self.places[window].slots[self._sequences[:, None], positions.clamp(min=0)]
            live = slots.masked_fill(positions < 0, -1).flatten()
            parts: Any = kv_gather(slots=live, dtype=self._dtype, **self.layers.pop(0).tensors)
            dynamic.update(*(x.unflatten(0, slots.shape).transpose(1, 2) for x in parts), index)
            if window is not None:
                dynamic.layers[index].cumulative_length = width


class Pass:
    """What the layers of one forward pass share. The model hands it to them as `past_key_values`."""

    def __init__(
        self, cache: PagedCache, sequences: Tensor, positions: Tensor, starts: Tensor | None
    ) -> None:
        self.starts = starts
        self._cache, self._rows = cache, torch.arange(len(positions), device=positions.device)
        self._slots = {window: each.slots[sequences, positions] for window, each in cache.places.items()}
        self._tables: dict[Tensor, Tensor] = {}  # By the cosines.

    def rope(self, cos: Tensor, sin: Tensor) -> dict[str, Tensor]:
        """`kv_write`'s keywords."""
        if cos not in self._tables:
            self._tables[cos] = angle_table(cos, sin, len(cos))
        return {"cos_sin": self._tables[cos], "positions": self._rows}

    def write(self, index: int, q: Tensor, k: Tensor, v: Tensor, **keys: Any) -> Any:
        """Gives the new q."""
        slots = self._slots[self._cache.windows[index]]
        return kv_write(k, v, slots=slots, q=q, **self._cache.layers[index].tensors, **keys)

    def attend(self, index: int, q: Tensor, **keys: Any) -> Any:
        cache, window = self._cache, self._cache.windows[index]
        return attention(
            q,
            block_table=cache.places[window].table,
            seq_lens=cache.lengths,
            q_starts=self.starts,
            window=window,
            **cache.layers[index].tensors,
            **keys,
        )
