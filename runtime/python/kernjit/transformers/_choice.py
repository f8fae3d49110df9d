"""The format of each module: by a recipe, by the stored tensors, or else by the config alone."""

import re
import warnings
from typing import Any

import torch

from .._checkpoint import Format
from ._config import LoadingConfig
from ._inventory import Inventory
from ._names import Names, names_module

# A rounding there changes which experts run, and vLLM has them in 16 bits only.
_ROUTERS = ("gate", "router", "shared_expert_gate")


def matrices_in(module: torch.nn.Module) -> dict[str, torch.Size]:
    own = module.named_parameters(recurse=False)
    return {name: each.shape for name, each in own if each.dim() > 1 and name.endswith(("weight", "_proj"))}


class Choice:
    """Where there are tensors they decide, since each tool reads a list of modules in a way of its own."""

    def __init__(self, model: Any, config: LoadingConfig, inventory: Inventory | None) -> None:
        self._config, self._declared, self._inventory = config, config.declared, inventory
        self._names = Names(model)
        self._may_lack = [re.compile(pattern) for pattern in model._keys_to_ignore_on_load_missing or ()]
        self.reads_codes = inventory is not None and config.recipe is None
        self.transposed_experts = config.declared.transposed_experts
        for pattern in self._declared.unquantized if config.recipe else ():
            if not any(self._names.lists([pattern], *each) for each in model.named_modules()):
                warnings.warn(f"skip has {pattern!r}, which names no module", stacklevel=2)

    def _formats(self, name: str, module: torch.nn.Module) -> tuple[list[Format], bool]:
        """The likeliest first, and whether that one's group targets the module."""
        groups, is_experts = self._declared.groups, "weight" not in matrices_in(module)
        claims = [self._names.claim(group, name, module, is_experts) for group in groups]
        order = sorted(range(len(groups)), key=lambda index: -claims[index])
        return [groups[index].format for index in order], any(claims)

    def _by_config(self, name: str, module: torch.nn.Module) -> Format | str:
        is_recipe = self._config.recipe is not None
        if self._names.lists(self._declared.unquantized, name, module):
            return "skip names it" if is_recipe else "the checkpoint lists it as unquantized"
        if is_recipe and any(names_module(each, name) for each in _ROUTERS):
            return "it is a router"
        formats, is_targeted = self._formats(name, module)
        return formats[0] if is_targeted else "the checkpoint's format is not for it"

    def _by_tensors(self, name: str, module: torch.nn.Module, inventory: Inventory) -> Format:
        formats = self._formats(name, module)[0]
        shapes = {f"{name}.{matrix}": shape for matrix, shape in matrices_in(module).items()}
        format = inventory.claim(shapes, formats)
        if format != formats[0]:
            warnings.warn(
                "the checkpoint's tensors are not those that its config suggests, "
                "so a manifest that is made without its tensors lists the wrong kernels",
                stacklevel=2,
            )
        return format

    def format_of(self, name: str, module: torch.nn.Module, must_be_stored: bool) -> Format | str:
        """Or the reason that it is in 16 bits."""
        if self._inventory is None:
            return self._by_config(name, module)
        stored = {
            f"{name}.{each}": self._inventory.matrices(f"{name}.{each}") for each in matrices_in(module)
        }
        for key in (key for key, parts in stored.items() if not parts):
            if must_be_stored and not any(pattern.search(key) for pattern in self._may_lack):
                raise ValueError(f"the checkpoint lacks {key}")
        signs = (matrix.sign_of_codes() for parts in stored.values() for matrix in parts)
        sign = next(filter(None, signs), None)
        if sign and self.reads_codes:
            return self._by_tensors(name, module, self._inventory)
        if sign:
            raise ValueError(
                f"the checkpoint has {sign}, so it is already quantized. Load it with "
                "kernjit.transformers.from_pretrained and no recipe; its config must declare its format"
            )
        if not all(stored.values()):
            return "the checkpoint lacks it"
        return "the checkpoint has it in 16 bits" if self.reads_codes else self._by_config(name, module)
