"""What a new process finds in the installed package."""

import json
import os
from pathlib import Path

import pytest

from kernjit import _nvrtc
from support import run_program, run_python

SPEC = json.dumps({"op": "quantize", "x": {"dtype": "bf16", "shape": [4, 64]}, "recipe": "fbgemm_row"})


def test_import_loads_neither_cuda_nor_torch():
    maps = run_python("import kernjit; print(open('/proc/self/maps').read())")
    assert "_native" in maps
    assert not [name for name in ("libcuda", "libnvrtc", "libtorch", "libLLVM") if name in maps]


def test_importing_the_functions_touches_no_gpu():
    code = "import torch, kernjit.compat, kernjit.nn; print(torch.cuda.is_initialized())"
    assert run_python(code) == "False\n"


def test_nvrtc_comes_from_python_packages(tmp_path):
    if not _nvrtc.libraries():
        pytest.skip("this PyTorch brings no NVRTC package")
    code = """
        import json, sys, kernjit
        assert kernjit.precompile(json.loads(sys.argv[1]), "sm_90a").compiled == 1
        print(open("/proc/self/maps").read())
    """
    maps = run_python(code, SPEC, KERNJIT_CACHE_DIR=str(tmp_path), KERNJIT_NVRTC="")
    loaded = {Path(line.split()[-1]) for line in maps.splitlines() if "libnvrtc.so" in line}
    assert loaded == {library.resolve() for library in _nvrtc.libraries()}


def test_a_miss_under_no_compile_is_a_runtime_error(device, tmp_path):
    code = """
        import sys, kernjit
        try:
            kernjit.get_kernel(*sys.argv[1:])
        except RuntimeError as error:
            print(error)
    """
    assert "NO_COMPILE" in run_python(
        code, SPEC, device, KERNJIT_CACHE_DIR=str(tmp_path), KERNJIT_NO_COMPILE="1"
    )


@pytest.mark.parametrize("first", ["kernjit", "torch"])
def test_cpu_target_beside_other_llvms(cpu, first):
    """Triton and PyTorch each hold an LLVM, whose symbols and global options must not meet ours."""
    code = """
        import sys, tempfile, os, kernjit

        def use_kernjit():
            with tempfile.TemporaryDirectory() as os.environ["KERNJIT_CACHE_DIR"]:
                kernjit.get_kernel(sys.argv[2], "cpu")
            assert kernjit.counters("cpu").compiles == 1

        def use_torch():
            import torch
            from triton._C.libtriton import llvm
            llvm.init_targets()
            assert torch.compile(lambda x: x * 2 + 1)(torch.ones(8)).eq(3).all()

        for use in (use_kernjit, use_torch) if sys.argv[1] == "kernjit" else (use_torch, use_kernjit):
            use()
        import torch
        scale = torch.compile(lambda x: kernjit.quantize(x * 2).scale + 1, fullgraph=True)
        print(scale(torch.full((1, 8), 448.0)).item())
    """
    pytest.importorskip("triton")
    assert run_python(code, first, SPEC) == "3.0\n"


CONFIG = {
    "model_type": "qwen3",
    "hidden_size": 256,
    "intermediate_size": 256,
    "head_dim": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "rms_norm_eps": 1e-5,
}

SERVE = """
    import sys, torch, kernjit
    device, activations, weights = sys.argv[1:]

    def zeros(*shape, dtype=torch.bfloat16):
        return torch.zeros(shape, dtype=dtype, device=device)

    def linear(x, n):
        scale = zeros(n, dtype=torch.float32) if weights == "row" else zeros(n // 128, 4, dtype=torch.float32)
        grid = ("row", "plain") if weights == "row" else ((128, 128), "gemm")
        weight = kernjit.Quantized(zeros(n, 256, dtype=torch.float8_e4m3fn), scale, *grid)
        return kernjit.gemm(kernjit.quantize(x, activations), weight)

    cache, one = zeros(3, 2, 16, 1, 64, dtype=torch.float8_e4m3fn), zeros(1, dtype=torch.float32) + 1
    for tokens in 1, 2, 7, 16:
        x = zeros(tokens + 1, 256)[1:]
        q, k, v = (part.view(tokens, -1, 64) for part in linear(x, 384).split([256, 64, 64], dim=1))
        index = torch.arange(tokens, device=device)
        q = kernjit.kv_write(k, v, *cache.unbind(1), index, q=q, k_scale=one, v_scale=one, q_weight=zeros(64),
                             k_weight=zeros(64), norm={"eps": 1e-5}, cos_sin=zeros(99, 64), positions=index)
        starts = torch.tensor([0, tokens], dtype=torch.int32, device=device)
        kernjit.attention(q, *cache.unbind(1), starts[None, :1], starts[1:], starts, one, one)
        linear(x, 256), linear(x, 512)
    print(kernjit.counters(device).compiles, kernjit.counters(device).hits > 0)
"""


