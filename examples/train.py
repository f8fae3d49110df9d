"""Trains a small transformer on the bytes of Python's standard library, in bf16 and under each FP8 recipe.

python examples/train.py [--steps 300] [--recipes block current delayed] [--device cpu]
"""

import argparse
import sysconfig
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from kernjit import nn

RECIPES = {
    "block": nn.BlockScaling(),
    "current": nn.CurrentScaling(),
    "delayed": nn.DelayedScaling(history=16),
}
WIDTH, HEADS, LAYERS, CONTEXT = 256, 4, 2, 128


class Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = torch.nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = torch.nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = torch.nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.down = torch.nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(F.layer_norm(x, [WIDTH])).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        y: Tensor = x + self.down(F.gelu(self.up(F.layer_norm(x, [WIDTH]))))
        return y


class Transformer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(256, WIDTH)
        self.positions = torch.nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = torch.nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = torch.nn.Linear(WIDTH, 256)

    def forward(self, windows: Tensor) -> Tensor:
        x = self.blocks(self.embedding(windows[:, :-1]) + self.positions)
        return F.cross_entropy(self.head(F.layer_norm(x, [WIDTH])).flatten(0, 1), windows[:, 1:].flatten())


def train(text: Tensor, recipe: nn.Recipe | None, steps: int, batch: int) -> float:
    """The mean loss of the last tenth of the steps. Every run has the same first weights and batches."""
    torch.manual_seed(0)
    model = Transformer().to(text.device)
    if recipe is not None:
        nn.convert(model.blocks, recipe)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    windows = text.unfold(0, CONTEXT + 1, 1)
    losses = []
    for starts in torch.randint(len(windows), (steps, batch)).to(text.device):
        with torch.autocast(text.device.type, torch.bfloat16):
            loss = model(windows[starts].long())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        nn.step(model)
        losses.append(loss.detach())
    return float(torch.stack(losses[-max(steps // 10, 1) :]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8).to(
        arguments.device
    )
    baseline = train(text, None, arguments.steps, arguments.batch)
    print(f"loss after {arguments.steps} steps on {arguments.device}\n{'bf16':10}{baseline:.4f}", flush=True)
    for name in arguments.recipes:
        loss = train(text, RECIPES[name], arguments.steps, arguments.batch)
        print(f"{name:10}{loss:.4f}  {loss / baseline - 1:+.2%}", flush=True)


if __name__ == "__main__":
    main()
