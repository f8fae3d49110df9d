"""Times each format of weights beside cuBLAS in bf16 and, if it is installed, Humming, in one run on a GPU.

python tools/bench/formats.py [--seed 0] [--draws 8] [--sustain 0.5] [FORMAT...]
"""

import argparse
import copy
import dataclasses
import functools
import importlib.util
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

import kernjit
from timers import gpu_seconds, graphed, medians, randn, sustained_seconds

# The hidden size, all query heads, all key heads and the MLP, of models that the cost model has not seen.
MODELS = (
    (3072, 3072, 1024, 8192),
    (6144, 6144, 1024, 16384),
    (4096, 4096, 512, 13696),
    (2048, 2048, 1024, 6144),
)
RANGES = {"up to 96 tokens": (1, 96), "from 200": (200, 6000)}
ROTATION_BYTES, FEWEST_CALLS, LONG_SECONDS = 200e6, 12, 100e-6
LARGEST_ERROR = 6e-3  # Of a result in bf16, with fast accumulation.
Side = tuple[
    Callable[[Any], Tensor], Any, int
]  # A product as a function of its weights, those, and their bytes.
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


@dataclasses.dataclass(eq=False)
class Format:
    codes: str
    block: tuple[int, int]
    recipe: Any = None  # Of the tokens, unless they stay in bf16.
    fast_accum: bool = False
    humming: dict[str, str] | None = None


