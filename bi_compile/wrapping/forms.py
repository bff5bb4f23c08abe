"""Remembers which forms of a call are not worth compiling: those that break, and those that need ever more graphs."""

import collections
import logging
from collections.abc import Callable, Hashable
from typing import Any

from bi_compile.kernels.runtime.private import eager

MOST_SIZES = 4  # of one dimension, if each needs a graph of its own, as when Python loops over it
MOST_GRAPHS = 32  # for any reason. Phases, single rows, grad modes and dtypes multiply
_log = logging.getLogger(__name__)


def form_of(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Hashable:
    """A model may break for one keyword alone, as for images, and stay one graph without it."""
    given = frozenset((name, type(value)) for name, value in kwargs.items() if value is not None)
    owner = getattr(function, "__self__", function)
    identity: object = type(owner) if hasattr(owner, eager.IS_REPLICA) else id(owner)  # each step has new replicas
    return identity, getattr(function, "__name__", ""), getattr(owner, "training", None), len(args), given


class Forms:
    """Those of one model."""

    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        self.given_up: set[Hashable] = set()
        self.graphs: collections.Counter[Hashable] = collections.Counter()
        self.sizes: dict[Hashable, set[int]] = collections.defaultdict(set)

    def count_graph(self, form: Hashable, fixed_sizes: dict[str, int]) -> None:
        self.graphs[form] += 1
        for name, size in fixed_sizes.items():
            self.sizes[form, name].add(size)
            if len(self.sizes[form, name]) >= MOST_SIZES:
                self.give_up(form, f"each value of {name} needs a graph of its own.")
        if self.graphs[form] >= MOST_GRAPHS:
            self.give_up(form, f"it has needed {MOST_GRAPHS} graphs. TORCH_LOGS=recompiles tells why.")

    def give_up(self, form: Hashable, reason: str, is_expected: bool = False) -> None:
        if form not in self.given_up:
            self.given_up.add(form)
            level = logging.INFO if is_expected else logging.WARNING
            _log.log(level, "A call of a wrapped %s runs without compiling: %s", self.model_name, reason)
