"""Which matrix of a stack a tile of rows takes."""

import triton
import triton.language as tl


@triton.jit
def group_of_tile(ends_of_groups, slots, tile, M, matrices, ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Its group, its first row, and the group's end. The rows past the last end are one more group.

    `slots` counts up to a power of two above the number of groups. A tile that no group needs has the end 0.
    """
    ends = tl.minimum(tl.load(ends_of_groups + slots, slots < matrices, M), M).to(tl.int32)
    starts = tl.load(ends_of_groups + slots - 1, (slots > 0) & (slots <= matrices), M).to(tl.int32)
    starts = tl.where(slots == 0, 0, tl.maximum(starts, 0))
    counts = tl.cdiv(tl.maximum(ends - starts, 0), ROWS)
    before = tl.cumsum(counts, 0) - counts
    mine = (before <= tile) & (tile < before + counts)
    matrix, end = tl.sum(tl.where(mine, slots, 0)), tl.sum(tl.where(mine, ends, 0))
    return matrix, tl.sum(tl.where(mine, starts + (tile - before) * ROWS, 0)), end


@triton.jit
def chosen_matrix(choices, row, matrices):  # type: ignore[no-untyped-def]
    """One that can be read, and whether it is the chosen one."""
    choice = tl.load(choices + row)
    return (choice % matrices + matrices) % matrices, (choice >= -matrices) & (choice < matrices)
