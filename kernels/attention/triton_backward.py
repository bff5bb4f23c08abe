"""The gradients of attention. The weights are computed again from each query's logarithm of its denominator.

Order:    a query's gradient is one running sum over its keys, in tiles of STEP from its anchor. A key's and a value's
          run over the queries of one head: anchor by anchor, each in tiles from the first query that has that anchor
          and takes part. Padding takes no part, since its gradient is 0, so it moves no tile.
Rounding: the weights and the scores' gradients, to the type of q; each result, once.
Free:     which queries or keys share a program, and whether it reads the mask or only the summary.

A program owns ROWS queries or keys of one head, and block program_id(1) of their columns. With a mask, or beside
gluon_backward.py, `survey_jobs` first gives each job of JOB lines a kind, and each launch takes only some kinds.
"""

import triton
import triton.language as tl

from bi_compile.kernels.attention.triton_rows import MOST_TURNS, NEVER, survey
from bi_compile.kernels.attention.triton_softmax import INF, biased, in_base_two, kept

SCAN = tl.constexpr(1024)  # queries whose summaries are read at a time
JOB = tl.constexpr(128)
GROUPED = tl.constexpr(
    16
)  # terms that a tensor core adds at once. Tiles that start a multiple apart give the same bits
# The kinds of jobs, by their queries: plain with one anchor, plain, or in need of the mask.
SIMPLE, PLAIN, MASKED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_SIZES = ["L", "S", "heads", "summary_batch", "summary_head", "summary_row"]


@triton.jit
def _heads(q, k, v, strides, batch, head, GROUP: tl.constexpr):  # type: ignore[no-untyped-def]
    k += batch * strides.k_batch + head // GROUP * strides.k_head
    v += batch * strides.v_batch + head // GROUP * strides.v_head
    return q + (batch * strides.q_batch + head * strides.q_head), k, v


