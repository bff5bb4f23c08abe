"""Whole models beside stock torch.compile: time, peak memory and the first compilation."""

import contextlib
import faulthandler
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from benchmarks import models, peer
from benchmarks.processes import SPAWN, side_by_side
from benchmarks.timing import Row, Step, captured, copy_bandwidth, microseconds, wall_microseconds

BACKENDS = {"ours": "batch_invariant", "stock": "inductor"}


class Workload(NamedTuple):
    model: str
    step: Callable[..., Step]
    batch: int
    length: int
    graphs: bool = True
    dtype: torch.dtype = torch.bfloat16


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
CPU = {
    "MiniLM, 32 x 128": Workload("minilm", models.encode, 32, 128, False, torch.float32),
    "SmolLM2 decode, batch 1, KV 256": Workload("smollm2", models.decode, 1, 256, False, torch.float32),
    "SmolLM2 prefill, 1 x 256": Workload("smollm2", models.prefill, 1, 256, False, torch.float32),
}


def _first_call(work: Workload, model: Any, backend: str) -> tuple[Step, float]:
    """What a process pays once for its first graph of any kind, such as imports, is not counted."""
    torch.compile(lambda x: x.exp().sum(), backend=backend)(torch.ones(99, device=model.device))
    work.step(model, torch.compile(model, backend="eager", fullgraph=True, dynamic=False), work.batch, work.length)()
    step = work.step(
        model, torch.compile(model, backend=backend, fullgraph=True, dynamic=False), work.batch, work.length
    )
    start = time.perf_counter()
    step()
    return step, time.perf_counter() - start


def _peak_bytes(step: Step) -> int:
    """Over what is allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


@contextlib.contextmanager
def _cold_caches() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
        yield


@torch.no_grad()
@_cold_caches()
def _on_gpu(name: str, everyone_ready: Any, turn: Any) -> Row:
    faulthandler.enable()
    work, steps, row = (GPU | TENFOLD)[name], {}, {}
    try:
        model = models.build(work.model, work.dtype, "cuda")
        weights = torch.cuda.memory_allocated()
        for who, backend in BACKENDS.items():
            others = torch.cuda.memory_allocated()
            steps[who], row[f"{who}, first call, s"] = _first_call(work, model, backend)
            row[f"{who}, peak, MB"] = (weights + torch.cuda.memory_allocated() - others + _peak_bytes(steps[who])) / 1e6
            torch.cuda.empty_cache()
        if work.graphs:
            steps = {who: captured(step) for who, step in steps.items()}
            if peer.installed() and work.model == "llama":
                steps[peer.NAME] = peer.captured(work.step(model, model, work.batch, work.length))
        torch.cuda.synchronize()
        print(f"compiled: {name}", file=sys.stderr, flush=True)
    finally:
        everyone_ready.wait()
    with turn:
        times = microseconds([*steps.values()], rounds=60) if work.graphs else wall_microseconds([*steps.values()])
        if work.graphs and (work.model, work.step) == ("llama", models.decode):
            row["floor, µs"] = models.decoded_bytes(model, work.batch, work.length) / copy_bandwidth()
        torch.cuda.empty_cache()
        print(f"timed: {name}: {times[0] / times[1]:.2f}", file=sys.stderr, flush=True)
    return (
        {"workload": name, "ratio": times[0] / times[1]}
        | dict(zip((f"{who}, µs" for who in steps), times, strict=True))
        | row
    )


@torch.no_grad()
@_cold_caches()
def _on_cpu(name: str) -> Row:
    work = CPU[name]
    model = models.build(work.model, work.dtype, "cpu")
    steps, waits = zip(*(_first_call(work, model, backend) for backend in BACKENDS.values()), strict=True)
    ours, stock, eager = wall_microseconds([*steps, work.step(model, model, work.batch, work.length)])
    row = {
        "workload": name,
        "ratio": ours / min(stock, eager),
        "ours, µs": ours,
        "stock, µs": stock,
        "eager, µs": eager,
    }
    return row | {f"{who}, first call, s": wait for who, wait in zip(BACKENDS, waits, strict=True)}


def on_gpu(names: Iterable[str] = GPU) -> list[Row]:
    """The rows are compiled side by side, and then timed in turn."""
    names = list(names)
    with SPAWN.Manager() as manager:
        signals = manager.Barrier(len(names)), manager.Lock()
        return side_by_side(_on_gpu, [(name, *signals) for name in names], len(names))


def on_cpu() -> list[Row]:
    return side_by_side(_on_cpu, [(name,) for name in CPU], 1)
