"""What the user asks of the plugin, in `--additional-config '{"kernjit": {...}}'`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from . import NAME

_RECIPES = ("block", "rowwise")


@dataclass(frozen=True)
class Options:
    recipe: str | None = None  # For a 16-bit checkpoint.
    skip: Sequence[str] = ()  # The layers that the recipe leaves in 16 bits.
    fuse: bool = True

    def __post_init__(self) -> None:
        is_list = isinstance(self.skip, list | tuple) and all(isinstance(name, str) for name in self.skip)
        for key, fits, expected in (
            ("recipe", self.recipe in (None, *_RECIPES), " or ".join(map(repr, _RECIPES))),
            ("skip", is_list, "a list of names"),
            ("fuse", isinstance(self.fuse, bool), "true or false"),
        ):
            if not fits:
                raise ValueError(
                    f"additional_config.{NAME}.{key} is {vars(self)[key]!r}: expected {expected}"
                )
        for entry in self.skip:
            if not entry.startswith("re:"):
                continue
            try:
                re.compile(entry.removeprefix("re:"))
            except re.error as error:
                raise ValueError(f"additional_config.{NAME}.skip has {entry!r}: {error}") from None

    @property
    def skip_patterns(self) -> list[str]:
        """For vLLM, which matches whole names. An entry may also be some parts of a name."""
        names = [entry for entry in self.skip if not entry.startswith("re:")]
        return [*self.skip, *(form.format(name) for name in names for form in ("*.{}", "{}.*", "*.{}.*"))]


def options_of(vllm_config: Any) -> Options:
    given, keys = vllm_config.additional_config.get(NAME, {}), [each.name for each in fields(Options)]
    if not isinstance(given, dict) or not given.keys() <= set(keys):
        raise ValueError(f"additional_config.{NAME} is {given!r}: expected an object with {', '.join(keys)}")
    return Options(**given)
