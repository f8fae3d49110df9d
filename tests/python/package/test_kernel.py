"""get_kernel, precompile, warmup, and launches of a held kernel."""

import json
import secrets
import threading

import numpy as np
import pytest
import torch

import kernjit
from support import E4M3, randn, run_program, run_python, same_bits

SPEC = {"op": "quantize", "x": {"dtype": torch.float32, "shape": ["M", 64]}, "recipe": "fbgemm_row"}


def operands(device, rows=5):
    return {
        "x": randn(device, rows, 64, dtype=torch.float32),
        # Fresh memory may still hold the right answer, from an earlier test with the same seed.
        "q": torch.zeros(rows, 64, dtype=E4M3, device=device),
        "scale": torch.zeros(rows, device=device),
    }


class WithoutExchangeApi(torch.Tensor):
    """As tensors are in older versions of PyTorch."""

    __dlpack_c_exchange_api__ = None


@pytest.mark.parametrize("kind", [torch.Tensor, WithoutExchangeApi])
def test_held_kernel(device, kind):
    tensors = operands(device)
    kernjit.get_kernel(SPEC, device)(**{name: x.as_subclass(kind) for name, x in tensors.items()})
    x = tensors["x"].cpu()
    multiplier = torch.tensor(448.0) / x.abs().amax(1)
    assert same_bits(tensors["scale"], 1 / multiplier)
    assert same_bits(tensors["q"], (x * multiplier[:, None]).to(E4M3))


def test_numpy_arrays_cross_too(cpu):
    scale, q = np.zeros(2, np.float32), torch.empty(2, 64, dtype=E4M3)
    kernjit.get_kernel(SPEC, "cpu")(x=np.full((2, 64), 896, np.float32), q=q, scale=scale)
    assert scale.tolist() == [2, 2]


def test_an_exported_temporary_lives_until_the_launch_ends(cpu):
    rows = 1 << 18  # So large that freeing it unmaps it.

    class Temporary:
        def __dlpack__(self):
            return np.full((rows, 64), 896, np.float32).__dlpack__()

    scale, q = torch.empty(rows), torch.empty(rows, 64, dtype=E4M3)
    kernjit.get_kernel(SPEC, "cpu")(q=q, scale=scale, x=Temporary())
    assert scale.eq(2).all()


def test_kernel_describes_itself(device):
    kernel = kernjit.get_kernel(SPEC, device)
    assert [(x.name, x.dtype, x.shape, x.access) for x in kernel.operands(M=3)] == [
        ("x", "f32", [3, 64], "read"),
        ("q", "e4m3", [3, 64], "write"),
        ("scale", "f32", [3], "write"),
    ]
    assert kernjit.get_kernel(kernel.spec, device).hash == kernel.hash


def test_workspace(device):
    kernel = kernjit.get_kernel({**SPEC, "recipe": "te_current"}, device)
    tensors = {**operands(device), "scale": torch.zeros(1, device=device)}
    with pytest.raises(ValueError, match="workspace"):
        kernel(**tensors)
    kernel(**tensors, workspace=torch.empty(kernel.workspace_bytes, dtype=torch.uint8, device=device))
    assert tensors["scale"].item() == pytest.approx(tensors["x"].abs().max().item() / 448)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.half(), "x is f16: the spec says f32"),
        (lambda x: x.double(), "x is torch.float64"),
        (lambda x: x.t().contiguous().t(), "x has strides"),
        (lambda x: x[:4], "has shape"),
        (lambda x: x.tolist(), "x is a list: expected a tensor"),
        (lambda x: x.to("meta"), "x is not a dense tensor|x is neither on the cpu"),
        (lambda x: x.to_sparse(), "x is not a dense tensor"),
        (lambda x: None, "x is not passed"),
    ],
)
def test_bad_tensor(device, change, message):
    tensors = operands(device)
    with pytest.raises(ValueError, match=message):
        kernjit.get_kernel(SPEC, device)(**{**tensors, "x": change(tensors["x"])})


def test_wrong_device(gpu):
    kernel = kernjit.get_kernel(SPEC)
    with pytest.raises(ValueError, match="x is on cpu, and this kernel is for the target sm_"):
        kernel(**operands("cpu"))
    with pytest.raises(ValueError, match="scale is on cpu, and x is on cuda:0"):
        kernel(**{**operands(gpu), "scale": torch.empty(5)})


def test_bad_spec():
    with pytest.raises(ValueError, match='did you mean "fbgemm_row"'):
        kernjit.get_kernel({**SPEC, "recipe": "fbgem_row"}, "cpu")
    with pytest.raises(ValueError, match="sm_42"):
        kernjit.get_kernel(SPEC, "sm_42")


