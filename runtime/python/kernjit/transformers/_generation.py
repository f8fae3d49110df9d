"""`generate` over a paged cache. The loop stays Transformers' own, and only its forward passes are ours."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PrefixConstrainedLogitsProcessor
from transformers.modeling_outputs import CausalLMOutput

from ..ops._gate import is_traced
from . import _graphs
from ._paged import Pass
from ._paging import Paging
from ._patches import Snapshot, is_stock, runs_as_written

_LEAST_SPARE = 256  # Tokens that the cache has room for when it has grown. Growing costs a new capture.
_INPUTS = {"attention_mask", "position_ids", "past_key_values", "use_cache", "logits_to_keep"}
_NOT_FOR_THE_MODEL = {"streamer", "tokenizer"}  # `stop_strings` needs the tokenizer.
_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_LOOP = ("_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_NO_MASK = torch.empty(0, 0, 0, 0, device="cpu")  # A model passes a mask of four axes on, and makes none.


class _PagedModel:
    """Stands for the model in one run of Transformers' loop, and holds all that lasts only so long."""

    def __init__(self, model: Any, prompts: list[int], dynamic: Any, config: Any, may_change: bool) -> None:
        """`may_change` is whether the user's code, which could change the model, runs between the steps."""
        self._model, self._dynamic, self._config, self._may_change = model, dynamic, config, may_change
        self._paging: Paging = model.kernjit_report._paging
        self._cache: Any = self._paging.new_cache(prompts)  # None once it is handed over.
        self._width = 0  # The tokens that a sequence has in it, padding included.
        # A decode step reads its tokens and their positions from here.
        self._inputs = torch.empty((2, len(prompts), 1), dtype=torch.long, device=model.device).unbind()
        self._replay: _graphs.Step | None = None

    def _follow_model(self) -> None:
        self._snapshot, self._is_warm = Snapshot(self._model), False
        self._can_capture = self._paging.can_capture() and not self._config.disable_compile

    def _has_changed(self) -> bool:
        return self._may_change and not self._snapshot.holds()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _prefill(self, *arguments: Any, **keys: Any) -> Any:
        return type(self._model)._prefill(self, *arguments, **keys)

    def _forward(self, inputs: Iterable[Tensor], step: Pass, **keys: Any) -> Any:
        tokens, positions = inputs
        keys.update(attention_mask=_NO_MASK, position_ids=positions, past_key_values=step, use_cache=True)
        return self._model(tokens, return_dict=True, **keys).logits

    def _reserve(self, width: int) -> None:
        if width > self._cache.capacity:
            self._replay, wanted = None, width + max(_LEAST_SPARE, width // 4)
            # A stopping criterion of the user's can outrun the length in the config.
            longest = self._config.max_length
            self._cache.reserve(min(wanted, longest) if width <= longest else wanted)

    def _read_prompts(self, tokens: Tensor, positions: Tensor, mask: Tensor) -> Any:
        """As one row with no padding."""
        self._width = tokens.shape[1]
        self._reserve(self._width)
        step, live = self._cache.prefill(), mask.to(tokens.device) != 0
        packed = (x.to(tokens.device).expand_as(live)[live][None] for x in (tokens, positions))
        logits = self._forward(packed, step, logits_to_keep=step.starts[1:] - 1)
        self._follow_model()
        return logits.transpose(0, 1)

    def _step(self) -> Any:
        return self._forward(self._inputs, self._cache.decode())

    def _capture(self) -> None:
        try:
            self._replay = _graphs.captured(self._step, self._inputs[0].device)
        except RuntimeError as error:  # As when another thread synchronizes the device.
            self._can_capture = False
            warnings.warn(
                f"generate goes on without a CUDA graph, whose capture failed: {error}", stacklevel=2
            )

    def _decode(self, tokens: Tensor, positions: Tensor) -> Any:
        """None if the model can no longer use the cache."""
        self._reserve(self._width + 1)
        self._inputs[0].copy_(tokens)
        self._inputs[1].copy_(positions)
        if self._replay is not None:
            logits = self._replay()
            if not self._has_changed():  # Only now, so that the GPU works meanwhile.
                return logits
            self._replay = None
            self._cache.drop_token()
        if self._has_changed():
            if not _can_page(self._model):
                return None
            self._follow_model()
        if self._is_warm and self._can_capture:
            self._capture()
        self._is_warm = True  # An eager step has loaded the kernels.
        return (self._replay or self._step)()

    def __call__(self, **inputs: Any) -> Any:
        tokens, positions = inputs["input_ids"], inputs["position_ids"]
        if self._width == 0:
            return CausalLMOutput(logits=self._read_prompts(tokens, positions, inputs["attention_mask"]))
        if self._cache is None or (logits := self._decode(tokens, positions)) is None:
            self.hand_over()
            return self._model(**inputs)
        self._width += 1
        return CausalLMOutput(logits=logits)

    def hand_over(self) -> None:
        """To the cache that Transformers has prepared."""
        if self._cache is not None:
            self._cache.move_into(self._dynamic, self._width)
        self._cache = self._replay = None


def _can_page(model: Any) -> bool:
    if is_traced() or torch.is_autocast_enabled(model.device.type) or model.training:
        return False
    is_own = runs_as_written(model) and all(is_stock(getattr(model, name)) for name in _LOOP)
    return is_own and model.kernjit_report.paged


def _asks_for_more(model: Any, config: Any, keys: dict[str, Any]) -> bool:
    """Than logits for a batch of tokens, in passes that start from an empty cache of the usual kind."""
    cache = keys.get("past_key_values")
    if type(cache) is not DynamicCache or cache.offloading or hasattr(cache, "_is_user_defined"):
        return True
    if config.is_assistant or config.prefill_chunk_size is not None or not keys["use_cache"]:
        return True
    if any(getattr(each, name, None) for each in (config, model.config) for name in _OUTPUTS):
        return True
    others = (value for name, value in keys.items() if name not in _INPUTS | _NOT_FOR_THE_MODEL)
    return any(value is not None and value is not False for value in others)


def _is_users(callback: Any) -> bool:
    is_transformers = type(callback).__module__.startswith("transformers.")
    return callback is not None and (
        not is_transformers or isinstance(callback, PrefixConstrainedLogitsProcessor)
    )


def _prompt_lengths(tokens: Tensor, mask: Tensor | None, positions: Tensor | None) -> list[int] | None:
    """None unless every prompt has tokens, and any padding is on their left."""
    if mask is None or mask.shape != tokens.shape or tokens.numel() == 0:
        return None
    if positions is None or positions.shape not in (tokens.shape, (1, tokens.shape[1])):
        return None
    live = mask.cpu() != 0
    return live.sum(1).tolist() if live[:, -1].all() and (live[:, 1:] >= live[:, :-1]).all() else None


class Generating:
    """Mixed into a model's class, where Transformers looks for its loop of greedy search and sampling."""

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **keys: Any,
    ) -> Any:
        loop = super(Generating, type(self))._sample  # type: ignore[misc]
        arguments = input_ids, logits_processor, stopping_criteria, generation_config
        with _graphs.generation():
            is_plain = hasattr(self, "kernjit_report") and is_stock(loop)
            if not is_plain or _asks_for_more(self, generation_config, keys) or not _can_page(self):
                return loop(self, *arguments, **keys)
            prompts = _prompt_lengths(input_ids, keys.get("attention_mask"), keys.get("position_ids"))
            if prompts is None:
                return loop(self, *arguments, **keys)
            may_change = any(map(_is_users, (*logits_processor, *stopping_criteria, keys.get("streamer"))))
            paged = _PagedModel(self, prompts, keys["past_key_values"], generation_config, may_change)
            result = loop(paged, *arguments, **keys)
            if generation_config.return_dict_in_generate:
                paged.hand_over()
            return result


@functools.cache
def _generating_class(original: type) -> type:
    """Transformers finds things by a model's class name and module."""
    return type(original.__name__, (Generating, original), {"__module__": original.__module__})


def page(model: Any) -> None:
    """Once its blocks are fused."""
    paging = model.kernjit_report._paging = Paging(model, vars(model).pop("kernjit_cache_format"))
    if paging.format.is_fp8 and (reason := paging.why_never()):
        raise ValueError(f'kv_cache="fp8" needs a paged cache, and {reason}')
    if paging.is_known:
        model.__class__ = _generating_class(model.__class__)
