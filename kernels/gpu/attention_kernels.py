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

from bi_compile.kernels import mask_summary

MASKED = tl.constexpr(mask_summary.MASKED)
LOG2_E = tl.constexpr(1.4426950408889634)
INF = tl.constexpr(float("inf"))
NEVER = tl.constexpr(2**31 - 1)


@triton.jit
def _shift(peak):  # type: ignore[no-untyped-def]
    """What is subtracted from scores. A row that has seen nothing has no peak, and -inf minus -inf is NaN."""
    return tl.where(peak == -INF, 0.0, peak)


@triton.jit
def _merge(peak, total, mixed, next_peak, next_total, next_mixed):  # type: ignore[no-untyped-def]
    joint = tl.maximum(peak, next_peak)
    weight, next_weight = tl.exp2(peak - _shift(joint)), tl.exp2(next_peak - _shift(joint))
    total = tl.fma(total, weight, next_total * next_weight)
    return joint, total, tl.fma(mixed, weight[:, None], next_mixed * next_weight[:, None])


@triton.jit
def _normalized(total, mixed):  # type: ignore[no-untyped-def]
    """Adding 0 turns -0 into the +0 that a masked tile after it would give."""
    return mixed * tl.where(total == 0, 0.0, 1 / total)[:, None] + 0.0


@triton.jit
def _log_total(peak, total):  # type: ignore[no-untyped-def]
    return tl.where(total == 0, INF, peak + tl.log2(total))


@triton.jit
def kept(seeds, keys, threshold):  # type: ignore[no-untyped-def]
    """Whether dropout keeps a weight. The draw is MurmurHash3's last step, on a Weyl sequence from the query's seed."""
    bits = seeds.to(tl.uint32) + keys.to(tl.uint32) * 0x9E3779B9
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return (bits >> 8).to(tl.int32) >= threshold


@triton.jit
def biased(scores, bias):  # type: ignore[no-untyped-def]
    bias = bias.to(scores.dtype)
    return tl.where(bias <= MASKED, -INF, tl.fma(bias, tl.full((), LOG2_E, scores.dtype), scores))


@triton.jit
def in_base_two(scale, accumulator: tl.constexpr):  # type: ignore[no-untyped-def]
    return (tl.full((), scale, tl.float64) * tl.full((), LOG2_E, tl.float64)).to(accumulator)


@triton.jit
def _first_column(totals):  # type: ignore[no-untyped-def]
    return tl.sum(tl.where(tl.arange(0, 16)[None, :] == 0, totals, 0.0), 1)