@pytest.mark.parametrize(("activations", "weights"), [("fbgemm_row", "row"), ("te_1x128", "block")])
def test_functions_hit_what_the_program_precompiled(device, tmp_path, activations, weights):
    config, manifest = tmp_path / "config.json", tmp_path / "model.json"
    config.write_text(json.dumps(CONFIG))
    flags = ["--recipe", activations, "--max-tokens", "16", "--kv-layout", "blocks_first"]
    manifest.write_text(run_program("manifest", config, *flags))
    cache = {"KERNJIT_CACHE_DIR": os.fspath(tmp_path / "cache")}
    run_program("precompile", manifest, "--target", device, **cache)
    assert run_python(SERVE, device, activations, weights, **cache) == "0 True\n"


EXPERTS = {
    "hidden_size": 256,
    "num_attention_heads": 8,
    "moe_intermediate_size": 128,
    "num_experts_per_tok": 2,
}
QWEN = {**EXPERTS, "model_type": "qwen3_moe", "num_experts": 8, "norm_topk_prob": True}
DEEPSEEK = {
    **EXPERTS,
    **dict.fromkeys(["kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 128),
    "model_type": "deepseek_v3",
    "intermediate_size": 256,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.827,
}

SERVE_EXPERTS = """
    import sys, torch, kernjit
    device, model, recipe, ranks = sys.argv[1:]
    here = 8 // int(ranks)

    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, device=device).to(dtype)

    def weight(n, k):
        codes = ones(here, n, k, dtype=torch.float8_e4m3fn)
        if recipe == "static":
            return kernjit.Quantized(codes, ones(here, 1, 1))
        if recipe == "fbgemm_row":
            return kernjit.Quantized(codes, ones(here, n))
        if recipe == "te_1x128":
            return kernjit.Quantized(codes, ones(here, n // 128, 4), (128, 128), "gemm")
        return kernjit.Quantized(codes, ones(here, n // 128, k // 128), (128, 128))

    more = {"x_scale": ones(1), "h_scale": ones(1)} if recipe == "static" else {}
    if here < 8:
        more["expert_map"] = torch.tensor([*range(here), *[-1] * (8 - here)], dtype=torch.int32, device=device)
    for tokens in 1, 2, 7, 16:
        if model == "qwen3_moe":
            chosen = kernjit.route(ones(tokens, 8, dtype=torch.bfloat16), 2, renormalize=True)
        else:
            chosen = kernjit.route(ones(tokens, 8), 2, "sigmoid", True, ones(8), 4, 2, 2.827)
        x = ones(tokens, 256, dtype=torch.bfloat16)
        kernjit.moe(x, weight(256, 256), weight(256, 128), *chosen, recipe=recipe, **more)
    print(kernjit.counters(device).compiles, kernjit.counters(device).hits > 0)
"""


@pytest.mark.parametrize(
    ("model", "recipe", "ranks"),
    [
        (DEEPSEEK, "vllm_group", "1"),
        (QWEN, "fbgemm_row", "1"),
        (QWEN, "te_1x128", "2"),
        (QWEN, "static", "2"),
        (QWEN, "static", "8"),
    ],
)
def test_moe_and_route_hit_what_the_program_precompiled(device, tmp_path, model, recipe, ranks):
    config, manifest = tmp_path / "config.json", tmp_path / "model.json"
    config.write_text(json.dumps(model))
    flags = ["--fused-moe", "--recipe", recipe, "--max-tokens", "16", "--tp", ranks, "--expert-parallel"]
    specs = json.loads(run_program("manifest", config, *flags))["kernels"]
    manifest.write_text(json.dumps({"kernels": [spec for spec in specs if spec["op"] in ("moe", "route")]}))
    cache = {"KERNJIT_CACHE_DIR": os.fspath(tmp_path / "cache")}
    run_program("precompile", manifest, "--target", device, **cache)
    assert run_python(SERVE_EXPERTS, device, model["model_type"], recipe, ranks, **cache) == "0 True\n"
