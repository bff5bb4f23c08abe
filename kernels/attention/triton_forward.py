"""out = softmax(scale * q k' + mask) v

Order:    a row's keys are cut into tiles of KEYS and segments of SEGMENT_TILES tiles, both counted from the row's
          anchor (see mask_summary.py). Each segment is an online softmax over its tiles, left to right, and the
          segments are merged left to right. A tile or a segment in which a row sees nothing leaves it exactly as it is.
Rounding: the weights, to the type of v, for both the numerator and the denominator; the result, after the division.
Free:     which rows share a program, and whether one program or many run a row's segments.

A row is a (position, head) pair among the heads that share a key head, so those heads read the keys once.
These kernels need enable_fp_fusion=False: whether a product is fused into a sum would follow the schedule.
"""

import triton
import triton.language as tl

from bi_compile.kernels.attention import triton_softmax as softmax
from bi_compile.kernels.attention.triton_rows import (
    MOST_TURNS,
    NEVER,
    locate,
    narrowed,
    survey,
    survey_unmasked,
    visible,
)
from bi_compile.kernels.runtime.launch import let_next_start, wait_for_operands


@triton.jit
def store_rows(  # type: ignore[no-untyped-def]
    results, place, columns, done, row_max, denominator, acc, VALUE_DIM: tl.constexpr, FINAL: tl.constexpr
):
    """A row that sees nothing may have met a NaN. Unless this is FINAL, it will then be done again."""
    if FINAL:
        acc = tl.where(denominator[:, None] == 0, 0.0, acc)
    if results[2] is None:
        acc = softmax.normalized(denominator, acc)
        if results[1] is not None:
            tl.store(results[1] + place, softmax.lse_of(row_max, denominator), done)
    else:
        tl.store(results[2] + 2 * place, row_max, done)
        tl.store(results[2] + 2 * place + 1, denominator, done)
    tl.store(results[0] + place[:, None] * VALUE_DIM + columns, acc, done[:, None] & (columns < VALUE_DIM))


_SIZES = ["threshold", "tiles", "band", "L", "S", "key_heads", "summary_batch", "summary_head", "summary_row"]
_SIZES += ["mask_batch", "mask_head", "mask_row"]


