"""Small random checkpoints of Transformers' architectures."""

import json

import peft
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from support import E4M3, error

SIZES = {
    "vocab_size": 96, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 32,
    "num_attention_heads": 4, "num_key_value_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    "initializer_range": 0.08, "tie_word_embeddings": False,
}  # fmt: skip
# Every expert is chosen, so that a rounding cannot change the routing.
ARCHITECTURES = {
    "llama": {}, "qwen2": {}, "qwen3": {}, "mistral": {}, "gemma": {}, "gemma2": {}, "phi3": {},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 3},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 128},
}  # fmt: skip
TOKENS = torch.arange(3, 43).view(2, 20)
ACTIVATIONS_IN_FP8 = 0.1  # Of the logits, after four roundings of 2.7% each and a softmax.
ACTIVATIONS_IN_16_BITS = 0.02  # Of the logits of a bfloat16 model.


def checkpoint(folder, kind="llama", **changes):
    config = AutoConfig.for_model(kind, **{**SIZES, **ARCHITECTURES.get(kind, {}), **changes})
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Norms and biases start out as ones that would hide a mix-up.
            parameter.data += torch.randn(len(parameter)) / 4
    model.save_pretrained(folder)
    return folder


def rewrite(folder, tensors=None, **config):
    """A tensor that is None is removed."""
    stored = {**load_file(folder / "model.safetensors"), **(tensors or {})}
    kept = {name: tensor.clone() for name, tensor in stored.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")
    file = folder / "config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **config}))
    return folder


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits.cpu().double()


def lora_error(model, reference, device):
    """Of the gradients of one adapter, which is added to both models."""

    def gradients(base):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        tuned = peft.get_peft_model(base, config).to(device)
        tuned(TOKENS.to(device), labels=TOKENS.to(device)).loss.backward()
        return torch.cat([p.grad.flatten() for p in tuned.parameters() if p.requires_grad])

    return error(gradients(model), gradients(reference))


def twin(folder, model):
    """The 16-bit model, with the values of the FP8 one's weights."""
    plain, state = AutoModelForCausalLM.from_pretrained(folder), model.state_dict()
    for name, parameter in plain.named_parameters():
        if state[name].dtype == E4M3:
            scale = state.get(f"{name}_scale", state.get(f"{name}_scale_inv")).cpu()
            for axis in (-2, -1) if scale.dim() else ():
                scale = scale.repeat_interleave(parameter.shape[axis] // scale.shape[axis], axis)
            parameter.data.copy_(state[name].cpu().float() * scale)
    return plain
