"""Converts a Hugging Face model's linear layers to FP8, and compares its loss on a fixed text with bf16's.

python examples/convert_model.py [--model NAME_OR_FOLDER] [--device cpu]
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kernjit import nn

TEXT = (
    "A floating-point number has a sign, an exponent and a fraction. The exponent sets the range of values that can "
    "be written down, and the fraction sets how finely that range is divided. With only eight bits there is little of "
    "either, so each block of a matrix is first multiplied by a scale that brings its largest value near the top of "
    "the range. The products are then added up in a wider format, and the scales are taken out again at the end. "
    "Small blocks follow the data more closely than large ones, because a single large value can only spoil its own "
    "neighbours. In return for this trouble the matrix takes half the memory, and the hardware can multiply it about "
    "twice as fast. Whether the model still gives the same answers is a question that has to be settled by measuring."
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(arguments.model)(TEXT, return_tensors="pt").input_ids.to(
        arguments.device
    )
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(arguments.device)

    @torch.no_grad()
    def loss() -> float:
        return float(model(tokens, labels=tokens).loss)

    baseline = loss()
    print(f"{arguments.model}, {tokens.numel()} tokens, on {arguments.device}\n{'bf16':16}{baseline:.4f}")
    for recipe in nn.BlockScaling(), nn.Rowwise(), nn.CurrentScaling():
        nn.convert(model, recipe, skip=lambda name, _: name == "lm_head")
        value = loss()
        print(f"{type(recipe).__name__:16}{value:.4f}  {value / baseline - 1:+.2%}")


if __name__ == "__main__":
    main()
