"""Times vLLM's engine with and without the plugin, on one FP8 checkpoint, and checks both against bf16.

The engines start side by side, since that is mostly the host's work, and are then timed in turn.
"""

import argparse
import collections
import json
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

import kernjit.transformers

CONTEXT, PREFILL, BATCHES, STEPS = 1024, 4096, (1, 16, 128), 40
_QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 40960}
SIZES = {
    "dense": ("qwen3", {"hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8}),
    "moe": ("qwen3_moe", {"hidden_size": 2048, "num_key_value_heads": 4, "norm_topk_prob": True}),
}
ENGINES: dict[str, dict[str, Any]] = {
    "vllm": {},
    "kernjit": {"quantization": "kernjit"},
    "kernjit, FP8 cache": {"quantization": "kernjit", "kv_cache_dtype": "fp8"},
}
Text = tuple[
    list[int], list[int], list[float]
]  # A prompt, the tokens that followed, and their log probabilities.


def sampling(tokens: int, **keys: Any) -> Any:
    from vllm import SamplingParams

    return SamplingParams(temperature=0, ignore_eos=True, detokenize=False, max_tokens=tokens, **keys)


def write_texts(llm: Any, prompts: list[list[int]]) -> list[Text]:
    """The second round finds its prompts' beginnings in the prefix cache."""
    texts = []
    for some in prompts, [prompt[:-7] for prompt in prompts]:
        for output in llm.generate(
            [{"prompt_token_ids": each} for each in some], sampling(16, logprobs=0), use_tqdm=False
        ):
            (made,) = output.outputs
            chosen = [step[token].logprob for token, step in zip(made.token_ids, made.logprobs, strict=True)]
            texts.append((output.prompt_token_ids, list(made.token_ids), chosen))
    return texts


def gpu_milliseconds(owner: Any, method: str, work: Callable[[], object]) -> float:
    """The median time on the GPU of the calls of one method, while `work` runs."""
    stock, events = getattr(owner, method), []

    def timed(*arguments: Any, **keywords: Any) -> Any:
        events.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        events[-1][0].record()
        result = stock(*arguments, **keywords)
        events[-1][1].record()
        return result

    setattr(owner, method, timed)
    work()
    setattr(owner, method, stock)
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in events))


def print_kernels(title: str, work: Callable[[], object]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    times = collections.defaultdict(list)
    for event in profile.events() or ():
        times[event.name[:90]].append(event.device_time)
    rows = sorted(times.items(), key=lambda row: -sum(row[1]))[:16]
    print(
        title, *(f"{len(each):5} x {statistics.mean(each):8.1f} us  {name}" for name, each in rows), sep="\n"
    )


def time_steps(llm: Any, name: str, profiles: bool) -> dict[str, float]:
    """A decode step's one CUDA graph holds the layers, and not the output layer or the sampler."""
    engine, times = llm.llm_engine, {}

    def prompt(tokens: int) -> dict[str, list[int]]:
        return {"prompt_token_ids": torch.randint(engine.model_config.get_vocab_size(), [tokens]).tolist()}

    def steps() -> None:
        for _ in range(STEPS):
            engine.step()

    def prefill() -> Any:
        return llm.generate(prompt(PREFILL), sampling(1), use_tqdm=False)

    for batch in BATCHES:
        for i in range(batch):
            engine.add_request(f"{name} {profiles} {batch} {i}", prompt(CONTEXT - STEPS), sampling(4 * STEPS))
        running: set[str] = set()
        while len(running) < batch:
            running.update(output.request_id for output in engine.step())
        if profiles:
            print_kernels(f"{name}, batch {batch}", engine.step)
        else:
            times[f"GPU, batch {batch}"] = gpu_milliseconds(torch.cuda.CUDAGraph, "replay", steps)
            start = time.perf_counter()
            steps()
            times[f"wall, batch {batch}"] = (time.perf_counter() - start) / STEPS * 1e3
        engine.abort_request(list(running))
        while engine.has_unfinished_requests():
            engine.step()
    if profiles:
        print_kernels(f"{name}, prefill", prefill)
    else:
        (model,) = llm.apply_model(lambda model: model)
        times["GPU, prefill"] = gpu_milliseconds(model, "forward", lambda: [prefill() for _ in range(7)])
    return times


def measure(name: str, keys: dict[str, Any], prompts: list[list[int]], turns: Any, profiles: bool) -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    everyone, one_at_a_time = turns
    try:
        llm = LLM(**keys)
        texts = write_texts(llm, prompts)
    finally:
        everyone.wait()
    times = {}
    with one_at_a_time:
        if "speculative_config" not in keys:  # A step then has no fixed size.
            times = time_steps(llm, name, profiles=False)
            print(name, json.dumps(times), flush=True)  # In case a later engine hangs.
        if profiles:  # Last, since the profiler slows later launches.
            time_steps(llm, name, profiles=True)
        del llm
    return times, texts


def distance(reference: Any, texts: list[Text]) -> float:
    """The mean absolute difference of the chosen tokens' log probabilities."""
    differences = []
    for prompt, tokens, found in texts:
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + tokens], device=reference.device)).logits[
                0, len(prompt) - 1 : -1
            ]
        expected = logits.float().log_softmax(-1)[range(len(tokens)), tokens].cpu()
        differences.append((expected - torch.tensor(found)).abs())
    return float(torch.cat(differences).mean())


