"""Compares two records. The model's outputs decide, and the other digests say where a difference began."""

import collections
import dataclasses
from collections.abc import Iterator

from bi_compile.command.records import Call, Record

Calls = dict[tuple[str, int], Call]


@dataclasses.dataclass
class Mismatch:
    layer: str  # empty for the model's own code
    cause: str  # weights, buffer or arithmetic
    tensor: str | None = None

    def __str__(self) -> str:
        why = {
            "weights": f"Its weights differ: {self.tensor}.",
            "buffer": f"Its buffer {self.tensor} differs.",
            "arithmetic": "It computes other bits from the same weights.",
        }
        return f"The first layer that differs is {self.layer or 'the model itself'}. {why[self.cause]}"


def first_mismatch(saved: Record, found: Record) -> Mismatch | None:
    if saved.outputs.items() <= found.outputs.items():
        return None
    layer = _first_layer(_numbered(saved), _numbered(found))
    for cause, name in _changed_tensors(saved, found):
        if _is_inside(name, layer):
            return Mismatch(layer, cause, name)
    return Mismatch(layer, "arithmetic")


def changed_settings(saved: Record, found: Record) -> dict[str, dict[str, object]]:
    old, new = ({"model": each.model} | each.fingerprint for each in (saved, found))
    return {key: {"file": old.get(key), "here": new.get(key)} for key in old | new if old.get(key) != new.get(key)}


def remarks(saved: Record, found: Record, is_same: bool) -> list[str]:
    """What differs and does not decide."""
    old, new = _numbered(saved), _numbered(found)
    lists = {
        "Layers that ran only for the file": [key[0] for key in old if key not in new],
        "Layers that ran only here": [key[0] for key in new if key not in old],
        "Outputs that only the file has": [name for name in saved.outputs if name not in found.outputs],
    }
    if is_same:
        lists["Layers that differ and leave the outputs the same"] = [key[0] for key in _changed_calls(old, new)]
        lists["Tensors that differ and leave the outputs the same"] = [x for _, x in _changed_tensors(saved, found)]
    return [
        f"{words}: {names[0]}{f' and {len(set(names)) - 1} more' * (len(set(names)) > 1)}."
        for words, names in lists.items()
        if names
    ]


def _first_layer(old: Calls, new: Calls) -> str:
    """A layer whose input differs is not the cause: the code of a layer around it made that input."""
    changed = _changed_calls(old, new)
    around = (key for key in changed if _is_inside(changed[0][0], key[0]))
    return next((key[0] for key in around if old[key]["input"] == new[key]["input"]), "")


def _changed_calls(old: Calls, new: Calls) -> list[tuple[str, int]]:
    return [key for key in new if key in old and old[key]["output"] != new[key]["output"]]


def _changed_tensors(saved: Record, found: Record) -> Iterator[tuple[str, str]]:
    """A weight that was only renamed does not count, nor does a buffer that a release has added or dropped."""
    old, new = saved.weights, found.weights
    shared = {*old.values()} & {*new.values()}
    for name, value in (new | old).items():
        if new[name] != value if name in old and name in new else value not in shared:
            yield "weights", name
    yield from (("buffer", name) for name, value in found.buffers.items() if saved.buffers.get(name, value) != value)


def _numbered(record: Record) -> Calls:
    counts: collections.Counter[str] = collections.Counter()
    calls = {}
    for call in record.calls:
        counts[call["layer"]] += 1
        calls[call["layer"], counts[call["layer"]]] = call
    return calls


def _is_inside(name: str, layer: str) -> bool:
    return not layer or f"{name}.".startswith(f"{layer}.")
