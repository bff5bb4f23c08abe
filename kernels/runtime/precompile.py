"""Builds the Triton kernels of operator calls before they come, on other threads."""

import contextlib
from collections.abc import Hashable, Iterable
from concurrent.futures import Executor
from typing import Any

import torch

from bi_compile.kernels.runtime.chip import chip_of
from bi_compile.kernels.runtime.fitting import fitted
from bi_compile.kernels.runtime.launch import Launch, collected
from bi_compile.kernels.runtime.private.core import OpOverload, call_real_kernel


def build_ahead(calls: Iterable[tuple[OpOverload, Any]], device: torch.device, threads: Executor) -> None:
    """The calls have meta tensors. Errors are dropped: the real call will meet them again."""
    alike: dict[Hashable, list[Launch]] = {}  # these may be one kernel, which two threads would both compile
    for operator, arguments in calls:
        with contextlib.suppress(Exception), torch.cuda.device(device):
            for launch in launches_of(operator, arguments):
                alike.setdefault((id(launch.kernel), *launch.options.items()), []).append(launch)
    for launches in alike.values():
        threads.submit(_build, launches, device)


def launches_of(operator: OpOverload, arguments: Any) -> list[Launch]:
    launches: list[Launch] = []
    token = collected.set(launches)
    try:
        call_real_kernel(operator, *arguments)
    finally:
        collected.reset(token)
    return launches


def _build(launches: list[Launch], device: torch.device) -> None:
    with torch.cuda.device(device):
        for launch in launches:
            if found := fitted(launch, chip_of(device)):
                found.compiled[launch.grid]  # this loads it
