"""Decides when to compile: once compiling at the start would have saved as much time as it takes.

So a job never takes much more than twice as long as with the better choice. Only speed depends on these estimates.
"""

import contextlib
import functools
import hashlib
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from bi_compile.kernels.runtime.caches import use_private_caches
from bi_compile.kernels.runtime.waits import seconds_waited
from bi_compile.wrapping.blocks import kind_of, size_of

SECONDS_FOR_A_GRAPH, SECONDS_FOR_A_LAYER = 12.0, 0.6  # to compile, with cold caches
WARM_SHARE = 0.3  # of that, if the code is on the disk
SAVED_SHARES = {"cuda": 0.5, "cpu": 0.25}  # of an eager call's time


class Price:
    """The seconds of eager work that pay for compiling `module`. A backward pass adds as much to both."""

    def __init__(self, module: nn.Module) -> None:
        device = "cuda" if any(x.is_cuda for x in module.parameters()) else "cpu"
        self.cold = (SECONDS_FOR_A_GRAPH + SECONDS_FOR_A_LAYER * size_of(module)) / SAVED_SHARES[device]
        self.name = hashlib.sha256(repr((kind_of(module), device, torch.__version__)).encode()).hexdigest()[:32]

    def is_met_by(self, seconds: float) -> bool:
        return seconds >= self.cold or (seconds >= self.cold * WARM_SHARE and self._was_compiled_before)

    def note_compilation(self) -> None:
        """For later processes."""
        with contextlib.suppress(OSError):
            self._note.touch(0o644)

    @functools.cached_property
    def _was_compiled_before(self) -> bool:
        return self._note.exists()

    @property
    def _note(self) -> Path:
        return use_private_caches() / f"bi_compile-compiled-{self.name}"


class Budget:
    """The time that one model has spent in eager calls which a graph could have served, since it last compiled."""

    seconds = 0.0

    @contextlib.contextmanager
    def charging(self) -> Iterator[None]:
        """Building kernels is no such time."""
        start = time.perf_counter() - seconds_waited()
        yield
        self.seconds += time.perf_counter() - seconds_waited() - start