@triton.jit(do_not_specialize=_SIZES)
def attend(  # type: ignore[no-untyped-def]
    out, lse, statistics, left, k_tiles, v_tiles, q, k, v, mask, summary, seeds, threshold, scale: tl.float64,
    tiles, band, L, S, key_heads, strides, summary_batch, summary_head, summary_row, mask_batch, mask_head, mask_row,
    GROUP: tl.constexpr, REPEATS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CAUSAL: tl.constexpr,
    ROWS: tl.constexpr, DIM_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, KEYS: tl.constexpr, SEGMENT: tl.constexpr,
    ONE_SEGMENT: tl.constexpr, PRECISION: tl.constexpr, TAKES: tl.constexpr, MASK_UNIT: tl.constexpr,
    BY_HEAD: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """`tiles` tiles of ROWS rows of `out` [B, L, H, Dv]. Each true key head counts as REPEATS of the `key_heads`.

    BY_HEAD puts H before L in all results. With `statistics`, only segment program_id(1): `out` then takes its
    numerators, [B, L, H, segments, Dv], and `statistics` its maxima and denominators, for `merge_segments`.
    TAKES is "all" tiles, or the "simple" ones, or the "rest", which that launch has marked in `left`. A tile is
    simple if its rows are plain, share an anchor and meet no NaN. Code for those alone is much quicker.
    The three strides of the mask count MASK_UNIT elements. They stand apart from `strides` because they follow the
    lengths, and Triton would build a kernel for each way in which they can be multiples of 16.
    """
    wait_for_operands(EARLY)
    accumulator: tl.constexpr = tl.float64 if q.dtype.element_ty == tl.float64 else tl.float32
    BLOCKS: tl.constexpr = softmax.Blocks(DIM, KEYS, SEGMENT, ONE_SEGMENT, PRECISION, 0)
    factor = softmax.in_base_two(scale, accumulator)
    dims, columns = tl.arange(0, DIM_BLOCK), (tl.program_id(2) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK))[None, :]
    row_tiles, turns = tl.cdiv(L * GROUP, ROWS), 1
    if left is not None:
        left += (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64) * tiles
    if TAKES == "rest":
        mine = tl.program_id(0) + tl.arange(0, MOST_TURNS) * tl.num_programs(0)
        turns = tl.max(tl.load(left + mine, mine < tiles, 0) * (tl.arange(0, MOST_TURNS) + 1))

    for turn in range(turns):
        tile = tl.program_id(0) + turn * tl.num_programs(0)
        pair, row_tile = locate(tile, tiles // row_tiles, row_tiles, band)
        batch, key_head, top = pair // key_heads, pair % key_heads, row_tile * ROWS
        rows = top + tl.arange(0, ROWS)
        pending = rows < L * GROUP
        rows = tl.minimum(rows, L * GROUP - 1)
        source = batch, key_head // REPEATS
        position, member = (rows // GROUP).to(tl.int64), (rows % GROUP).to(tl.int64)
        batch, head, key_head = batch.to(tl.int64), key_head.to(tl.int64) * GROUP, source[1].to(tl.int64)

        q_rows = q + (batch * strides.q_batch + head * strides.q_head)
        q_rows = q_rows + (member * strides.q_head + position * strides.q_row)[:, None] + dims[None, :]
        keys = k + batch * strides.k_batch + key_head * strides.k_head
        values = v + batch * strides.v_batch + key_head * strides.v_head + columns
        queries, steps = tl.load(q_rows, dims[None, :] < DIM, 0.0), (strides.k_key, strides.v_key)
        if BY_HEAD:
            place = (batch * key_heads * GROUP + head) * L + (member * L + position)
        else:
            place = (batch * L * key_heads * GROUP + head) + position * (key_heads * GROUP) + member
        dropout = None if seeds is None else (tl.load(seeds + place), threshold)
        heads = softmax.Heads(
            queries, q_rows, keys, values, *steps, columns < VALUE_DIM, *source, dropout, factor, None
        )
        if statistics is not None:
            place = place * tl.num_programs(1) + tl.program_id(1)
        head += member
        fields = batch * summary_batch + head * summary_head + position * summary_row
        first, end, plain, anchor = visible(summary, fields, rows // GROUP, S, CAUSAL)

        if TAKES == "simple":
            if summary is None:
                bottom = tl.minimum((top + ROWS - 1) // GROUP, L - 1)
                origin, simple, ranges = survey_unmasked(first, end, top // GROUP, bottom, S, CAUSAL)
            else:
                origin, simple, ranges = survey(first, end, plain, anchor, rows >= 0)
            if simple:
                tiled = None if k_tiles is None else (k_tiles, v_tiles)
                state = softmax.sweep(heads, tiled, None, origin, ranges, BLOCKS)
                store_rows((out, lse, statistics), place, columns, pending, *state, VALUE_DIM, left is None)
                if left is not None:
                    check = tl.sum(tl.sum(state[2], 1))
                    simple = check == check
            if left is not None:
                tl.store(left + tile, (~simple).to(tl.int32))
        else:
            if TAKES == "rest":
                pending &= tl.load(left + tile) > 0
            # One pass serves the rows that share an anchor. A spoiled row is done again, among rows that see its range.
            strict = tl.zeros((), tl.int32)
            while tl.max(pending.to(tl.int32)) > 0:
                active = pending & ((anchor == tl.min(tl.where(pending, anchor, NEVER))) | (first >= end))
                active = narrowed(strict, active, first, end)
                origin, simple, ranges = survey(first, end, plain, anchor, active)
                if mask is None or (TAKES == "all" and simple):
                    state = softmax.sweep(heads, None, None, origin, ranges, BLOCKS)
                else:
                    starts = (batch * mask_batch + head * mask_head + position * mask_row) * MASK_UNIT
                    mask_rows = mask + starts[:, None], strides.mask_key
                    state = softmax.sweep(heads, None, mask_rows, origin, ranges, BLOCKS)
                spoiled = active & softmax.spoiled(state, ranges)
                store_rows((out, lse, statistics), place, columns, active & ~spoiled, *state, VALUE_DIM, True)
                strict |= tl.max(spoiled.to(tl.int32))
                pending &= ~active | spoiled


@triton.jit(do_not_specialize=["count", "segments"])
def merge_segments(  # type: ignore[no-untyped-def]
    out, lse, parts, statistics, count, segments,
    VALUE_DIM: tl.constexpr, ROWS: tl.constexpr, VALUE_BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """The merges and the division that `attend` leaves out when each segment has its own program."""
    let_next_start(EARLY)
    wait_for_operands(EARLY)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)[None, :]
    inside = (rows[:, None] < count) & (columns < VALUE_DIM)
    accumulator: tl.constexpr = parts.dtype.element_ty
    row_max, denominator = tl.full((ROWS,), -softmax.INF, accumulator), tl.zeros((ROWS,), accumulator)
    acc = tl.zeros((ROWS, VALUE_BLOCK), accumulator)
    for batch in range(0, segments, 8):
        for step in tl.static_range(8):  # so that the loads do not wait for each other
            place, exists = rows * segments + batch + step, (rows < count) & (batch + step < segments)
            next_max = tl.load(statistics + 2 * place, exists, -softmax.INF)
            next_denominator = tl.load(statistics + 2 * place + 1, exists, 0.0)
            next_acc = tl.load(parts + place[:, None] * VALUE_DIM + columns, exists[:, None] & inside, 0.0)
            row_max, denominator, acc = softmax.merged(row_max, denominator, acc, next_max, next_denominator, next_acc)
    tl.store(out + rows[:, None] * VALUE_DIM + columns, softmax.normalized(denominator, acc), inside)
    if lse is not None:
        tl.store(lse + rows, softmax.lse_of(row_max, denominator), rows < count)
