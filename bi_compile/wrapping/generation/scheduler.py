"""Chooses the tokens of each step. It counts in plain integers, and knows no model.

No choice here reaches a bit: a token's result ignores its step, its neighbours and its pages.
"""

import dataclasses
from collections import deque
from typing import NamedTuple

import numpy as np

from bi_compile.wrapping.generation.pages import Pages, Prefix


class Limits(NamedTuple):
    tokens: int  # in one step
    rows: int  # the requests of one step, and the positions whose logits it gives
    page: int  # tokens


@dataclasses.dataclass(eq=False)
class Request:
    """Its numbers count tokens from the start of its prompt, without padding."""

    row: int
    tokens: np.ndarray  # with room for the answer
    prompt: int
    known: int  # the tokens that a step can be given
    wanted: int  # the first whose logits are still to come
    end: int  # those that will be computed, unless it is stopped
    computed: int = 0
    pages: list[int] = dataclasses.field(default_factory=list)
    serial: int = 0  # of the prefix in its last shareable page
    is_stopped: bool = False

    def rewind(self, known: int) -> None:
        """The last of so many tokens is new, and whatever was computed from there on is void."""
        self.known, self.wanted, self.computed = known, known - 1, min(self.computed, known - 1)


class Chunk(NamedTuple):
    request: Request
    start: int
    wanted: int  # it gives the logits from here on
    stop: int


class Scheduler:
    """First come, first served. `pages` includes that of the padding, and holds any one request to its end.

    A step writes all its keys before it reads any. So a page can be shared in the very step that fills it.
    """

    def __init__(self, limits: Limits, pages: int) -> None:
        self.limits, self.pages = limits, Pages(pages)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def next_step(self) -> list[Chunk]:
        """Empty when all is done. Each running request's last known token may be one that the last step draws."""
        for request in self.running:
            if request.is_stopped or request.computed == request.end:
                self.pages.release(request.pages)
        self.running = [each for each in self.running if not (each.is_stopped or each.computed == each.end)]
        chunks: list[Chunk] = []
        (tokens, rows, _), has_preempted = self.limits, False
        while tokens and rows:
            if len(chunks) == len(self.running) and (has_preempted or not self._admit()):
                break
            request = self.running[len(chunks)]
            if len(request.pages) * self.limits.page < min(request.known, request.end):
                if self.pages.available:
                    request.pages.append(self.pages.take())
                else:
                    self._preempt(self.running.pop())
                    has_preempted = True
                continue
            chunks.append(chunk := self._advance(request, min(request.computed + tokens, request.wanted + rows)))
            tokens, rows = tokens - (chunk.stop - chunk.start), rows - max(chunk.stop - chunk.wanted, 1)
        return chunks

    def _advance(self, request: Request, most: int) -> Chunk:
        start, stop, size = request.computed, min(request.known, request.end, most), self.limits.page
        if start < request.prompt:
            for place in range(start // size, min(stop, request.prompt) // size):
                request.serial = self.pages.publish(self._prefix(request, place, request.serial), request.pages[place])
        chunk = Chunk(request, start, min(request.wanted, stop), stop)
        request.computed, request.wanted = stop, max(request.wanted, stop)
        return chunk

    def _admit(self) -> bool:
        while self.waiting and self.waiting[0].is_stopped:
            self.waiting.popleft()
        if not self.waiting or len(self.running) == self.limits.rows:
            return False
        request, size, serial = self.waiting[0], self.limits.page, 0
        shared: list[int] = []
        for place in range(min(request.wanted, request.prompt) // size):
            if (found := self.pages.by_prefix.get(self._prefix(request, place, serial))) is None:
                break
            shared.append(found[0])
            serial = found[1]
        own = -(-min(request.known, request.end) // size) - len(shared)
        # Each running request is left a page to grow into, or the new one would soon be preempted.
        if own + sum(page in self.pages.idle for page in shared) + len(self.running) > self.pages.available:
            return False
        for page in shared:
            self.pages.share(page)
        request.pages = shared + [self.pages.take() for _ in range(own)]
        request.computed, request.serial = len(shared) * size, serial
        self.running.append(self.waiting.popleft())
        return True

    def _preempt(self, request: Request) -> None:
        """Its keys are computed again when it comes back."""
        self.pages.release(request.pages)
        self.waiting.appendleft(request)

    def _prefix(self, request: Request, place: int, before: int) -> Prefix:
        return Prefix(before, request.tokens[place * self.limits.page : (place + 1) * self.limits.page].tobytes())
