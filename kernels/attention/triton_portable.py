"""The arithmetic of cpu_forward.cpp, on a GPU. A row is one head of one query.

Free: the tiles. The scores are computed twice, since their maximum must be known before the first weight.
"""

from collections import namedtuple

import triton
import triton.language as tl

from bi_compile.kernels.attention.triton_paged import request_of
from bi_compile.kernels.attention.triton_rows import visible
from bi_compile.kernels.attention.triton_softmax import INF, MASKED, kept
from bi_compile.kernels.matmul.k_loop import add_product, added_in_order, strided_product
from bi_compile.kernels.pointwise.printing import ptx
from bi_compile.kernels.runtime.launch import let_next_start, wait_for_operands

SEGMENT = tl.constexpr(384)  # keys, as in cpu_forward.cpp
LOG = tl.constexpr(ptx("log"))
_SHIFTER = tl.constexpr(1.5 * 2**23)
_LN2_HIGH, _LN2_LOW = (tl.constexpr(float.fromhex(each)) for each in ("0x1.62e4p-1", "0x1.7f7d1cp-20"))

# Pointers to the rows' queries, the keys that each may see, and its place in the mask.
Rows = namedtuple("Rows", "q exists first end mask_row mask_key")
# Pointers to one head. `pages` is None, or a block table's row and the last page.
Keys = namedtuple("Keys", "k v k_key v_key pages")
Sizes = namedtuple("Sizes", "dim value_dim page keys columns depth")  # constants


@triton.jit
def exp_negative(x):  # type: ignore[no-untyped-def]
    """As in simd.h."""
    one = tl.full(x.shape, 1, tl.float32)
    shifted = tl.fma(x, one * 1.44269504088896341, one * _SHIFTER)
    power = shifted - _SHIFTER
    rest = tl.fma(power, one * -_LN2_LOW, tl.fma(power, one * -_LN2_HIGH, x))
    series = tl.fma(tl.fma(one * (1 / 5040), rest, one * (1 / 720)), rest, one * (1 / 120))
    series = tl.fma(tl.fma(tl.fma(series, rest, one * (1 / 24)), rest, one * (1 / 6)), rest, one * 0.5)
    series = tl.fma(tl.fma(series, rest, one), rest, one)
    scale = ((shifted.to(tl.uint32, bitcast=True) + 127) << 23).to(tl.float32, bitcast=True)
    return tl.where(x < -87.0, 0.0, series * scale)