def reference_model(source: str, layers: int) -> Any:
    models = transformers.AutoModelForCausalLM
    if source not in SIZES:
        return models.from_pretrained(source, dtype=torch.bfloat16, device_map="cuda")
    kind, sizes = SIZES[source]
    config = transformers.AutoConfig.for_model(kind, **_QWEN3, **sizes, num_hidden_layers=layers)
    with torch.device("cuda"):
        return models.from_config(config, dtype=torch.bfloat16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", help="dense or moe, for random weights of Qwen3's sizes; or a 16-bit checkpoint"
    )
    parser.add_argument("--layers", type=int, default=12, help="of random weights")
    parser.add_argument(
        "--prompts", type=Path, help="a JSON list of lists of token ids; by default they are random"
    )
    parser.add_argument(
        "--engines", type=json.loads, default=ENGINES, help="JSON: for each name, keywords of LLM"
    )
    parser.add_argument("--recipe", default="block", help="of the FP8 checkpoint")
    parser.add_argument("--speculate", action="store_true", help="check n-gram speculation, and time nothing")
    parser.add_argument("--profile", action="store_true", help="also print each step's kernels")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    reference = reference_model(arguments.model, arguments.layers).eval()
    config = reference.config
    prompts = torch.randint(config.vocab_size, [8, 50]).repeat(1, 4).tolist()
    prompts = json.loads(arguments.prompts.read_text()) if arguments.prompts else prompts
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * head_size
    keys = {
        "skip_tokenizer_init": True,
        "max_model_len": PREFILL + 16,
        "max_num_seqs": max(BATCHES),
        "max_num_batched_tokens": PREFILL,
        "gpu_memory_utilization": 0.05,  # The engines share the GPU.
        "kv_cache_memory_bytes": token_bytes * max(BATCHES) * (CONTEXT + 4 * STEPS),
        "compilation_config": {"cudagraph_capture_sizes": list(BATCHES)},
        "kernel_config": {"enable_jit_warmup": False},  # It compiles samplers that are not used here.
    }
    if arguments.speculate:
        keys["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    spawn, engines = multiprocessing.get_context("spawn"), arguments.engines
    with tempfile.TemporaryDirectory() as folder, spawn.Manager() as manager:
        reference.save_pretrained(f"{folder}/bf16")
        kernjit.transformers.from_pretrained(
            f"{folder}/bf16", arguments.recipe, device_map="cuda"
        ).save_pretrained(folder)
        torch.cuda.empty_cache()
        turns = manager.Barrier(len(engines)), manager.Lock()
        with ProcessPoolExecutor(len(engines), spawn) as pool:
            running = {
                name: pool.submit(
                    measure, name, keys | {"model": folder} | own, prompts, turns, arguments.profile
                )
                for name, own in engines.items()
            }

    print(
        torch.cuda.get_device_name(),
        f"with {config.num_hidden_layers} layers; ms, and the first engine's over each",
    )
    first: dict[str, float] = {}
    for name, done in running.items():
        if done.exception() is not None:
            traceback.print_exception(done.exception())
            continue
        times, texts = done.result()
        first = first or times
        print(f"{name}: log probabilities differ from bf16's by {distance(reference, texts):.4f}")
        for row, milliseconds in times.items():
            print(f"  {row:16} {milliseconds:8.3f} {first[row] / milliseconds:6.2f}")
    if any(done.exception() for done in running.values()):
        raise SystemExit("an engine failed")


if __name__ == "__main__":
    main()
