"""Rewrites the graph that Dynamo has traced, so that a layer takes fewer launches.

It works on what was traced, and so knows no model by name. What matches no pattern is left as it is.
"""

from typing import Any

from torch.fx import GraphModule
from vllm.logger import init_logger

from ._activation import fuse_activation
from ._norm import fuse_norm
from ._store import fuse_store

_logger = init_logger("vllm.kernjit")

# A cache write takes its norms before a quantize can, and a GEMM its quantize.
_PASSES = {
    "cache writes with RoPE or QK-norm": fuse_store,
    "activations in a GEMM": fuse_activation,
    "norms in a quantize": fuse_norm,
}


def fuse(module: GraphModule, vllm_config: Any) -> None:
    counts = []
    for name, rewrite in _PASSES.items():
        count = sum(rewrite(node, vllm_config) for node in list(module.graph.nodes) if not node._erased)
        counts.append(f"{count} {name}")
    module.graph.lint()  # type: ignore[no-untyped-call]
    module.recompile()
    _logger.info("kernjit fused %s", ", ".join(counts))