@triton.jit
def chains(rows, has_rows, columns, has_columns, DIM: tl.constexpr, DEPTH: tl.constexpr):  # type: ignore[no-untyped-def]
    """The dot products of the dense heads at two lists of pointers."""
    operands = rows[:, None], columns[None, :], 1, 1, has_rows[:, None], has_columns[None, :]
    return strided_product(*operands, tl.cast(DIM, tl.int32), (DIM + DEPTH - 1) // DEPTH, DEPTH, "fma")


@triton.jit
def scaled(products, rows, mask, at, scale):  # type: ignore[no-untyped-def]
    """The scores for the keys `at`, and which of those are masked."""
    is_hidden = (at[None, :] < rows.first[:, None]) | (at[None, :] >= rows.end[:, None])
    bias = tl.zeros(products.shape, tl.float32)
    if mask is not None:
        places = rows.mask_row[:, None] + at.to(tl.int64)[None, :] * rows.mask_key
        bias = tl.load(mask + places, ~is_hidden, 0.0).to(tl.float32)
        is_hidden |= bias <= MASKED
    return tl.fma(products, tl.full(products.shape, 1, tl.float32) * scale, bias), is_hidden


@triton.jit
def _slots(keys, at, stop, PAGE: tl.constexpr):  # type: ignore[no-untyped-def]
    if keys.pages is None:
        return tl.cast(at, tl.int64)
    else:
        pages = tl.load(keys.pages[0] + at // PAGE, at < stop, 0)
        return tl.minimum(tl.maximum(pages, 0), keys.pages[1]) * PAGE + at % PAGE


@triton.jit
def _scores(rows, mask, keys, at, stop, scale, SIZES: tl.constexpr):  # type: ignore[no-untyped-def]
    k = keys.k + _slots(keys, at, stop, SIZES.page) * keys.k_key
    scores, is_hidden = scaled(chains(rows.q, rows.exists, k, at < stop, SIZES.dim, SIZES.depth), rows, mask, at, scale)
    return tl.where(is_hidden, -INF, scores)


@triton.jit
def _ending(totals, sums, ends):  # type: ignore[no-untyped-def]
    """The rows at the end of a segment add its sums to their totals."""
    return tl.where(ends[:, None], totals + sums.to(tl.float64), totals), tl.where(ends[:, None], 0.0, sums)


@triton.jit
def _attend(out, lse, rows, mask, dropout, keys, scale, SIZES: tl.constexpr):  # type: ignore[no-untyped-def]
    """`dropout` is None, or the rows' seeds with a threshold."""
    ROWS: tl.constexpr = rows.q.shape[0]
    sees = rows.first < rows.end
    stop, lanes = tl.max(tl.where(sees, rows.end, 0)), tl.arange(0, SIZES.keys)
    start = tl.min(tl.where(sees, rows.first, stop))
    tops, firsts = tl.full((ROWS, SIZES.keys), -INF, tl.float32), tl.zeros((ROWS, SIZES.keys), tl.int32) + stop
    for block in range(start, stop, SIZES.keys):
        scores = _scores(rows, mask, keys, block + lanes, stop, scale, SIZES)
        tops = tl.where(scores > tops, scores, tops)
        firsts = tl.where(scores == -INF, firsts, tl.minimum(firsts, (block + lanes)[None, :]))
    row_max, anchors = tl.max(tops, 1), tl.min(firsts, 1)

    columns = (tl.program_id(1) * SIZES.columns + tl.arange(0, SIZES.columns))[None, :]
    values, has_column = keys.v + columns, columns < SIZES.value_dim
    sums, totals = tl.zeros((ROWS, SIZES.columns), tl.float32), tl.zeros((ROWS, SIZES.columns), tl.float64)
    denominators = tl.zeros((ROWS, 1), tl.float64)
    for block in range(start, stop, SIZES.keys):
        at = block + lanes
        v = tl.load(
            values + (_slots(keys, at, stop, SIZES.page) * keys.v_key)[:, None], (at < stop)[:, None] & has_column, 0.0
        )
        scores = _scores(rows, mask, keys, at, stop, scale, SIZES)
        weights = tl.where(scores == -INF, 0.0, exp_negative(scores - row_max[:, None]))
        denominators = added_in_order(denominators, weights[:, None, :])
        if dropout is not None:
            weights *= kept(dropout[0][:, None], at[None, :], dropout[1]).to(tl.float32)
        # Where in this block a row begins a segment, if that is not its first.
        turns = tl.where(anchors < block, (SEGMENT - 1) - (block - 1 - anchors) % SEGMENT, SEGMENT)
        has_turns, has_specials = tl.max((turns > 0) & (turns < SIZES.keys)), tl.max(v.to(tl.float32) * 0 != 0)
        if has_turns | has_specials:  # 0 times inf or NaN is NaN, so a masked key has to be left out
            for lane in range(tl.minimum(SIZES.keys, stop - block)):
                totals, sums = _ending(totals, sums, turns == lane)
                own = tl.sum(tl.where(lanes[None, :] == lane, tl.where(scores == -INF, -1.0, weights), 0.0), 1)[:, None]
                line = tl.load(values + _slots(keys, block + lane, stop, SIZES.page) * keys.v_key, has_column, 0.0)
                sums = tl.where(own < 0, sums, add_product(sums, own, line, "fma"))
        else:
            if tl.max(turns == 0):
                totals, sums = _ending(totals, sums, turns == 0)
            sums = add_product(sums, weights, v, "fma")

    denominator = denominators.to(tl.float32)
    total, divisor = tl.broadcast((totals + sums.to(tl.float64)).to(tl.float32), denominator)
    result = tl.where(denominator == 0, 0.0, tl.div_rn(total, divisor) + 0.0)
    tl.store(out[:, None] + columns, result, rows.exists[:, None] & has_column)
    if lse is not None:
        logarithm = row_max[:, None] + _log(denominator)
        tl.store(lse[:, None], tl.where(denominator == 0, INF, logarithm), rows.exists[:, None])


@triton.jit
def _log(x):  # type: ignore[no-untyped-def]
    return tl.inline_asm_elementwise(LOG, "=f,f", [x], tl.float32, True, 1)


@triton.jit
def dense_rows(q, summary, batch, head, position, L, S, strides, of_summary, CAUSAL: tl.constexpr):  # type: ignore[no-untyped-def]
    exists, own = position < L, tl.minimum(position, L - 1)
    wide = own.to(tl.int64)
    offsets = batch * of_summary[0] + head * of_summary[1] + wide * of_summary[2]
    first, end, _, _ = visible(summary, offsets, own, S, CAUSAL)
    first, end = tl.maximum(first, 0), tl.where(exists, tl.minimum(end, S), 0)
    q += batch * strides.q_batch + head * strides.q_head + wide * strides.q_row
    mask_row = batch * strides.mask_batch + head * strides.mask_head + wide * strides.mask_row
    return Rows(q, exists, first, end, mask_row, tl.cast(strides.mask_key, tl.int64))


@triton.jit(do_not_specialize=["L", "S", "H", "threshold"])
def attend_portably(  # type: ignore[no-untyped-def]
    out, lse, q, k, v, mask, summary, seeds, threshold, scale, L, S, H, strides, of_summary, of_out,
    GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CAUSAL: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A tile's rows are (position, head) pairs among the heads that share a key head. The longest tiles come first."""
    let_next_start(EARLY)
    wait_for_operands(EARLY)
    SIZES: tl.constexpr = Sizes(DIM, VALUE_DIM, 1, KEYS, COLUMNS, DEPTH)
    tile, tiles = tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(L * GROUP, ROWS)
    pair, row = (tile // tiles).to(tl.int64), tile % tiles * ROWS + tl.arange(0, ROWS)
    batch, key_head = pair // (H // GROUP), pair % (H // GROUP)
    position, head = row // GROUP, key_head * GROUP + row % GROUP
    place = (batch * L + position) * H + head
    dropout = None if seeds is None else (tl.load(seeds + place, position < L), threshold)
    rows = dense_rows(q, summary, batch, head, position, L, S, strides, of_summary, CAUSAL)
    k += batch * strides.k_batch + key_head * strides.k_head
    v += batch * strides.v_batch + key_head * strides.v_head
    out += batch * of_out[0] + position.to(tl.int64) * of_out[1] + head * of_out[2]
    _attend(
        out,
        None if lse is None else lse + place,
        rows,
        mask,
        dropout,
        Keys(k, v, strides.k_key, strides.v_key, None),
        scale,
        SIZES,
    )


@triton.jit(do_not_specialize=["tokens", "requests", "width", "last_page", "window"])
def attend_pages_portably(  # type: ignore[no-untyped-def]
    out, q, k, v, table, starts, lengths, scale, tokens, requests, width, last_page, window, q_row, q_head,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """One tile of one request's rows, for one of the HEADS key heads."""
    let_next_start(EARLY)
    wait_for_operands(EARLY)
    SIZES: tl.constexpr = Sizes(DIM, VALUE_DIM, PAGE, KEYS, COLUMNS, DEPTH)
    tile, key_head = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS, (tl.program_id(0) % HEADS).to(tl.int64)
    request, start, count, top = request_of(tile, starts, requests, 0, tokens, GROUP, ROWS)
    if (top >= 0) & (top < count * GROUP):
        row = top + tl.arange(0, ROWS)
        exists, token, head = row < count * GROUP, (start + row // GROUP).to(tl.int64), key_head * GROUP + row % GROUP
        length = tl.maximum(tl.minimum(tl.load(lengths + request), width * PAGE), 0).to(tl.int32)
        end = tl.where(exists, tl.maximum(length - count + row // GROUP + 1, 0), 0).to(tl.int32)
        pages = table + request.to(tl.int64) * width, last_page
        _attend(
            out + (token * (HEADS * GROUP) + head) * VALUE_DIM, None,
            Rows(q + token * q_row + head * q_head, exists, tl.maximum(end - window, 0), end, 0, 0), None, None,
            Keys(k + key_head * DIM, v + key_head * VALUE_DIM, HEADS * DIM, HEADS * VALUE_DIM, pages), scale, SIZES,
        )  # fmt: skip
