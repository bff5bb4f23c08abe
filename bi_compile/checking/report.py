"""What `verify` found."""

import dataclasses
import math
from typing import Any

from bi_compile.checking.results import Difference


@dataclasses.dataclass(frozen=True)
class Axis:
    """`status` is "passed", "failed" or "untested". `reason` says why an axis was not, or not wholly, tested."""

    name: str
    status: str
    changed: int = 0
    compared: int = 0
    largest_difference: float = 0.0
    reason: str | None = None
    applies: bool = True  # whether the inputs gave it something to vary

    @classmethod
    def of(cls, name: str, found: Difference, reason: str | None = None) -> "Axis":
        if found.unmatched:
            reason = reason or f"{found.unmatched} could not be lined up between the calls"
        elif not found.compared:
            reason = reason or "the result holds nothing to compare, or only NaN"
        status = "failed" if found.changed else "untested" if reason else "passed"
        return cls(name, status, found.changed, found.compared, found.largest, reason)

    @classmethod
    def not_applicable(cls, name: str, reason: str) -> "Axis":
        return cls(name, "untested", reason=reason, applies=False)

    def cells(self) -> tuple[str, str, str]:
        if self.status == "untested":
            return "untested", "-", "-"
        verdict = "FAILED" if self.changed else "passed"
        return verdict, f"{self.changed:,} of {self.compared:,}", f"{self.largest_difference:.2g}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """`culprit` names the first submodule whose output differed while its inputs agreed.

    `unsplit` names the tensors that every call got whole, since they were not taken to hold samples.
    """

    axes: list[Axis]
    culprit: str | None = None
    unsplit: list[str] = dataclasses.field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Every axis that applies passed, and one of them is more than a repeat of the same call."""
        applying = [axis for axis in self.axes if axis.applies]
        return all(axis.status == "passed" for axis in applying) and any(axis.name != "repeated" for axis in applying)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Fit for JSON, which has no infinity: a difference that is no finite number is None."""
        axes = [dataclasses.asdict(axis) for axis in self.axes]
        for axis in axes:
            if math.isinf(axis["largest_difference"]):
                axis["largest_difference"] = None
        return {"ok": self.ok, "axes": axes, "culprit": self.culprit, "unsplit": self.unsplit}

    def __repr__(self) -> str:
        rows = [("axis", "result", "elements changed", "largest difference")]
        rows += [(axis.name, *axis.cells()) for axis in self.axes]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(lines + self.notes())

    def notes(self) -> list[str]:
        notes = [f"{axis.name}: {axis.reason}" for axis in self.axes if axis.reason]
        notes += [f"Passed whole, not as samples: {', '.join(self.unsplit)}"] * bool(self.unsplit)
        return notes + [f"First to differ while its inputs agree: {self.culprit}"] * bool(self.culprit)
