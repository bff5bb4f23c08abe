"""Compares the results of two calls bit for bit, where one call was given a part of the other's samples or tokens."""

import collections
import copyreg
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Selection(NamedTuple):
    """Along a dimension of `size` in one call and `new_size` in the other, `places` should equal `new_places`."""

    size: int
    new_size: int
    places: list[int]
    new_places: list[int]
    of_tokens: bool = False


@dataclasses.dataclass
class Difference:
    compared: int = 0
    changed: int = 0
    largest: float = 0.0
    unmatched: str | None = None  # a result that could not be lined up with the other call's

    def __add__(self, other: "Difference") -> "Difference":
        counts = self.compared + other.compared, self.changed + other.changed
        return Difference(*counts, max(self.largest, other.largest), self.unmatched or other.unmatched)


def snapshot(result: Any, seen: frozenset[int] = frozenset()) -> Any:
    """A copy made of dicts, lists, tensors and plain values. The next call may overwrite the original."""
    if isinstance(result, Tensor):
        return result.detach().to("cpu", copy=True)
    if result is None or isinstance(result, int | float | complex | str | bytes):
        return result
    if hasattr(result, "__array__") and hasattr(result, "dtype"):
        return torch.from_numpy(result.__array__().copy()) if result.dtype.kind in "biufc" else result.tolist()
    if id(result) in seen or isinstance(result, nn.Module | type) or callable(result):
        return None
    seen |= {id(result)}
    if isinstance(result, Mapping):
        return {key: snapshot(value, seen) for key, value in result.items()}
    if isinstance(result, list | tuple | collections.deque | Iterator | Set):
        items = sorted(result, key=repr) if isinstance(result, Set) else result
        return [snapshot(value, seen) for value in items]
    names = [*getattr(result, "__dict__", ()), *copyreg._slotnames(type(result))]  # type: ignore[attr-defined]
    fields = {name: snapshot(getattr(result, name, None), seen) for name in names}
    # The integers of an object such as a cache are apt to be its sizes.
    return {name: value for name, value in fields.items() if dataclasses.is_dataclass(result) or _holds_values(value)}


def _holds_values(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_values, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) or (isinstance(value, Tensor) and (value.ndim > 0 or value.is_floating_point()))


@dataclasses.dataclass
class Comparison:
    """Lines up two snapshots by the sizes that differ between them.

    Where none does, as after a permutation, `guide` is a snapshot of a smaller call that shows which dimensions follow.
    """

    selection: Selection
    guide: Any = None

    def __call__(self, first: Any, second: Any) -> Difference:
        return sum(self._differences(first, second, second if self.guide is None else self.guide, ""), Difference())

    def _differences(self, first: Any, second: Any, guide: Any, path: str) -> Iterator[Difference]:
        unmatched = Difference(unmatched=f"the result{path}")
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            pairs = self._lined_up(first, second, guide if isinstance(guide, Tensor) else second)
            yield min(itertools.starmap(difference, pairs), key=lambda found: found.changed, default=unmatched)
        elif isinstance(first, dict) and isinstance(second, dict):
            for key in first | second:
                inner = guide.get(key) if isinstance(guide, dict) else None
                yield from self._differences(first.get(key), second.get(key), inner, f"{path}[{key!r}]")
        elif isinstance(first, list) and isinstance(second, list):
            guide = guide if isinstance(guide, list) else second
            if len(guide) != len(first) and (places := self._places(len(first), len(second))):
                inner = Comparison(Selection(0, 0, [], []))  # an item is one sample's, or one token's
                yield from (inner(first[old], second[new]) for old, new in zip(*places[0], strict=True))
            elif len(first) == len(second) == len(guide):
                for index, items in enumerate(zip(first, second, guide, strict=True)):
                    yield from self._differences(*items, f"{path}[{index}]")
            else:
                yield Difference(1, 1, math.inf) if not self.selection.size else unmatched
        elif isinstance(first, float) and isinstance(second, float):
            yield difference(*torch.tensor([first, second], dtype=torch.float64))
        elif type(first) is not type(second):
            yield unmatched
        elif first is not None:
            gap = abs(first - second) if isinstance(first, int | complex) else math.inf
            yield Difference(1, 0) if first == second else Difference(1, 1, gap)

    def _lined_up(self, first: Tensor, second: Tensor, guide: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The parts that should be equal, in each arrangement that the sizes allow."""
        if not first.ndim == second.ndim == guide.ndim:
            return
        dims = [dim for dim in range(first.ndim) if first.shape[dim] != guide.shape[dim]]
        for choice in itertools.product(*(self._places(first.shape[dim], second.shape[dim]) for dim in dims)):
            old, new = first, second
            for dim, (places, new_places) in zip(dims, choice, strict=True):
                old, new = old.index_select(dim, torch.tensor(places)), new.index_select(dim, torch.tensor(new_places))
            if old.shape == new.shape:
                yield old, new

    def _places(self, size: int, new_size: int) -> list[tuple[list[int], list[int]]]:
        """A sample may have several entries, side by side or in blocks. Added tokens may follow or lead the given."""
        given, new_given, places, new_places, of_tokens = self.selection
        if given and size and size % given == 0 and new_size == size // given * new_given:
            many = range(size // given)
            beside = [[place * len(many) + each for place in some for each in many] for some in (places, new_places)]
            blocks = [place + each * given for each in many for place in places]
            new_blocks = [place + each * new_given for each in many for place in new_places]
            return [(beside[0], beside[1]), (blocks, new_blocks)][: len(many)]
        if of_tokens and (added := size - given) == new_size - new_given > 0:
            led = [[*range(added), *(added + place for place in some)] for some in (places, new_places)]
            return [([*places, *range(given, size)], [*new_places, *range(new_given, new_size)]), (led[0], led[1])]
        return []


def difference(first: Tensor, second: Tensor) -> Difference:
    """Of two tensors of one shape. 0 differs from -0. Two NaNs show nothing, and so are not counted."""
    if first.dtype != second.dtype:
        return Difference(first.numel(), first.numel(), math.inf)
    if first.is_complex():
        first, second = (torch.view_as_real(x.resolve_conj()) for x in (first, second))
    differs = first.view(_INTEGERS[first.itemsize]) != second.view(_INTEGERS[first.itemsize])
    counted = (first == first) | (second == second)
    gaps = (first[differs & counted].double() - second[differs & counted].double()).abs().nan_to_num(math.inf, math.inf)
    return Difference(int(counted.sum()), len(gaps), float(gaps.max()) if len(gaps) else 0.0)
