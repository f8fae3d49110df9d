"""What release 0.1.0 saved still loads. The files in stored/0.1.0 are its own, and are never made again."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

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
    # Each side rounds its activations in its own way, but in int4 only the release did.
    sides = 1 if name.startswith("int4") else 2
    assert error(logits(model)[:, -3:], results(name)["logits"]) < sides**0.5 * ACTIVATIONS_IN_FP8


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", WITH_STATE)
def test_a_state_dict_restores_every_bit(name, assign):
    model, expected = (from_pretrained(RELEASED / name) for _ in range(2))
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter)
    model.load_state_dict(results(name)["state"], assign=assign)
    assert all_same_bits(model.state_dict().values(), expected.state_dict().values())


def test_an_int4_state_dict_multiplies_by_its_checkpoints_values(device):
    model, stored = (
        from_pretrained(RELEASED / "int4_qwen2"),
        load_file(RELEASED / "int4_qwen2/model.safetensors"),
    )
    model.load_state_dict(results("int4_qwen2")["state"])
    assert len(model.to(device).kernjit_report.converted) == 7

    def nibbles(words):
        return (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)

    for name in model.kernjit_report.converted:
        codes, zeros, scales = (stored[f"{name}.weight_{end}"] for end in ("packed", "zero_point", "scale"))
        steps = nibbles(codes).view(*scales.shape, 32) - nibbles(zeros.T).T[: len(codes), :, None]
        values, layer = (steps * scales[..., None]).flatten(1), model.get_submodule(name)
        layer.bias = None
        assert torch.equal(layer(torch.eye(values.shape[1]).to(device, torch.bfloat16)).T.cpu(), values)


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
    for dtype in torch.bfloat16, torch.float16:
        found = kernjit.gemm(torch.eye(weight.depth).to(device, dtype), weight, dtype=torch.float32)
        values = saved["values"].to(dtype).float() if dtype == weight.scale_dtype else saved["values"]
        torch.testing.assert_close(found.T, values, rtol=1e-6, atol=0)
