"""Checkpoints whose weights the plugin converts while they load: 16-bit, int4 and gpt-oss's."""

import pytest
import torch
import transformers

import vllm_host as host  # First, since it sets up vLLM.

# isort: split
import vllm

from kernjit.ops import dequantize
from models import ACTIVATIONS_IN_16_BITS, ACTIVATIONS_IN_FP8, checkpoint, rewrite
from packed_checkpoints import AWQ, GPTQ, awq_or_gptq_checkpoint, int4_checkpoint, mxfp4_checkpoint
from support import error, same_bits
from vllm_checkpoints import KINDS, twin_logits, typical_error, write

pytestmark = pytest.mark.usefixtures("cpu")
torch.set_num_threads(1)  # OpenMP's threads would hang a forked rank.


@pytest.mark.parametrize("recipe", ["block", "rowwise"])
def test_a_16_bit_checkpoint_is_quantized_while_it_loads(recipe, tmp_path):
    values = write(tmp_path, KINDS["fp8_dynamic"], "glm4_moe", moe_intermediate_size=96)
    options = {
        "kernjit": {
            "recipe": recipe,
            "skip": ["*.0.self_attn.o_proj", "1.self_attn", "shared_experts.down_proj"],
        }
    }
    config, tokens = host.configure(tmp_path / "twin", additional_config=options), torch.randint(256, [33])
    with host.serve(config) as model:
        assert (
            typical_error(host.logits(model, tokens), twin_logits(tmp_path, tokens)) < 0.15
        )  # Rounded twice.
        wide = {name for name, p in model.model.layers.named_parameters() if p.dim() > 1 and p.itemsize == 2}
        assert {name for name in wide if ".gate." not in name} == {
            *(f"{name}_proj.weight" for name in ("0.self_attn.o", "1.self_attn.qkv", "1.self_attn.o")),
            "1.mlp.shared_experts.down_proj.weight",
        }
        layer = model.model.layers[0].mlp.down_proj
        weight = layer.quant_method.matrix.of(layer)
        assert weight.block == {"block": (128, 128), "rowwise": "row"}[recipe]
        assert error(dequantize(weight), values["model.layers.0.mlp.down_proj.weight"]) < 2**-4


SMALL = {"max_model_len": 64, "dtype": "bfloat16", "attention_backend": "KERNJIT"}  # Their heads are narrow.


@pytest.mark.parametrize("name", ["self_attn.o_proj", "self_attn.k_proj", "mlp.experts.1.up_proj"])
def test_a_matrix_that_a_16_bit_checkpoint_lacks_is_refused(name, tmp_path):
    write(tmp_path, KINDS["fp8_dynamic"], "glm4_moe")
    zeros = {"model.layers.0.mlp.down_proj.weight": torch.zeros(256, 256)}  # This one is there.
    folder = rewrite(tmp_path / "twin", zeros | {f"model.layers.1.{name}.weight": None})
    with (
        pytest.raises(ValueError, match=rf"lacks model\.layers\.1\.{name[:3]}"),
        host.serve(host.configure(folder)),
    ):
        pass


@pytest.mark.parametrize(
    ("kind", "keys", "cause"),
    [
        ("qwen3", {"additional_config": {"kernjit": {"skip": ["re:*.mlp"]}}}, r"skip has 're:\*.mlp'"),
        ("qwen3", {"load_format": "sharded_state"}, "sharded_state needs FP8"),
        ("gpt_oss", {}, "GptOssForCausalLM from a 16-bit checkpoint"),
    ],
)
def test_what_a_16_bit_checkpoint_cannot_be_served_with(kind, keys, cause, tmp_path):
    with (
        pytest.raises(ValueError, match=cause),
        host.serve(host.configure(checkpoint(tmp_path, kind), **keys | SMALL)),
    ):
        pass


