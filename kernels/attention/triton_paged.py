"""The kernels of paged_op.py. The arithmetic is that of triton_forward.py, with a request's first key as its anchor."""

import triton
import triton.language as tl

from bi_compile.kernels.attention import triton_softmax as softmax
from bi_compile.kernels.attention.triton_forward import store_rows
from bi_compile.kernels.attention.triton_rows import narrowed, survey
from bi_compile.kernels.runtime.launch import let_next_start, wait_for_operands

SEARCHED = tl.constexpr(128)  # requests at a time


@triton.jit
def _copy(pages, x, strides, slot, is_kept, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    places = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = is_kept & (places < HEADS * DIM)
    source = tl.program_id(0).to(tl.int64) * strides[0] + (places // DIM).to(tl.int64) * strides[1]
    tl.store(pages + slot * (HEADS * DIM) + places, tl.load(x + source + places % DIM * strides[2], inside), inside)


@triton.jit(do_not_specialize=["capacity"])
def write_tokens(  # type: ignore[no-untyped-def]
    key_pages, value_pages, k, v, slots, capacity, k_strides, v_strides,
    HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    let_next_start(EARLY)
    wait_for_operands(EARLY)
    slot = tl.load(slots + tl.program_id(0))
    is_kept = (slot >= 0) & (slot < capacity)
    _copy(key_pages, k, k_strides, slot, is_kept, HEADS, DIM, BLOCK)
    _copy(value_pages, v, v_strides, slot, is_kept, HEADS, VALUE_DIM, BLOCK)


@triton.jit
def start_of(starts, request, inside, tokens, low=0):  # type: ignore[no-untyped-def]
    return tl.minimum(tl.maximum(tl.load(starts + request, inside, 0) - low, 0), tokens).to(tl.int32)


@triton.jit
def request_of(tile, starts, requests, low, tokens, GROUP: tl.constexpr, ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    """With its first query and their number, among `tokens` queries from `low` on, and the tile's first row in it.

    Request r has the tiles from starts[r] * GROUP // ROWS + r on, which leaves room for its last, partial one.
    """
    request = tl.zeros((), tl.int32)
    for block in tl.range(1, requests, SEARCHED, num_stages=1):
        others = block + tl.arange(0, SEARCHED)
        first_tiles = start_of(starts, others, others < requests, tokens, low) * GROUP // ROWS + others
        request += tl.sum(((others < requests) & (first_tiles <= tile)).to(tl.int32))
    start = start_of(starts, request, request >= 0, tokens, low)
    count = start_of(starts, request + 1, request >= 0, tokens, low) - start
    return request, start, count, (tile - start * GROUP // ROWS - request) * ROWS


@triton.jit(do_not_specialize=["tokens", "requests", "width", "last_page", "window", "skips_singles"])
def attend_pages(  # type: ignore[no-untyped-def]
    out, statistics, q, k, v, table, starts, lengths, scale: tl.float64, tokens, requests, width, last_page, window,
    q_row, q_head, skips_singles, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PAGE: tl.constexpr, ROWS: tl.constexpr, DIM_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, KEYS: tl.constexpr,
    SEGMENT: tl.constexpr, SPLIT: tl.constexpr, PRECISION: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """One tile of one request's rows, for one of the HEADS key heads. SPLIT is as `statistics` is for `attend`.

    `skips_singles` leaves the requests of one token to another kernel.
    """
    let_next_start(EARLY)
    wait_for_operands(EARLY)
    accumulator: tl.constexpr = tl.float64 if q.dtype.element_ty == tl.float64 else tl.float32
    BLOCKS: tl.constexpr = softmax.Blocks(DIM, KEYS, SEGMENT, SPLIT, PRECISION, PAGE)
    tile, key_head = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS, tl.program_id(0) % HEADS
    request, start, count, top = request_of(tile, starts, requests, 0, tokens, GROUP, ROWS)
    if (top >= 0) & (top < count * GROUP) & ((count != 1) | (skips_singles == 0)):
        rows = top + tl.arange(0, ROWS)
        pending = rows < count * GROUP
        rows = tl.minimum(rows, count * GROUP - 1)
        token, head = (start + rows // GROUP).to(tl.int64), (key_head * GROUP + rows % GROUP).to(tl.int64)
        length = tl.minimum(tl.load(lengths + request), width * PAGE).to(tl.int32)
        end = tl.maximum(length - count + rows // GROUP + 1, 0)
        first = tl.maximum(end - window, 0)

        dims, columns = tl.arange(0, DIM_BLOCK), (tl.program_id(2) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK))[None, :]
        q_rows = q + (token * q_row + head * q_head)[:, None] + dims[None, :]
        queries, factor = tl.load(q_rows, dims[None, :] < DIM, 0.0), softmax.in_base_two(scale, accumulator)
        keys, values = k + key_head * DIM, v + key_head * VALUE_DIM + columns
        pages = table + request.to(tl.int64) * width, last_page
        heads = softmax.Heads(
            queries,
            q_rows,
            keys,
            values,
            HEADS * DIM,
            HEADS * VALUE_DIM,
            columns < VALUE_DIM,
            0,
            0,
            None,
            factor,
            pages,
        )
        place = (token * (HEADS * GROUP) + head) * tl.num_programs(1) + tl.program_id(1)
        strict = tl.zeros((), tl.int32)
        while tl.max(pending.to(tl.int32)) > 0:  # a spoiled row is done again, among the rows of its token
            active = narrowed(strict, pending, None, end)
            origin, _, ranges = survey(first, end, rows * 0, rows * 0, active)
            state = softmax.sweep(heads, None, None, origin, ranges, BLOCKS)
            spoiled = active & softmax.spoiled(state, ranges)
            store_rows((out, None, statistics), place, columns, active & ~spoiled, *state, VALUE_DIM, True)
            strict |= tl.max(spoiled.to(tl.int32))
            pending &= ~active | spoiled
