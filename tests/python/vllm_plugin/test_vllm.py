"""The plugin inside vLLM's own loader and models. `tools/test-python --vllm` installs vLLM and runs this."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file

import vllm_host as host  # First, since it sets up vLLM.

# isort: split
import vllm
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk
from vllm.model_executor.layers.linear import ReplicatedLinear, RowParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.model_loader import get_model_loader, reload

from kernjit.ops._rehearsal import rehearsal
from kernjit.transformers import from_pretrained
from kernjit.vllm._routing import routing_of
from models import rewrite
from packed_checkpoints import GPTQ
from support import BF16_ROUNDING, error, kernels_loaded, randn, run_python
from vllm_checkpoints import KINDS, as_quantized, quantized, twin_logits, typical_error, write

F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("cpu")
torch.set_num_threads(1)  # OpenMP's threads would hang a forked rank.


def rounded(x):
    return x.bfloat16().double()


def swiglu(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


def choices(tokens, experts=4, top_k=2):
    return torch.rand(tokens, experts).topk(top_k)


def experts_reference(x, w1, w2, weights, ids, kind, activation=swiglu, biases=None):
    out = torch.zeros(x.shape, dtype=torch.float64)
    for e, (first, second) in enumerate(zip(w1, w2, strict=True)):
        bias1, bias2 = (0, 0) if biases is None else (bias[e] for bias in biases)
        h = rounded(activation(as_quantized(x, kind) @ first.T + bias1))
        out += (weights * (ids == e)).sum(1, keepdim=True) * rounded(as_quantized(h, kind) @ second.T + bias2)
    return out


def merged(values, prefix, *names):
    return torch.cat([values[f"{prefix}.{name}_proj.weight"] for name in names])


def run_experts(layer, x, weights, ids):
    return layer.quant_method.apply(layer, x, weights, ids)


def check_experts(model, values, kind, tokens):
    x, (weights, ids) = randn("cpu", tokens, 256), choices(tokens)
    out = run_experts(model.model.layers[1].mlp.experts.routed_experts, x, weights, ids)
    names = [f"model.layers.1.mlp.experts.{e}" for e in range(4)]
    w1, w2 = ([merged(values, name, *parts) for name in names] for parts in (("gate", "up"), ("down",)))
    assert error(out, experts_reference(x, w1, w2, weights, ids, kind)) < BF16_ROUNDING


def check_linears(model, values, kind, tokens):
    for parent, name, parts in (
        ("model.layers.0.self_attn", "qkv_proj", ("q", "k", "v")),
        ("model.layers.0.self_attn", "o_proj", ("o",)),
        ("model.layers.0.mlp", "gate_up_proj", ("gate", "up")),
        ("model.layers.0.mlp", "down_proj", ("down",)),
    ):
        x = randn("cpu", tokens, 320)[:, 64:]
        y, _ = model.get_submodule(f"{parent}.{name}")(x)
        assert error(y, as_quantized(x, kind) @ merged(values, parent, *parts).T) < BF16_ROUNDING


@pytest.mark.parametrize("name", KINDS)
def test_layers_compute_the_checkpoint_and_are_warm(name, tmp_path):
    kind, has_experts = KINDS[name], name != "fbgemm"
    values = write(tmp_path, kind, "qwen3_moe" if has_experts else "qwen3")
    config = host.configure(tmp_path)
    config.quant_config = pickle.loads(pickle.dumps(config.quant_config))  # As workers get it.
    with host.serve(config) as model:
        loaded = kernels_loaded("cpu")
        for tokens in 1, 7, 300:
            check_linears(model, values, kind, tokens)
            if has_experts:
                check_experts(model, values, kind, tokens)
        assert kernels_loaded("cpu") == loaded


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_moe", "fp8_block"),
        ("glm4_moe", "compressed_channel"),  # Shared experts and biases.
        ("llama", "fp8_block"),  # Through vLLM's Transformers backend.
        ("phi3", "fp8_dynamic"),  # Merged in the checkpoint, with one scale.
    ],
)
def test_models_match_their_twins(family, name, tmp_path):
    write(tmp_path, KINDS[name], family)
    tokens = torch.randint(256, [33])
    with host.serve(host.configure(tmp_path)) as model:
        host.logits(model, tokens[:5])  # vLLM's own warm-up is such a pass, the first with a cache.
        loaded = kernels_loaded("cpu")
        assert typical_error(host.logits(model, tokens), twin_logits(tmp_path, tokens)) < 0.1
        assert kernels_loaded("cpu") == loaded


@pytest.mark.parametrize("recipe", ["block", "rowwise", "tensor"])
def test_l5_vllms_loader_takes_what_from_pretrained_saves(recipe, tmp_path):
    write(tmp_path, KINDS["fp8_block"])
    skip = ["layers.0.self_attn", "o_proj"]
    from_pretrained(tmp_path / "twin", recipe, skip=skip).save_pretrained(tmp_path / "saved")
    tokens = torch.randint(256, [33])
    with host.serve(host.configure(tmp_path / "saved")) as model:
        assert (
            typical_error(host.logits(model, tokens), twin_logits(tmp_path, tokens)) < 0.15
        )  # It is rounded twice.


def test_l3_each_group_of_a_config_has_its_own_format(tmp_path):
    kinds = {"self_attn": KINDS["compressed_static"], "mlp": KINDS["compressed_channel"]}
    groups, tensors = {}, {}
    for part, kind in kinds.items():
        torch.manual_seed(0)
        write(tmp_path, kind)
        groups[part] = {**kind.config["config_groups"]["group_0"], "targets": [f"re:.*{part}.*"]}
        stored = load_file(tmp_path / "model.safetensors").items()
        tensors |= {name: t.clone() for name, t in stored if ("self_attn" in name) == (part == "self_attn")}
    rewrite(tmp_path, tensors, quantization_config={**kind.config, "config_groups": groups})
    tokens = torch.randint(256, [33])
    with host.serve(host.configure(tmp_path)) as model:
        block = model.model.layers[0]
        assert block.self_attn.o_proj.quant_method.format.recipe == "static"
        assert block.mlp.down_proj.quant_method.format.recipe == "mslk_row"
        assert (
            typical_error(host.logits(model, tokens), twin_logits(tmp_path, tokens)) < 0.15
        )  # Its twin has other codes.


@pytest.mark.parametrize(
    ("name", "width", "expert_parallel"),
    [("fp8_block", 384, False), ("fp8_static", 256, False), ("compressed_channel", 256, True)],
)
def test_two_ranks(name, width, expert_parallel, tmp_path):
    """A width of 384 cuts the experts' blocks of scales."""
    write(tmp_path, KINDS[name], moe_intermediate_size=width)
    tokens = torch.randint(256, [33])
    expected = twin_logits(tmp_path, tokens)
    config = host.configure(
        tmp_path,
        tensor_parallel_size=2,
        enable_expert_parallel=expert_parallel,
        distributed_executor_backend="mp",
    )

    def work(rank):
        torch.compiler.set_stance("force_eager")  # vLLM would take seconds to compile its sharded embedding.
        with host.serve(config, rank, tmp_path / "meeting") as model:
            experts = model.model.layers[1].mlp.experts.routed_experts
            assert experts.w2_weight.shape == ((2, 256, width) if expert_parallel else (4, 256, width // 2))
            host.logits(model, tokens[:5])
            loaded, logits = kernels_loaded("cpu"), host.logits(model, tokens)
            assert kernels_loaded("cpu") == loaded
            assert rank > 0 or typical_error(logits, expected) < 0.1

    host.on_two_ranks(work)


@pytest.mark.parametrize("name", ["fp8_block", "fp8_static", "modelopt"])
def test_reloading_weights_keeps_their_addresses(name, tmp_path):
    """Captured CUDA graphs hold those."""
    kind = KINDS[name]
    write(tmp_path, kind)
    config = host.configure(tmp_path)
    with host.serve(config) as model:
        addresses = [parameter.data_ptr() for parameter in model.parameters()]
        values = write(tmp_path, kind)
        reload.initialize_layerwise_reload(model)
        model.load_weights(get_model_loader(config.load_config).get_all_weights(config.model_config, model))
        reload.finalize_layerwise_reload(model, config.model_config)
        assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
        check_linears(model, values, kind, 7)
        check_experts(model, values, kind, 7)


@pytest.mark.parametrize("name", ["fp8_block", "fp8_static"])
def test_latent_attention_recovers_its_weights(name, tmp_path):
    values = write(tmp_path, KINDS[name], "deepseek_v3")
    with host.serve(host.configure(tmp_path)) as model:
        weight = get_and_maybe_dequant_weights(model.model.layers[0].self_attn.kv_b_proj, torch.bfloat16)
    assert error(weight, values["model.layers.0.self_attn.kv_b_proj.weight"]) < BF16_ROUNDING


@pytest.fixture
def quant_config(tmp_path):
    """For layers that a test builds itself, with a scale for each weight and each token."""
    write(tmp_path, KINDS["fp8_dynamic"], "qwen3")
    config = host.configure(tmp_path)
    with host.serve(config):
        yield config.quant_config


def make_experts(quant_config, top_k=2, **keywords):
    keywords = {"params_dtype": torch.bfloat16, "quant_config": quant_config, "prefix": "experts"} | keywords
    return FusedMoEFactory(4, top_k, 256, 128, **keywords).routed_experts


def limited(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5)


def shifted(y):
    gate, up = y.chunk(2, -1)
    return F.silu(2 * gate.clamp(max=0.5)) / 2 * (up.clamp(-0.5, 0.5) + 1)


@pytest.mark.parametrize(
    ("keywords", "activation"),
    [
        ({"swiglu_limit": 0.5}, limited),
        ({"activation": "relu2_no_mul", "ckpt_names": ("up", "down", None)}, lambda y: y.relu() ** 2),
        ({"has_bias": True}, swiglu),
        (
            {
                "activation": "swigluoai_uninterleave",
                "swiglu_limit": 0.5,
                "swiglu_alpha": 2,
                "swiglu_beta": 1,
            },
            shifted,
        ),
        ({"apply_router_weight_on_input": True, "top_k": 1}, swiglu),
    ],
)
def test_options_of_experts(keywords, activation, quant_config):
    layer, values = make_experts(quant_config, **keywords), []
    for name in "w13_weight", "w2_weight":
        weight, scale = getattr(layer, name), getattr(layer, f"{name}_scale")
        matrices = [quantized(torch.randn(weight.shape[1:]) / 16, "tensor") for _ in weight]
        for e, (codes, one_scale, _) in enumerate(matrices):
            weight[e], scale[e] = codes, one_scale
        values.append([matrix for _, _, matrix in matrices])
    biases = (layer.w13_bias.normal_(), layer.w2_bias.normal_()) if "has_bias" in keywords else None
    layer.quant_method.process_weights_after_loading(layer)

    x, (weights, ids) = randn("cpu", 9, 256), choices(9, top_k=layer.top_k)
    ids[-1] = -1  # Padding.
    out = run_experts(layer, x, weights, ids)
    if layer.apply_router_weight_on_input:
        x, weights = x * weights.bfloat16(), torch.ones_like(weights)
    expected = experts_reference(x, *values, weights, ids, KINDS["fp8_dynamic"], activation, biases)
    assert error(out, expected) < BF16_ROUNDING


def test_experts_that_kernjit_cannot_compute_are_refused(quant_config):
    for keywords, message in (
        ({"activation": "swigluoai"}, "interleaved"),
        ({"activation": "swiglustep"}, "no epilogue for the activation 'swiglustep'"),
        ({"activation": "gelu", "swiglu_limit": 7.0}, "swiglu_limit"),
        ({"swiglu_alpha": 1.702}, "swiglu_alpha"),
        ({"apply_router_weight_on_input": True}, "several experts"),
    ):
        with pytest.raises(ValueError, match=f"kernjit cannot serve experts: .*{message}"):
            make_experts(quant_config, **keywords)


def test_layers_that_differ_from_the_config_are_refused(quant_config):
    changed = copy.copy(quant_config)
    changed.weight_block_size = [64, 128]
    with pytest.raises(
        ValueError, match="kernjit cannot serve odd: expected an FP8 weight and a weight_scale"
    ):
        ReplicatedLinear(256, 256, quant_config=changed, prefix="odd")


@pytest.mark.parametrize(("skip_bias_add", "rank", "rows"), [(False, 0, 16), (True, 0, 32), (False, 1, 48)])
def test_warm_up_knows_who_adds_the_bias(skip_bias_add, rank, rows, quant_config):
    """Each case has a shape of its own, which no other has warmed."""
    keywords = {"params_dtype": torch.bfloat16, "quant_config": quant_config, "skip_bias_add": skip_bias_add}
    layer = RowParallelLinear(256, rows, **keywords)
    layer.tp_rank = rank
    layer.weight.data, layer.weight_scale[0], _ = quantized(torch.full([rows, 256], 2.0), "tensor")
    layer.bias.fill_(64)
    layer.quant_method.process_weights_after_loading(layer)
    loaded = kernels_loaded("cpu")
    y, _ = layer(torch.ones(3, 256, dtype=torch.bfloat16))
    assert (y == (512 if skip_bias_add or rank else 576)).all()
    assert kernels_loaded("cpu") == loaded


def test_batch_invariance_and_offloading_reach_the_kernels(tmp_path, monkeypatch):
    write(tmp_path, KINDS["fp8_block"])
    for special in False, True:
        config = host.configure(tmp_path)
        monkeypatch.setattr(envs, "VLLM_BATCH_INVARIANT", special)
        config.offload_config.uva.cpu_offload_gb = float(special)
        with host.serve(config) as model, rehearsal() as specs:
            x = torch.empty(2, 256, dtype=torch.bfloat16)
            model.model.layers[0].mlp.down_proj(x)
            run_experts(model.model.layers[1].mlp.experts.routed_experts, x, *choices(2))
        _, gemm, moe = specs.values()
        assert gemm.get("batch_invariant", False) == moe.get("batch_invariant", False) == special
        assert gemm.get("constant_weights", False) != special


def test_a_missing_scale_is_refused(quant_config):
    layer = ReplicatedLinear(256, 256, quant_config=quant_config, prefix="empty")
    with pytest.raises(ValueError, match=r"lacks empty\.weight_scale"):
        layer.quant_method.process_weights_after_loading(layer)


def test_unquantized_layers_stay_with_vllm(quant_config):
    quant_config.ignored_layers = ["plain", "experts"]
    linear = ReplicatedLinear(256, 256, quant_config=quant_config, prefix="plain")
    assert type(linear.quant_method) is UnquantizedLinearMethod
    method = make_experts(quant_config).quant_method
    assert type(method) is UnquantizedFusedMoEMethod
    assert method.experts_cls is UnquantizedFusedMoEMethod(method.moe).experts_cls


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"hf_overrides": {"architectures": ["ErgoForCausalLM"]}},
            "cannot serve ErgoForCausalLM: it needs a hook",
        ),
        ({"hf_overrides": {"quantization_config": {"quant_method": "hqq"}}}, 'quant_method is "hqq"'),
        ({"additional_config": {"kernjit": {"recipe": "block"}}}, "are for a 16-bit checkpoint"),
        ({"additional_config": {"kernjit": {"recipe": "nf4"}}}, "kernjit.recipe is 'nf4'"),
        ({"additional_config": {"kernjit": {"skip": "o_proj"}}}, "expected a list"),
        ({"additional_config": {"kernjit": {"fusion": False}}}, "expected an object with recipe, skip, fuse"),
        ({"quantization_config": {"linear": "fp8_per_block"}}, "cannot be combined"),
        ({"hf_overrides": {"quantization_config": GPTQ | {"desc_act": True}}}, "in activation order"),
        ({"moe_backend": "triton"}, "--moe-backend"),
        ({"enable_lora": True}, "LoRA on experts"),
    ],
)
def test_settings_are_refused(arguments, message, tmp_path):
    write(tmp_path, KINDS["fp8_block"])
    with pytest.raises(ValueError, match=message), host.serve(host.configure(tmp_path, **arguments)):
        pass


