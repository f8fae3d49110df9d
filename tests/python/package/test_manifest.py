"""`kernjit manifest` against the specs that a model's own layers ask for."""

import json

import pytest
from transformers import AutoConfig

from kernjit import _native
from kernjit.transformers import manifest
from models import ARCHITECTURES, SIZES
from packed_checkpoints import AWQ, int4_config
from small_groups import FORMATS
from support import run_program

WITH_16_BIT_TOKENS = {
    "int4": int4_config(ignore=["lm_head", r"re:.*\.gate$"]),
    "awq": AWQ,
    **{name: FORMATS[name][0] for name in ("modelopt nvfp4", "mxfp8", "fp8 rows alone")},
}


def canonical(specs, *ops):
    return {_native.canonical(json.dumps(spec | {"dims": {}})) for spec in specs if spec["op"] in ops}


@pytest.mark.parametrize("name", WITH_16_BIT_TOKENS)
def test_it_lists_what_layers_with_16_bit_tokens_ask_for(cpu, tmp_path, name):
    def both(kind, *flags):
        sizes = SIZES | ARCHITECTURES[kind] | {"hidden_size": 160, "num_attention_heads": 5}
        sizes |= {"num_key_value_heads": 5, "quantization_config": WITH_16_BIT_TOKENS[name]}
        AutoConfig.for_model(kind, dtype="bfloat16", **sizes).save_pretrained(tmp_path)
        listed = run_program("manifest", tmp_path / "config.json", "--constant-weights", *flags)
        return json.loads(listed)["kernels"], manifest(tmp_path)["kernels"]

    # Transformers' Phi-3 has its projections joined, as the program does.
    listed, asked = both("phi3")
    assert len(canonical(asked, "gemm")) == 4
    assert canonical(listed, "quantize", "pack4", "gemm") == canonical(asked, "quantize", "pack4", "gemm")
    listed, asked = both("mixtral", "--fused-moe", "--fused-layers")
    assert len(canonical(asked, "moe")) == 1
    assert canonical(listed, "moe") == canonical(asked, "moe")
    assert canonical(asked, "quantize") < canonical(listed, "quantize")
