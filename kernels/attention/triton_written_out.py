"""The kernels of written_out_op.py. A row is one head of one query, and its scores are stored from its first key on."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bi_compile.kernels.attention.triton_paged import request_of
from bi_compile.kernels.matmul.anchor_search import SCAN, anchors_of, first_nonzero, lowest_bit
from bi_compile.kernels.matmul.k_loop import add_product, product_from
from bi_compile.kernels.pointwise.printing import ptx
from bi_compile.kernels.reduce.triton_steps import max_or_nan, on_grid, sum_from_grid
from bi_compile.kernels.runtime.launch import let_next_start, wait_for_operands

EXP, TANH = tl.constexpr(ptx("exp")), tl.constexpr(ptx("tanh"))
ONE = tl.constexpr(0x3F800000)  # the bits of the largest weight
_NUMBERS = ["low", "tokens", "requests", "width", "window", "last_page"]


class Sizes(NamedTuple):
    HEADS: Any  # of the keys
    GROUP: Any
    DIM: Any
    VALUE_DIM: Any
    PAGE: Any
    PRECISION: Any


@triton.jit
def _ours(x, CODE: tl.constexpr):  # type: ignore[no-untyped-def]
    return tl.inline_asm_elementwise(CODE, "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _rounded(x, like):  # type: ignore[no-untyped-def]
    return x.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def _rows(starts, lengths, low, tokens, requests, width, window, ROWS: tl.constexpr, SIZES: tl.constexpr):  # type: ignore[no-untyped-def]
    """Of this program's tile, among `tokens` queries from `low` on. The last is repeated where the tile has room."""
    tile, key_head = (tl.num_programs(0) - 1 - tl.program_id(0)) // SIZES.HEADS, tl.program_id(0) % SIZES.HEADS
    request, start, count, top = request_of(tile, starts, requests, low, tokens, SIZES.GROUP, ROWS)
    rows = tl.minimum(top + tl.arange(0, ROWS), count * SIZES.GROUP - 1)
    token, head = (start + rows // SIZES.GROUP).to(tl.int64), key_head * SIZES.GROUP + rows % SIZES.GROUP
    length = tl.maximum(tl.minimum(tl.load(lengths + request), width * SIZES.PAGE), 0)
    end = tl.minimum(tl.maximum(length - tl.load(starts + request + 1) + low + token + 1, 0), length).to(tl.int32)
    exists = (top >= 0) & (top < count * SIZES.GROUP)
    return exists, request.to(tl.int64), key_head, token, head.to(tl.int64), tl.maximum(end - window, 0), end


@triton.jit
def _slots(pages, last_page, keys, inside, PAGE: tl.constexpr):  # type: ignore[no-untyped-def]
    return tl.minimum(tl.maximum(tl.load(pages + keys // PAGE, inside, 0), 0), last_page) * PAGE + keys % PAGE


@triton.jit
def _next_pass(result, again, anchors, first, K, PERIOD: tl.constexpr):  # type: ignore[no-untyped-def]
    """As in `realign_outputs`, the product from `first` on serves the outputs whose groups fall alike."""
    active = (anchors < K) & (((anchors - first) & (PERIOD - 1)) == 0)
    anchors = tl.where(active, K, anchors)
    return tl.where(active & (result == result), again, result), anchors, tl.min(anchors)


@triton.jit(do_not_specialize=_NUMBERS)
def score_pages(  # type: ignore[no-untyped-def]
    scores, table, starts, lengths, low, tokens, requests, width, window, room, last_page, q, k, q_row, q_head, scale,
    cap, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, PAGE: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PERIOD: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """The programs of one tile take its blocks of keys in turn."""
    let_next_start(EARLY)
    wait_for_operands(EARLY)
    SIZES: tl.constexpr = Sizes(HEADS, GROUP, DIM, VALUE_DIM, PAGE, PRECISION)
    exists, request, key_head, token, head, first, end = _rows(
        starts, lengths, low, tokens, requests, width, window, ROWS, SIZES
    )
    if exists:
        queries, stop, every = q + (low + token) * q_row + head * q_head, tl.max(end), token >= 0
        rows = scores + (token * (HEADS * GROUP) + head) * room
        row_firsts = first_nonzero(queries, 1, every, tl.cast(DIM, tl.int32))
        for block in range(tl.min(first) + tl.program_id(1) * COLUMNS, stop, tl.num_programs(1) * COLUMNS):
            at = block + tl.arange(0, COLUMNS)
            slots = _slots(table + request * width, last_page, at, at < stop, PAGE)
            keys = k + (slots * HEADS + key_head) * DIM
            operands = queries[:, None], keys[None, :], 1, 1, every[:, None], (at < stop)[None, :]
            result = product_from(*operands, 0, DIM, None, DEPTH, PRECISION)
            column_firsts = first_nonzero(keys, 1, at < stop, tl.cast(DIM, tl.int32))
            if tl.max(row_firsts) + tl.max(tl.where(at < stop, column_firsts, 0)) > 0:
                anchors = anchors_of(queries, keys, 1, 1, row_firsts, column_firsts, DIM)
                anchors = tl.where(anchors % PERIOD == 0, DIM, anchors)
                anchor = tl.min(anchors)
                while anchor < DIM:
                    again = product_from(*operands, anchor, DIM, None, DEPTH, PRECISION)
                    result, anchors, anchor = _next_pass(result, again, anchors, anchor, DIM, PERIOD)
            result = _rounded(_rounded(result, q) * scale, q)
            if cap is not None:
                result = _rounded(_ours(_rounded(tl.div_rn(result, cap), q), TANH), q) * cap
            columns = at[None, :] - first[:, None]
            tl.store(rows[:, None] + columns, result, (columns >= 0) & (at[None, :] < end[:, None]))


@triton.jit
def _scores(rows, columns, counts, room):  # type: ignore[no-untyped-def]
    """The load takes whole vectors, with whatever lies behind a row's end."""
    return tl.where(columns < counts, tl.load(rows + columns, columns < room).to(tl.float32), float("-inf"))


@triton.jit
def _weights(x, largest, sinks):  # type: ignore[no-untyped-def]
    x -= largest
    if sinks is not None:
        x = _rounded(x, sinks)
    return _ours(x, EXP)


@triton.jit(do_not_specialize=_NUMBERS[:-1])
def normalize_scores(  # type: ignore[no-untyped-def]
    scores, table, starts, lengths, low, tokens, requests, width, window, room, sinks,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, PAGE: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """No row is stored twice, since another thread may not have read it yet."""
    let_next_start(EARLY)
    wait_for_operands(EARLY)
    SIZES: tl.constexpr = Sizes(HEADS, GROUP, DIM, VALUE_DIM, PAGE, PRECISION)
    exists, _, _, token, head, first, end = _rows(starts, lengths, low, tokens, requests, width, window, ROWS, SIZES)
    if exists:
        place = token * (HEADS * GROUP) + head
        is_last = place == tl.max(place)
        is_own = ~is_last | (tl.arange(0, ROWS) == ROWS - tl.sum(is_last.to(tl.int32)))
        rows, counts, lanes = scores + place[:, None] * room, (end - first)[:, None], tl.arange(0, COLUMNS)[None, :]
        longest, tops = tl.max(end - first), tl.full((ROWS, COLUMNS), float("-inf"), tl.float32)
        for start in range(0, longest, COLUMNS):
            tops = max_or_nan(tops, _scores(rows, start + lanes, counts, room))
        largest, points = tl.reduce(tops, 1, max_or_nan, keep_dims=True), tl.zeros((ROWS, COLUMNS), tl.int64)
        bits = tl.full((ROWS, 1), ONE, tl.int32)
        if sinks is not None:
            sink = tl.load(sinks + head)[:, None].to(tl.float32)
            largest = max_or_nan(largest, sink)
            points = tl.where(lanes == 0, on_grid(_weights(sink, largest, sinks), bits), points)
        for start in range(0, longest, COLUMNS):
            points += on_grid(_weights(_scores(rows, start + lanes, counts, room), largest, sinks), bits)
        total = tl.where(tl.abs(largest) < float("inf"), sum_from_grid(points, bits, largest, None), float("nan"))
        share = tl.div_rn(tl.full((ROWS, 1), 1, tl.float32), total)
        for start in range(0, longest, COLUMNS):
            weights = _weights(_scores(rows, start + lanes, counts, room), largest, sinks) * share
            tl.store(rows + start + lanes, weights, is_own[:, None] & (start + lanes < room))


@triton.jit
def _factors(operands, at, stop, ALIGNED: tl.constexpr, SIZES: tl.constexpr):  # type: ignore[no-untyped-def]
    """The weights and the values of the keys `at`, which count from the tile's first. ALIGNED rows all begin there."""
    rows, first, end, values, has_column, pages, last_page, origin = operands
    if ALIGNED:
        weights = tl.load(rows + at[None, :])
        weights = tl.where(at[None, :] < tl.minimum(end, stop), weights, tl.zeros_like(weights))
    else:
        weights = tl.load(
            rows + (at[None, :] - first), (at[None, :] >= first) & (at[None, :] < tl.minimum(end, stop)), 0.0
        )
    slots = _slots(pages, last_page, origin + at, at < stop, SIZES.PAGE)[:, None]
    return weights, tl.load(values + slots * (SIZES.HEADS * SIZES.VALUE_DIM), (at < stop)[:, None] & has_column, 0.0)


@triton.jit
def _chain(operands, start, stop, DEPTH: tl.constexpr, ALIGNED: tl.constexpr, SIZES: tl.constexpr):  # type: ignore[no-untyped-def]
    total = tl.zeros((operands[0].shape[0], operands[3].shape[1]), tl.float32)
    for step in range(start, stop, DEPTH):
        weights, values = _factors(operands, step + tl.arange(0, DEPTH), stop, ALIGNED, SIZES)
        total = add_product(total, weights, values, SIZES.PRECISION)
    return total + 0.0


@triton.jit
def _weighted_from(  # type: ignore[no-untyped-def]
    operands, start, K, SEGMENT: tl.constexpr, DEPTH: tl.constexpr, ALIGNED: tl.constexpr, SIZES: tl.constexpr
):
    """As `product_from`."""
    if SEGMENT is None:
        result = _chain(operands, start, K, DEPTH, ALIGNED, SIZES)
    else:
        total = tl.zeros((operands[0].shape[0], operands[3].shape[1]), tl.float64)
        for each in range(start, K, SEGMENT):
            total += _chain(operands, each, tl.minimum(each + SEGMENT, K), DEPTH, ALIGNED, SIZES).to(tl.float64)
        result = total.to(tl.float32)
    return result


@triton.jit(do_not_specialize=_NUMBERS)
def weigh_values(  # type: ignore[no-untyped-def]
    scores, table, starts, lengths, low, tokens, requests, width, window, room, last_page, out, v,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, PAGE: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PERIOD: tl.constexpr,
    SEGMENT: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    let_next_start(EARLY)
    wait_for_operands(EARLY)
    SIZES: tl.constexpr = Sizes(HEADS, GROUP, DIM, VALUE_DIM, PAGE, PRECISION)
    exists, request, key_head, token, head, first, end = _rows(
        starts, lengths, low, tokens, requests, width, window, ROWS, SIZES
    )
    if exists:
        columns, origin = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :], tl.min(first)
        place, has_column = (token * (HEADS * GROUP) + head)[:, None], columns < VALUE_DIM
        values, K = v + key_head * VALUE_DIM + columns, tl.max(end) - origin
        bounds = (first - origin)[:, None], (end - origin)[:, None]
        operands = (
            scores + place * room,
            bounds[0],
            bounds[1],
            values,
            has_column,
            table + request * width,
            last_page,
            origin,
        )

        anchors, start, bits = tl.where(has_column, K, 0) + tl.zeros((ROWS, 1), tl.int32), K * 0, tl.arange(0, SCAN)
        while (start < K) & (tl.max(anchors) == K):
            weights, terms = _factors(operands, start + bits, K, False, SIZES)
            both = tl.sum((weights != 0).to(tl.int32) << bits[None, :], 1)[:, None]
            both &= tl.sum((terms != 0).to(tl.int32) << bits[:, None], 0)[None, :]
            anchors, start = tl.where((anchors == K) & (both != 0), start + lowest_bit(both), anchors), start + SCAN

        result = tl.zeros((ROWS, COLUMNS), tl.float32)
        if tl.max(first) == origin:
            result = _weighted_from(operands, 0, K, SEGMENT, DEPTH, True, SIZES)
            anchors = tl.where(anchors % PERIOD == 0, K, anchors)
        else:  # an output without an anchor may still have a NaN among its factors
            anchors = tl.where(anchors == K, 0, anchors)
        anchor = tl.min(anchors)
        while anchor < K:
            again = _weighted_from(operands, anchor, K, SEGMENT, DEPTH, False, SIZES)
            result, anchors, anchor = _next_pass(result, again, anchors, anchor, K, PERIOD)
        tl.store(
            out + (tl.cast(low, tl.int64) * (HEADS * GROUP) + place) * VALUE_DIM + columns,
            result,
            has_column,
        )
