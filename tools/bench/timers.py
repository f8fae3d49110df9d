"""What the benchmark scripts share."""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

import kernjit

Work = Callable[[], object]


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def host_seconds(work: Work, calls: int = 200) -> float:
    """So few calls never fill the GPU's queue, which would make the host wait."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def gpu_seconds(work: Work, calls: int = 4) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()  # The host gets ahead.
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / calls


def sustained_seconds(work: Work, duration: float) -> float:
    """At the power limit: the mean over the second half of a long run."""
    samples: list[float] = []
    end = time.perf_counter() + duration
    while len(samples) < 2 or time.perf_counter() < end:
        samples.append(gpu_seconds(work, calls=1))
    return statistics.mean(samples[len(samples) // 2 :])


def medians(works: Mapping[str, Work], timer: Callable[[Work], float], rounds: int) -> dict[str, float]:
    """The rivals take turns, so that they meet the same clocks and temperatures."""
    for work in works.values():
        work()
    samples = [[timer(work) for work in works.values()] for _ in range(rounds)]
    return dict(zip(works, map(statistics.median, zip(*samples, strict=True)), strict=True))


def peak_bytes(work: Work) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before


def graphed(work: Work) -> Work:
    """Replays `work` from a CUDA graph. The caller keeps its operands alive."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()  # Whatever it sets up on first use cannot be captured.
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph.replay


def run_suites(parser: argparse.ArgumentParser, *known: Callable[[argparse.Namespace], None]) -> None:
    suites = {suite.__name__: suite for suite in known}
    parser.add_argument("suites", nargs="*", default=list(suites))
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(suites):
        parser.error(f"no suite {unknown.pop()}: expected {', '.join(suites)}")
    on_cpu = getattr(arguments, "cpu", False)
    if not (on_cpu or torch.cuda.is_available()):
        parser.error("PyTorch finds no GPU")
    device = "cpu" if on_cpu else torch.cuda.get_device_name()
    print(f"{device}, PyTorch {torch.__version__}, kernjit {kernjit.__version__}")
    for name in arguments.suites:
        suites[name](arguments)
