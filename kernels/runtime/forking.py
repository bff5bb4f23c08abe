"""GNU OpenMP waits for ever in a forked child, for threads that only the parent has."""

import ctypes
import functools
import os
import sys

import torch

from bi_compile.kernels.runtime.private.core import EXTENSION_FILE

_SOFT = 1  # omp_pause_soft


@functools.cache
def end_threads_before_a_fork() -> None:
    """Parent and child each start new ones when they next need them. Other runtimes see to this themselves."""
    if sys.platform == "linux":
        runtime = ctypes.CDLL(EXTENSION_FILE)
        if hasattr(runtime, "omp_pause_resource_all") and not hasattr(runtime, "kmp_set_blocktime"):
            os.register_at_fork(before=functools.partial(_end_threads, runtime))


def _end_threads(runtime: ctypes.CDLL) -> None:
    if torch.get_num_threads() > 1:  # a process with one may be such a child itself, and would wait here
        runtime.omp_pause_resource_all(_SOFT)
