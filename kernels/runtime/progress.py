"""One line on a terminal that says what the process is waiting for. It is there only while the wait lasts."""

import contextlib
import dataclasses
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

from bi_compile.kernels.runtime.private.compilations import stage_reader

VARIABLE = "BI_COMPILE_PROGRESS"
PATIENCE = 2.0  # seconds of waiting before anything is shown
LONGEST_GAP = 2.0  # seconds between two waits that a user takes for one
TICK = 0.2


class _Line(tqdm):
    monitor_interval = 0  # or tqdm starts a thread that stays


@dataclasses.dataclass(eq=False)
class _Task:
    what: str
    stage: Callable[[], str | None]


class _Display:
    """Shared by all threads. Its own thread draws, and runs only while a task is open."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.tasks: list[_Task] = []
        self.began, self.ended, self.kernels = 0.0, -math.inf, 0  # of the present run of waits, without its gaps
        _Line.set_lock(threading.RLock())  # tqdm's own would settle multiprocessing's start method

    def open(self, task: _Task) -> None:
        with self.lock:
            if not self.tasks:
                now = time.monotonic()
                is_new = now - self.ended > LONGEST_GAP
                self.began, self.kernels = (now, 0) if is_new else (self.began + now - self.ended, self.kernels)
                self.over = threading.Event()
                self.thread = threading.Thread(target=self._draw, args=(sys.stderr,), name="bi_compile", daemon=True)
                self.thread.start()
            self.tasks.append(task)

    def close(self, task: _Task, kernels: int) -> None:
        with self.lock:
            self.tasks.remove(task)
            self.kernels += kernels
            if not self.tasks:
                self.ended = time.monotonic()
                self.over.set()
                self.thread.join()

    def _draw(self, terminal: Any) -> None:
        over = self.over
        if over.wait(max(self.began + PATIENCE - time.monotonic(), TICK / 10)):
            return
        with contextlib.suppress(OSError, ValueError):  # the terminal has gone
            columns, rows = os.get_terminal_size(terminal.fileno())
            size: dict[str, Any] = {"ncols": (columns or 80) - 1, "nrows": rows or 24}
            with _Line(desc=self._words(), file=terminal, bar_format="{desc}", leave=False, **size) as line:
                while not over.wait(TICK):
                    line.set_description_str(self._words())

    def _words(self) -> str:
        """How far it is comes first, since a narrow terminal cuts off the end."""
        outermost = self.tasks[:1]  # another thread may empty the list
        parts = [tqdm.format_interval(time.monotonic() - self.began)]
        parts += [f"{self.kernels} kernel{'s' * (self.kernels > 1)} built"] * bool(self.kernels)
        parts += [stage for task in outermost if (stage := task.stage())]
        return f"bi_compile [{', '.join(parts)}] {''.join(task.what for task in outermost)}"


_display = _Display()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(_display=_Display()))


@contextlib.contextmanager
def showing(what: str, kernels: int = 0) -> Iterator[None]:
    """The outermost of several gives the line its words. `kernels` are counted as built when it ends."""
    if not _is_wanted():
        yield
        return
    (display := _display).open(task := _Task(what, stage_reader()))
    try:
        yield
    finally:
        if display is _display:  # and this is not a child that was forked meanwhile
            display.close(task, kernels)


@contextlib.contextmanager
def counting(what: str, total: int, is_asked_for: bool) -> Iterator[Callable[[], object]]:
    """A bar for a long job. It gives the function that counts one part as done."""
    with _Line(desc=what, total=total, delay=PATIENCE, leave=False, disable=not (is_asked_for and _is_wanted())) as bar:
        yield bar.update


def is_switched_on() -> bool:
    return os.environ.get(VARIABLE) != "0"


def _is_wanted() -> bool:
    try:
        return is_switched_on() and sys.stderr.isatty()
    except (AttributeError, ValueError):  # there is no standard error, or it is closed
        return False
