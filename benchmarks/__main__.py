"""Prints each table as Markdown. Graphs are compiled side by side in other processes, then timed in turn in this one."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks import gemm, llama
from benchmarks.timing import captured, microseconds

BACKENDS = ("batch_invariant", "inductor")


@torch.no_grad()
def fill_cache(name: str, backend: str) -> None:
    if name in llama.WAYS:
        llama.WAYS[name](backend)
    else:
        llama.ROWS[name](backend)()


def compile_side_by_side(names: list[str]) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    jobs = [(name, backend) for name in names for backend in BACKENDS]
    workers = max(1, min(len(jobs), os.cpu_count() or 1, torch.cuda.mem_get_info()[0] // 6_000_000_000))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        list(pool.map(fill_cache, *zip(*jobs, strict=True)))


def report_speed() -> None:
    print("\n| Llama, under CUDA graphs | ours, µs | stock, µs | ratio |\n|---|---|---|---|")
    for name, build in llama.ROWS.items():
        torch.compiler.reset()
        steps = [build(backend) for backend in BACKENDS]
        ours, stock = microseconds([captured(step) for step in steps], rounds=40)
        print(f"| {name} | {ours:.0f} | {stock:.0f} | {ours / stock:.2f} |", flush=True)


def report_bits() -> None:
    print("\n| Logits that differ from the sample alone | ours | stock |\n|---|---|---|")
    alone = {}
    for name, way in llama.WAYS.items():
        torch.compiler.reset()
        bits = {backend: way(backend).view(torch.int16) for backend in BACKENDS}
        if alone:
            print(f"| {name} | " + " | ".join(str(int((bits[b] != alone[b]).sum())) for b in BACKENDS) + " |", flush=True)
        alone = alone or bits


TABLES = {"speed": (report_speed, [*llama.ROWS]), "bits": (report_bits, [*llama.WAYS]), "gemm": (gemm.report, [])}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=[*TABLES], help="the tables to print")
    chosen = [TABLES[name] for name in parser.parse_args().only]
    if not torch.cuda.is_available():
        parser.exit(1, "The benchmarks need a CUDA GPU.\n")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    if names := [name for _, graphs in chosen for name in graphs]:
        compile_side_by_side(names)
    for report, _ in chosen:
        report()


if __name__ == "__main__":
    main()
