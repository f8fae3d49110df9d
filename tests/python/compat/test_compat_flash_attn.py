"""The drop-in for flash_attn_with_kvcache, against the arithmetic that FlashAttention documents."""

import math

import pytest
import torch

from attention_reference import PROMISED, attention64, paged, starts_of
from kernjit.compat import flash_attn_with_kvcache
from support import E4M3, error, randn, same_bits

LENGTHS = [70, 9, 33]
SLOPES = torch.linspace(0.01, 0.3, 24).view(3, 8)


def call(q, cache, **keys):
    keys = {"cache_seqlens": cache["seq_lens"], "block_table": cache["block_table"], **keys}
    return flash_attn_with_kvcache(q, cache["k_cache"], cache["v_cache"], **keys)


def only(s, seen):
    return s.where(seen, -math.inf)


CASES = {
    "plain": ({}, lambda s, i, j: s),
    "causal": ({"causal": True, "softmax_scale": 0.25}, lambda s, i, j: only(2 * s, j <= i)),
    "window": ({"window_size": (5, 2)}, lambda s, i, j: only(s, (j >= i - 5) & (j <= i + 2))),
    "causal window": ({"window_size": (0, 2), "causal": True}, lambda s, i, j: only(s, j == i)),
    "chunks": ({"attention_chunk": 8}, lambda s, i, j: only(s, i // 8 == j // 8)),
    "cap and alibi": (
        {"softcap": 1.5, "alibi_slopes": SLOPES[0]},
        lambda s, i, j: 1.5 * (s / 1.5).tanh() - SLOPES[0, :, None] * (i - j).abs(),
    ),
    "alibi for each sequence": (
        {"alibi_slopes": SLOPES},
        lambda s, i, j: s - SLOPES[LENGTHS.index(len(j)), :, None] * (i - j).abs(),
    ),
}


@pytest.mark.parametrize(("name", "rows"), [("plain", 1), *((name, 4) for name in CASES)])
def test_logits(device, name, rows):
    keys, logits = CASES[name]
    keys = {key: value.to(device) if torch.is_tensor(value) else value for key, value in keys.items()}
    cache, q = paged(device, LENGTHS, torch.bfloat16), randn(device, 3, rows, 8, 64)
    out, lse = call(q, cache, return_softmax_lse=True, **keys)
    expected, expected_lse = attention64(q.flatten(0, 1), cache, starts_of(device, [rows] * 3), logits)
    assert error(out, expected.view(q.shape)) < PROMISED
    assert error(lse, expected_lse.view(3, rows, 8).mT) < PROMISED


def rotated(x, angles, positions, interleaved):
    x, half = x.cpu().double(), angles.shape[1]
    turn = torch.polar(torch.ones(()).double(), angles[positions.cpu()][:, :, None])
    a, b = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
        if interleaved
        else (slice(half), slice(half, 2 * half))
    )
    turned = torch.complex(x[..., a], x[..., b]) * turn
    x[..., a], x[..., b] = turned.real, turned.imag
    return x


@pytest.mark.parametrize(
    ("causal", "interleaved", "new"), [(True, True, 4), (False, False, 4), (True, False, 7)]
)
def test_new_keys_are_rotated_and_stored_first(device, causal, interleaved, new):
    cache, q = paged(device, LENGTHS, torch.float16), randn(device, 3, 4, 8, 64, dtype=torch.float16)
    k, v = randn(device, 2, 3, new, 2, 64, dtype=torch.float16)
    angles, before = torch.rand(80, 16, dtype=torch.float64) * 6, cache["seq_lens"] - new
    table = {"rotary_cos": angles.cos().to(q), "rotary_sin": angles.sin().to(q)}
    out = call(
        q, cache, k=k, v=v, cache_seqlens=before, causal=causal, rotary_interleaved=interleaved, **table
    )

    positions = before[:, None] + torch.arange(new, device=device)
    place = cache["block_table"].gather(1, positions // 16), positions % 16
    assert same_bits(cache["v_cache"][place], v)
    assert error(cache["k_cache"][place], rotated(k, angles, positions, interleaved)) < 1e-3
    turned = rotated(q, angles, positions[:, :4] if causal else positions[:, :1], interleaved)
    logits = CASES["plain"][1] if not causal else lambda s, i, j: only(s, j <= i)
    expected = attention64(turned.flatten(0, 1), cache, starts_of(device, [4] * 3), logits)[0]
    assert error(out, expected.view(q.shape)) < PROMISED


@pytest.mark.parametrize("shared", [True, False])
def test_the_keywords_of_version_3(device, shared):
    cache, starts = paged(device, LENGTHS), starts_of(device, [5, 1, 2])
    q = randn(device, 8, 8, 64).to(E4M3)
    factors = (torch.rand(3, 1 if shared else 3, 2) + 0.5).to(device)
    scales = 1, cache["k_scale"], cache["v_scale"]
    descales = {
        f"{x}_descale": (f * scale).expand(3, 2) for x, f, scale in zip("qkv", factors, scales, strict=True)
    }
    keys = {
        "block_table": None,
        "page_table": cache["block_table"],
        "cu_seqlens_q": starts,
        "max_seqlen_q": 5,
    }
    out, lse = call(q, cache, causal=True, return_softmax_lse=True, **keys, **descales)

    for_q, for_k, for_v = (
        factors.cpu().expand(3, 3, 2)[:, [0] * 5 + [1, 2, 2]].repeat_interleave(4, 2)[..., None]
    )
    expected, expected_lse = attention64(q.cpu().double() * for_q * for_k, cache, starts)
    assert out.dtype == torch.bfloat16
    assert error(out, expected * for_v) < PROMISED
    assert error(lse, expected_lse.T) < PROMISED


def test_a_cache_without_pages(device):
    (k_cache, v_cache), q = randn(device, 2, 3, 48, 2, 64), randn(device, 2, 1, 8, 64)
    for chosen, length in ([2, 0], 20), (None, None):
        index = chosen and torch.tensor(chosen, dtype=torch.int32, device=device)
        out = flash_attn_with_kvcache(q, k_cache, v_cache, cache_seqlens=length, cache_batch_idx=index)
        k, v = (x[chosen or [0, 1], :length].double().transpose(1, 2) for x in (k_cache, v_cache))
        expected = torch.nn.functional.scaled_dot_product_attention(
            q.double().transpose(1, 2), k, v, enable_gqa=True
        )
        assert error(out, expected.transpose(1, 2)) < PROMISED


def test_compiled(device):
    cache, q, k = (
        paged(device, LENGTHS, torch.bfloat16),
        randn(device, 3, 2, 8, 64),
        randn(device, 3, 2, 2, 64),
    )
    keys = {"k": k, "v": -k, "causal": True, "softcap": 2.0, "window_size": (20, 0)}
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    assert same_bits(compiled(q, cache, **keys), call(q, cache, **keys))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        *(
            (name, f"{name} is not supported")
            for name in ("cache_leftpad", "qv", "cu_seqlens_k_new", "rotary_seqlens")
        ),
        ("page_table", "either block_table or page_table"),
        ("k", "k goes with v"),
        ("k v", "a 16-bit cache"),
        ("rotary_cos rotary_sin", "need k and v"),
        ("cu_seqlens_q", "q has shape"),
        ("k_descale", r"k_descale has shape \[3\]: expected \[3, 2\]"),
    ],
)
def test_refusals(device, names, message):
    cache = paged(device, LENGTHS)
    with pytest.raises(ValueError, match=message):
        call(randn(device, 3, 1, 8, 64), cache, **dict.fromkeys(names.split(), cache["seq_lens"]))
