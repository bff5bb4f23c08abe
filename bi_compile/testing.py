"""For test suites."""

from collections.abc import Callable, Mapping
from typing import Any

from bi_compile.checking.batches import BatchDims
from bi_compile.checking.verification import verify

__all__ = ["assert_batch_invariant"]


def assert_batch_invariant(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None, *, batch_dims: BatchDims = 0
) -> None:
    """Raise an AssertionError with the table of `bi_compile.verify`, unless its report is ok."""
    __tracebackhide__ = True
    report = verify(fn, args, kwargs, batch_dims=batch_dims)
    if not report.ok:
        failed = any(axis.changed for axis in report.axes)
        raise AssertionError(f"{'Not batch-invariant' if failed else 'Batch invariance was not shown'}:\n{report}")
