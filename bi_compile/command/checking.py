"""The check of one loaded model, in stock PyTorch, in the eager executor and compiled."""

import contextlib
import dataclasses
import enum
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from bi_compile.checking.batches import Batch
from bi_compile.checking.explanation import explain
from bi_compile.checking.fingerprints import fingerprint
from bi_compile.checking.report import Axis, Report
from bi_compile.checking.results import Difference
from bi_compile.checking.trials import NotApplicable
from bi_compile.checking.verification import EXECUTORS, Verifier, between_executors, summary
from bi_compile.command import WrongCall, scoring
from bi_compile.diagnostics import chunked_scans
from bi_compile.diagnostics.executors import probing
from bi_compile.errors import InvarianceWarning
from bi_compile.wrapping import unwrap, wrap

Step = Callable[[str], contextlib.AbstractContextManager[None]]


class Scope(enum.StrEnum):
    batch = "batch"
    padding = "padding"
    phase = "phase"
    cuda_graphs = "cuda-graphs"
    eager = "eager"


_TRIALS = {Scope.batch: ("alone", "sub-batches", "permuted"), Scope.padding: ("padding removed", "padding added")}
_OF_GRAPHS = {Scope.cuda_graphs: "CUDA graphs", Scope.eager: EXECUTORS}
NOT_COMPILED = "--no-compile was given"


@dataclasses.dataclass
class Outcome:
    fingerprint: dict[str, object]
    stock: Report | None = None
    eager: Report | None = None
    ours: Report | None = None  # of the compiled path, or the eager results again if that is left out
    problems: list[str] = dataclasses.field(default_factory=list)  # why the model was refused
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def ok(self) -> bool:
        return bool(self.ours) and self.eager is not None and (self.eager.ok or not _has_results(self.eager))

    @property
    def verdict(self) -> str:
        if self.ours is None or self.eager is None:
            return "Refused."
        failed = any(axis.changed for axis in self.eager.axes + self.ours.axes)
        return "Invariant." if self.ok else "NOT invariant." if failed else "Not shown to be invariant."

    def to_dict(self) -> dict[str, Any]:
        reports = {name: getattr(self, name) for name in ("ours", "stock")}
        reports = {name: None if each is None else each.to_dict() for name, each in reports.items()}
        return {
            "ok": self.ok,
            **reports,
            "problems": self.problems,
            "notes": self.notes,
            "fingerprint": self.fingerprint,
            "eager": self.eager.to_dict() if self.eager is not None and self.eager.axes else None,
        }


@torch.no_grad()
def check_model(
    model: Any,
    batches: list[scoring.Inputs],
    scopes: Collection[Scope],
    step: Step,
    compiles: bool,
    show_eager: Callable[[Outcome], None],
    load_again: Callable[[], Any] | None = None,
) -> Outcome:
    """`show_eager` is called before anything is compiled, if the eager executor has results.

    Stock PyTorch gets the model of `load_again`, if that is given: a quantized model's library may unpack it for good.
    """
    outcome = Outcome(fingerprint(model.device))
    try:
        with step("Checking stock PyTorch"):
            own = load_again or (lambda: model)
            outcome.stock = _report(own(), batches, scopes, lambda _: contextlib.nullcontext(), blaming=False)
    except Exception as error:
        if load_again is None:
            raise WrongCall(
                f"{type(model).__name__} does not take the inputs that were made for it: {summary(error)}"
            ) from error
        outcome.notes.append(f"Stock PyTorch could not run this quantized model: {summary(error)}")
    try:
        with _noting_a_refusal(outcome, model, batches[0], step):
            wrap(model, compile=False)
            outcome.eager = _report(model, batches, scopes, lambda what: step(f"Checking {what} in the eager executor"))
        if outcome.eager is None:
            return outcome
        if _has_results(outcome.eager):
            show_eager(outcome)
        if compiles:
            with _noting_a_refusal(outcome, model, batches[0], step):
                outcome.ours = _compiled_report(wrap(model, compile=True), batches, scopes, step, outcome.notes)
        else:
            left_out = [
                Axis.not_applicable(name, NOT_COMPILED) for scope, name in _OF_GRAPHS.items() if scope in scopes
            ]
            outcome.ours = dataclasses.replace(outcome.eager, axes=outcome.eager.axes + left_out)
    finally:
        unwrap(model)
    if outcome.ours is not None and not _has_results(outcome.ours):
        raise WrongCall(f"nothing that was asked for applies: {outcome.ours.axes[0].reason}.")
    return outcome


def _has_results(report: Report) -> bool:
    return any(axis.applies for axis in report.axes)


@contextlib.contextmanager
def _noting_a_refusal(outcome: Outcome, model: Any, inputs: scoring.Inputs, step: Step) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", InvarianceWarning)
            warnings.filterwarnings("default", chunked_scans.REASON)  # the trials measure how much
            yield
    except Exception as error:
        with step("Listing what stands in the way"):
            problems = explain(model, (), scoring.arguments(model, inputs)).problems()
        outcome.problems = problems or [summary(error)]


def _report(
    model: Any, batches: list[scoring.Inputs], scopes: Collection[Scope], step: Step, blaming: bool = True
) -> Report:
    """The axes that need no graph."""
    verifier = Verifier(scoring.Scores(model))
    for scope in filter(scopes.__contains__, _TRIALS):
        with step(f"the {scope}"):
            for inputs in batches:
                verifier.run(Batch.of(verifier.fn, (), inputs, 0), _TRIALS[scope])
    report = verifier.report(blaming)
    if Scope.phase in scopes:
        with step("the phase"):
            report.axes.append(_axis("decode and prefill", scoring.between_phases, model, batches))
    return report


def _compiled_report(
    model: Any, batches: list[scoring.Inputs], scopes: Collection[Scope], step: Step, notes: list[str]
) -> Report:
    with probing(eager=False) as probe:
        report = _report(model, batches, scopes, lambda what: step(f"Compiling and checking {what}"))
    if _has_results(report) and not probe.graphs:
        notes.append("No part of the model became a graph, so the compiled results are the eager executor's too.")
    if Scope.cuda_graphs in scopes:
        with step("Compiling and checking CUDA graphs") if model.device.type == "cuda" else contextlib.nullcontext():
            report.axes.append(_axis(_OF_GRAPHS[Scope.cuda_graphs], scoring.under_cuda_graphs, model, batches[:1]))
    if Scope.eager in scopes:
        with step("Checking eager against compiled"):
            scores = scoring.Scores(model)
            report.axes.append(between_executors(scores, [Batch.of(scores, (), each, 0) for each in batches]))
    return report


def _axis(name: str, measure: Callable[[Any, scoring.Inputs], Difference], model: Any, batches: list[Any]) -> Axis:
    try:
        return Axis.of(name, sum((measure(model, inputs) for inputs in batches), Difference()))
    except NotApplicable as why:
        return Axis.not_applicable(name, str(why))