def test_narrow_blocks_are_refused(tmp_path):
    kind = KINDS["fp8_block"]
    write(tmp_path, kind._replace(config=kind.config | {"weight_block_size": [16, 16]}, weights=(16, 16)))
    with pytest.raises(ValueError, match="16 columns"), host.serve(host.configure(tmp_path)):
        pass


@pytest.mark.parametrize(
    "keywords",
    [
        {"renormalize": False},
        {"scoring_func": "sigmoid", "e_score_correction_bias": torch.rand(8), "routed_scaling_factor": 2.5},
        {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2, "routed_scaling_factor": 2.0},
        {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2, "scoring_func": "sigmoid"}
        | {"e_score_correction_bias": torch.rand(8)},
    ],
)
def test_route_chooses_as_vllm_does(keywords, quant_config):
    """Its reference has groups, and with one that is no restriction."""
    runner = FusedMoEFactory(8, 2, 256, 128, params_dtype=torch.bfloat16, prefix="experts", **keywords)
    config = vllm.config.get_current_vllm_config()
    config.compilation_config.cudagraph_capture_sizes = [8, 16]
    routing = routing_of(runner.routed_experts, config)
    logits, get_forward_context().is_padding = torch.randn(16, 8), torch.arange(16) >= 13
    ids, weights = routing(logits)
    keys = {"renormalize": True, "num_expert_group": 1, "topk_group": 1} | keywords
    keys.pop("use_grouped_topk", None)
    with torch.compiler.set_stance("force_eager"):
        their_weights, their_ids = grouped_topk(logits, logits, 2, **keys)
    dense = [
        torch.zeros(13, 8).scatter(1, i[:13].long(), w[:13])
        for i, w in ((ids, weights), (their_ids, their_weights))
    ]
    assert error(*dense) < 1e-6
    assert (ids[13:] == -1).all()


