"""A kernel call as a value, so that tests can compile for a GPU that is not there."""

import contextvars
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from bi_compile.kernels.runtime import math_library
from bi_compile.kernels.runtime.binding import recording
from bi_compile.kernels.runtime.building import watched

ROUNDING = {"enable_fp_fusion": False, "enable_reflect_ftz": False}  # once for each step, and with subnormals


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]  # the kernel's constants, and Triton's own
    compiled: Any = None  # once it is known to fit the chip

    def run(self, device: torch.device) -> None:
        if (launches := recording.get()) is not None:
            launches.append(None)
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            watched(self.kernel)[self.grid](*self.arguments, **_pinned(self.options))

    def compile(self) -> Any:
        """For the current GPU."""
        return watched(self.kernel).warmup(*self.arguments, grid=self.grid, **_pinned(self.options))


def _pinned(options: dict[str, Any]) -> dict[str, Any]:
    """Triton's defaults for these follow the environment and its release."""
    return {"enable_fp_fusion": True, **options, **math_library.OPTIONS}


collected: contextvars.ContextVar[list[Launch]] = contextvars.ContextVar("collected")  # set while precompiling


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_from(size: int) -> int:
    """The smallest power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def tma_strides(x: torch.Tensor) -> list[int] | None:
    """Those of a 16-bit tensor, if the tensor memory accelerator can read it."""
    if x.data_ptr() % 16 or (x.stride(-1) != 1 and x.shape[-1] > 1):
        return None
    strides = [step if size > 1 else 8 for size, step in zip(x.shape[:-1], x.stride(), strict=False)]
    return None if any(step % 8 or step == 0 for step in strides) else [*strides, 1]


def starting(early: bool) -> dict[str, Any]:
    """The options of a kernel that begins with `wait_for_operands`. If `early`, it is launched as the last one ends."""
    return {"EARLY": early} | ({"launch_pdl": True} if early else {})


@triton.jit
def wait_for_operands(EARLY: tl.constexpr):  # type: ignore[no-untyped-def]
    if EARLY:
        tl.extra.cuda.gdc_wait()


@triton.jit
def let_next_start(EARLY: tl.constexpr):  # type: ignore[no-untyped-def]
    """For programs that are small enough for the next kernel's to wait beside them.

    It may come before `wait_for_operands`. The next kernel waits for this one's end, and so for all that came earlier.
    """
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()
