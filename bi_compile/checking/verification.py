"""Measures whether a callable is batch-invariant."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from bi_compile.checking import blame
from bi_compile.checking.batches import Batch, BatchDims
from bi_compile.checking.report import Axis, Report
from bi_compile.checking.results import Comparison, Difference, Selection, snapshot
from bi_compile.checking.trials import AXES, Inconclusive, NotApplicable, Trial
from bi_compile.diagnostics.executors import probing
from bi_compile.errors import UncoveredOpError
from bi_compile.wrapping import compiler_of

EXECUTORS = "eager and compiled"


def verify(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None, *, batch_dims: BatchDims = 0
) -> Report:
    """Call `fn` as it is on a batch, on parts of it and with other padding, and compare the bits of the results.

    If it runs graphs of the backend, it is also called with the eager executor in their place.
    With an int for `batch_dims`, the first tensor gives the batch size, and tensors of another size are passed whole.
    A tuple has a dimension, or None, for each of `args`; a dict has them by place or keyword.
    """
    check_call("verify", fn, args, kwargs)
    verifier = Verifier(fn)
    verifier.run(batch := Batch.of(fn, args, kwargs or {}, batch_dims), AXES)
    executors, report = between_executors(fn, [batch]), verifier.report(blaming=True)
    return dataclasses.replace(report, axes=[*report.axes, executors], unsplit=batch.unsplit)


def between_executors(fn: Callable[..., Any], batches: Iterable[Batch]) -> Axis:
    found = []
    for batch in batches:
        with probing(eager=False) as probe:
            compiled = snapshot(batch.call(fn))
        if probe.graphs:
            try:
                with probing(eager=True):
                    found.append(Comparison(Selection(0, 0, [], []))(compiled, snapshot(batch.call(fn))))
            except UncoveredOpError as error:
                return Axis.not_applicable(EXECUTORS, f"the eager executor refuses it: {summary(error)}")
            except Exception as error:
                return Axis.of(EXECUTORS, Difference(), f"a call raised {summary(error)}")
    if not found:
        compiler = compiler_of(fn)
        advice = "; to test it, wrap with compile=True" * (compiler is not None and not compiler.compile)
        return Axis.not_applicable(EXECUTORS, f"the call runs no compiled graph of the backend{advice}")
    return Axis.of(EXECUTORS, sum(found, Difference()))


def check_call(function: str, fn: object, args: object, kwargs: object) -> None:
    if not callable(fn):
        raise TypeError(f"{function} takes something to call, not a {type(fn).__name__}")
    if not isinstance(args, tuple):
        raise TypeError(f"{function} takes args as a tuple, such as (x,), not as a {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"{function} takes kwargs as a dict, not as a {type(kwargs).__name__}")


def summary(error: BaseException) -> str:
    """One line. Dynamo gives the cause in its second."""
    first, second, *_ = *str(error).strip().splitlines(), "", ""
    return f"{type(error).__name__}: {first}{second.partition('Explanation')[2]}"


class Verifier:
    """Adds up the trials of one callable, over any number of batches."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.found: dict[str, Difference] = {}
        self.reasons: dict[str, str] = {}
        self.failure: Trial | None = None
        self.names: dict[str, None] = {}

    def run(self, batch: Batch, axes: Collection[str]) -> None:
        """An error of the call on the whole batch is the caller's. That of another call leaves its axis untested."""
        whole = snapshot(batch.call(self.fn))
        config = getattr(self.fn, "config", None)
        for name in axes:
            self.names[name] = None
            try:
                trials = [*AXES[name](batch, config)]
            except NotApplicable as why:
                if isinstance(why, Inconclusive):
                    self.found.setdefault(name, Difference())
                if name not in self.found or isinstance(why, Inconclusive):
                    self.reasons[name] = str(why)
                continue
            if name not in self.found:
                self.found[name] = Difference()
                self.reasons.pop(name, None)
            try:
                self._try(name, trials, batch, whole)
            except Exception as error:
                self.reasons[name] = f"a call raised {summary(error)}"

    def _try(self, name: str, trials: Iterable[Trial], batch: Batch, whole: Any) -> None:
        for trial in trials:
            first = whole if trial.first is batch else snapshot(trial.first.call(self.fn))
            guide = None if trial.guide is None else snapshot(trial.guide.call(self.fn))
            found = Comparison(trial.selection, guide)(first, snapshot(trial.second.call(self.fn)))
            self.found[name] += found
            if found.changed and self.failure is None:
                self.failure = trial

    def report(self, blaming: bool) -> Report:
        axes = [
            Axis.of(name, self.found[name], self.reasons.get(name))
            if name in self.found
            else Axis.not_applicable(name, self.reasons[name])
            for name in self.names
        ]
        if blaming and self.failure is not None:
            with contextlib.suppress(Exception):  # the table stands even if the model cannot run with hooks
                return Report(axes, blame.culprit(self.fn, self.failure))
        return Report(axes)
