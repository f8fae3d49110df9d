"""Runs the Python blocks of the manual, smaller, as a reader would paste them."""

import functools
import re
from pathlib import Path
from types import SimpleNamespace

import torch

import kernjit
from models import checkpoint

SIZE = 256


def run_page(page, device, monkeypatch, model=None, **names):
    monkeypatch.setattr(kernjit, "get_kernel", functools.partial(kernjit.get_kernel, target=device))
    text = (Path(__file__).parents[3] / page).read_text()
    text = re.sub(r"HuggingFaceTB/[\w-]+", str(model), text) if model else text
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block.replace("4096", str(SIZE)).replace('"cuda"', f'"{device}"'), names)  # noqa: S102
    return SimpleNamespace(**names)


def error(result, expected):
    return (result.float() - expected.float()).norm() / expected.float().norm()


def test_readme(device, monkeypatch):
    after = run_page("README.md", device, monkeypatch)
    assert after.model.kernjit_report.fused
    assert len(after.reply[0]["generated_text"]) > len("Paris is")


def test_tutorial(device, monkeypatch):
    after = run_page("docs/tutorial.md", device, monkeypatch)
    assert error(after.y, after.x @ after.w.T) < 0.05


def test_transformers_page(device, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    after = run_page("docs/transformers.md", device, monkeypatch, checkpoint(tmp_path / "plain"))
    assert after.output.shape[1] > after.tokens.shape[1]
    assert (tmp_path / "model-fp8/model.safetensors").exists()
    assert after.model.model.layers[0].self_attn.q_proj.lora_B.default.weight.grad.any()


def test_python_page(device, monkeypatch):
    after = run_page("docs/python.md", device, monkeypatch)
    normed, w = torch.nn.functional.rms_norm(after.x.float(), [SIZE]), after.w.float()
    assert error(after.y, (torch.nn.functional.silu(normed @ w.T) * (normed @ w)) @ w.T) < 0.1
    assert error(after.q.float() * after.scale[:, None], after.x) < 0.05


def test_four_bit_page(device, monkeypatch):
    after = run_page("docs/4-bit.md", device, monkeypatch)
    codes = torch.stack([after.codes & 15, after.codes >> 4], -1).flatten(1).long()
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=device)
    assert error(after.y, after.x.float() @ torch.cat([sizes, -sizes])[codes].T) < 0.05


def test_expressions_page(device, monkeypatch):
    after = run_page("docs/expressions.md", device, monkeypatch)
    x, w, r = after.x, after.w, after.r
    assert error(after.y, torch.nn.functional.gelu(x @ w.T) * after.gain + r) < 0.05
    assert error(kernjit.dequantize(after.q), x * after.smooth) < 0.05
    assert error(kernjit.dequantize(after.h), torch.nn.functional.silu(x @ w.T / 16) * (x @ r.T / 16)) < 0.1


def test_moe_page(device, monkeypatch):
    after = run_page("docs/moe.md", device, monkeypatch)
    w1, w2 = (kernjit.dequantize(w).float()[after.ids] for w in (after.w1, after.w2))
    gate, up = torch.einsum("tenk,tk->ten", w1, after.x).chunk(2, -1)
    expected = torch.einsum("tekn,ten,te->tk", w2, torch.nn.functional.silu(gate) * up, after.weights)
    assert error(after.out, expected) < 0.1


def test_attention_page(device, monkeypatch):
    after = run_page("docs/attention.md", device, monkeypatch)
    by_head = [x.float().transpose(0, 1) for x in (after.q, after.k, after.v)]
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True).transpose(0, 1)
    assert error(after.out, expected) < 0.06
    assert error(after.capped, after.out) < 0.01


def test_linear_page(device, monkeypatch):
    torch.manual_seed(0)
    before = torch.nn.Linear(SIZE, SIZE).weight
    torch.manual_seed(0)
    after = run_page("docs/linear.md", device, monkeypatch)
    assert isinstance(after.model[0], kernjit.nn.Linear)
    assert 0 < error(after.model[0].weight.cpu(), before) < 0.1
    assert after.report.share == 1
    assert [bool(gradient.any()) for gradient in after.gate_up.grad] == [True, False, True]
    assert torch.equal(after.served, after.model(after.batch))