def test_other_routers_stay_vllms(quant_config):
    config = vllm.config.get_current_vllm_config()
    for i, keywords in enumerate([{"custom_routing_function": print}, {"scoring_func": "sqrtsoftplus"}]):
        assert routing_of(make_experts(quant_config, prefix=f"other{i}", **keywords), config) is None


@pytest.mark.parametrize(
    ("arguments", "sizes", "is_ours"),
    [
        ({}, {}, True),
        ({"kv_cache_dtype": "fp8"}, {}, True),
        ({}, {"head_dim": 96}, False),  # Its kernel would be the plain one.
        ({"attention_backend": "KERNJIT"}, {"head_dim": 96}, True),
        ({"attention_backend": "CPU_ATTN"}, {}, False),
        ({"block_size": 8}, {}, False),
    ],
)
def test_attention_is_kernjits_where_it_is_faster_or_asked_for(arguments, sizes, is_ours, tmp_path):
    write(tmp_path, KINDS["fp8_dynamic"], "qwen3", num_hidden_layers=1, **sizes)
    with host.serve(host.configure(tmp_path, **arguments)) as model:
        assert (model.model.layers[0].self_attn.attn.backend.name == "KERNJIT") == is_ours


def test_another_release_of_vllm_is_refused(tmp_path, monkeypatch):
    write(tmp_path, KINDS["fp8_block"])
    monkeypatch.setattr(vllm, "__version__", "0.37.1")
    for folder in tmp_path, tmp_path / "twin":
        with pytest.raises(ValueError, match=r"needs vLLM 0\.36, and this is 0\.37\.1"):
            host.configure(folder)


def test_vllm_is_unchanged_unless_asked(tmp_path):
    write(tmp_path, KINDS["fp8_block"])
    config = host.configure(tmp_path, quantization=None)
    assert config.model_config.quantization == "fp8"
    assert type(config.quant_config) is Fp8Config
    with host.serve(host.configure(tmp_path)):  # This puts the plugin's hooks in.
        pass
    config = host.configure(tmp_path / "twin", quantization=None)
    with host.serve(config, load=False) as model:
        assert config.quant_config is None
        assert model.model.layers[0].self_attn.attn.backend.name != "KERNJIT"


def test_registering_only_adds_names():
    code = """
        import sys
        from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        import kernjit.vllm
        kernjit.vllm.register()  # vLLM may load a plugin twice.
        assert QUANTIZATION_METHODS.count("kernjit") == 1
        print([name for name in ("kernjit.ops", "vllm.model_executor.layers.linear") if name in sys.modules])
    """
    assert run_python(code).splitlines()[-1] == "[]"
