"""Compares the results of two calls bit for bit, where one call was given a part of the other's samples or tokens."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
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
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(snapshot(value, seen) for value in result)
    if dataclasses.is_dataclass(result):
        return {field.name: snapshot(getattr(result, field.name), seen) for field in dataclasses.fields(result)}
    # Another object, such as a cache, counts for its tensors. Its numbers are apt to be sizes.
    fields = snapshot(getattr(result, "__dict__", {}), seen)
    return {name: value for name, value in fields.items() if _holds_tensors(value)}


def _holds_tensors(value: Any) -> bool:
    values = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return (isinstance(value, Tensor) and value.ndim > 0) or any(map(_holds_tensors, values))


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
            pair = self._lined_up(first, second, guide if isinstance(guide, Tensor) else second)
            yield unmatched if pair is None else difference(*pair)
        elif isinstance(first, dict) and isinstance(second, dict):
            for key in first | second:
                inner = guide.get(key) if isinstance(guide, dict) else None
                yield from self._differences(first.get(key), second.get(key), inner, f"{path}[{key!r}]")
        elif isinstance(first, list | tuple) and isinstance(second, list | tuple):
            guide = guide if isinstance(guide, list | tuple) else second
            if len(guide) != len(first) and (places := self._places(len(first), len(second))):
                inner = Comparison(Selection(0, 0, [], []))  # an item is one sample's, or one token's
                yield from (inner(first[old], second[new]) for old, new in zip(*places, strict=True))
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

    def _lined_up(self, first: Tensor, second: Tensor, guide: Tensor) -> tuple[Tensor, Tensor] | None:
        if not first.ndim == second.ndim == guide.ndim:
            return None
        for dim, (size, guide_size) in enumerate(zip(first.shape, guide.shape, strict=True)):
            if size != guide_size:
                if (places := self._places(size, second.shape[dim])) is None:
                    return None
                first, second = (
                    x.index_select(dim, torch.tensor(each, dtype=torch.long))
                    for x, each in zip((first, second), places, strict=True)
                )
        return (first, second) if first.shape == second.shape else None

    def _places(self, size: int, new_size: int) -> tuple[list[int], list[int]] | None:
        """A sample or a token may have several entries in a row, and generated tokens may follow the given ones."""
        given, new_given, places, new_places, of_tokens = self.selection
        if given and size % given == 0 and new_size == size // given * new_given:
            each = range(size // given)
            return tuple([p * len(each) + i for p in some for i in each] for some in (places, new_places))  # type: ignore[return-value]
        if of_tokens and size - given == new_size - new_given > 0:
            return [*places, *range(given, size)], [*new_places, *range(new_given, new_size)]
        return None


def difference(first: Tensor, second: Tensor) -> Difference:
    """Of two tensors of one shape. All NaNs count as one value, and 0 differs from -0."""
    if first.dtype != second.dtype:
        return Difference(first.numel(), first.numel(), math.inf)
    if first.is_complex():
        first, second = (torch.view_as_real(x.resolve_conj()) for x in (first, second))
    differs = first.view(_INTEGERS[first.itemsize]) != second.view(_INTEGERS[first.itemsize])
    old, new = first[differs].double(), second[differs].double()
    gaps = (old - new)[~(old.isnan() & new.isnan())].abs().nan_to_num(math.inf, math.inf)
    return Difference(first.numel(), len(gaps), float(gaps.max()) if len(gaps) else 0.0)
