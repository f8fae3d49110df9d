"""kv_write and kv_gather."""

import pytest
import torch

import kernjit
from support import BF16_ROUNDING, E4M3, error, norm_and_rope, randn, rotary_table, same_bits

# Of four blocks of 16 tokens, with two heads of 32.
CACHES = {
    "kv_first": lambda flat: flat.view(2, 4, 16, 2, 32).unbind(0),
    "blocks_first": lambda flat: flat.view(4, 2, 16, 2, 32).unbind(1),
    "packed": lambda flat: flat.view(4, 2, 16, 64).transpose(1, 2).chunk(2, dim=-1),
    "unpaged": lambda flat: flat.view(2, 64, 2, 32).unbind(0),
    "shuffled": lambda flat: (flat[:4096].view(4, 2, 2, 16, 16), flat[4096:].view(4, 2, 1, 32, 16)),
}


@pytest.mark.parametrize("layout", CACHES)
def test_write_then_gather(device, layout):
    k, v = randn(device, 4, 4, 32).chunk(2, dim=1)
    caches = CACHES[layout](torch.zeros(8192, dtype=E4M3, device=device))
    slots = torch.tensor([5, 63, 17, -1], device=device)
    scales = {
        "k_scale": torch.tensor([0.25], device=device),
        "v_scale": torch.tensor([0.5, 2], device=device),
    }
    assert kernjit.kv_write(k, v, *caches, slots, **scales) is None
    for actual, x, scale in zip(
        kernjit.kv_gather(*caches, slots, **scales), (k, v), scales.values(), strict=True
    ):
        expected = (x / scale[:, None]).to(E4M3).float() * scale[:, None]
        expected[3] = 0
        assert torch.equal(actual.float(), expected)


@pytest.mark.parametrize("in_place", [False, True])
def test_norm_and_rope(device, in_place):
    q, k, v = randn(device, 5, 8, 32).split([4, 2, 2], dim=1)
    weights, table = randn(device, 2, 32), rotary_table(device, 50, 16)
    positions, slots = torch.tensor([3, 49, 0, 7, 8], device=device), torch.arange(5, device=device)
    expected_q, expected_k = (
        norm_and_rope(x, w, table, positions, neox=False) for x, w in zip((q, k), weights)
    )
    caches = torch.zeros(2, 8, 2, 32, dtype=torch.bfloat16, device=device)
    result = kernjit.kv_write(
        k,
        v,
        *caches,
        slots,
        q=q,
        q_weight=weights[0],
        k_weight=weights[1],
        cos_sin=table,
        positions=positions,
        rope={"style": "gptj"},
        in_place=in_place,
    )
    assert (result is q) == in_place
    assert error(result, expected_q) < BF16_ROUNDING
    assert error(caches[0, :5], expected_k) < BF16_ROUNDING
    assert same_bits(caches[1, :5], v)


def test_computed_scales_and_block_tables(device):
    k, cache = randn(device, 64, 2, 32), torch.zeros(4, 16, 2, 32, dtype=E4M3, device=device)
    scale = torch.zeros(4, 16, 2, device=device)
    kernjit.kv_write(k, None, cache, None, torch.arange(64, device=device), k_scale=scale)
    assert error(scale.view(64, 2), k.float().abs().amax(-1) / 448) < 1e-6

    table, lengths = torch.tensor([[2, 0], [1, 3]], device=device), torch.tensor([20, 3], device=device)
    lookup = {"k_scale": scale, "block_table": table, "seq_lens": lengths}
    padded, v = kernjit.kv_gather(cache, None, length=20, **lookup)
    packed, _ = kernjit.kv_gather(
        cache, None, length=23, seq_starts=torch.tensor([0, 20], device=device), **lookup
    )
    assert v is None and padded[1, 3:].eq(0).all()
    assert same_bits(packed, torch.cat([padded[0], padded[1, :3]]))
    assert error(packed, torch.cat([k[32:48], k[:4], k[16:19]])) < 0.03
