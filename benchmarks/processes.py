"""Work in fresh processes."""

import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

SPAWN = multiprocessing.get_context("spawn")


def side_by_side(work: Callable[..., Any], jobs: Iterable[tuple[Any, ...]], workers: int) -> list[Any]:
    with ProcessPoolExecutor(workers, SPAWN, max_tasks_per_child=1) as pool:
        return list(pool.map(work, *zip(*jobs, strict=True)))
