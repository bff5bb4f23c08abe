"""Other batch-invariant kernels, where they are installed."""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

from benchmarks import timing

NAME = "batch_invariant_ops"  # Thinking Machines'. It runs eagerly: torch.compile bypasses it
ENGINES = {"vLLM": "vllm.model_executor.determinism.batch_invariant", "SGLang": "sglang.srt.batch_invariant_ops"}


def kernels(name: str) -> dict[str, Callable[..., Any]]:
    """The function of this name in each engine that can be imported."""
    found = {}
    for engine, module in ENGINES.items():
        with contextlib.suppress(ImportError):
            found[engine] = getattr(importlib.import_module(module), name)
    return found


def installed() -> bool:
    return importlib.util.find_spec(NAME) is not None


def captured(step: timing.Step) -> timing.Step:
    with importlib.import_module(NAME).set_batch_invariant_mode():
        return timing.captured(step)
