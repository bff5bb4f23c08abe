"""Splits Triton's launcher in two: the Python that prepares a launch, and the C function that starts it."""

import copy
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn


class _Prepared(Exception):
    """Holds the arguments of the C function."""


def _hand_over(*arguments: Any) -> NoReturn:
    raise _Prepared(*arguments)


def start_of(kernel: Any, grid: Sequence[int], stream: int, arguments: Sequence[Any]) -> Callable[[], object]:
    """For a compiled kernel and its arguments, constants included. It calls none of Triton's hooks."""
    prepare, start = _halves(kernel)
    try:
        prepare(*grid, stream, kernel.function, kernel.packed_metadata, None, None, None, *arguments)
    except _Prepared as prepared:
        return functools.partial(start, *prepared.args)
    raise RuntimeError("bi_compile does not know the launcher of this release of Triton.")


@functools.cache
def _halves(kernel: Any) -> tuple[Any, Any]:
    """For a kernel with tensor descriptors, a closure stands before the C function and encodes them."""
    prepare = copy.copy(kernel.run)
    start, prepare.launch = prepare.launch, _hand_over
    if isinstance(start, types.FunctionType) and "launcher" in (names := start.__code__.co_freevars):
        cells = dict(zip(names, start.__closure__ or (), strict=True))
        replaced = cells | {"launcher": types.CellType(_hand_over)}
        prepare.launch = types.FunctionType(start.__code__, start.__globals__, closure=tuple(replaced.values()))
        start = cells["launcher"].cell_contents
    return prepare, start