def test_warmup_takes_a_file_and_goes_on_past_a_bad_spec(device, tmp_path):
    good = {"op": "quantize", "x": {"dtype": "f16", "shape": [3, 72]}, "recipe": "mslk_row"}
    (tmp_path / "model.json").write_text(json.dumps({"kernels": [{"op": "gem"}, good]}))
    with pytest.raises(RuntimeError, match=r"kernels\[0\]"):
        kernjit.warmup(tmp_path / "model.json", device)
    report = kernjit.warmup([{"op": "gem"}, good], device, check=False)
    assert (report.compiled, report.cached, report.failed) == (0, 1, 1)


def test_progress_counts_up_and_can_cancel(device):
    specs = [{**SPEC, "x": {"dtype": "f32", "shape": [3, 200 + i]}} for i in range(3)]
    seen = []
    kernjit.warmup(specs, device, progress=lambda *counts: seen.append(counts))
    assert seen == sorted(set(seen))
    assert seen[-1] == (3, 3)
    with pytest.raises(ZeroDivisionError):
        kernjit.precompile(specs, device, progress=lambda done, total: done / 0)


def test_other_threads_run_during_a_compile(device):
    """Were the GIL held, this thread could never see the batch half done."""
    before = kernjit.counters(device)
    rows = 2 + secrets.randbelow(1 << 24)  # So that no cache holds them.
    specs = [{**SPEC, "x": {"dtype": "f32", "shape": [rows, 1000 + i]}} for i in range(4)]
    thread = threading.Thread(target=kernjit.precompile, args=(specs, device), kwargs={"jobs": 1})
    thread.start()
    seen = set()
    while thread.is_alive():
        seen.add(kernjit.counters(device).compiles - before.compiles)
    assert seen & {1, 2, 3}


def test_current_stream_is_used(gpu):
    x, stream = torch.zeros(64, 64, device=gpu), torch.cuda.Stream()
    kernjit.quantize(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        scale = kernjit.quantize(x.fill_(896)).scale
    stream.synchronize()
    assert scale.eq(2).all()


def test_thread_with_no_context(gpu):
    tensors, kernel = operands(gpu), kernjit.get_kernel(SPEC)
    thread = threading.Thread(target=kernel, kwargs=tensors)
    thread.start()
    thread.join()
    assert same_bits(tensors["q"], kernjit.quantize(tensors["x"]).q)


def test_tuning_file_chooses_the_plan(tmp_path):
    matrix, scale = {"dtype": "e4m3", "shape": [16, 128]}, {"block": "row"}
    spec = {
        "op": "gemm",
        "a": matrix,
        "b": matrix,
        "a_scale": scale,
        "b_scale": scale,
        "out": {"dtype": "bf16"},
    }
    spec_file, tuning = tmp_path / "spec.json", tmp_path / "tuning.json"
    spec_file.write_text(json.dumps(spec))
    explained = json.loads(run_program("explain", spec_file, "--target", "sm_90a", "--json"))
    plan = explained["variants"][0]["candidates"][1]["plan"]
    choice = {"hash": explained["hash"], "target": "sm_90a", "first_row": 16, "plan": plan}
    tuning.write_text(json.dumps({"format": 1, "choices": [choice]}))
    code = """
        import sys, kernjit
        for tuning in None, sys.argv[2], None:
            kernjit.use_tuning(tuning)
            print(kernjit.precompile(sys.argv[1], "sm_90a").compiled)
    """
    assert run_python(code, spec_file, tuning, KERNJIT_CACHE_DIR=str(tmp_path / "cache")).split() == [
        "1",
        "1",
        "0",
    ]
    with pytest.raises(ValueError, match="absent.json"):
        kernjit.use_tuning(tmp_path / "absent.json")


def test_functions_follow_a_change_of_tuning(device):
    x = randn(device, 4, 64)
    kernjit.quantize(x)
    kernjit.use_tuning(None)
    kernjit.quantize(x)
    assert kernjit.counters(device).hits == 1


def test_results_print_their_fields(device):
    kernel = kernjit.get_kernel(SPEC, device)
    assert repr(kernel) == f"Kernel(target={kernel.target!r}, spec={kernel.spec!r})"
    operand = "Operand(name='x', dtype='f32', shape=[5, 64], strides=[64, 1], align=16, access='read')"
    assert repr(kernel.operands(M=5)[0]) == operand
    assert (
        repr(kernjit.precompile([], device)) == "Report(kernels=0, compiled=0, cached=0, failed=0, errors=[])"
    )
    counters = kernjit.counters(device)
    assert repr(counters).startswith(f"Counters(hits={counters.hits}, misses={counters.misses}, compiles=")
