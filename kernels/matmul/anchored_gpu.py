"""Computes again those rows of a product that do not start where one of the tensor core's groups does."""

import triton
import triton.language as tl
from torch import Tensor

from bi_compile.kernels.matmul.gpu import batch_strides
from bi_compile.kernels.matmul.routed_gpu import product_from
from bi_compile.kernels.matmul.schedule import reference_tile
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import Launch, ceil_div, dot_precision
from bi_compile.kernels.runtime.launcher import Launcher


@triton.jit(do_not_specialize=["M", "starts_batch", "starts_m"])
def realign_rows(  # type: ignore[no-untyped-def]
    out, a, b, starts, M, N, K, a_batch, a_m, a_k, b_batch, b_k, b_n, starts_batch, starts_m,
    PERIOD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """`out` holds the plain product. The tensor core's groups repeat after PERIOD steps of K.

    A NaN in `out` stays: it may be a zero on the left times inf, which a pass that starts later would not meet.
    """
    tile, row_tiles = tl.program_id(0) // tl.cdiv(N, COLUMNS), tl.cdiv(M, ROWS)
    batch = (tile // row_tiles).to(tl.int64)
    m = ((tile % row_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    n = ((tl.program_id(0) % tl.cdiv(N, COLUMNS)).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    out += (batch * M + m) * N + n
    a += batch * a_batch + m * a_m
    b += batch * b_batch + n * b_n

    anchors = tl.load(starts + batch * starts_batch + m * starts_m, m < M, 0).to(tl.int32)
    pending = (anchors > 0) & (anchors < K) & (anchors % PERIOD != 0)
    while tl.max(pending.to(tl.int32)) > 0:  # one pass serves the rows whose groups fall alike
        first = tl.min(tl.where(pending, anchors, K))
        active = pending & ((anchors - first) % PERIOD == 0)
        acc = product_from(a, b, a_k, b_k, active, n < N, first, K, DEPTH, PRECISION)
        plain = tl.load(out, active & (n < N), 0.0)
        tl.store(out, acc, active & (n < N) & (plain == plain))
        pending &= ~active


def realign(out: Tensor, a: Tensor, b: Tensor, starts: Tensor, tf32: bool) -> None:
    _launcher((out, a, b, starts), tf32)


@Launcher
def _launcher(chip: Chip, out: Tensor, a: Tensor, b: Tensor, starts: Tensor, tf32: bool) -> list[Launch]:
    return first_to_fit([[plan(out, a, b, starts, tf32)]], chip)


def plan(out: Tensor, a: Tensor, b: Tensor, starts: Tensor, tf32: bool) -> Launch:
    (M, K), N, tile = a.shape[-2:], b.shape[-1], reference_tile(a.itemsize)
    options = tile.options() | {"PRECISION": dot_precision(a.dtype, tf32)}
    strides = *batch_strides(a), *batch_strides(b), *batch_strides(starts.unsqueeze(-1))[:2]
    grid = (out.numel() // (M * N) * ceil_div(M, tile.rows) * ceil_div(N, tile.columns),)
    period = 16 if a.itemsize == 2 else tile.depth
    return Launch(realign_rows, grid, (out, a, b, starts, M, N, K, *strides), options | {"PERIOD": period})
