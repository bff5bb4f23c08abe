"""The check of one loaded model, under the backend and in stock PyTorch."""

import contextlib
import dataclasses
import enum
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch

from bi_compile.checking.batches import Batch
from bi_compile.checking.explanation import explain
from bi_compile.checking.fingerprints import fingerprint
from bi_compile.checking.report import Axis, Report
from bi_compile.checking.results import Difference
from bi_compile.checking.trials import NotApplicable
from bi_compile.checking.verification import Verifier, between_executors, summary
from bi_compile.command import WrongCall, scoring
from bi_compile.diagnostics import chunked_scans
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


@dataclasses.dataclass
class Outcome:
    fingerprint: dict[str, object]
    stock: Report | None = None
    ours: Report | None = None
    problems: list[str] = dataclasses.field(default_factory=list)  # why the model was refused
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.ours is not None and self.ours.ok

    @property
    def verdict(self) -> str:
        if self.ours is None:
            return "Refused."
        failed = any(axis.changed for axis in self.ours.axes)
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
        }


@torch.no_grad()
def check_model(model: Any, batches: list[scoring.Inputs], scopes: Collection[Scope], step: Step) -> Outcome:
    outcome = Outcome(fingerprint(model.device))
    try:
        with step("Checking stock PyTorch"):
            outcome.stock = _report(model, batches, scopes, lambda _: contextlib.nullcontext(), is_ours=False)
    except Exception as error:
        raise WrongCall(
            f"{type(model).__name__} does not take the inputs that were made for it: {summary(error)}"
        ) from error
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", InvarianceWarning)
            warnings.filterwarnings("default", chunked_scans.REASON)  # the trials measure how much
            outcome.ours = _report(wrap(model), batches, scopes, step, is_ours=True)
    except Exception as error:
        with step("Listing what stands in the way"):
            problems = explain(model, (), scoring.arguments(model, batches[0])).problems()
        outcome.problems = problems or [summary(error)]
    finally:
        unwrap(model)
    if outcome.ours is not None and not any(axis.applies for axis in outcome.ours.axes):
        raise WrongCall(f"nothing that was asked for applies: {outcome.ours.axes[0].reason}.")
    return outcome


def _report(model: Any, batches: list[scoring.Inputs], scopes: Collection[Scope], step: Step, is_ours: bool) -> Report:
    verifier = Verifier(scoring.Scores(model))
    for scope in filter(scopes.__contains__, _TRIALS):
        with step(f"Compiling and checking the {scope}"):
            for inputs in batches:
                verifier.run(Batch.of(verifier.fn, (), inputs, 0), _TRIALS[scope])
    report = verifier.report(blaming=is_ours)
    if Scope.phase in scopes:
        with step("Compiling and checking the phase"):
            report.axes.append(_axis("decode and prefill", scoring.between_phases, model, batches))
    if Scope.cuda_graphs in scopes and is_ours:
        with step("Compiling and checking CUDA graphs") if model.device.type == "cuda" else contextlib.nullcontext():
            report.axes.append(_axis("CUDA graphs", scoring.under_cuda_graphs, model, batches[:1]))
    if Scope.eager in scopes and is_ours:
        with step("Checking eager against compiled"):
            report.axes.append(between_executors(verifier.fn, [Batch.of(verifier.fn, (), each, 0) for each in batches]))
    return report


def _axis(name: str, measure: Callable[[Any, scoring.Inputs], Difference], model: Any, batches: list[Any]) -> Axis:
    try:
        return Axis.of(name, sum((measure(model, inputs) for inputs in batches), Difference()))
    except NotApplicable as why:
        return Axis.not_applicable(name, str(why))
