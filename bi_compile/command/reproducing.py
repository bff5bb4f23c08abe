"""The check of `--save` and `--against`: records a model's portable results, and compares them with a file's."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import torch

from bi_compile.checking.fingerprints import fingerprint
from bi_compile.checking.verification import summary
from bi_compile.command import WrongCall, comparison, digests, records, samples
from bi_compile.command.scoring import Inputs, Scores
from bi_compile.diagnostics import chunked_scans
from bi_compile.errors import InvarianceWarning, UncoveredOpError
from bi_compile.wrapping import unwrap, wrap


class Reproduction:
    """Making one finds every fault of the call that can be found before the model is loaded."""

    def __init__(self, name: str, dtype: str, layers: int | None, save: Path | None, against: Path | None) -> None:
        self.name, self.layers, self.save, self.against = name, layers, save, against
        self.saved = records.read(against) if against else None
        self.mismatch: comparison.Mismatch | None = None
        self.changes: dict[str, dict[str, object]] = {}
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.written: Path | None = None
        if dtype != "auto":
            self._check_dtype(dtype)
        if self.saved and (wanted := self.saved.random_layers) != layers:
            how = f"with --random-weights --layers {wanted}" if wanted else "without --random-weights"
            raise WrongCall(f"{against} was saved {how}. Compare it in the same way.")
        if save:
            records.check_writable(save)
        try:
            self.fingerprint = fingerprint("cpu", portable=True)
        except ValueError as error:
            raise WrongCall(str(error)) from None

    @property
    def ok(self) -> bool:
        return not (self.mismatch or self.problems)

    def run(self, model: Any, batches: list[Inputs], has_prompts: bool) -> None:
        self._check_dtype(dtype := str(model.dtype).removeprefix("torch."))
        chosen = samples.samples_of(batches)
        if self.saved:
            samples.check_replayable(self.saved.samples, chosen, model, has_prompts)
            chosen = self.saved.samples
        tensors, batches = digests.of_tensors(model), samples.inputs_of(chosen, model)
        try:
            results = _portable_results(model, batches)
        except WrongCall:
            raise
        except Exception as error:
            self.problems.append(_refusal(error, model, batches))
            return
        found = records.Record(self.name, dtype, self.layers, self.fingerprint, chosen, *results, *tensors)
        if self.saved:
            self.mismatch = comparison.first_mismatch(self.saved, found)
            self.changes = comparison.changed_settings(self.saved, found)
            self.notes += comparison.remarks(self.saved, found, self.ok)
        if self.save and self.against and self.mismatch and self.save.exists() and self.save.samefile(self.against):
            self.notes.append(f"{self.save} was left as it is. To replace it, pass --save alone.")
        elif self.save:
            records.write(self.save, found)
            self.written = self.save

    def lines(self) -> list[str]:
        if self.problems:
            return [*self.problems, "Refused."]
        lines = [f"{key}: {each['file']} in the file, {each['here']} here." for key, each in self.changes.items()]
        lines += self.notes + [f"Saved {self.written}."] * bool(self.written)
        if self.mismatch:
            return [*lines, str(self.mismatch), f"NOT the same as {self.against}."]
        return lines + [f"The same as {self.against}."] * bool(self.against)

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "first_difference": self.mismatch and dataclasses.asdict(self.mismatch),
            "changes": self.changes,
            "saved": self.written and str(self.written),
            "problems": self.problems,
            "notes": self.notes,
            "fingerprint": self.fingerprint,
        }

    def _check_dtype(self, dtype: str) -> None:
        if self.saved and (wanted := self.saved.dtype) != dtype:
            raise WrongCall(f"{self.against} was saved in {wanted}, not in {dtype}. Pass --dtype {wanted}.")


def _portable_results(model: Any, batches: list[Inputs]) -> tuple[dict[str, str], list[records.Call]]:
    with warnings.catch_warnings():
        warnings.simplefilter("error", InvarianceWarning)
        warnings.filterwarnings("ignore", chunked_scans.REASON)  # no sample is padded
        return digests.of_results(wrap(model, compile=False, options={"portable": True}), batches)


@torch.no_grad()
def _refusal(error: Exception, model: Any, batches: list[Inputs]) -> str:
    """An error that stock PyTorch has too is no refusal of ours."""
    if isinstance(error, UncoveredOpError | InvarianceWarning):
        return str(error)
    try:
        for inputs in batches:
            Scores(unwrap(model))(**inputs)
    except Exception as stock:
        raise WrongCall(f"{type(model).__name__} does not take the inputs: {summary(stock)}") from stock
    return summary(error)