def four_bit_pair(name, folder):
    """A checkpoint, and its model in float32."""
    if name == "gpt-oss":
        packed = mxfp4_checkpoint(folder)
        plain = transformers.Mxfp4Config(dequantize=True)
        return packed, transformers.AutoModelForCausalLM.from_pretrained(
            packed, quantization_config=plain
        ).float()
    if name in ("awq", "gptq"):
        return folder, awq_or_gptq_checkpoint(folder, {"awq": AWQ, "gptq": GPTQ}[name], "qwen3_moe")
    sizes = {"num_local_experts": 2, "num_experts_per_tok": 2} if name == "mixtral" else {}
    keys = {"ignore": ["lm_head", r"re:.*\.gate$"], "symmetric": name == "qwen3"}
    packed, plain = int4_checkpoint(folder, name, sizes, **keys)
    return packed, transformers.AutoModelForCausalLM.from_pretrained(plain)


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3", "mixtral", "awq", "gptq"])
def test_4_bit_checkpoints_match_their_twins(name, tmp_path):
    folder, twin = four_bit_pair(name, tmp_path)
    tokens = torch.randint(twin.config.vocab_size, [33])
    with host.serve(host.configure(folder, **SMALL)) as model:
        limit = ACTIVATIONS_IN_FP8 if name == "gpt-oss" else ACTIVATIONS_IN_16_BITS
        assert typical_error(host.logits(model, tokens), twin(tokens[None]).logits[0]) < limit
        methods = [getattr(module, "quant_method", None) for module in model.modules()]
        assert {each.format.name for each in methods if hasattr(each, "format")} in ({"int4"}, {"MXFP4"})


@pytest.mark.parametrize(
    ("name", "key", "cause"),
    [
        ("qwen3", "self_attn.k_proj.weight_scale", r"qkv_proj\.weight_scale"),
        ("awq", "self_attn.o_proj.scales", r"o_proj\.scales"),
        ("gptq", "mlp.experts.1.up_proj.scales", "w13_scales"),
    ],
)
def test_an_int4_scale_that_the_checkpoint_lacks_is_refused(name, key, cause, tmp_path):
    folder = rewrite(four_bit_pair(name, tmp_path)[0], {f"model.layers.0.{key}": None})
    with pytest.raises(ValueError, match=f"lacks .*{cause}"), host.serve(host.configure(folder, **SMALL)):
        pass


@pytest.mark.parametrize("name", ["gpt-oss", "mixtral", "awq"])
def test_4_bit_checkpoints_on_two_ranks(name, tmp_path):
    folder, twin = four_bit_pair(name, tmp_path)
    tokens = torch.randint(twin.config.vocab_size, [33])
    expected = twin(tokens[None]).logits[0].detach()
    config = host.configure(folder, tensor_parallel_size=2, distributed_executor_backend="mp", **SMALL)

    def work(rank):
        torch.compiler.set_stance("force_eager")
        with host.serve(config, rank, tmp_path / "meeting") as model:
            logits = host.logits(model, tokens)
            assert rank > 0 or typical_error(logits, expected) < 0.1

    host.on_two_ranks(work)


@pytest.mark.parametrize("name", ["fp8_static", "16 bits", "mixtral"])
def test_another_process_can_take_the_processed_weights(name, tmp_path):
    if name == "mixtral":
        folder, _ = four_bit_pair(name, tmp_path)
    else:
        write(tmp_path, KINDS["fp8_static"])
        folder = tmp_path / "twin" if name == "16 bits" else tmp_path
    tokens = torch.randint(64, [9])
    with host.serve(host.configure(folder, **SMALL)) as model:
        expected, tensors = (
            host.logits(model, tokens),
            dict(model.named_parameters()) | dict(model.named_buffers()),
        )
        config = vllm.config.get_current_vllm_config()
        config.compilation_config.static_forward_context.clear()
        before = {key: tensor.clone() for key, tensor in tensors.items()}
        second = host.from_processed(config, tensors)
        assert same_bits(host.logits(second, tokens), expected)
        assert all(same_bits(tensors[key], tensor) for key, tensor in before.items())
