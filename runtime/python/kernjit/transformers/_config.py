"""What a model is to be loaded with."""

from collections.abc import Sequence
from typing import Any

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._checkpoint import Declaration, Group, named_format
from ._cache_format import checked_kv_cache

METHOD = "kernjit"


class LoadingConfig(QuantizationConfigMixin):
    """It only lasts while a model loads. The model then has the config of the checkpoint that it would save."""

    recipe: str | None = (
        None  # With one, the checkpoint is in 16 bits and `declared` is what it is to become.
    )
    key_mapping: dict[str, str] | None = None  # Transformers does not show that keyword to a quantizer.
    kv_cache: str | None = None

    def __init__(self, declared: Declaration) -> None:
        self.quant_method: Any = METHOD
        self.declared = declared

    def get(self, key: str, default: object = None) -> object:
        """The loader reads a checkpoint's own config as a dict."""
        return getattr(self, key, default)

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}


@register_quantization_config(METHOD)
class KernjitConfig(LoadingConfig):
    """A `quantization_config` by which Transformers' own `from_pretrained` quantizes a 16-bit checkpoint.

    `skip` names the modules to leave in 16 bits, as a checkpoint's list of unquantized modules would.
    """

    def __init__(
        self, recipe: str = "block", skip: Sequence[str] | None = None, kv_cache: str | None = None
    ) -> None:
        format = named_format(recipe)
        if format.static_scale:
            raise ValueError(f"the recipe {recipe!r} needs scales that only a calibrated checkpoint has")
        if isinstance(skip, str) or callable(skip) or not all(isinstance(each, str) for each in skip or ()):
            raise TypeError(f"skip is {skip!r}: expected a list of modules' names or patterns")
        self.recipe, self.skip, self.kv_cache = recipe, list(skip or ()), checked_kv_cache(kv_cache)
        super().__init__(Declaration({}, [Group(format, (), False)], self.skip, "", True))

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD, "recipe": self.recipe, "skip": self.skip, "kv_cache": self.kv_cache}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **others: Any) -> Any:
        config = cls(**{key: value for key, value in config_dict.items() if key != "quant_method"})
        return (config, others) if return_unused_kwargs else config
