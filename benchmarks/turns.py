"""Compiles jobs side by side, each in a process of its own, and then times one at a time."""

import contextlib
import faulthandler
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

from benchmarks.processes import SPAWN
from benchmarks.timing import Row

Measure = Callable[[], list[Row]]
Job = Callable[[], Measure]  # compiles and warms up all that its result times
Key = TypeVar("Key")


def in_turn(jobs: Mapping[Key, Job], at_once: int, patience: float | None = None) -> Iterator[tuple[Key, list[Row]]]:
    """Gives each job's rows as they come, or one row with an `error`. `patience` bounds each wait, in seconds.

    A job that runs out of memory is tried again, as long as others of its wave make room by finishing.
    """
    waiting = [*jobs]
    while waiting:
        wave, crowded = {key: jobs[key] for key in waiting[:at_once]}, {}
        for key, rows in _wave(wave, patience):
            if "out of memory" in str(rows[0].get("error")):
                crowded[key] = rows
            else:
                yield key, rows
        waiting = waiting[at_once:]
        if len(crowded) < len(wave):
            waiting += crowded
        else:
            yield from crowded.items()


def _wave(jobs: Mapping[Key, Job], patience: float | None) -> Iterator[tuple[Key, list[Row]]]:
    """The processes end together, since one that ends would disturb a timing."""
    with contextlib.ExitStack() as stack:
        workers = {key: _Worker(key, job) for key, job in jobs.items()}
        for worker in workers.values():
            stack.callback(worker.process.join)
        for worker in workers.values():
            stack.callback(worker.process.kill)
        start = time.monotonic()
        failures = {key: worker.answer(start, patience) for key, worker in workers.items()}
        for key, worker in workers.items():
            yield key, failures[key] or worker.answer(time.monotonic(), patience, ask=True)


class _Worker:
    def __init__(self, key: Any, job: Job) -> None:
        self.pipe, theirs = SPAWN.Pipe()
        self.process = SPAWN.Process(target=_work, args=(key, job, theirs))
        self.process.start()
        theirs.close()

    def answer(self, start: float, patience: float | None, ask: bool = False) -> list[Row]:
        """After an error, the process is gone."""
        try:
            if ask:
                self.pipe.send(None)
            in_time = self.pipe.poll(patience and max(start + patience - time.monotonic(), 0))
            rows = self.pipe.recv() if in_time else [{"error": f"no answer in {patience} s"}]
        except (EOFError, ConnectionError):
            rows = [{"error": "the process died"}]
        if rows and "error" in rows[0]:
            self.process.kill()
            self.process.join()
        return rows


def _settle() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


@torch.no_grad()
def _work(key: Any, job: Job, pipe: Connection) -> None:
    """Sends no rows once it is ready, and the measured ones when it is asked."""
    faulthandler.enable()
    try:
        start, measure = time.monotonic(), job()
        _settle()
        print(f"compiled in {time.monotonic() - start:.0f} s: {key}", file=sys.stderr, flush=True)
        pipe.send([])
        pipe.recv()
        rows = measure()
        _settle()
        pipe.send(rows)
        pipe.recv()
    except Exception as error:
        traceback.print_exc()
        pipe.send([{"error": f"{error!r:.300}"}])
