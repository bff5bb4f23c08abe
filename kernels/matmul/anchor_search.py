"""Finds, on a GPU, the first k at which neither factor of an output is 0. A line is a row of a or a column of b."""

import triton
import triton.language as tl

SCAN = tl.constexpr(32)  # terms in one step, and the bits of a word
LONGEST_RUN = tl.constexpr(32)  # steps between two looks at whether the search is over


@triton.jit
def _is_nonzero(lines, k_stride, wanted, k, K):  # type: ignore[no-untyped-def]
    return tl.load(lines[:, None] + k.to(tl.int64) * k_stride, wanted[:, None] & (k < K), 0.0) != 0


@triton.jit
def first_nonzero(lines, k_stride, exist, K):  # type: ignore[no-untyped-def]
    """For each line, or K if it has none. Of lines that start with a nonzero, nothing else is read."""
    firsts = tl.where(tl.load(lines, exist, 0.0) != 0, 0, K)
    step, steps = K * 0, tl.cdiv(K, SCAN)
    while (step < steps) & (tl.max(tl.where(exist, firsts, 0)) == K):
        end = tl.minimum(step + tl.minimum(step + 1, LONGEST_RUN), steps)
        wanted, found = exist & (firsts == K), tl.zeros((lines.shape[0], SCAN), tl.int32) + K
        for each in tl.range(step, end, num_stages=4):
            k = each * SCAN + tl.arange(0, SCAN)[None, :]
            found = tl.minimum(found, tl.where(_is_nonzero(lines, k_stride, wanted, k, K), k, K))
        firsts, step = tl.minimum(firsts, tl.min(found, 1)), end
    return firsts


@triton.jit
def _nonzero_bits(lines, k_stride, wanted, start, K):  # type: ignore[no-untyped-def]
    places = tl.arange(0, SCAN)[None, :]
    return tl.sum(_is_nonzero(lines, k_stride, wanted, start + places, K).to(tl.int32) << places, 1)


@triton.jit
def lowest_bit(words):  # type: ignore[no-untyped-def]
    """Its place, which is the exponent of that bit alone as a float."""
    return (((words & -words).to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127


@triton.jit
def anchors_of(rows, columns, a_k, b_k, row_firsts, column_firsts, K):  # type: ignore[no-untyped-def]
    """For each pair of a row and a column, or K or more if it has none.

    Until it is found, an entry is a lower bound. Each step starts at the lowest, and so skips padding.
    """
    anchors = tl.maximum(row_firsts[:, None], column_firsts[None, :])
    unknown = anchors > 0
    start = tl.min(tl.where(unknown, anchors, K))
    while start < K:
        of_rows = _nonzero_bits(rows, a_k, row_firsts < K, start, K)
        both = of_rows[:, None] & _nonzero_bits(columns, b_k, column_firsts < K, start, K)[None, :]
        reached = tl.where(both == 0, tl.maximum(anchors, start + SCAN), start + lowest_bit(both))
        anchors = tl.where(unknown, reached, anchors)
        unknown &= both == 0
        start = tl.min(tl.where(unknown, anchors, K))
    return anchors
