"""Loads small random models of Transformers' architectures. `python architectures.py` walks them all."""

import collections
import contextlib
import copy
import sys
import tempfile

import torch
import transformers
from transformers.models.auto import modeling_auto

from kernjit.transformers import from_pretrained
from models import ACTIVATIONS_IN_FP8, TOKENS
from support import E4M3, error

SEES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
NAMES = {**modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **SEES}
MOST_PARAMETERS = 20_000_000
# Each size, and the keys that take it. Every expert is chosen, so that a rounding cannot change the routing.
_SIZES = {
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers num_mtp_layers",
    1: "bos_token_id decoder_start_token_id n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    2: "eos_token_id num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers",
    4: """num_attention_heads num_key_value_heads num_heads n_head n_heads attention_heads
        encoder_attention_heads decoder_attention_heads num_experts num_local_experts n_routed_experts
        moe_num_experts num_experts_per_tok top_k_experts moe_topk moe_k linear_num_key_heads
        linear_num_value_heads index_n_heads""",
    8: "mamba_n_heads mamba_num_heads n_mamba_heads",
    16: "mamba_d_state ssm_state_size state_size chunk_size mamba_chunk_size rotary_dim",
    32: """head_dim global_head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank
        mamba_d_head mamba_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input""",
    128: """hidden_size d_model n_embd embed_dim emb_dim embedding_size out_hidden_size projection_dim
        vocab_size vocab_size_per_layer_input word_embed_proj_dim moe_intermediate_size
        shared_expert_intermediate_size""",
    256: """intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size n_inner d_ff encoder_ffn_dim
        decoder_ffn_dim mamba_d_ssm""",
}
_SIZES[0.02] = "initializer_range init_std"
SIZES = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
_WITH_SECTIONS = "qwen2_vl_text qwen2_5_vl_text qwen2_5_omni_text glm4v_text glm_ocr_text paddleocr_vl_text"
# What else some configs need at those sizes.
NEEDS = {
    **dict.fromkeys(_WITH_SECTIONS.split(), _SECTIONS),
    "glm4v_moe_text": {**_SECTIONS, "partial_rotary_factor": 1.0},
    "mamba2": {"num_heads": 8},
    "mistral4": {"head_dim": 64},
    "dots1": {"n_shared_experts": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4_vision_model": dict.fromkeys(
        ["projector_input_dim", "projector_output_dim", "vision_output_dim"], 128
    ),
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(config):
    """The keywords of a small config like this one."""
    keys, layers = {}, getattr(config, "num_hidden_layers", None)
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            keys[key] = {"model_type": value.model_type, **shrunk(value)}
        elif key in SIZES and (value is None or isinstance(value, int | float)):
            keys[key] = SIZES[key]
        elif isinstance(value, list) and len(value) == layers:  # A layer of each kind, if there are two.
            keys[key] = [value[0], next((each for each in value if each != value[0]), value[0])]
        elif key == "rope_parameters" and "mrope_section" in (value or ()):
            keys[key] = {**value, "mrope_section": [4, 6, 6]}
    return keys | copy.deepcopy(NEEDS.get(config.model_type, {}))


def logits(model):
    tokens = TOKENS.to(model.device)
    inputs = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=tokens, use_cache=False, **inputs).logits.cpu()


def build(kind, folder):
    """Saves a model and gives its logits, or None if Transformers cannot load and run it this small."""
    torch.manual_seed(0)
    with contextlib.suppress(Exception):
        config = transformers.AutoConfig.for_model(kind, **shrunk(transformers.AutoConfig.for_model(kind)))
        auto = transformers.AutoModelForImageTextToText if kind in SEES else transformers.AutoModelForCausalLM
        with torch.device("meta"):
            if auto.from_config(config).num_parameters() > MOST_PARAMETERS:
                return None
        model = auto.from_config(config, dtype=torch.bfloat16)
        for name, parameter in model.named_parameters():
            if name.endswith("q_norm.weight"):  # Sharp attention, as Gemma 4's is, magnifies any rounding.
                parameter.data *= 0.125
            elif parameter.dim() > 1:  # Values that FP8 holds, so that mostly the activations are rounded.
                step = parameter.data.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
                parameter.data.copy_((parameter.data / step).to(E4M3).float() * step)
        model.save_pretrained(folder)
        model, keys = auto.from_pretrained(folder, output_loading_info=True)
        expected = logits(model)
        return expected if not keys["missing_keys"] and expected.isfinite().all() and expected.any() else None
    return None


def walk(kinds, device):
    """Gives "matches", "refused" or what went wrong for each that can be built."""
    for kind in kinds:
        with tempfile.TemporaryDirectory() as folder:
            if (expected := build(kind, folder)) is None:
                continue
            try:
                model = from_pretrained(folder, "rowwise").to(device)
            except ValueError as refusal:
                yield kind, "refused" if str(refusal).startswith("no module of") else str(refusal)
                continue
            off = error(logits(model), expected)
            yield kind, "matches" if off < 1.5 * ACTIVATIONS_IN_FP8 else f"is off by {off:.2f}"


if __name__ == "__main__":
    counts = collections.Counter()
    for kind, outcome in walk(sys.argv[1:] or NAMES, "cuda" if torch.cuda.is_available() else "cpu"):
        counts[outcome] += 1
        print(kind, outcome, flush=True)
    print(f"of {len(NAMES)} architectures: {dict(counts)}")
    sys.exit(not set(counts) <= {"matches", "refused"})