@triton.jit
def _sweep(  # type: ignore[no-untyped-def]
    queries, q, k, v, mask, k_key, v_key, mask_key, origin, start, stop, low, high, shared_low, shared_high, first, end,
    scale, in_value, seeds, threshold, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, KEYS: tl.constexpr,
    SEGMENT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The tiles from key `start` to `stop`, in one loop so that its loads never pause. No SEGMENT means just one.

    Only keys in [low, high) are read. Without a mask, a row sees [first, end), which includes the shared range.
    """
    ROWS: tl.constexpr = queries.shape[0]
    dims = tl.arange(0, DIM_BLOCK)
    peak = tl.full((ROWS,), -INF, scale.dtype)
    # The order of tl.sum follows the register layout, which follows ROWS. That of a product with ones does not.
    ones = tl.full((KEYS, 16), 1, queries.dtype)
    totals = tl.zeros((ROWS, 16), scale.dtype)
    mixed = tl.zeros((ROWS, in_value.shape[1]), scale.dtype)
    merged_peak, merged_total, merged = peak, tl.zeros((ROWS,), scale.dtype), mixed
    for tile in range(start, stop, KEYS):
        keys = tile + tl.arange(0, KEYS)
        read = (keys >= low) & (keys < high)
        key_rows = k + keys.to(tl.int64)[None, :] * k_key + dims[:, None]
        key_tile = tl.load(key_rows, read[None, :] & (dims[:, None] < DIM), 0.0)
        scores = tl.dot(queries, key_tile, input_precision=PRECISION, out_dtype=scale.dtype)
        for offset in tl.range(DIM_BLOCK, DIM, DIM_BLOCK, num_stages=1):
            more_queries = tl.load(q + offset, dims[None, :] + offset < DIM, 0.0)
            key_tile = tl.load(key_rows + offset, read[None, :] & (dims[:, None] + offset < DIM), 0.0)
            scores = tl.dot(more_queries, key_tile, scores, input_precision=PRECISION, out_dtype=scale.dtype)
        if SEGMENT is not None and (tile - origin) % SEGMENT == 0:
            merged_peak, merged_total, merged = _merge(
                merged_peak, merged_total, merged, peak, _first_column(totals), mixed
            )
            peak, totals, mixed = tl.full((ROWS,), -INF, scale.dtype), tl.zeros_like(totals), tl.zeros_like(mixed)
        scores *= scale
        if mask is not None:
            scores = biased(scores, tl.load(mask + keys.to(tl.int64)[None, :] * mask_key, read[None, :], -INF))
        elif (tile < shared_low) | (tile + KEYS > shared_high):
            scores = tl.where((keys[None, :] >= first[:, None]) & (keys[None, :] < end[:, None]), scores, -INF)

        next_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - _shift(next_peak)[:, None]).to(queries.dtype)
        decay = tl.exp2(peak - _shift(next_peak))[:, None]
        values = tl.load(v + keys.to(tl.int64)[:, None] * v_key, read[:, None] & in_value, 0.0)
        totals = tl.dot(weights, ones, totals * decay, input_precision=PRECISION, out_dtype=scale.dtype)
        if seeds is not None:
            weights = tl.where(kept(tl.load(seeds)[:, None], keys[None, :], threshold), weights, 0.0).to(queries.dtype)
        mixed = tl.dot(weights, values, mixed * decay, input_precision=PRECISION, out_dtype=scale.dtype)
        peak = next_peak
    total = _first_column(totals)
    if SEGMENT is not None:
        peak, total, mixed = _merge(merged_peak, merged_total, merged, peak, total, mixed)
    return peak, total, mixed


@triton.jit(do_not_specialize=["threshold", "L", "S", "key_heads", "summary_batch", "summary_head", "summary_row"])
def attend(  # type: ignore[no-untyped-def]
    out, log_totals, statistics, q, k, v, mask, summary, seeds, threshold, scale: tl.float64, L, S, key_heads,
    q_batch, q_head, q_row, k_batch, k_head, k_key, v_batch, v_head, v_key,
    mask_batch, mask_head, mask_row, mask_key, summary_batch, summary_head, summary_row,
    GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CAUSAL: tl.constexpr,
    ROWS: tl.constexpr, DIM_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    KEYS: tl.constexpr, SEGMENT_TILES: tl.constexpr, PRECISION: tl.constexpr, TAKES: tl.constexpr,
    ONE_SEGMENT: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """ROWS rows of `out` [B, L, H, Dv].

    With `statistics`, only segment program_id(1): `out` then takes its numerators, [B, L, H, segments, Dv], and
    `statistics` its peaks and denominators, for `merge_segments`.
    TAKES is "all", or only the "plain" rows, whose mask is a range, or only the "other" rows.
    """
    SEGMENT: tl.constexpr = KEYS * SEGMENT_TILES
    BREAKS: tl.constexpr = None if ONE_SEGMENT else SEGMENT
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    accumulator: tl.constexpr = tl.float64 if q.dtype.element_ty == tl.float64 else tl.float32
    scale = in_base_two(scale, accumulator)
    row_tiles = tl.cdiv(L * GROUP, ROWS)
    pair = (tl.program_id(0) // row_tiles).to(tl.int64)
    batch, key_head = pair // key_heads, pair % key_heads
    rows = (row_tiles - 1 - tl.program_id(0) % row_tiles) * ROWS + tl.arange(0, ROWS)  # the longest causal rows first
    pending = rows < L * GROUP
    rows = tl.minimum(rows, L * GROUP - 1)
    position, head = (rows // GROUP).to(tl.int64), key_head * GROUP + rows % GROUP
    dims, columns = tl.arange(0, DIM_BLOCK), tl.program_id(2) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    in_value = columns[None, :] < VALUE_DIM

    q += (batch * q_batch + head * q_head + position * q_row)[:, None] + dims[None, :]
    k += batch * k_batch + key_head * k_head
    v += batch * v_batch + key_head * v_head + columns[None, :]
    place = (batch * L + position) * key_heads * GROUP + head
    if seeds is not None:
        seeds += place
    place = place * tl.num_programs(1) + tl.program_id(1)
    if mask is None:
        first = tl.zeros((ROWS,), tl.int32)
        end = tl.minimum(rows // GROUP + 1, S) if CAUSAL else first + S
        anchor = first
    else:
        mask += (batch * mask_batch + head * mask_head + position * mask_row)[:, None]
        summary += batch * summary_batch + head * summary_head + position * summary_row
        first, end = tl.load(summary), tl.load(summary + 1)
        plain, anchor = tl.load(summary + 2), tl.load(summary + 3)
        if TAKES != "all":
            pending &= (plain > 0) == (TAKES == "plain")
    if TAKES == "other" and tl.max(pending.to(tl.int32)) == 0:
        return
    queries = tl.load(q, dims[None, :] < DIM, 0.0)

    # One pass serves the rows that share an anchor. 0 times NaN is NaN, so a value that a row does not see can spoil
    # it if another row of the pass does. Then the row is done again, among rows that see the same range.
    strict = tl.zeros((), tl.int32)
    while tl.max(pending.to(tl.int32)) > 0:
        origin = tl.min(tl.where(pending, anchor, NEVER))
        active = pending & ((anchor == origin) | (first >= end))
        low, high = tl.min(tl.where(active, first, NEVER)), tl.max(tl.where(active, end, 0))
        if strict > 0:
            high = tl.max(tl.where(active & (first == low), end, 0))
            active &= (first == low) & (end == high)
        shared_low, shared_high = tl.max(tl.where(active, first, 0)), tl.min(tl.where(active, end, NEVER))
        if mask is not None and TAKES == "all":
            ranges_suffice = tl.min(tl.where(active, plain, 1)) > 0

        start, stop = low - (low - origin) % KEYS, high
        if statistics is not None:
            segment = origin + tl.program_id(1) * SEGMENT
            start, stop = tl.maximum(start, segment), tl.minimum(stop, segment + SEGMENT)
        if mask is None or TAKES == "plain" or (TAKES == "all" and ranges_suffice):
            peak, total, mixed = _sweep(
                queries, q, k, v, None, k_key, v_key, mask_key, origin, start, stop, low, high, shared_low, shared_high,
                first, end, scale, in_value, seeds, threshold, DIM, DIM_BLOCK, KEYS, BREAKS, PRECISION,
            )  # fmt: skip
        else:
            peak, total, mixed = _sweep(
                queries, q, k, v, mask, k_key, v_key, mask_key, origin, start, stop, low, high, shared_low, shared_high,
                first, end, scale, in_value, seeds, threshold, DIM, DIM_BLOCK, KEYS, BREAKS, PRECISION,
            )  # fmt: skip

        spoiled = (tl.max((mixed != mixed).to(tl.int32), 1) > 0) & (total > 0) & ((first > low) | (end < high))
        done = active & ~spoiled
        mixed = tl.where(total[:, None] == 0, 0.0, mixed)
        if statistics is None:
            mixed = _normalized(total, mixed)
            if log_totals is not None:
                tl.store(log_totals + place, _log_total(peak, total), done)
        else:
            tl.store(statistics + 2 * place, peak, done)
            tl.store(statistics + 2 * place + 1, total, done)
        tl.store(out + place[:, None] * VALUE_DIM + columns[None, :], mixed, done[:, None] & in_value)
        strict |= tl.max((active & spoiled).to(tl.int32))
        pending &= ~done


@triton.jit(do_not_specialize=["count", "segments"])
def merge_segments(  # type: ignore[no-untyped-def]
    out, log_totals, parts, statistics, count, segments,
    VALUE_DIM: tl.constexpr, ROWS: tl.constexpr, VALUE_BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """The merges and the division that `attend` leaves out when each segment has its own program."""
    if EARLY:  # in this order, the next product fetches its weights while `attend` runs
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)[None, :]
    inside = (rows[:, None] < count) & (columns < VALUE_DIM)
    accumulator: tl.constexpr = parts.dtype.element_ty
    peak, total = tl.full((ROWS,), -INF, accumulator), tl.zeros((ROWS,), accumulator)
    mixed = tl.zeros((ROWS, VALUE_BLOCK), accumulator)
    for batch in range(0, segments, 8):
        for step in tl.static_range(8):  # so that the loads do not wait for each other
            place, exists = rows * segments + batch + step, (rows < count) & (batch + step < segments)
            next_peak = tl.load(statistics + 2 * place, exists, -INF)
            next_total = tl.load(statistics + 2 * place + 1, exists, 0.0)
            next_mixed = tl.load(parts + place[:, None] * VALUE_DIM + columns, exists[:, None] & inside, 0.0)
            peak, total, mixed = _merge(peak, total, mixed, next_peak, next_total, next_mixed)
    tl.store(out + rows[:, None] * VALUE_DIM + columns, _normalized(total, mixed), inside)
    if log_totals is not None:
        tl.store(log_totals + rows, _log_total(peak, total), rows < count)
