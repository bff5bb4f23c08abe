"""Thinking Machines' batch_invariant_ops, where it is installed. It runs eagerly: torch.compile bypasses it."""

import importlib
import importlib.util

from benchmarks import timing

NAME = "batch_invariant_ops"


def installed() -> bool:
    return importlib.util.find_spec(NAME) is not None


def captured(step: timing.Step) -> timing.Step:
    with importlib.import_module(NAME).set_batch_invariant_mode():
        return timing.captured(step)
