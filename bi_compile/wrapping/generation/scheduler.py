"""Chooses the tokens of each step. It counts in plain integers, and knows no model.

No choice here reaches a bit: a token's result ignores its step, its neighbours and its pages.
"""

import dataclasses
import math
from collections import deque
from typing import NamedTuple

import numpy as np

from bi_compile.wrapping.generation.pages import PADDING, Pages, Pool, Prefix

GATHERING = 16  # to gather a tile's keys costs about as much as so many more queries
TURNOVER = 16  # once it is full, no request enters until one in so many has left
MOST_PADDING, FREE_KEYS = 2, 2**14  # times a request's keys, and as many more as cost about a step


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
    pages: list[list[int]] = dataclasses.field(default_factory=list)  # in each pool
    serial: int = 0  # of the prefix in its last shareable page
    is_stopped: bool = False

    @property
    def answered(self) -> int:
        """The tokens that have been drawn for it."""
        return self.wanted + 1 - self.prompt

    def rewind(self, known: int) -> None:
        """The last of so many tokens is new, and whatever was computed from there on is void."""
        self.known, self.wanted, self.computed = known, known - 1, min(self.computed, known - 1)


class Chunk(NamedTuple):
    request: Request
    start: int
    wanted: int  # it gives the logits from here on
    stop: int


@dataclasses.dataclass
class _Gathered:
    """The keys that written-out attention gathers in one step. It pads each request's to those of the longest."""

    tiles: float = 0
    longest: int = 0
    allowed: float = 0

    def take(self, tokens: int, keys: int) -> bool:
        """False if this request had better wait for a step with others of its length."""
        own = (tokens - 1) / GATHERING + 1
        after = self.tiles + own, max(self.longest, keys), self.allowed + (own + MOST_PADDING) * keys
        if fits := after[0] * after[1] <= after[2] + FREE_KEYS:
            self.tiles, self.longest, self.allowed = after
        return fits


class Scheduler:
    """First come, first served. Each pool holds any one request. The first has no window, and a second may have one.

    A step writes all its keys before it reads any. So a page can be shared in the very step that fills it.
    Requests enter in groups, since a step with a prompt takes the host far longer than the replay of a decode step.
    With `in_step`, no answer grows while a shorter one can. With `gathers`, lengths that are far apart share no step.
    """

    def __init__(self, limits: Limits, pools: list[Pool], in_step: bool = False, gathers: bool = False) -> None:
        self.limits, self.pools, self.in_step, self.gathers = limits, [*map(Pages, pools)], in_step, gathers
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.opens_at = math.inf  # the most running requests beside which another is tried

    def next_step(self) -> list[Chunk]:
        """Empty when all is done. Each running request's last known token may be one that the last step draws."""
        last = self.pools[-1]
        for request in self.running:
            if request.is_stopped or request.computed == request.end:
                self._release(request)
            elif request.computed >= last.pool.window:
                last.release(request.pages[-1], last.pool.first_seen(request.computed, self.limits.page))
        self.running = [each for each in self.running if each.pages]
        if self.in_step:
            answers = (each.answered for each in (*self.running, *self.waiting) if not each.is_stopped)
            if chunks := self._chunks(min(answers, default=0)):
                return chunks
        return self._chunks(math.inf)

    def _chunks(self, most_answered: float) -> list[Chunk]:
        (tokens, rows, page), has_preempted, place = self.limits, False, 0
        chunks: list[Chunk] = []
        gathered = _Gathered() if self.gathers else None
        while tokens and rows:
            if place == len(self.running) and (has_preempted or not self._admit()):
                break
            request = self.running[place]
            stop = min(request.known, request.end, request.computed + tokens, request.wanted + rows)
            if request.answered > most_answered or (gathered and not gathered.take(stop - request.computed, stop)):
                place += 1
                continue
            while len(request.pages[-1]) * page < stop and not self._grow(request, stop):
                self._preempt(self.running.pop())
                has_preempted = True
                if not request.pages:  # it was the last
                    return chunks
            chunks.append(chunk := self._advance(request, stop))
            tokens, rows = tokens - (chunk.stop - chunk.start), rows - max(chunk.stop - chunk.wanted, 1)
            place += 1
        return chunks

    def _grow(self, request: Request, stop: int) -> bool:
        for pages, held in zip(self.pools, request.pages, strict=True):
            while len(held) * self.limits.page < stop:
                if not pages.available:
                    return False
                held.append(pages.take())
        return True

    def _advance(self, request: Request, stop: int) -> Chunk:
        start, size = request.computed, self.limits.page
        if start < request.prompt:
            for place in range(start // size, min(stop, request.prompt) // size):
                prefix = self._prefix(request, place, request.serial)
                pairs = zip(self.pools, request.pages, strict=True)
                request.serial, *_ = [pages.publish(prefix, held[place]) for pages, held in pairs]
        chunk = Chunk(request, start, min(request.wanted, stop), stop)
        request.computed, request.wanted = stop, max(request.wanted, stop)
        return chunk

    def _admit(self) -> bool:
        while self.waiting and self.waiting[0].is_stopped:
            self.waiting.popleft()
        if not self.waiting or len(self.running) > min(self.opens_at, self.limits.rows - 1):
            return False
        has_entered, count = self._enter_if_it_fits(), len(self.running)
        self.opens_at = math.inf if has_entered and count < self.limits.rows else count - count // TURNOVER
        return has_entered

    def _enter_if_it_fits(self) -> bool:
        request, (tokens, _, size), tables = self.waiting[0], self.limits, []
        prefixes = self._shareable(request)
        for pages in self.pools:
            first = pages.pool.first_seen(len(prefixes) * size, size)
            shared = [pages.by_prefix[each][0] for each in prefixes[first:]]
            needed = min(-(-min(request.known, request.end) // size) - first, pages.pool.most_held(tokens, size))
            # Each running request is left a page to grow into, or the new one would soon be preempted.
            if needed - sum(page not in pages.idle for page in shared) + len(self.running) > pages.available:
                return False
            tables.append([PADDING] * first + shared)
        for pages, table in zip(self.pools, tables, strict=True):
            pages.share(table)
        request.pages, request.computed = tables, len(prefixes) * size
        request.serial = self.pools[0].by_prefix[prefixes[-1]][1] if prefixes else 0
        self.running.append(self.waiting.popleft())
        return True

    def _shareable(self, request: Request) -> list[Prefix]:
        """Up to the longest of which all keys that a later query reads are still there."""
        whole, last, size = self.pools[0], self.pools[-1], self.limits.page
        prefixes: list[Prefix] = []
        serial = lost = count = 0
        for place in range(min(request.wanted, request.prompt) // size):
            if (prefix := self._prefix(request, place, serial)) not in whole.by_prefix:
                break
            prefixes.append(prefix)
            serial, lost = whole.by_prefix[prefix][1], lost if prefix in last.by_prefix else len(prefixes)
            if lost <= last.pool.first_seen(len(prefixes) * size, size):
                count = len(prefixes)
        return prefixes[:count]

    def _preempt(self, request: Request) -> None:
        """Its keys are computed again when it comes back."""
        self._release(request)
        self.waiting.appendleft(request)

    def _release(self, request: Request) -> None:
        for pages, held in zip(self.pools, request.pages, strict=True):
            pages.release(held, len(held))
        request.pages = []

    def _prefix(self, request: Request, place: int, before: int) -> Prefix:
        return Prefix(before, request.tokens[place * self.limits.page : (place + 1) * self.limits.page].tobytes())
