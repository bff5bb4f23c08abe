"""The times at which a user waits for code to be built."""

import contextlib
import threading
import time
from collections.abc import Iterator

from bi_compile.kernels.runtime.progress import showing


class _Waited(threading.local):
    seconds = 0.0
    depth = 0


_waited = _Waited()


@contextlib.contextmanager
def waiting(what: str, kernels: int = 0) -> Iterator[None]:
    """`what` is being built, in words for a user, and holds so many `kernels`. One wait may be a part of another."""
    start, _waited.depth = time.perf_counter(), _waited.depth + 1
    try:
        with showing(what, kernels):
            yield
    finally:
        _waited.depth -= 1
        _waited.seconds += 0 if _waited.depth else time.perf_counter() - start


def seconds_waited() -> float:
    """By this thread, so far."""
    return _waited.seconds
