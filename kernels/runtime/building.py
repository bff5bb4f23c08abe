"""Builds Triton kernels as waits, with the steps that do not need each other side by side.

No thread outlives its wait, and none calls CUDA. A thread's error is dropped, since the caller meets it again.
"""

import contextvars
import functools
import warnings
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bi_compile.kernels.runtime.caches import use_private_caches
from bi_compile.kernels.runtime.private import triton_builds
from bi_compile.kernels.runtime.private.triton_builds import Build
from bi_compile.kernels.runtime.waits import waiting

_choose_caches = functools.cache(use_private_caches)
_put_off: contextvars.ContextVar[dict[Hashable, Build] | None] = contextvars.ContextVar("put_off", default=None)


def watched(kernel: Any) -> Any:
    """Each variant of it that Triton lacks is from now on built here."""
    if triton_builds.is_unwatched(kernel):
        _choose_caches()
        _start_triton()
        triton_builds.watch(kernel, _on_miss)
    return kernel


def build_together(requests: Iterable[Callable[[], object]]) -> None:
    """Each request asks Triton for a watched kernel, and launches nothing."""
    builds: dict[Hashable, Build] = {}
    token = _put_off.set(builds)
    try:
        for request in requests:
            request()
    finally:
        _put_off.reset(token)
    if len(builds) > 1:
        names = ", ".join(dict.fromkeys(build.name for build in builds.values()))
        with (
            waiting(f"Building GPU kernels ({names})", kernels=len(builds)),
            warnings.catch_warnings(),  # Triton's threads mix up the filters
            ThreadPoolExecutor(len(builds)) as threads,
        ):
            for build in builds.values():
                threads.submit(_with_its_stub, build)


@functools.cache
def _start_triton() -> None:
    with waiting("Starting Triton"), ThreadPoolExecutor(1) as thread:
        thread.submit(triton_builds.hash_triton)
        triton_builds.start_driver()


def _on_miss(build: Build) -> Any:
    if (builds := _put_off.get()) is not None:
        builds[build.key] = build
        return None
    with waiting(f"Building a GPU kernel ({build.name})", kernels=1):
        return _with_its_stub(build)


def _with_its_stub(build: Build) -> Any:
    if build.stub_follows_code:
        build.make_stub(compiled := build.compile())
        return compiled
    with ThreadPoolExecutor(1) as thread:
        thread.submit(build.make_stub)
        return build.compile()
