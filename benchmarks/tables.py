"""Prints each table as Markdown, and writes them all as JSON."""

import argparse
import functools
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import bi_compile
from benchmarks import bits, eager, engines, gemm, generation, operators, sampling, startup, workloads
from benchmarks.timing import Row

TABLES: dict[str, Callable[[], list[Row]]] = {
    "compile": workloads.first_calls,  # first, since it fills the caches that `models` then uses
    "models": workloads.on_gpu,
    "tenfold": functools.partial(workloads.on_gpu, workloads.TENFOLD),
    "bits": bits.measure,
    "gemm": gemm.measure,
    "attention": engines.measure,
    "sampling": sampling.measure,
    "eager": eager.on_gpu,
    "first-answer": startup.first_answers,
    "compile-time": startup.compile_times,
    "tokens": generation.tokens,
    "jobs": generation.jobs,
    "cpu": workloads.on_cpu,
    "eager-cpu": eager.on_cpu,
    "operators-cpu": operators.on_cpu,
    "first-answer-cpu": startup.on_cpu,
    "jobs-cpu": generation.on_cpu,
}
ON_CPU = ["cpu", "eager-cpu", "operators-cpu", "first-answer-cpu", "jobs-cpu"]


def markdown(rows: list[Row]) -> str:
    def cell(value: object) -> str:
        return f"{value:,.{0 if value >= 10 else 2}f}" if isinstance(value, float) else str(value)

    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([cell(row.get(column, "")) for column in columns] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, help="the tables to print; by default all that can run")
    parser.add_argument("--json", type=Path, default=Path("benchmarks.json"), help="its other tables are kept")
    arguments = parser.parse_args()
    possible = [*TABLES] if torch.cuda.is_available() else ON_CPU
    if not set(chosen := arguments.only or possible) <= set(possible):
        parser.exit(1, f"All tables but {', '.join(ON_CPU)} need a CUDA GPU.\n")

    results = json.loads(arguments.json.read_text()) if arguments.json.exists() else {}
    with tempfile.TemporaryDirectory() as caches:
        os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", workloads.CACHES: caches}
        for name in [name for name in TABLES if name in chosen]:
            machine = bi_compile.fingerprint("cpu" if name in ON_CPU else "cuda") | {"threads": torch.get_num_threads()}
            results[name] = {"machine": machine, "rows": TABLES[name]()}
            print(f"\n{name}, on {machine['device']}\n{markdown(results[name]['rows'])}", end="", flush=True)
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")
