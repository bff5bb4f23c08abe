"""One step's tokens, positions and block table, which reach the device in one copy."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bi_compile.kernels.runtime.private.core import tree_map_only
from bi_compile.wrapping.generation.pages import PADDING
from bi_compile.wrapping.generation.scheduler import GATHERING, Chunk
from bi_compile.wrapping.hugging_face.paged import PagedMask
from bi_compile.wrapping.hugging_face.tiles import Tiles

HEIGHTS = 1 << np.arange(8)  # of a tile
LEAST_KEYS = 64  # of a padded step's tiles
CHOICE_NUMBERS = 3  # that the choice of one token needs
LEAST_WIDTH = 64  # of a table that is narrowed
LEAST_HISTORY = 512  # tokens, in a padded step
NO_TOKEN = 2**40  # before the first one of a history


class Sizes(NamedTuple):
    """With padding. The last request has the tokens that are padding. Only written-out attention has tiles."""

    tokens: int
    logits: int
    requests: int
    width: int  # of a table
    pools: int
    history: int  # the tokens that the choice reads for each of the logits
    tiles: int = 0
    height: int = 0
    keys: int = 0

    @classmethod
    def of(cls, chunks: list[Chunk], width: int, pools: int, has_tiles: bool, has_history: bool = False) -> "Sizes":
        counts, logits = [each.stop - each.start for each in chunks], sum(each.stop - each.wanted for each in chunks)
        longest = max(each.stop for each in chunks)
        sizes = cls(sum(counts), max(logits, 1), len(chunks) + 1, width, pools, longest * has_history)
        if not has_tiles:
            return sizes
        tiles = (-(-np.array(counts) // HEIGHTS[:, None])).sum(1)
        best = (tiles * (HEIGHTS + GATHERING)).argmin()
        keys = max(2, longest)  # a graph would keep a size of 1
        return sizes._replace(tiles=int(tiles[best]), height=int(HEIGHTS[best]), keys=keys)

    def padded(self) -> "Sizes":
        """To one of a few."""
        lengths = self.keys and max(self.keys, LEAST_KEYS), self.history and max(self.history, LEAST_HISTORY)
        sizes = self.tokens, self.logits, self.requests - 1, self.tiles, *lengths
        tokens, logits, requests, tiles, keys, history = (size and 1 << (size - 1).bit_length() for size in sizes)
        logits, requests = max(logits, requests), requests + 1
        return self._replace(tokens=tokens, logits=logits, requests=requests, history=history, tiles=tiles, keys=keys)

    def narrowed(self, chunks: list[Chunk]) -> "Sizes":
        """Attention's working memory follows the table's width, which one long request of a call would set for all."""
        pages = max(len(each) for chunk in chunks for each in chunk.request.pages)
        return self._replace(width=min(self.width, max(1 << (pages - 1).bit_length(), LEAST_WIDTH)))

    def sections(self, buffer: Any) -> "Sections":
        """Each begins at a multiple of 16 bytes."""
        counts = self._counts()
        offsets = itertools.accumulate((count + count % 2 for count in counts), initial=0)
        parts = (buffer[offset : offset + count] for offset, count in zip(offsets, counts, strict=False))
        tokens, positions, kept, starts, lengths = itertools.islice(parts, 5)
        for_choice = [*itertools.islice(parts, CHOICE_NUMBERS), next(parts).reshape(self.logits, self.history)]
        pools = [(next(parts), next(parts).reshape(self.requests, self.width)) for _ in range(self.pools)]
        tiles = (next(parts).reshape(self.tiles, self.height), *parts) if self.tiles else None
        return Sections(tokens, positions, kept, starts, lengths, for_choice, pools, tiles)

    @property
    def total(self) -> int:
        return sum(count + count % 2 for count in self._counts())

    def _counts(self) -> list[int]:
        pools = [self.tokens, self.requests * self.width] * self.pools
        tiles = [self.tiles * self.height, self.tiles, self.tokens] if self.tiles else []
        for_choice = [self.logits] * CHOICE_NUMBERS + [self.logits * self.history]
        return [self.tokens, self.tokens, self.logits, self.requests + 1, self.requests, *for_choice, *pools, *tiles]


class Sections(NamedTuple):
    """Of an array on the host, or of a tensor."""

    tokens: Any
    positions: Any
    kept: Any  # the places of the logits
    starts: Any
    lengths: Any
    for_choice: list[Any]  # each has a number for each of the logits, and the last a history
    pools: list[tuple[Any, Any]]  # the slots and the table
    tiles: tuple[Any, ...] | None  # the first three fields of Tiles


def packed(chunks: list[Chunk], sizes: Sizes, page: int, numbers: Sequence[np.ndarray] = ()) -> np.ndarray:
    buffer = np.zeros(sizes.total, np.int64)
    tokens, positions, kept, starts, lengths, (*for_choice, histories), pools, tiles = sizes.sections(buffer)
    for section, values in zip(for_choice, numbers, strict=True) if numbers else ():
        section[: len(values)] = values
    if sizes.history:
        histories.fill(NO_TOKEN)
        known = (each.request.tokens[: last + 1] for each in chunks for last in range(each.wanted, each.stop))
        for row, history in zip(histories, known, strict=False):
            row[-len(history) :] = history
    first, wanted, stop = np.array([each[1:] for each in chunks]).T
    count, ends = len(chunks), np.cumsum(stop - first)
    owner, real = np.repeat(np.arange(count), stop - first), slice(ends[-1])
    starts[1 : count + 1], starts[count + 1 :], starts[-1], lengths[:count] = ends, ends[-1], sizes.tokens, stop
    tokens[real] = np.concatenate([each.request.tokens[each.start : each.stop] for each in chunks])
    positions[real] = places = np.arange(ends[-1]) + (stop - ends)[owner]
    for pool, (slots, table) in enumerate(pools):
        for row, chunk in zip(table, chunks, strict=False):
            row[: len(chunk.request.pages[pool])] = chunk.request.pages[pool]
        slots[real], slots[ends[-1] :] = table[owner, places // page] * page + places % page, PADDING * page
    (found,) = np.nonzero(places >= wanted[owner])
    kept[: len(found)] = found
    if tiles:  # one that is padding repeats the step's first token
        (queries, owners, results), rows = tiles, (places - first[owner]) % sizes.height
        (tops,) = np.nonzero(rows == 0)
        owners[: len(tops)], results[real] = owner[tops], (np.cumsum(rows == 0) - 1) * sizes.height + rows
        queries[: len(tops)] = np.minimum(tops[:, None] + np.arange(sizes.height), ends[owner[tops], None] - 1)
    return buffer


def arguments(
    buffer: Tensor, sizes: Sizes, page: int, layers: list[Any], kind: type[PagedMask], engine: str
) -> dict[str, Any]:
    """For the model's `forward`."""
    tokens, positions, kept, starts, lengths, _, pools, tiles = tree_map_only(
        Tensor, Tensor.detach, sizes.sections(buffer)
    )
    pools = [(slots[None], table) for slots, table in pools]  # a graph finds the tokens in dimension 1 of each input
    mask = kind(layers, pools, starts, lengths, tiles and Tiles._make((*tiles, positions, sizes.keys, page)), engine)
    given = {"input_ids": tokens[None], "position_ids": positions[None], "attention_mask": mask, "logits_to_keep": kept}
    return given | {"use_cache": False, "return_dict": True}


def staged(numbers: np.ndarray, device: torch.device) -> Tensor:
    """In memory from which a copy to the device does not make the host wait."""
    return torch.from_numpy(numbers).pin_memory() if device.type == "cuda" else torch.from_numpy(numbers)


def uploaded(numbers: np.ndarray, device: torch.device) -> Tensor:
    return staged(numbers, device).to(device, non_blocking=True)


def filled(tokens: Tensor, drawn: Tensor) -> Tensor:
    """A negative token is one that the host has not read yet. Its complement is its place in `drawn`."""
    return torch.where(tokens < 0, drawn[~tokens.clamp(max=-1)], tokens)
