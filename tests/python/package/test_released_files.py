"""What release 0.1.0 saved still loads. The files in stored/0.1.0 are its own, and are never made again."""

from pathlib import Path

import pytest
import torch

import kernjit
from kernjit.transformers import from_pretrained
from models import ACTIVATIONS_IN_FP8, logits
from support import all_same_bits, error, identity

RELEASED = Path(__file__).parents[1] / "stored/0.1.0"
# It saved the FP8 checkpoints. In the int4 ones' state dicts, Q, K and V are one matrix, and so are gate and up.
WITH_STATE = ["qwen2_block", "mixtral_tensor", "gpt_oss_rowwise", "int4_qwen2", "int4_mixtral"]


def results(name):
    return torch.load(RELEASED / name / "results.pt")


@pytest.mark.parametrize("name", [*WITH_STATE, "llama_rowwise", "qwen3_moe_block", "granitemoe_tensor"])
def test_a_checkpoint_gives_the_logits_that_it_did(device, name):
    model = from_pretrained(RELEASED / name).to(device)
    assert list(model.kernjit_report.left) == ["lm_head"]
    # More is fused now, so each side rounds its activations in its own way.
    assert error(logits(model)[:, -3:], results(name)["logits"]) < 2**0.5 * ACTIVATIONS_IN_FP8


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", WITH_STATE)
def test_a_state_dict_restores_every_bit(name, assign):
    model, expected = (from_pretrained(RELEASED / name) for _ in range(2))
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter)
    model.load_state_dict(results(name)["state"], assign=assign)
    assert all_same_bits(model.state_dict().values(), expected.state_dict().values())


def test_a_joined_matrix_that_lacks_rows_is_refused():
    state, key = results("int4_qwen2")["state"], "model.layers.0.self_attn.v_proj.weight"
    with pytest.raises(ValueError, match=r"v_proj.weight in version 1 of int4 \[40, 160\]"):
        from_pretrained(RELEASED / "int4_qwen2").load_state_dict({**state, key: state[key][:, 1:]})


@pytest.mark.parametrize("name", ["mxfp4", "mxfp4 with far scales", "int4", "int4 with zeros"])
def test_packed_weights_keep_their_values(device, name):
    saved = torch.load(RELEASED / "pack4.pt", map_location=device)[name]
    weight = kernjit.Packed4(**saved["weight"])
    assert weight.version == 1
    found = kernjit.gemm(identity(device, weight.depth), weight, dtype=torch.float32)
    torch.testing.assert_close(found.T, saved["values"], rtol=1e-6, atol=0)
