"""Work in fresh processes."""

import functools
import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

SPAWN = multiprocessing.get_context("spawn")


def side_by_side(work: Callable[..., Any], jobs: Iterable[tuple[Any, ...]], workers: int) -> list[Any]:
    """If all run at once, they end together. A process that ends, and the pool's next one, would disturb a timing."""
    jobs = list(jobs)
    with SPAWN.Manager() as manager, ProcessPoolExecutor(workers, SPAWN, max_tasks_per_child=1) as pool:
        all_done = manager.Barrier(len(jobs) if workers >= len(jobs) else 1)
        return list(pool.map(functools.partial(_then_stay, all_done, work), jobs))


def _then_stay(all_done: Any, work: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return work(*arguments)
    finally:
        all_done.wait()
