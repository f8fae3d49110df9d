"""Runs the Python blocks of the manual, smaller, and with the objects that they take for granted."""

import functools
import re
from pathlib import Path
from types import SimpleNamespace

import torch

import kernjit
from models import TOKENS, checkpoint

SIZE = 256


class Model(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.layer = torch.nn.Linear(SIZE, SIZE, device=device)

    def forward(self, batch):
        return SimpleNamespace(loss=self.layer(batch).square().mean())


def run_page(page, device, monkeypatch, **names):
    monkeypatch.setattr(kernjit, "get_kernel", functools.partial(kernjit.get_kernel, target=device))
    text = (Path(__file__).parents[3] / page).read_text()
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
    names = {"name": checkpoint(tmp_path / "plain"), "tokens": TOKENS.to(device), "folder": tmp_path / "fp8"}
    after = run_page("docs/transformers.md", device, monkeypatch, **names)
    assert after.output.shape[1] > TOKENS.shape[1]
    assert (tmp_path / "fp8/model.safetensors").exists()
    assert after.model.model.layers[0].self_attn.q_proj.lora_B.default.weight.grad.any()


def test_python_page(device, monkeypatch):
    w, batch = torch.randn(2, SIZE, SIZE, device=device)
    weight = kernjit.quantize(w, "deepgemm_128x128")
    after = run_page(
        "docs/python.md",
        device,
        monkeypatch,
        codes=weight.q,
        scales=weight.scale,
        gamma=torch.ones(SIZE, device=device, dtype=torch.bfloat16),
        residual=torch.zeros(SIZE, SIZE, device=device, dtype=torch.bfloat16),
        gate_and_up=kernjit.quantize(torch.cat([w, batch])),
        down=kernjit.quantize(w),
        q=torch.empty_like(weight.q),
        scale=torch.empty(SIZE, device=device),
    )
    normed = torch.nn.functional.rms_norm(after.x.float(), [SIZE])
    assert error(after.y, (torch.nn.functional.silu(normed @ w.T) * (normed @ batch.T)) @ w.T) < 0.1
    assert error(after.q.float() * after.scale[:, None], after.x) < 0.05


def test_expressions_page(device, monkeypatch):
    x, w, r = torch.randn(3, SIZE, SIZE, device=device)
    gain = torch.randn(SIZE, device=device)
    a, b, merged = kernjit.quantize(x), kernjit.quantize(w), kernjit.quantize(torch.cat([w, r]) / 16)
    names = {"a": a, "b": b, "gate_and_up": merged, "x": x, "r": r, "gain": gain, "smooth": gain}
    after = run_page("docs/expressions.md", device, monkeypatch, kernjit=kernjit, **names)
    assert error(after.y, torch.nn.functional.gelu(x @ w.T) * gain + r) < 0.05
    assert error(kernjit.dequantize(after.q), x * gain) < 0.05
    assert error(kernjit.dequantize(after.h), torch.nn.functional.silu(x @ w.T / 16) * (x @ r.T / 16)) < 0.1


def test_moe_page(device, monkeypatch):
    x, logits = torch.randn(5, SIZE, device=device), torch.randn(5, 4, device=device)
    w1, w2 = torch.randn(2, SIZE, SIZE, device=device) / 16
    same = {"w1": torch.cat([w1, w2]).expand(4, -1, -1), "w2": w2.expand(4, -1, -1)}
    names = {name: kernjit.quantize(weight) for name, weight in same.items()}
    after = run_page("docs/moe.md", device, monkeypatch, kernjit=kernjit, x=x, logits=logits, **names)
    assert error(after.out, (torch.nn.functional.silu(x @ w1.T) * (x @ w2.T)) @ w2.T) < 0.1


def test_attention_page(device, monkeypatch):
    q, k, v = torch.randn(3, 5, 2, 64, device=device, dtype=torch.bfloat16)
    k_cache, v_cache = torch.zeros(2, 1, 16, 2, 64, device=device, dtype=torch.float8_e4m3fn)
    starts, scale = torch.tensor([0, 5], device=device), torch.full((1,), 0.01, device=device)
    names = {
        "q": q,
        "k": k,
        "v": v,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "k_scale": scale,
        "v_scale": scale,
    }
    names |= {"block_table": starts[None, :1], "seq_lens": starts[1:], "q_starts": starts}
    after = run_page(
        "docs/attention.md",
        device,
        monkeypatch,
        kernjit=kernjit,
        slots=torch.arange(5, device=device),
        **names,
    )
    by_head = [x.float().transpose(0, 1) for x in (q, k, v)]
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True).transpose(0, 1)
    assert error(after.out, expected) < 0.06
    assert error(after.capped, after.out) < 0.01


def test_four_bit_page(device, monkeypatch):
    x, codes = torch.randn(5, 64, device=device), torch.full((3, 32), 0xA2, dtype=torch.uint8, device=device)
    names = {"x": x, "codes": codes, "scales": codes.new_full((3, 2), 128)}
    after = run_page("docs/4-bit.md", device, monkeypatch, kernjit=kernjit, **names)
    assert error(after.y, x @ x.new_tensor([2, -2]).repeat(3, 32).T) < 0.1


def test_linear_page(device, monkeypatch):
    model, batch = Model(device), torch.randn(SIZE, SIZE, device=device)
    before, optimizer = model.layer.weight.clone(), torch.optim.SGD(model.parameters(), lr=1)
    names = {"torch": torch, "kernjit": kernjit, "model": model, "batches": [batch], "optimizer": optimizer}
    after = run_page("docs/linear.md", device, monkeypatch, **names)
    assert isinstance(model.layer, kernjit.nn.Linear)
    assert not torch.equal(model.layer.weight, before)
    assert after.report.share == 1
    assert [bool(gradient.any()) for gradient in after.gate_up.grad] == [True, False, True]
    assert after.served == model(batch).loss
