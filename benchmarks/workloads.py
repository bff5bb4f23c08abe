"""Whole models beside stock torch.compile: time, peak memory and the first compilation."""

import functools
import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import models, peer
from benchmarks.processes import SPAWN, side_by_side
from benchmarks.timing import Row, Step, captured, copy_bandwidth, microseconds, wall_microseconds
from benchmarks.turns import Job, Measure

CACHES = "BENCHMARK_CACHES"  # the variable that names an empty folder for this run
BACKENDS = {"ours": "batch_invariant", "stock": "inductor"}


class Workload(NamedTuple):
    model: str
    step: Callable[..., Step]
    batch: int
    length: int
    graphs: bool = True
    dtype: torch.dtype = torch.bfloat16
    portable: bool = False


GPU = {
    "Llama decode, batch 1, KV 1024": Workload("llama", models.decode, 1, 1024),
    "Llama decode, batch 32, KV 1024": Workload("llama", models.decode, 32, 1024),
    "Llama decode, batch 1, no CUDA graphs": Workload("llama", models.decode, 1, 1024, graphs=False),
    "Llama padded prefill, 8 x 512": Workload("llama", models.prefill, 8, 512),
    "Llama prefill, 1 x 4096": Workload("llama", models.prefill, 1, 4096),
    "Llama forward and backward, 4 x 1024": Workload("llama", models.train, 4, 1024, graphs=False),
    "Qwen3-MoE decode, batch 16": Workload("qwen3-moe", models.decode, 16, 1024),
    "BERT-base, 64 x 128, bfloat16": Workload("bert", models.encode, 64, 128),
    "BERT-base, 64 x 128, float32": Workload("bert", models.encode, 64, 128, dtype=torch.float32),
    "ResNet-50, batch 32": Workload("resnet", models.classify, 32, 224),
}
TENFOLD = {
    "Llama prefill, 1 x 40960": Workload("llama", models.prefill, 1, 40960, graphs=False),
    "Llama decode, batch 320, KV 1024": Workload("llama", models.decode, 320, 1024, graphs=False),
}
QWEN = {
    name.replace("Llama", "Qwen2.5"): work._replace(model="qwen2.5") for name, work in GPU.items() if "Llama" in name
}
ARCHITECTURES = {
    "Qwen3.5 prefill, 1 x 1024": Workload("qwen3.5", models.prefill, 1, 1024),
    "Mamba-2 prefill, 1 x 1024": Workload("mamba2", models.prefill, 1, 1024),
    "U-Net step, batch 8, 64 x 64": Workload("unet", models.denoise, 8, 64),
}
PORTABLE = {
    f"Portable: {name}": GPU[name]._replace(portable=True)
    for name in GPU
    if re.search("KV 1024|padded prefill|float32|ResNet", name)
}
CPU = {
    "MiniLM, 32 x 128": Workload("minilm", models.encode, 32, 128, False, torch.float32),
    "SmolLM2 decode, batch 1, KV 256": Workload("smollm2", models.decode, 1, 256, False, torch.float32),
    "SmolLM2 prefill, 1 x 256": Workload("smollm2", models.prefill, 1, 256, False, torch.float32),
    "SmolLM2 decode, batch 1, KV 256, bfloat16": Workload("smollm2", models.decode, 1, 256, False),
    "SmolLM2 prefill, 1 x 256, bfloat16": Workload("smollm2", models.prefill, 1, 256, False),
}
ALL = GPU | TENFOLD | QWEN | ARCHITECTURES | PORTABLE | CPU


def use_caches(*names: object) -> None:
    """A folder of this run's, for these names alone."""
    folder = Path(os.environ[CACHES], *(re.sub(r"\W", "_", str(name)) for name in names))
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(folder), "TRITON_CACHE_DIR": str(folder)}


def _compiled_step(name: str, model: Any, backend: str) -> Step:
    work = ALL[name]
    use_caches(name, backend)
    options: Any = {"portable": True} if work.portable and backend == BACKENDS["ours"] else None
    run = torch.compile(model, backend=backend, fullgraph=True, dynamic=False, options=options)
    return work.step(model, run, work.batch, work.length)


@torch.no_grad()
def _first_call(name: str, backend: str) -> float:
    step = _compiled_step(name, models.build(ALL[name].model, ALL[name].dtype, "cuda"), backend)
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _peak_bytes(step: Step) -> int:
    """Over what is allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def _on_gpu(name: str) -> Measure:
    work, steps, row = ALL[name], {}, {}
    filler = SPAWN.Process(target=_first_call, args=(name, BACKENDS["stock"]), daemon=True)
    if name in ARCHITECTURES:  # which are slow to compile, so stock's cache is filled while ours compiles
        filler.start()
    model = models.build(work.model, work.dtype, "cuda")
    weights = torch.cuda.memory_allocated()
    for who, backend in BACKENDS.items():
        if who == "stock" and filler.is_alive():
            filler.join()
        others = torch.cuda.memory_allocated()
        steps[who] = _compiled_step(name, model, backend)
        steps[who]()
        row[f"{who}, peak, MB"] = (weights + torch.cuda.memory_allocated() - others + _peak_bytes(steps[who])) / 1e6
        torch.cuda.empty_cache()
    if work.graphs:
        steps = {who: captured(step) for who, step in steps.items()}
        if peer.installed() and work.model == "llama" and not work.portable:
            steps[peer.NAME] = peer.captured(work.step(model, model, work.batch, work.length))

    def measure() -> list[Row]:
        times = microseconds([*steps.values()], rounds=60) if work.graphs else wall_microseconds([*steps.values()])
        if work.graphs and work.step is models.decode and work.model in ("llama", "qwen2.5"):
            row["floor, µs"] = models.decoded_bytes(model, work.batch, work.length) / copy_bandwidth()
        columns = {f"{who}, µs": time for who, time in zip(steps, times, strict=True)}
        return [{"ratio": times[0] / times[1]} | columns | row]

    return measure


def _on_cpu(name: str) -> Measure:
    work = CPU[name]
    model = models.build(work.model, work.dtype, "cpu")
    steps = [_compiled_step(name, model, backend) for backend in BACKENDS.values()]
    steps.append(work.step(model, model, work.batch, work.length))
    for step in steps:
        step()

    def measure() -> list[Row]:
        ours, stock, eager = wall_microseconds(steps, rounds=25)
        return [{"ratio": ours / min(stock, eager), "ours, µs": ours, "stock, µs": stock, "eager, µs": eager}]

    return measure


def first_calls() -> list[Row]:
    """Each in a process of its own, beside its rival: in one process, the second would find PyTorch's caches warm."""
    jobs = [(name, backend) for name in GPU for backend in BACKENDS.values()]
    waits = side_by_side(_first_call, jobs, max(len(os.sched_getaffinity(0)) // 2, 1))
    return [
        {"workload": name, "ratio": ours / stock, "ours, s": ours, "stock, s": stock}
        for name, ours, stock in zip(GPU, waits[::2], waits[1::2], strict=True)
    ]


def jobs(names: Iterable[str]) -> dict[str, Job]:
    return {name: functools.partial(_on_cpu if name in CPU else _on_gpu, name) for name in names}
