"""The pairs of calls whose results should agree, for each axis."""

import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from bi_compile.checking.batches import MASK, Batch
from bi_compile.checking.results import Selection

MOST_TRIALS = 64
ADDED_PADS = 13  # a multiple of no tile or vector


class Trial(NamedTuple):
    first: Batch
    second: Batch
    selection: Selection
    guide: Batch | None = None


class NotApplicable(Exception):
    """These inputs give an axis nothing to vary."""


class Inconclusive(NotApplicable):
    """The axis matters for these inputs, but cannot be varied."""


def repeated(batch: Batch, _: Any) -> Iterator[Trial]:
    yield Trial(batch, batch.rows([*range(batch.size)]), Selection(0, 0, [], []))


def alone(batch: Batch, _: Any) -> Iterator[Trial]:
    if batch.size < 2:
        raise Inconclusive("it takes 2 samples")
    return (_of_rows(batch, [row]) for row in _spread(batch.size))


def sub_batches(batch: Batch, _: Any) -> Iterator[Trial]:
    """Every size up to MOST_TRIALS, and beyond it those around each power of two, where kernels tend to change."""
    _needs_samples(batch, 3)
    edges = (2**power + step for power in range(batch.size.bit_length()) for step in (-1, 0, 1))
    sizes = sorted(size for size in {*range(MOST_TRIALS), *edges, batch.size - 1} if 1 < size < batch.size)
    return (_of_rows(batch, sorted(random.Random(size).sample(range(batch.size), size))) for size in sizes)


def permuted(batch: Batch, _: Any) -> Iterator[Trial]:
    _needs_samples(batch, 2)
    rows, guide = [*range(batch.size)], batch.rows([0])
    orders = rows[::-1], rows[1:] + rows[:1], random.Random(0).sample(rows, len(rows))
    return (_of_rows(batch, order)._replace(guide=guide) for order in orders if order != rows)


def padding_removed(batch: Batch, _: Any) -> Iterator[Trial]:
    rows = [(row, real) for row, real in _real_tokens(batch) if real[-1] + 1 - real[0] < _length(batch)]
    if not rows:
        raise NotApplicable("no sample is padded")
    for row, real in rows:
        kept = [*range(real[0], real[-1] + 1)]
        selection = Selection(_length(batch), len(kept), real, [place - real[0] for place in real], of_tokens=True)
        yield Trial(row, row.tokens(kept, [], {}), selection)


def padding_added(batch: Batch, config: Any) -> Iterator[Trial]:
    """On the side that the batch is padded on, or else on the right. `config` is a transformers model's, if any."""
    rows, length = _real_tokens(batch), _length(batch)
    limit = getattr(config, "max_position_embeddings", None)
    if isinstance(limit, int) and 0 < limit < length + ADDED_PADS + 2:  # RoBERTa's positions start at 2
        raise NotApplicable("the batch is as long as the model allows")
    shift = ADDED_PADS if any(real[0] > 0 for _, real in rows) else 0
    places = [min(max(place - shift, 0), length - 1) for place in range(length + ADDED_PADS)]
    pads = [place for place in range(len(places)) if not shift <= place < shift + length]
    pad_token = getattr(config, "pad_token_id", None)
    fillers = batch.fillers(pad_token if isinstance(pad_token, int) else 0)
    for row, real in rows:
        selection = Selection(length, len(places), real, [place + shift for place in real], of_tokens=True)
        yield Trial(row, row.tokens(places, pads, fillers), selection)


AXES: dict[str, Callable[[Batch, Any], Iterator[Trial]]] = {
    "repeated": repeated,
    "alone": alone,
    "sub-batches": sub_batches,
    "permuted": permuted,
    "padding removed": padding_removed,
    "padding added": padding_added,
}


def _of_rows(batch: Batch, rows: list[int]) -> Trial:
    return Trial(batch, batch.rows(rows), Selection(batch.size, len(rows), rows, [*range(len(rows))]))


def _needs_samples(batch: Batch, count: int) -> None:
    if batch.size < count:
        raise NotApplicable(f"it takes {count} samples")


def _spread(size: int) -> list[int]:
    return sorted({step * (size - 1) // (MOST_TRIALS - 1) for step in range(MOST_TRIALS)})


def _length(batch: Batch) -> int:
    return 0 if batch.mask is None else batch.mask.shape[1]


def _real_tokens(batch: Batch) -> list[tuple[Batch, list[int]]]:
    """Samples alone, so that the batch is not blamed on the padding, with the places of their real tokens."""
    if (mask := batch.mask) is None or not mask.any():
        raise NotApplicable(f"the inputs have no {MASK} of [batch, tokens] with ones and zeros")
    if not batch.has_tokens:
        raise Inconclusive(f"no other input is as long as the {MASK}")
    return [(batch.rows([row]), mask[row].nonzero()[:, 0].tolist()) for row in _spread(batch.size) if mask[row].any()]
