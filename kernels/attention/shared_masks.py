"""Lets the graphs of one step of a model share the summary of a mask that they are all given."""

import contextvars
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from bi_compile.kernels.runtime.binding import recording
from bi_compile.kernels.runtime.private.eager import version_of

Summarized = tuple[Tensor, Tensor]


class SharedMasks:
    """It holds each mask, so that no other tensor takes its address."""

    def __init__(self) -> None:
        self.masks: dict[int, Tensor] = {}
        self.summaries: dict[Hashable, Summarized] = {}

    def add(self, mask: Tensor) -> None:
        if not mask.is_inference():  # which would not count the writes to it
            self.masks.setdefault(mask.data_ptr(), mask)


current: contextvars.ContextVar[SharedMasks | None] = contextvars.ContextVar("shared_masks", default=None)


def summarized(mask: Tensor, dtype: torch.dtype, summarize: Callable[[Tensor, torch.dtype], Summarized]) -> Summarized:
    shared = current.get()
    if shared is None or recording.get() is not None or (held := shared.masks.get(mask.data_ptr())) is None:
        return summarize(mask, dtype)
    key = mask.data_ptr(), version_of(held), mask.shape, mask.stride(), mask.dtype, dtype
    if key not in shared.summaries:
        shared.summaries[key] = summarize(mask, dtype)
    return shared.summaries[key]
