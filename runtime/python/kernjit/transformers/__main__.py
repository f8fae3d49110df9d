"""Prints a model's manifest, for `kernjit precompile`."""

import argparse
import json

from . import manifest

parser = argparse.ArgumentParser(prog="python -m kernjit.transformers", description=__doc__)
parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("--recipe", help="for a 16-bit checkpoint, such as block, rowwise or tensor")
parser.add_argument("--skip", nargs="+", help="the modules that the recipe leaves in 16 bits")
parser.add_argument("--max-tokens", type=int, default=16384, help="in one forward pass")
parser.add_argument("--dtype", default="auto", choices=["auto", "bfloat16", "float16", "float32"])
parser.add_argument("--kv-cache", choices=["fp8"], help="if generate is to keep its cache in FP8")
arguments = parser.parse_args()
try:
    listed = manifest(
        arguments.model,
        arguments.recipe,
        arguments.max_tokens,
        skip=arguments.skip,
        dtype=arguments.dtype,
        kv_cache=arguments.kv_cache,
    )
except (OSError, ValueError) as error:
    parser.error(str(error))
print(json.dumps(listed, indent=1))
