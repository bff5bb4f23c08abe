"""Prints each table as Markdown. Graphs are compiled side by side; each pair is then timed in turn in one process."""

import argparse
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from benchmarks import engines, gemm, llama, sampling
from benchmarks.timing import captured, microseconds

BACKENDS = ("batch_invariant", "inductor")
KERNEL_TABLES = {"gemm": gemm.report, "engines": engines.report, "sampling": sampling.report}
SPAWN = multiprocessing.get_context("spawn")


def side_by_side(work: Callable[..., Any], jobs: Iterable[tuple[Any, ...]], workers: int) -> list[Any]:
    with ProcessPoolExecutor(workers, SPAWN, max_tasks_per_child=1) as pool:
        return list(pool.map(work, *zip(*jobs, strict=True)))


@torch.no_grad()
def run_once(name: str, backend: str) -> list[int]:
    """Fills the cache, and returns the bits of a way's logits."""
    if name in llama.WAYS:
        return llama.WAYS[name](backend).view(torch.int16).tolist()
    llama.ROWS[name](backend)()
    return []


@torch.no_grad()
def time_row(name: str, everyone_ready: Any, turn: Any) -> str:
    try:
        steps = [llama.ROWS[name](backend) for backend in BACKENDS]
        replays = [captured(step) for step in steps]
        torch.cuda.synchronize()
    finally:
        everyone_ready.wait()
    with turn:
        ours, stock = microseconds(replays, rounds=60)
    return f"| {name} | {ours:.0f} | {stock:.0f} | {ours / stock:.2f} |"


def report_bits(bits: dict[tuple[str, str], list[int]]) -> None:
    print("\n| Logits that differ from the sample alone | ours | stock |\n|---|---|---|")
    alone, *others = llama.WAYS
    for name in others:
        counts = [sum(a != b for a, b in zip(bits[name, each], bits[alone, each], strict=True)) for each in BACKENDS]
        print(f"| {name} | {counts[0]:,} | {counts[1]:,} |", flush=True)


def report_speed() -> None:
    with SPAWN.Manager() as manager:
        signals = manager.Barrier(len(llama.ROWS)), manager.Lock()
        lines = side_by_side(time_row, [(name, *signals) for name in llama.ROWS], len(llama.ROWS))
    print(
        "\n| Llama, under CUDA graphs | ours, µs | stock, µs | ratio |\n|---|---|---|---|", *lines, sep="\n", flush=True
    )


def main() -> None:
    tables = {"bits": [*llama.WAYS], "speed": [*llama.ROWS], **{name: [] for name in KERNEL_TABLES}}
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=tables, default=[*tables], help="the tables to print")
    chosen = parser.parse_args().only
    if not torch.cuda.is_available():
        parser.exit(1, "The benchmarks need a CUDA GPU.\n")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)

    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    workers = max(1, min(os.cpu_count() or 1, torch.cuda.mem_get_info()[0] // 5_500_000_000))
    jobs = list(itertools.product((name for table in chosen for name in tables[table]), BACKENDS))
    results = side_by_side(run_once, jobs, workers) if jobs else []
    if "bits" in chosen:
        report_bits(dict(zip(jobs, results, strict=True)))
    if "speed" in chosen:
        report_speed()
    for name in filter(chosen.__contains__, KERNEL_TABLES):
        KERNEL_TABLES[name]()
