"""Prints each table as Markdown, and writes them all as JSON."""

import argparse
import itertools
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import bi_compile
from benchmarks import (
    bits,
    eager,
    engines,
    gemm,
    generation,
    operators,
    quantized,
    results,
    sampling,
    startup,
    workloads,
)
from benchmarks.timing import Row
from benchmarks.turns import Job, in_turn

# The jobs of all tables share the cores, and can be chosen singly. A function has the machine to itself.
TABLES: dict[str, dict[str, Job] | Callable[[], list[Row]]] = {
    "compile": workloads.first_calls,  # first, since it fills the caches that `models` then uses
    "models": workloads.jobs(workloads.GPU),
    "qwen2.5": workloads.jobs(workloads.QWEN),
    "architectures": workloads.jobs(workloads.ARCHITECTURES),
    "tenfold": workloads.jobs(workloads.TENFOLD),
    "portable": workloads.jobs(workloads.PORTABLE),
    "gemm": gemm.jobs(torch.bfloat16),
    "gemm-float32": gemm.jobs(torch.float32),
    "attention": engines.JOBS,
    "sampling": sampling.JOBS,
    "operators": operators.JOBS,
    "bits": bits.measure,
    "eager": eager.on_gpu,
    "first-answer": startup.first_answers,
    "compile-time": startup.compile_times,
    "tokens": generation.tokens,
    "jobs": generation.jobs,
    "quantized": quantized.measure,
    "cpu": workloads.jobs(workloads.CPU),
    "eager-cpu": eager.on_cpu,
    "operators-cpu": operators.on_cpu,
    "first-answer-cpu": startup.on_cpu,
    "jobs-cpu": generation.on_cpu,
}
ON_CPU = ["cpu", "eager-cpu", "operators-cpu", "first-answer-cpu", "jobs-cpu"]
SUMMARIES = {"gemm": gemm.summaries, "gemm-float32": gemm.summaries}


def markdown(rows: list[Row]) -> str:
    def cell(value: object) -> str:
        return f"{value:,.{0 if value >= 10 else 2}f}" if isinstance(value, float) else str(value)

    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([cell(row.get(column, "")) for column in columns] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _jobs(tables: list[str], pattern: str) -> dict[tuple[str, str], Job]:
    jobs = {
        (table, name): job for table in tables if not callable(TABLES[table]) for name, job in TABLES[table].items()
    }
    return {key: job for key, job in jobs.items() if re.search(pattern, ": ".join(key))}


def _measured(tables: list[str], arguments: argparse.Namespace) -> Iterator[tuple[str, list[Row]]]:
    """Rows as they come, with their table."""
    for alone, group in itertools.groupby(tables, lambda table: callable(TABLES[table])):
        if not alone:
            jobs = _jobs([*group], arguments.rows)
            for (table, name), rows in in_turn(jobs, arguments.processes, arguments.patience):
                yield table, [{"workload": name} | row for row in rows]
        elif not arguments.rows:
            yield from ((table, _whole(table)) for table in group)


def _whole(table: str) -> list[Row]:
    try:
        return TABLES[table]()
    except Exception as error:
        traceback.print_exc()
        return [{"workload": "all rows", "error": repr(error)}]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, help="the tables to print; by default all that can run")
    parser.add_argument("--rows", default="", help="a regular expression, which is searched for in the lines of --list")
    parser.add_argument("--list", action="store_true", help="print the rows that can be chosen singly, and run nothing")
    parser.add_argument("--json", type=Path, default=Path("benchmarks.json"), help="its other rows are kept")
    parser.add_argument("--processes", type=int, default=16, help="how many of those rows are compiled side by side")
    parser.add_argument("--patience", type=float, help="seconds after which one that is not ready, or timed, fails")
    return parser


def main() -> None:
    arguments = (parser := _parser()).parse_args()
    possible = [*TABLES] if torch.cuda.is_available() or arguments.list else ON_CPU
    if not set(arguments.only or []) <= set(possible):
        parser.exit(1, f"All tables but {', '.join(ON_CPU)} need a CUDA GPU.\n")
    chosen = [table for table in TABLES if table in (arguments.only or possible)]
    if not (jobs := _jobs(chosen, arguments.rows)) and arguments.rows:
        parser.exit(1, f"No row that can run here matches {arguments.rows!r}. See --list.\n")
    if arguments.list:
        print(*map(": ".join, jobs), sep="\n")
        return

    saved, failures = {}, []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", workloads.CACHES: caches}
        for table, rows in _measured(chosen, arguments):
            print(f"{table}: {rows}", file=sys.stderr, flush=True)
            failures += [f"{table}: {results.name_of(row)}: {row['error']}\n" for row in rows if "error" in row]
            if good := [row for row in rows if "error" not in row]:
                device = "cpu" if table in ON_CPU else "cuda"
                machine = bi_compile.fingerprint(device) | {"threads": torch.get_num_threads()}
                names = map(results.name_of, rows) if callable(TABLES[table]) else TABLES[table]
                kept = results.save(arguments.json, table, machine, names, good, SUMMARIES.get(table))
                saved[table] = f"\n{table}, on {machine['device']}\n{markdown(kept)}"
    print(*saved.values(), sep="", end="")
    if failures:
        parser.exit(1, f"These failed, and keep their earlier figures:\n{''.join(failures)}")
