"""The kernel of `add_rows`. One launch takes the rows that get few terms or none, and another those that get many."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bi_compile.kernels.reduce.triton_steps import larger, on_grid, special_terms, sum_from_grid
from bi_compile.kernels.runtime.launch import ROUNDING, Launch, ceil_div

FEW = tl.constexpr(15)  # terms
TILES = {False: (8, 512, 2), True: (512, 32, 64)}  # the most rows, the columns and the terms, for few and for many
LEAST_BANDS = 256  # of rows. A program sums its rows one after the other


@triton.jit
def _terms(old, terms, stride, order, inside, places, start, end):  # type: ignore[no-untyped-def]
    """The old value has the place before `start`."""
    exists = (places >= start) & (places < end)
    new = tl.load(terms + tl.load(order + places, exists, 0) * stride, inside & exists, 0.0)
    return tl.where(places < start, old, new)


@triton.jit(do_not_specialize=["height", "count", "band"])
def add_to_rows(  # type: ignore[no-untyped-def]
    out, x, terms, starts, order, height, count, band, width, x_row, x_column, terms_row, terms_column,
    MANY: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr,
):  # fmt: skip
    """The terms of row r are order[starts[r]] up to order[starts[r + 1]]."""
    tl.device_assert((tl.load(starts) == 0) & (tl.load(starts + height) == count), "index out of range")
    top = (tl.program_id(0) // tl.cdiv(width, COLUMNS)).to(tl.int64) * band
    rows, height = top + tl.arange(0, ROWS)[None, :], tl.minimum(top + band, height)
    columns = ((tl.program_id(0) % tl.cdiv(width, COLUMNS)).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    out, x, terms, inside = out + columns, x + columns * x_column, terms + columns * terms_column, columns < width
    counts = tl.load(starts + rows + 1, rows < height, 0) - tl.load(starts + rows, rows < height, 0)
    if not MANY:
        stays = inside & (rows < height) & (counts == 0)
        tl.store(out + rows * width, tl.load(x + rows * x_row, stays).to(tl.float32) + 0.0, stays)
    waiting, lanes = tl.where((counts > 0) & ((counts > FEW) == MANY), rows, height), tl.arange(0, TERMS)[None, :]
    row = tl.min(waiting)
    while row < height:
        start, end = tl.load(starts + row), tl.load(starts + row + 1)
        old = tl.load(x + row * x_row, inside, 0.0).to(tl.float32)
        bits, specials = tl.zeros((COLUMNS, TERMS), tl.int32), tl.zeros((COLUMNS, TERMS), tl.float32)
        for first in range(start - 1, end, TERMS):
            tile = _terms(old, terms, terms_row, order, inside, first + lanes, start, end)
            bits, specials = larger(bits, tile), specials + special_terms(tile)
        max_bits, points = tl.max(bits, 1, keep_dims=True), tl.zeros((COLUMNS, TERMS), tl.int64)
        for first in range(start - 1, end, TERMS):
            points += on_grid(_terms(old, terms, terms_row, order, inside, first + lanes, start, end), max_bits)
        tl.store(out + row * width, sum_from_grid(points, max_bits, specials, None), inside)
        row = tl.min(tl.where(waiting > row, waiting, height))


def plan(out: Tensor, x: Tensor, terms: Tensor, ascending: Tensor, order: Tensor) -> list[Launch]:
    """`ascending` and `order` come from a sort of the terms' rows."""
    height, width = x.shape
    starts = torch.searchsorted(ascending, torch.arange(height + 1, device=x.device))
    options = ROUNDING | {"debug": True, "sanitize_overflow": False}  # for the assertion
    launches = []
    for many, (rows, columns, depth) in TILES.items():
        band = min(ceil_div(height, LEAST_BANDS), rows)
        arguments = out, x, terms, starts, order, height, len(order), band, width, *x.stride(), *terms.stride()
        grid, tile = (ceil_div(height, band) * ceil_div(width, columns),), {"ROWS": rows, "COLUMNS": columns}
        launches.append(Launch(add_to_rows, grid, arguments, options | tile | {"TERMS": depth, "MANY": many}))
    return launches