_E2M1, _INT4 = {"dtype": "float4e2m1"}, {"dtype": "uint4"}
_GROUPS: dict[str, Any] = {"preset": "vllm_group", "scale_layout": "gemm"}  # As a loaded model has them.
FORMATS = {
    "nvfp4": Format(
        "nvfp4", (1, 16), humming=_E2M1 | {"scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
    ),
    "int4-128": Format("int4", (1, 128), humming=_INT4),
    "int4-32": Format("int4", (1, 32), humming=_INT4),
    "mxfp4-fast": Format("mxfp4", (1, 32), "fbgemm_row", True, _E2M1 | {"scale_dtype": "float8e8m0"}),
    "mxfp4-fp8": Format("mxfp4", (1, 32), _GROUPS),
    "int4-128-fp8": Format("int4", (1, 128), _GROUPS),
    "mxfp8": Format("e4m3", (1, 32)),
    "32x32": Format("e4m3", (32, 32)),
    "32x32-fp8": Format("e4m3", (32, 32), _GROUPS | {"block": (1, 32)}),
}


def draw_shapes(seed: int, draws: int, least: int, most: int) -> list[tuple[int, int, int]]:
    """M is log-uniform, with one from each of `draws` equal parts of its range."""
    layers = [
        layer
        for hidden, query, key, inner in MODELS
        for layer in ((query + 2 * key, hidden), (hidden, query), (2 * inner, hidden), (hidden, inner))
    ]
    draw = random.Random(seed + least)
    return [
        (round(least * (most / least) ** ((i + draw.random()) / draws)), *draw.choice(layers))
        for i in range(draws)
    ]


@functools.cache
def random_weights(form: Format, n: int, k: int) -> tuple[Any, Tensor]:
    """As kernjit takes them, and their values."""
    rows, columns = form.block
    scales = (1 + 3 * torch.rand(n // rows, k // columns)) / 64
    if form.codes in ("mxfp4", "e4m3"):
        stored = scales.to(torch.float8_e8m0fnu)
    else:
        stored = scales.to(torch.float8_e4m3fn if form.codes == "nvfp4" else torch.bfloat16)
    factors = stored.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    if form.codes == "e4m3":
        codes = torch.randn(n, k).to(torch.float8_e4m3fn)
        return kernjit.Quantized(codes, stored, form.block), codes.float() * factors
    codes = torch.randint(16, (n, k), dtype=torch.uint8)
    values = codes.float() - 8 if form.codes == "int4" else torch.tensor(E2M1)[codes.int()]
    keys: Any = {"format": form.codes, "tensor_scale": torch.ones(1) if form.codes == "nvfp4" else None}
    return kernjit.pack4(codes[:, ::2] | codes[:, 1::2] << 4, stored, **keys), values * factors


@functools.cache
def humming_layer(form: Format, n: int, k: int) -> Any:
    from humming.layer import HummingLayer

    weights = {**(form.humming or {}), "group_size": form.block[1]}
    inputs = {"dtype": "float8e4m3" if form.recipe else "bfloat16"}
    layer = HummingLayer(n, k, weights, inputs, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_unquantized(random_weights(form, n, k)[1])
    layer.transform()
    return layer


in_bf16 = functools.cache(Tensor.bfloat16)


class Row:
    def __init__(self, name: str, m: int, n: int, k: int) -> None:
        self.name, self.shape, form = name, (m, n, k), FORMATS[name]
        with torch.device("cuda"):
            weights, self.values = random_weights(form, n, k)
        x = randn(m, k)
        a: Any = kernjit.quantize(x, form.recipe) if form.recipe else x
        self.tokens = kernjit.dequantize(a, dtype=torch.float32) if form.recipe else x
        size, plain = weights.q.nbytes, in_bf16(self.values)
        self.sides: dict[str, Side] = {
            "kernjit": (functools.partial(kernjit.gemm, a, fast_accum=form.fast_accum), weights, size),
            "cuBLAS": (functools.partial(torch.nn.functional.linear, x), plain, plain.nbytes),
        }
        if form.humming and importlib.util.find_spec("humming"):
            from humming.tune import get_heuristics_config

            layer = humming_layer(form, n, k)
            codes, scale = (a.q, a.scale.view(-1, 1)) if form.recipe else (x, None)
            plan = get_heuristics_config(layer.humming_config, m)  # Or it compiles for every M.
            self.sides["Humming"] = lambda own: own(codes, input_scale=scale, tuning_config=plan), layer, size

    def compile(self) -> None:
        for multiply, weights, _ in self.sides.values():
            multiply(weights)

    def error(self) -> float:
        multiply, weights, _ = self.sides["kernjit"]
        want = self.tokens.double() @ self.values.double().T
        return float((multiply(weights) - want).norm() / want.norm())

    def seconds(self, sustain: float) -> dict[str, float]:
        graphs, copies = {}, {}
        for side, (multiply, weights, size) in self.sides.items():
            some = [copy.deepcopy(weights) for _ in range(min(math.ceil(ROTATION_BYTES / size), 64))]
            copies[side] = some * math.ceil(FEWEST_CALLS / len(some))
            graphs[side] = graphed(functools.partial(call_each, multiply, copies[side]))
        times = medians(graphs, functools.partial(gpu_seconds, calls=1), 7)
        if times["kernjit"] / len(copies["kernjit"]) > LONG_SECONDS:
            times = {side: sustained_seconds(graph, sustain) for side, graph in graphs.items()}
        return {side: seconds / len(copies[side]) for side, seconds in times.items()}


def call_each(multiply: Callable[[Any], Tensor], copies: list[Any]) -> None:
    for weights in copies:
        multiply(weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=list(FORMATS), help=", ".join(FORMATS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=8, help="of few tokens, and of many")
    parser.add_argument("--sustain", type=float, default=0.5, help="seconds for each side of a long product")
    arguments = parser.parse_args()
    if unknown := set(arguments.formats) - set(FORMATS):
        parser.error(f"no format {unknown.pop()}: expected {', '.join(FORMATS)}")
    rows = [
        (tokens, Row(name, *shape))
        for name in arguments.formats
        for tokens, bounds in RANGES.items()
        for shape in draw_shapes(arguments.seed, arguments.draws, *bounds)
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(Row.compile, [row for _, row in rows]))

    print(f"{torch.cuda.get_device_name()}: µs, and each rival's over kernjit's")
    ratios = defaultdict(list)
    for tokens, row in rows:
        error, times = row.error(), row.seconds(arguments.sustain)
        ours = times.pop("kernjit")
        cells = [f"{side} {seconds * 1e6:7.1f} {seconds / ours:5.2f}" for side, seconds in times.items()]
        print(f"{row.name:13}{row.shape!s:21}{ours * 1e6:7.1f}, error {error:.1e}", *cells, sep=" | ")
        if not error < LARGEST_ERROR:
            raise SystemExit("that result is wrong")
        for side, seconds in times.items():
            ratios[row.name, tokens, side].append(seconds / ours)
    for (name, tokens, side), each in ratios.items():
        print(f"{name:13}{tokens:17}{side:8}{statistics.geometric_mean(each):5.2f}, worst {min(each):.2f}")


if __name__ == "__main__":
    main()
