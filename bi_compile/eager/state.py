"""Whether the eager executor is on, for this thread or for the process, and under which settings."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator
from typing import Any

from bi_compile.kernels.runtime.private import dispatcher
from bi_compile.kernels.runtime.private.dispatcher import LOWER, UPPER

PROCESS = type("Process", (), {})()


@dataclasses.dataclass(frozen=True)
class Settings:
    uncovered: str
    attention: str
    portable: bool = False
    owner: object = PROCESS  # whose warnings these are: a wrapped model's, or else the whole process's
    warns_of_draws: bool = True
    compiles: bool = True  # whether the layers of the owner do, when they are called from here
    step: Any = None  # of a wrapped model whose repeated blocks are graphs, although the rest is not


everywhere: Settings | None = None  # for the threads that have not chosen for themselves
suspended = functools.partial(dispatcher.excluding, dispatcher.OUR_KEYS)  # in it, this thread runs stock kernels


def current() -> Settings | None:
    if dispatcher.is_excluded(LOWER):
        return None
    return dispatcher.stashed() if dispatcher.is_included(LOWER) else everywhere


def is_switched_off() -> bool:
    """Whether this thread has asked for stock PyTorch, and has not merely left the mode alone."""
    return dispatcher.is_excluded(LOWER)


def portability() -> str | None:
    """If results have to be portable, what is done with a call that is not: "error" or "warn"."""
    settings = current()
    return settings.uncovered if settings is not None and settings.portable else None


def refuse_if_portable(what: str, maker: str) -> None:
    """For what has options of its own, and so would not follow the mode."""
    if portability():
        raise ValueError(f'{what} is not portable, and its caller is. Pass options={{"portable": True}} to {maker}.')


def choose(settings: Settings | None) -> None:
    """For this thread."""
    for key in (UPPER, LOWER):
        dispatcher.set_included(key, settings is not None)
        dispatcher.set_excluded(key, settings is None)
    dispatcher.stash(settings)


def follow_the_process() -> None:
    """The upper key stays, so that new operators are met, and so that Dynamo's guards tell stock graphs apart."""
    for key in (UPPER, LOWER):
        dispatcher.set_included(key, key is UPPER and everywhere is not None)
        dispatcher.set_excluded(key, False)
    dispatcher.stash(None)


@dataclasses.dataclass(eq=False)
class _Block:
    before: Any  # the keys and the settings to restore


class _Open(threading.local):
    def __init__(self) -> None:
        self.blocks: list[_Block] = []


_open = _Open()


@contextlib.contextmanager
def chosen(settings: Settings | None) -> Iterator[None]:
    """The blocks of asyncio tasks may end in any order. The latest that is still open decides."""
    keys = [(key, dispatcher.is_included(key), dispatcher.is_excluded(key)) for key in (UPPER, LOWER)]
    (blocks := _open.blocks).append(block := _Block((keys, dispatcher.stashed())))
    choose(settings)
    try:
        yield
    finally:
        del blocks[place := blocks.index(block)]
        if place < len(blocks):
            blocks[place].before = block.before
        else:
            for key, included, excluded in block.before[0]:
                dispatcher.set_included(key, included)
                dispatcher.set_excluded(key, excluded)
            dispatcher.stash(block.before[1])
