"""How long a user waits, at a model's real depth. Each figure comes from a new process with caches of its own."""

import copy
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import bi_compile
from benchmarks import models
from benchmarks.processes import SPAWN, side_by_side
from benchmarks.timing import Row, wall_microseconds
from benchmarks.workloads import BACKENDS, CACHES
from bi_compile.kernels.runtime.waits import seconds_waited

MODEL, DEPTH, SHALLOW = "qwen3-1.7b", 28, 4
STEPS = {"prefill, 8 x 512": (models.prefill, 8, 512), "training step, 4 x 1024": (models.train, 4, 1024)}
_WRAPS = "import sys\nif sys.argv[1] == 'ours':\n    import bi_compile\n    bi_compile.wrap(model)\n"
PROGRAMS = {
    "MiniLM, first encode of 32 sentences": f"""
from sentence_transformers import SentenceTransformer
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
{_WRAPS}model.encode([" ".join(["a short sentence"] * length) for length in range(1, 33)])""",
    "SmolLM2, first generate of 4 x 32 tokens": f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name, padding_side="left")
{_WRAPS}prompts = ["Tell me about " + "the sea and " * length for length in range(4)]
model.generate(**tokenizer(prompts, padding=True, return_tensors="pt"), min_new_tokens=32, max_new_tokens=32)""",
}


def _caches(*names: object) -> dict[str, str]:
    folder = str(Path(os.environ[CACHES], "-".join("".join(filter(str.isalnum, str(each))) for each in names)))
    return {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _row(name: str, ours: float, other: float, unit: str = "s") -> Row:
    print(f"{name}: {ours:.1f} and {other:.1f} {unit}", file=sys.stderr, flush=True)
    return {"workload": name, "ratio": ours / other, f"ours, {unit}": ours, f"other, {unit}": other}


def _generate(model: Any, batch: int = 16, length: int = 64, steps: int = 96, **settings: Any) -> None:
    """Row i has 3 i pads on its left."""
    inputs = models.left_padded(models.tokens(model, batch, length), 3 * torch.arange(batch))
    del inputs["position_ids"]
    model.generate(**inputs, min_new_tokens=steps, max_new_tokens=steps, do_sample=False, pad_token_id=0, **settings)


def _first_answer(who: str) -> float:
    os.environ |= _caches("answer", who)
    model = models.build(MODEL, torch.bfloat16, "cuda")
    return _seconds(lambda: _generate(bi_compile.wrap(model) if who == "ours" else model))


def first_answers() -> list[Row]:
    jobs, states = [(who,) for who in BACKENDS], ("cold", "warm")
    return [_row(f"First generate, {state} caches", *side_by_side(_first_answer, jobs, 2)) for state in states]


def _all_compiling(depth: int) -> list[float]:
    """With the default cache, and then with a static one too. Our own kernels' builds count."""
    os.environ |= _caches("all", depth)
    model = bi_compile.wrap(models.build(MODEL, torch.bfloat16, "cuda", num_hidden_layers=depth), compile=True)
    waits = []
    for cache in ("dynamic", "static"):
        for batch, length, steps in ((16, 64, 96), (1, 9, 4), (1, 1, 4), (3, 700, 4), (64, 200, 4)):
            _generate(model, batch, length, steps, cache_implementation=cache)
        waits.append(seconds_waited())
    return waits


def _stock_static_generate() -> float:
    os.environ |= _caches("static")
    model = models.build(MODEL, torch.bfloat16, "cuda")
    return _seconds(lambda: _generate(model, cache_implementation="static"))


@torch.no_grad()
def _whole_graph(name: str, who: str, everyone_ready: Any, turn: Any) -> list[float]:
    """The first call's seconds. For our backend, also the milliseconds of a wrapped model's step, and of its own."""
    os.environ |= _caches(name, who)
    (step_of, *sizes), steps = STEPS[name], []
    try:
        model = models.build(MODEL, torch.bfloat16, "cuda")
        steps.append(step_of(model, torch.compile(model, backend=BACKENDS[who], fullgraph=True, dynamic=False), *sizes))
        first = _seconds(steps[0])
        print(f"compiled: {name}, {who}: {first:.1f} s", file=sys.stderr, flush=True)
        if who == "ours":
            twin = bi_compile.wrap(copy.deepcopy(model), compile=True)
            steps.insert(0, step_of(twin, twin, *sizes))
            for step in steps:  # `wrap` changes transformers' tables, so the whole graph is traced again
                step()
    finally:
        torch.cuda.empty_cache()
        everyone_ready.wait()
    with turn:
        return [first, *(each / 1e3 for each in wall_microseconds(steps, rounds=41))] if who == "ours" else [first]


def _then_wait(everyone_ready: Any, work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        print(f"compiled: {work.__name__}{arguments}: {(seconds := work(*arguments))} s", file=sys.stderr, flush=True)
        return seconds
    finally:
        everyone_ready.wait()


def _call(work: Callable[..., Any], arguments: Any) -> Any:
    return work(*arguments)


def compile_times() -> list[Row]:
    with SPAWN.Manager() as manager:
        ready, turn = manager.Barrier(3 + len(STEPS) * len(BACKENDS)), manager.Lock()
        waits = [(_all_compiling, DEPTH), (_all_compiling, SHALLOW), (_stock_static_generate,)]
        jobs: list[Any] = [(_then_wait, (ready, *each)) for each in waits]
        jobs += [(_whole_graph, (name, who, ready, turn)) for name in STEPS for who in BACKENDS]
        deep, shallow, static, *whole = side_by_side(_call, jobs, len(jobs))
    rows = [
        _row("All compiling, over stock's first static-cache generate", deep[1], static),
        _row("The same, with the default cache alone", deep[0], static),
        _row(f"All compiling, at {DEPTH} layers over {SHALLOW}", deep[1], shallow[1]),
    ]
    for name, (first, wrapped, own), (stock,) in zip(STEPS, whole[::2], whole[1::2], strict=True):
        rows.append(_row(f"First call of the whole graph, over stock: {name}", first, stock))
        rows.append(_row(f"Wrapped, over the whole graph: {name}", wrapped, own, "ms"))
    return rows


def on_cpu() -> list[Row]:
    """From the start of the process to its end. A run that is not timed downloads the model."""

    def run(name: str, who: str) -> float:
        command, variables = [sys.executable, "-c", PROGRAMS[name], who], os.environ | _caches(name, who)
        return _seconds(lambda: subprocess.run(command, env=variables | {"CUDA_VISIBLE_DEVICES": ""}, check=True))

    rows = []
    for name in PROGRAMS:
        run(name, "download")
        rows += [_row(f"{name}, {state} caches", run(name, "ours"), run(name, "stock")) for state in ("cold", "warm")]
    return rows
