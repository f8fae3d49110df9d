"""P2: tensors whose value is not their memory, in each operand of each function."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate

import kernjit
from kernjit import Quantized, compat, nn
from support import E4M3, all_same_bits, randn, rotary_table, same_bits


def operands(device):
    """By the names that the functions below give them."""
    torch.manual_seed(0)
    shapes = {
        "x input residual": (4, 64),
        "weight": (64,),
        "matrix": (16, 64),
        "bias": (16,),
        "out": (4, 16),
        "k v q q_out key value": (4, 2, 32),
        "qkv": (4, 192),
        "q_weight k_weight qw kw": (32,),
    }
    tensors = {name: randn(device, *shape) for names, shape in shapes.items() for name in names.split()}
    shapes = {"a XQ codes": (4, 64), "b WQ": (16, 64), "A": (1, 4, 64), "B": (1, 64, 16)}
    shapes["k_cache v_cache key_cache value_cache"] = (2, 4, 2, 32)
    tensors |= {name: randn(device, *s, dtype=E4M3) for names, s in shapes.items() for name in names.split()}
    for names, count in {
        "a_scale x_scale": 4,
        "b_scale w_scale": 16,
        "scale k_scale v_scale A_scale B_scale": 1,
    }.items():
        tensors |= {name: torch.rand(count).to(device) + 0.5 for name in names.split()}
    tensors |= {
        name: torch.tensor([5, 0, 2, 7], device=device) for name in ("slots", "slot_mapping", "positions")
    }
    return tensors | {"cos_sin": rotary_table(device, 8, 32)}


def gemm(a, b, a_scale, b_scale, bias, out):
    return kernjit.gemm(Quantized(a, a_scale), Quantized(b, b_scale), bias, out=out)


def linear(input, weight, bias):
    return torch.func.functional_call(nn.Linear(64, 16), {"weight": weight, "bias": bias}, input)


def aiter(qkv, qw, kw, cos_sin, positions, q_out, k_cache, v_cache, slot_mapping):
    compat.fused_qk_norm_rope_cache_pts_quant_shuffle(
        qkv, qw, kw, cos_sin, positions, 4, 2, 2, 2, 32, True, 1e-6, q_out, k_cache, v_cache, slot_mapping,
        torch.ones(1), torch.ones(1), None, None, False, False, 4, 0,
    )  # fmt: skip


# A function, and its operands. After = comes the name in `operands`, and ! marks one that is written.
CALLS = {
    "quantize": (lambda **t: kernjit.quantize(recipe="static", **t).q, "x scale weight residual!"),
    "dequantize": (lambda q, scale: kernjit.dequantize(Quantized(q, scale)), "q=codes scale=a_scale"),
    "amax": (kernjit.amax, "x"),
    "gemm": (gemm, "a b a_scale b_scale bias out!"),
    "kv_write": (
        kernjit.kv_write,
        "k v k_cache! v_cache! slots q k_scale v_scale q_weight k_weight cos_sin positions q_out!",
    ),
    "kv_gather": (lambda **t: torch.cat(kernjit.kv_gather(**t)), "k_cache v_cache slots k_scale v_scale"),
    "linear": (linear, "input weight=matrix bias"),
    "quantize_fp8_row": (lambda **t: compat.quantize_fp8_row(**t)[0], "a=x scale_ub=scale"),
    "f8f8bf16_rowwise": (compat.f8f8bf16_rowwise, "XQ WQ x_scale w_scale bias"),
    "bmm_fp8": (lambda **t: compat.bmm_fp8(**t, dtype=torch.float16), "A B A_scale B_scale"),
    "per_token_group_quant_fp8": (lambda x: compat.per_token_group_quant_fp8(x, 64)[0], "x"),
    "reshape_and_cache_flash": (
        lambda **t: compat.reshape_and_cache_flash(**t, kv_cache_dtype="fp8"),
        "key value key_cache! value_cache! slot_mapping k_scale v_scale",
    ),
    "aiter": (aiter, "qkv qw kw cos_sin positions q_out! k_cache! v_cache! slot_mapping"),
}


class Call:
    def __init__(self, name, device):
        self.function, words = CALLS[name]
        self.written = [word[:-1] for word in words.split() if word.endswith("!")]
        self.sources = {word.split("=")[0]: word.split("=")[-1] for word in words.replace("!", "").split()}
        self.start = operands(device)

    def fresh(self):
        return {name: self.start[source].clone() for name, source in self.sources.items()}

    def results(self, name=None, disguise=None):
        tensors = self.fresh()
        result = self.function(**tensors | ({name: disguise(tensors[name])} if name else {}))
        returned = [] if result is None or self.written[-1:] in (["out"], ["q_out"]) else [result]
        return returned + [tensors[written] for written in self.written]

    def assert_refused(self, name, disguise, message):
        tensors = self.fresh()
        with pytest.raises(ValueError, match=f"^{name} {message}"):
            self.function(**tensors | {name: disguise(tensors[name])})
        assert all_same_bits(tensors.values(), self.fresh().values())


@pytest.fixture(params=CALLS)
def call(request, device):
    return Call(request.param, device)


@pytest.fixture
def distributed(device, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    # A slice, whose address is no longer null.
    yield lambda x: DTensor.from_local(torch.stack([x, x]), mesh, [Replicate()], run_check=False)[1]
    dist.destroy_process_group()


@pytest.fixture
def pending(monkeypatch):
    """The result of a collective that delivers its bytes only when something waits for it."""
    deliveries = []

    def wait(tensor):
        while deliveries:
            memory, values = deliveries.pop()
            memory.copy_(values)
        return tensor

    def start(x):
        memory = x.view(torch.uint8)
        deliveries.append((memory, memory.clone()))
        memory.zero_()
        return collectives.AsyncCollectiveTensor(x)

    monkeypatch.setattr(collectives, "wait_tensor", wait)
    return start


def negated(x):
    return torch._neg_view(-x)


def freed(x):
    view = torch.stack([x, x])[1]
    view.untyped_storage().resize_(0)
    return view


def test_a_dtensor_is_refused(call, distributed):
    for name in call.sources:
        call.assert_refused(name, distributed, rf"is a DTensor.*: pass {name}\.to_local\(\)")


def test_a_freed_storage_is_refused(call):
    for name in call.sources:
        call.assert_refused(name, freed, "has no memory")


def test_a_pending_collective_is_waited_for(call, pending):
    expected = call.results()
    for name in call.sources:
        assert all_same_bits(call.results(name, pending), expected), name


def test_a_negated_view_is_read_with_its_sign_and_never_written(call):
    expected = call.results()
    for name, tensor in call.fresh().items():
        if name in call.written or tensor.dtype == E4M3:
            call.assert_refused(name, torch._neg_view, "is a lazily negated view")
        else:
            assert all_same_bits(call.results(name, negated), expected), name


def test_a_held_kernel_refuses_them_all(device, distributed, pending):
    kernel = kernjit.get_kernel({"op": "amax", "x": {"dtype": "bf16", "shape": ["M", 64]}}, device)
    x, amax = randn(device, 4, 64), torch.zeros(1, device=device)
    for disguise in distributed, pending, negated, freed, torch._to_functional_tensor:
        with pytest.raises(ValueError, match="^x (is a|has no memory)"):
            kernel(x=disguise(x), amax=amax)
    with torch.device(device), pytest.raises(ValueError, match="^x is a lazily negated view"):
        kernel(x=negated(x), amax=amax)  # A mode takes another path.
    assert amax.item() == 0


def test_tensors_of_transforms_and_of_autograd(device):
    x = randn(device, 4, 64)
    with pytest.raises(ValueError, match="^x is not a dense tensor"):
        torch.vmap(kernjit.amax)(x)
    zeros = torch._efficientzerotensor(4, 64, device=device, dtype=x.dtype)  # Autograd makes these.
    assert kernjit.amax(zeros[2:]).item() == 0


def test_while_tracing(device, distributed):
    x = randn(device, 4, 64)
    compiled = torch.compile(lambda x: kernjit.quantize(x).q, backend="aot_eager")
    assert same_bits(compiled(negated(x)), kernjit.quantize(x).q)
    with pytest.raises(ValueError, match="^x is a DTensor"):
        compiled(distributed(x))


def test_freeze_refuses_a_sharded_weight_before_it_changes_a_layer(device, distributed):
    model = torch.nn.Sequential(nn.Linear(64, 16, device=device), nn.Linear(16, 16, device=device))
    model[1].weight = torch.nn.Parameter(distributed(model[1].weight.detach()))
    with pytest.raises(ValueError, match=r"^1\.weight is a DTensor"):
        nn.freeze(model)
    assert model[0]._frozen is None