@triton.jit
def _columns(SIZE: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    return tl.arange(0, BLOCK)[None, :] + (tl.program_id(1) * BLOCK if SIZE > BLOCK else 0)


@triton.jit
def _lines(start, stride, places, wanted, SIZE: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """Pointers to some lines of a head, which of them to read, and this program's block of them."""
    lines, columns = start + places.to(tl.int64)[:, None] * stride, _columns(SIZE, BLOCK)
    return lines, wanted[:, None], tl.load(lines + columns, wanted[:, None] & (columns < SIZE), 0.0)


@triton.jit
def _inner_products(own, other, SIZE: tl.constexpr, PRECISION: tl.constexpr):  # type: ignore[no-untyped-def]
    """Of two sets of `_lines`."""
    BLOCK: tl.constexpr = own[2].shape[1]
    accumulator: tl.constexpr = tl.float64 if own[2].dtype == tl.float64 else tl.float32
    if SIZE <= BLOCK:
        acc = tl.dot(own[2], other[2].T, input_precision=PRECISION, out_dtype=accumulator)
    else:
        acc = tl.zeros((own[2].shape[0], other[2].shape[0]), accumulator)
        for offset in tl.range(0, SIZE, BLOCK, num_stages=1):
            columns = offset + tl.arange(0, BLOCK)[None, :]
            left = tl.load(own[0] + columns, own[1] & (columns < SIZE), 0.0)
            right = tl.load(other[0] + columns, other[1] & (columns < SIZE), 0.0)
            acc = tl.dot(left, right.T, acc, input_precision=PRECISION, out_dtype=accumulator)
    return acc


@triton.jit
def _store(start, places, wanted, acc, SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    BLOCK: tl.constexpr = acc.shape[1]
    columns = _columns(SIZE, BLOCK)
    mine = wanted[:, None] & (columns < SIZE) & (tl.program_id(1) * BLOCK < SIZE)
    tl.store(start + places[:, None] * SIZE + columns, acc + 0.0, mine)


@triton.jit
def _summaries(summary, stride, rows, L, S, causal):  # type: ignore[no-untyped-def]
    """The fields of mask_summary.py."""
    if summary is None:
        first = tl.zeros_like(rows)
        end, plain, anchor = tl.where(causal != 0, tl.minimum(rows + 1, S), S), first + 1, first
    else:
        fields = summary + rows.to(tl.int64) * stride
        first, end = tl.load(fields, rows < L, 0), tl.load(fields + 1, rows < L, 0)
        plain, anchor = tl.load(fields + 2, rows < L, 0), tl.load(fields + 3, rows < L, 0)
    return first, end, plain, anchor


@triton.jit
def _query_gradients(  # type: ignore[no-untyped-def]
    pair, top, of_q, of_bias, gradient, lse, projections, q, k, v, mask, summary, seeds, threshold, scale,
    L, S, heads, gradient_batch, gradient_head, gradient_row, strides, summary_batch, summary_head, summary_row,
    GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CAUSAL: tl.constexpr, ROWS: tl.constexpr,
    STEP: tl.constexpr, DIM_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, PRECISION: tl.constexpr,
    READS_MASK: tl.constexpr,
):  # fmt: skip
    accumulator: tl.constexpr = lse.dtype.element_ty
    batch, head, rows = pair // heads, pair % heads, top + tl.arange(0, ROWS)
    row_lse = tl.load(lse + pair * L + rows, rows < L, INF)
    pending = row_lse != INF
    if summary is not None:
        summary += batch * summary_batch + head * summary_head
    if mask is not None:
        mask += batch * strides.mask_batch + head * strides.mask_head + rows.to(tl.int64)[:, None] * strides.mask_row
    first, end, _, anchor = _summaries(summary, summary_row, rows, L, S, CAUSAL)
    q, k, v = _heads(q, k, v, strides, batch, head, GROUP)
    projection = tl.load(projections + pair * L + rows, pending, 0.0)[:, None]
    gradient += batch * gradient_batch + head * gradient_head
    queries = _lines(q, strides.q_row, rows, pending, DIM, DIM_BLOCK)
    upstream = _lines(gradient, gradient_row, rows, pending, VALUE_DIM, VALUE_BLOCK)
    factor = in_base_two(scale, accumulator)

    acc = tl.zeros((ROWS, DIM_BLOCK), accumulator)
    while tl.max(pending.to(tl.int32)) > 0:  # one pass serves the rows that share an anchor
        origin = tl.min(tl.where(pending, anchor, NEVER))
        active = pending & (anchor == origin)
        low, high = tl.min(tl.where(active, first, NEVER)), tl.max(tl.where(active, end, 0))
        shared_low, shared_high = tl.max(tl.where(active, first, 0)), tl.min(tl.where(active, end, NEVER))
        shift = tl.where(active, row_lse, INF)[:, None]
        for tile in range(low - (low - origin) % STEP, high, STEP):
            places = tile + tl.arange(0, STEP)
            read = (places >= low) & (places < high)
            keys = _lines(k, strides.k_key, places, read, DIM, DIM_BLOCK)
            values = _lines(v, strides.v_key, places, read, VALUE_DIM, VALUE_BLOCK)
            scores = _inner_products(queries, keys, DIM, PRECISION) * factor
            of_weights = _inner_products(upstream, values, VALUE_DIM, PRECISION)
            wanted = active[:, None] & read[None, :]
            if READS_MASK:
                scores = biased(scores, tl.load(mask + places.to(tl.int64)[None, :] * strides.mask_key, wanted, -INF))
            elif (tile < shared_low) | (tile + STEP > shared_high):
                scores = tl.where((places[None, :] >= first[:, None]) & (places[None, :] < end[:, None]), scores, -INF)
            if seeds is not None:
                keep = kept(tl.load(seeds + pair * L + rows, rows < L)[:, None], places[None, :], threshold)
                of_weights = tl.where(keep, of_weights, 0.0)
            of_scores = tl.exp2(scores - shift) * (of_weights - projection)
            if of_bias is not None:
                tl.store(of_bias + (pair * L + rows)[:, None] * S + places[None, :], of_scores + 0.0, wanted)
            acc = tl.dot(of_scores.to(keys[2].dtype), keys[2], acc, input_precision=PRECISION, out_dtype=accumulator)
        pending &= ~active
    _store(of_q, (batch * L + rows) * heads + head, rows < L, acc * tl.full((), scale, accumulator), DIM)


@triton.jit
def _survey(lse, summary, stride, L, S, first_key, end_key, chosen, causal):  # type: ignore[no-untyped-def]
    """Among the queries that take part: the first with the `chosen` anchor, and the range of those with it that reach
    the given keys. Then, of all that reach them, the next anchor and whether all are plain. Last, the query from which
    on all have that anchor and see all those keys."""
    origin, low = tl.full((SCAN,), NEVER, tl.int32), tl.full((SCAN,), NEVER, tl.int32)
    high, following = tl.zeros((SCAN,), tl.int32), tl.full((SCAN,), NEVER, tl.int32)
    all_plain, inner = tl.full((SCAN,), 1, tl.int32), tl.zeros((SCAN,), tl.int32)
    for start in range(0, L, SCAN):
        rows = start + tl.arange(0, SCAN)
        first, end, plain, anchor = _summaries(summary, stride, rows, L, S, causal)
        live = tl.load(lse + rows, rows < L, INF) != INF
        reaches = live & (first < end_key) & (end > first_key)
        origin = tl.where(live & (anchor == chosen), tl.minimum(origin, rows), origin)
        low = tl.where(reaches & (anchor == chosen), tl.minimum(low, rows), low)
        high = tl.where(reaches & (anchor == chosen), rows + 1, high)
        following = tl.where(reaches & (anchor > chosen), tl.minimum(following, anchor), following)
        all_plain = tl.where(reaches, all_plain & plain, all_plain)
        inner = tl.where((rows >= L) | ((anchor == chosen) & (first <= first_key) & (end >= end_key)), inner, rows + 1)
    return tl.min(origin), tl.min(low), tl.max(high), tl.min(following), tl.min(all_plain), tl.max(inner)


@triton.jit
def _key_gradients(  # type: ignore[no-untyped-def]
    pair, first_key, of_k, of_v, gradient, lse, projections, q, k, v, mask, summary, seeds, threshold, scale,
    L, S, heads, gradient_batch, gradient_head, gradient_row, strides, summary_batch, summary_head, summary_row,
    GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CAUSAL: tl.constexpr, ROWS: tl.constexpr,
    STEP: tl.constexpr, DIM_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, PRECISION: tl.constexpr,
    READS_MASK: tl.constexpr,
):  # fmt: skip
    accumulator: tl.constexpr = lse.dtype.element_ty
    batch, head, places = pair // heads, pair % heads, first_key + tl.arange(0, ROWS)
    lse, projections = lse + pair * L, projections + pair * L
    if summary is not None:
        summary += batch * summary_batch + head * summary_head
    if mask is not None:
        mask += batch * strides.mask_batch + head * strides.mask_head + places.to(tl.int64)[:, None] * strides.mask_key
    chosen = _survey(lse, summary, summary_row, L, S, first_key, first_key + ROWS, -1, CAUSAL)[3]
    q, k, v = _heads(q, k, v, strides, batch, head, GROUP)
    keys = _lines(k, strides.k_key, places, places < S, DIM, DIM_BLOCK)
    values = _lines(v, strides.v_key, places, places < S, VALUE_DIM, VALUE_BLOCK)
    gradient += batch * gradient_batch + head * gradient_head
    factor = in_base_two(scale, accumulator)
    narrow: tl.constexpr = q.dtype.element_ty

    key_acc, value_acc = tl.zeros((ROWS, DIM_BLOCK), accumulator), tl.zeros((ROWS, VALUE_BLOCK), accumulator)
    while chosen < NEVER:
        origin, low, high, following, _plain, inner = _survey(
            lse, summary, summary_row, L, S, first_key, first_key + ROWS, chosen, CAUSAL
        )
        for tile in range(low - (low - origin) % STEP, high, STEP):
            rows = tile + tl.arange(0, STEP)
            read = (rows >= low) & (rows < high)
            queries = _lines(q, strides.q_row, rows, read, DIM, DIM_BLOCK)
            upstream = _lines(gradient, gradient_row, rows, read, VALUE_DIM, VALUE_BLOCK)
            row_lse = tl.load(lse + tile + tl.arange(0, STEP), tl.arange(0, STEP) < high - tile)[None, :]
            projection = tl.load(projections + tile + tl.arange(0, STEP), tl.arange(0, STEP) < high - tile)[None, :]
            scores = _inner_products(keys, queries, DIM, PRECISION) * factor
            of_weights = _inner_products(values, upstream, VALUE_DIM, PRECISION)
            if READS_MASK:
                wanted = (places < S)[:, None] & read[None, :]
                scores = biased(scores, tl.load(mask + rows.to(tl.int64)[None, :] * strides.mask_row, wanted, -INF))
            weights = tl.exp2(scores - row_lse)
            used = weights
            if seeds is not None:
                keep = kept(tl.load(seeds + pair * L + rows, read)[None, :], places[:, None], threshold)
                used, of_weights = tl.where(keep, weights, 0.0), tl.where(keep, of_weights, 0.0)
            of_scores = weights * (of_weights - projection)
            if (tile < tl.maximum(inner, low)) | (tile + STEP > high):
                first, end, _is_plain, anchor = _summaries(summary, summary_row, rows, L, S, CAUSAL)
                end = tl.where(read & (anchor == chosen), end, 0)
                seen = (places[:, None] >= first[None, :]) & (places[:, None] < end[None, :])
                used, of_scores = tl.where(seen, used, 0.0), tl.where(seen, of_scores, 0.0)
            used, of_scores = used.to(narrow), of_scores.to(narrow)
            value_acc = tl.dot(used, upstream[2], value_acc, input_precision=PRECISION, out_dtype=accumulator)
            key_acc = tl.dot(of_scores, queries[2], key_acc, input_precision=PRECISION, out_dtype=accumulator)
        chosen = following
    lines = (batch * S + places) * heads + head
    _store(of_k, lines, places < S, key_acc * tl.full((), scale, accumulator), DIM)
    _store(of_v, lines, places < S, value_acc, VALUE_DIM)


@triton.jit
def _place(tile, length, ROWS: tl.constexpr, OF_KEYS: tl.constexpr):  # type: ignore[no-untyped-def]
    """A tile's pair of a batch row and a head, its first line and its job. The longest causal tiles come first."""
    tiles = tl.cdiv(length, ROWS)
    pair, top = (tile // tiles).to(tl.int64), (tile % tiles if OF_KEYS else tiles - 1 - tile % tiles) * ROWS
    return pair, top, pair * tl.cdiv(length, JOB) + top // JOB


@triton.jit
def _is_taken(kinds, least, tile, tiles, length, ROWS: tl.constexpr, OF_KEYS: tl.constexpr, READS_MASK: tl.constexpr):  # type: ignore[no-untyped-def]
    kind = tl.load(kinds + _place(tile, length, ROWS, OF_KEYS)[2], tile < tiles, -1)
    return (kind >= least) & (kind <= (MASKED if READS_MASK else PLAIN))


@triton.jit(do_not_specialize=["least", "tiles", "threshold", *_SIZES])
def attention_gradients(  # type: ignore[no-untyped-def]
    first, second, kinds, least, tiles, gradient, lse, projections, q, k, v, mask, summary, seeds, threshold,
    scale: tl.float64, L, S, heads, gradient_batch, gradient_head, gradient_row, strides, summary_batch, summary_head,
    summary_row, GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CAUSAL: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, DIM_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    PRECISION: tl.constexpr, OF_KEYS: tl.constexpr, READS_MASK: tl.constexpr, IN_TURNS: tl.constexpr,
):  # fmt: skip
    """`first` and `second` take the gradients of the keys and the values, or those of the queries and the scores.

    With `kinds`, only those from `least` on. A launch that expects little work has few programs, which go IN_TURNS.
    """
    KERNEL: tl.constexpr = _key_gradients if OF_KEYS else _query_gradients
    length, turns = S if OF_KEYS else L, 1
    if IN_TURNS:
        mine = tl.program_id(0) + tl.arange(0, MOST_TURNS) * tl.num_programs(0)
        is_taken = _is_taken(kinds, least, mine, tiles, length, ROWS, OF_KEYS, READS_MASK)
        turns = tl.max(tl.where(is_taken, tl.arange(0, MOST_TURNS) + 1, 0))
    for turn in range(turns):
        tile = tl.program_id(0) + turn * tl.num_programs(0)
        if True if kinds is None else _is_taken(kinds, least, tile, tiles, length, ROWS, OF_KEYS, READS_MASK):
            pair, top, _ = _place(tile, length, ROWS, OF_KEYS)
            KERNEL(
                pair, top, first, second, gradient, lse, projections, q, k, v, mask, summary, seeds, threshold, scale,
                L, S, heads, gradient_batch, gradient_head, gradient_row, strides, summary_batch, summary_head,
                summary_row, GROUP, DIM, VALUE_DIM, CAUSAL, ROWS, STEP, DIM_BLOCK, VALUE_BLOCK, PRECISION, READS_MASK,
            )  # fmt: skip


@triton.jit(do_not_specialize=["causal", *_SIZES])
def survey_jobs(  # type: ignore[no-untyped-def]
    kinds, spans, lse, summary, causal, L, S, heads, summary_batch, summary_head, summary_row, OF_KEYS: tl.constexpr
):
    """A span is the range of lines that a simple job passes over, and then the range of those that need no mask."""
    jobs = tl.cdiv(S if OF_KEYS else L, JOB)
    pair, top = (tl.program_id(0) // jobs).to(tl.int64), tl.program_id(0) % jobs * JOB
    lse += pair * L
    if summary is not None:
        summary += pair // heads * summary_batch + pair % heads * summary_head
    if OF_KEYS:
        queries = lse, summary, summary_row, L, S
        chosen, all_plain = _survey(*queries, top, top + JOB, -1, causal)[3:5]
        origin, low, high, following, _, shared_low = _survey(*queries, top, top + JOB, chosen, causal)
        is_alike, shared_high = following == NEVER, L
    else:
        rows = top + tl.arange(0, JOB)
        first, end, plain, anchor = _summaries(summary, summary_row, rows, L, S, causal)
        takes_part = tl.load(lse + rows, rows < L, INF) != INF
        origin, is_alike, ranges = survey(first, end, plain, anchor, takes_part)
        _, _, low, high, shared_low, shared_high = ranges
        all_plain = tl.min(tl.where(takes_part, plain, 1))
    kind = tl.where(all_plain == 0, MASKED, tl.where(is_alike, SIMPLE, PLAIN))
    tl.store(kinds + tl.program_id(0), kind)
    span = spans + 4 * tl.program_id(0).to(tl.int64)
    tl.store(span, low - (low - origin) % GROUPED)
    tl.store(span + 1, tl.where(kind == SIMPLE, high, 0))
    tl.store(span + 2, shared_low)
    tl.store(span + 3, shared_high)
