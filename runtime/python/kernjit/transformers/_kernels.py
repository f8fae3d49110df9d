"""The specs that a model asks for, and their warm-up."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from .._runtime import warmup
from ..ops._rehearsal import rehearsal
from ._blocks import FusedBlock, fuse
from ._generation import page
from ._layers import layers_of


def make_ready(model: torch.nn.Module) -> dict[str, FusedBlock]:
    """From the checkpoint's tensors to those that the kernels take. Gives the blocks that it has fused."""
    model.requires_grad_(False)
    for layer in layers_of(model).values():
        layer.finish_loading()
    blocks = fuse(model)
    page(model)
    return blocks


def specs_of(skeleton: Any, also_unfused: bool) -> list[dict[str, Any]]:
    """Of loading and running a model that has its layers and is still on the meta device."""
    model = copy.deepcopy(skeleton)
    with rehearsal() as specs:
        for layer in layers_of(model).values():
            layer.expect_codes()
        covered = {layer for block in make_ready(model).values() for layer in block.rehearse()}
        for layer in layers_of(model).values():
            if also_unfused or layer not in covered:
                layer.rehearse()
        if (paging := model.kernjit_report._paging).why_never() is None:
            paging.rehearse()
    return list(specs.values())


def bounded(spec: dict[str, Any], max_tokens: int) -> dict[str, Any]:
    """To the tokens of one pass. The rows of `pack4` are a weight's, and those of `kv_gather` a whole cache's."""
    if spec["op"] in ("pack4", "kv_gather"):
        return spec
    name = "T" if spec["op"] == "attention" else "M"
    return {**spec, "dims": {**spec.get("dims", {}), name: [1, max_tokens]}}


class Kernels(torch.nn.Module):
    """Readies every variant side by side, or generation would stall at each new length.

    It is a module so that it learns where `model.to` goes.
    """

    def __init__(self, specs: list[dict[str, Any]]) -> None:
        super().__init__()
        self.specs = specs

    def warm_up(self, device: torch.device) -> None:
        if device.type != "cuda":  # The cpu target is for tests, which use few of the variants.
            return
        with torch.cuda.device(device), logging.tqdm(desc="Readying kernels") as bar:

            def show(done: int, total: int) -> None:
                bar.total, bar.n = total, done
                bar.refresh()

            # With no compiler, a cache may end at fewer tokens. A pass that needs what is missing will raise.
            warmup(self.specs, check=False, progress=show)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Kernels":
        self.warm_up(fn(torch.empty(0, device="cpu")).device)
        return self
