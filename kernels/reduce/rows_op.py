"""Adds whole rows, as `index_add` and an embedding's gradient do, with the bits of `exact_scatter_sum`."""

import torch
from torch import Tensor

from bi_compile.kernels.runtime import cpp
from bi_compile.kernels.runtime.checks import require, same_device, shaped, typed
from bi_compile.kernels.runtime.library import define

NARROW_FLOATS = torch.float32, torch.bfloat16, torch.float16


def _check_rows(x: Tensor, rows: Tensor, terms: Tensor) -> None:
    same_device(x, rows, terms)
    typed("x", x, NARROW_FLOATS)
    typed("rows", rows, [torch.int64])
    typed("terms", terms, [torch.float32])
    require(x.ndim == 2 and rows.ndim == 1, "x to have a shape of 2 dimensions, and rows one of 1")
    shaped("terms", terms, rows.shape[0], x.shape[1])


def _empty_rows(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@define("(Tensor x, Tensor rows, Tensor terms) -> Tensor", _empty_rows, _check_rows)
def add_rows(x: Tensor, rows: Tensor, terms: Tensor) -> Tensor:
    """The matrix `x`, with each row of `terms` added to the row that `rows` names. Each element is one exact sum."""
    out, (ascending, order) = _empty_rows(x), (each.contiguous() for each in rows.sort())
    if x.is_cuda and x.numel():
        from bi_compile.kernels.reduce import rows_gpu

        for launch in rows_gpu.plan(out, x, terms, ascending, order):
            launch.run(x.device)
    elif len(rows) and not 0 <= ascending[0] <= ascending[-1] < len(x):
        raise IndexError(f"rows from {int(ascending[0])} to {int(ascending[-1])} are out of range for {len(x)} rows")
    elif x.numel():
        cpp.call("reduce/rows", (out, x, terms, ascending, order))
    return out
