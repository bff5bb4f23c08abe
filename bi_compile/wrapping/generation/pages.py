"""Keeps account of the pages of a cache, and lets prompts that begin alike share theirs."""

import itertools
from collections import OrderedDict
from typing import NamedTuple

PADDING = 0  # the page that padding writes to, and that nothing reads


class Prefix(NamedTuple):
    """All tokens up to the end of one page."""

    before: int  # the serial number of the prefix that is one page shorter, or 0
    tokens: bytes


class Pool(NamedTuple):
    """The pages of some layers, whose queries see at most `window` keys."""

    pages: int  # with that of the padding
    window: int

    def first_seen(self, position: int, page: int) -> int:
        """The place, among a request's pages, of the first that a query at this position or a later one reads."""
        return max(position - self.window + 1, 0) // page

    def most_held(self, tokens: int, page: int) -> int:
        """By one request, in a step in which it has so many tokens."""
        return (self.window + tokens) // page + 2


class Pages:
    """A page that no request holds keeps its prefix until it is needed for something else."""

    def __init__(self, pool: Pool) -> None:
        self.pool, count = pool, pool.pages
        self.free = list(range(count - 1, PADDING, -1))
        self.holders = [0] * count
        self.idle: OrderedDict[int, None] = OrderedDict()  # with a prefix, from the longest unused
        self.by_prefix: dict[Prefix, tuple[int, int]] = {}  # its page and its serial number
        self.prefixes: dict[int, Prefix] = {}
        self.serials = itertools.count(1)

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def take(self) -> int:
        if self.free:
            page = self.free.pop()
        else:
            page, _ = self.idle.popitem(last=False)
            del self.by_prefix[self.prefixes.pop(page)]
        self.holders[page] = 1
        return page

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self.holders[page] += page != PADDING
            self.idle.pop(page, None)

    def release(self, pages: list[int], count: int) -> None:
        """Turns the first so many into padding, from the last, so that a prefix is shortened from its end."""
        while count and (page := pages[count - 1]) != PADDING:
            count -= 1
            pages[count] = PADDING
            self.holders[page] -= 1
            if not self.holders[page]:
                if page in self.prefixes:
                    self.idle[page] = None
                else:
                    self.free.append(page)

    def publish(self, prefix: Prefix, page: int) -> int:
        """Returns the prefix's serial number. A page that held it first stays the one to share."""
        if prefix not in self.by_prefix:
            self.by_prefix[prefix], self.prefixes[page] = (page, next(self.serials)), prefix
        return self.by_prefix[prefix][1]
