"""One step's tokens, positions and block table, which reach the device in one copy."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bi_compile.kernels.attention.paged_op import Requests
from bi_compile.wrapping.generation.pages import PADDING
from bi_compile.wrapping.generation.scheduler import Chunk
from bi_compile.wrapping.hugging_face.paged import PagedMask


class Sizes(NamedTuple):
    """With padding. The last request has the tokens that are padding."""

    tokens: int
    logits: int
    requests: int
    width: int  # of the table

    @classmethod
    def of(cls, chunks: list[Chunk], width: int) -> "Sizes":
        tokens, logits = sum(each.stop - each.start for each in chunks), sum(each.stop - each.wanted for each in chunks)
        return cls(tokens, max(logits, 1), len(chunks) + 1, width)

    def sections(self, buffer: Any) -> list[Any]:
        """Tokens, positions, slots, the places of the logits, and Requests. Each begins at a multiple of 16 bytes."""
        sizes = self._counts()
        offsets = itertools.accumulate((size + size % 2 for size in sizes), initial=0)
        parts = [buffer[offset : offset + size] for offset, size in zip(offsets, sizes, strict=False)]
        return [*parts[:4], parts[4].reshape(self.requests, self.width), *parts[5:]]

    @property
    def total(self) -> int:
        return sum(size + size % 2 for size in self._counts())

    def _counts(self) -> list[int]:
        return [*[self.tokens] * 3, self.logits, self.requests * self.width, self.requests + 1, self.requests]


def packed(chunks: list[Chunk], sizes: Sizes, page: int) -> np.ndarray:
    buffer = np.zeros(sizes.total, np.int64)
    tokens, positions, slots, kept, table, starts, lengths = sizes.sections(buffer)
    first, wanted, stop = np.array([each[1:] for each in chunks]).T
    count, ends = len(chunks), np.cumsum(stop - first)
    owner, real = np.repeat(np.arange(count), stop - first), slice(ends[-1])
    starts[1 : count + 1], starts[count + 1 :], starts[-1], lengths[:count] = ends, ends[-1], sizes.tokens, stop
    for row, chunk in zip(table, chunks, strict=False):
        row[: len(chunk.request.pages)] = chunk.request.pages
    tokens[real] = np.concatenate([each.request.tokens[each.start : each.stop] for each in chunks])
    positions[real] = places = np.arange(ends[-1]) + (stop - ends)[owner]
    slots[real], slots[ends[-1] :] = table[owner, places // page] * page + places % page, PADDING * page
    (found,) = np.nonzero(places >= wanted[owner])
    kept[: len(found)] = found
    return buffer


def arguments(buffer: Tensor, sizes: Sizes, layers: list[Any], kind: type[PagedMask] = PagedMask) -> dict[str, Any]:
    """For the model's `forward`."""
    tokens, positions, slots, kept, *requests = map(Tensor.detach, sizes.sections(buffer))
    mask = kind(layers, slots, Requests(*requests))
    given = {"input_ids": tokens[None], "position_ids": positions[None], "attention_mask": mask, "logits_to_keep": kept}
    return given | {"use_cache": False, "return_dict": True}


def staged(numbers: np.ndarray, device: torch.device) -> Tensor:
    """In memory from which a copy to the device does not make the host wait."""
    return torch.from_numpy(numbers).pin_memory() if device.type == "cuda" else torch.from_numpy(numbers)


def uploaded(numbers: np.ndarray, device: torch.device) -> Tensor:
    return staged(numbers, device).to(device, non_blocking=True)


def filled(tokens: Tensor, drawn: Tensor) -> Tensor:
    """A negative token is one that the host has not read yet. It is an index, from the end, into the last step's."""
    return torch.where(tokens < 0, drawn[tokens.clamp(max=-1)], tokens)
