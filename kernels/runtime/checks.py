"""What operators and rules ask of their operands. The checks are cheap, and build a message only when one fails."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import expect_true

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
WIDE_FLOATS = (torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)


class Unmet(RuntimeError):
    """Says what was expected. `naming_operands` adds by whom, and what was given."""


def require(condition: Any, expected: str) -> None:
    """A condition on symbolic sizes becomes a guard, or an assertion at run time, as one of ATen's does."""
    if condition is not True and not expect_true(condition):
        raise Unmet(expected)


def typed(name: str, x: Tensor, dtypes: Collection[torch.dtype]) -> None:
    if x.dtype not in dtypes:
        raise Unmet(f"{name} to have dtype {' or '.join(map(str, dict.fromkeys(dtypes)))}")


def same_device(first: Tensor, *others: Tensor | None) -> None:
    device = first.device
    for x in others:
        if x is not None and x.device != device:
            raise Unmet(f"tensors on the same device, not on {device} and {x.device}")


def alike(first: Tensor, *others: Tensor | None) -> None:
    """In dtype and device."""
    dtype, device = first.dtype, first.device
    for x in others:
        if x is not None and (x.dtype is not dtype or x.device != device):
            same_device(first, x)
            raise Unmet(f"tensors of the same dtype, not {dtype} and {x.dtype}")


def floats(first: Tensor, *others: Tensor | None) -> None:
    """Of one floating-point dtype, and on one device."""
    alike(first, *others)
    if first.dtype not in FLOATS:
        raise Unmet(f"a floating-point dtype of 16, 32 or 64 bits, not {first.dtype}")


def shaped(name: str, x: Tensor, *sizes: int) -> None:
    if x.ndim != len(sizes) or not all(expect_true(a == b) for a, b in zip(x.shape, sizes, strict=True)):
        raise Unmet(f"{name} to have shape {[*sizes]}")


def broadcasts(name: str, shape: Sequence[Any], target: Sequence[Any]) -> None:
    """`shape` expands to `target`."""
    place = len(target) - len(shape)
    for size in shape:
        fits = place >= 0 and (size == target[place]) | (size == 1)
        if fits is not True and not expect_true(fits):
            raise Unmet(f"{name} to have a shape that broadcasts to {[*target]}")
        place += 1


def naming_operands(schema: torch.FunctionSchema, unmet: Unmet, args: Sequence[Any]) -> RuntimeError:
    given = (f"{each.name}={_described(x)}" for each, x in zip(schema.arguments, args, strict=False) if x is not None)
    return RuntimeError(f"{schema.name} expected {unmet}, but got {', '.join(given)}")


def _described(x: Any) -> str:
    if isinstance(x, list | tuple):
        return f"[{', '.join(map(_described, x))}]"
    return f"{str(x.dtype).removeprefix('torch.')}{[*x.shape]} on {x.device}" if isinstance(x, Tensor) else str(x)


class _Traced:
    """A fake tensor with the sizes that it was traced with."""

    def __init__(self, x: Tensor) -> None:
        self.shape, self.ndim, self.dtype, self.device = tuple(map(_as_traced, x.shape)), x.ndim, x.dtype, x.device


class _FollowsData(Exception):
    pass


def _as_traced(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [*map(_as_traced, x)]
    if isinstance(x, torch.SymInt):
        if x.node.hint is None:
            raise _FollowsData
        return int(x.node.hint)
    return _Traced(x) if isinstance(x, Tensor) else x


def without_guards(check: Callable[..., None]) -> Callable[..., None]:
    """For a fake kernel. Other sizes, and those that follow the data, are left to the real one."""

    def check_as_traced(*args: Any) -> None:
        with contextlib.suppress(_FollowsData):
            check(*_as_traced(args))

    return check_as_traced
