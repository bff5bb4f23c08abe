"""Remembers which forms of a call are not worth compiling: those that break, and those that need ever more graphs."""

import collections
import functools
import logging
import math
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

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


def with_usual_strides(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Dynamo guards on the stride of a dimension of size 1, which nothing reads, and on the base of a view."""
    made: dict[int, Tensor] = {}
    return _usual(tuple(args), made), {name: _usual(value, made) for name, value in kwargs.items()}


def _usual(x: Any, made: dict[int, Tensor]) -> Any:
    """No closure, which would call itself and so keep the tensors until the next garbage collection."""
    if type(x) is not Tensor:
        return tuple(_usual(each, made) for each in x) if type(x) is tuple else x
    if x.requires_grad or (torch.is_grad_enabled() and x.is_floating_point()):
        return x
    return made[id(x)] if id(x) in made else made.setdefault(id(x), plain_alias(x))


def plain_alias(x: Tensor) -> Tensor:
    """For a tensor that has no gradient, and gets none by a write."""
    if x.layout is not torch.strided or x.is_nested or vars(x):  # an alias would lack its attributes
        return x
    if 1 in (shape := x.shape) and x.stride() != (strides := _dense_strides(shape)) and x.numel() and x.is_contiguous():
        x = x.as_strided(shape, strides)
    return x.detach() if eager.is_view(x) else x


@functools.lru_cache(64)
def _dense_strides(shape: torch.Size) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


class Forms:
    """Those of one model."""

    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        self.given_up: set[Hashable] = set()
        self.only_as_usual: set[Hashable] = set()  # see `Graphs.run`
        self.has_warned = False
        self.graphs: collections.Counter[Hashable] = collections.Counter()
        self.sizes: dict[Hashable, set[int]] = collections.defaultdict(set)

    def count_graph(self, form: Hashable, fixed_sizes: dict[str, int], last_cause: Callable[[], str]) -> None:
        self.graphs[form] += 1
        for name, size in fixed_sizes.items():
            self.sizes[form, name].add(size)
            if len(self.sizes[form, name]) >= MOST_SIZES:
                self.give_up(form, f"each value of {name} needs a graph of its own.")
        if self.graphs[form] >= MOST_GRAPHS:
            self.give_up(form, f"it has needed {MOST_GRAPHS} graphs. The cause of the last: {last_cause()}")

    def give_up(self, form: Hashable, reason: str, is_expected: bool = False) -> None:
        if form not in self.given_up:
            self.given_up.add(form)
            message = f"A call of a wrapped {self.model_name} runs without compiling, with the same bits: {reason}"
            _log.info("%s", message)
            if not (is_expected or self.has_warned):
                self.has_warned = True
                warnings.warn(message, RuntimeWarning, stacklevel=1)
