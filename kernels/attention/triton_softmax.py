"""The arithmetic of triton_forward.py, step by step."""

from collections import namedtuple

import triton
import triton.language as tl

from bi_compile.kernels.attention import mask_summary
from bi_compile.kernels.matmul.k_loop import add_product

MASKED = tl.constexpr(mask_summary.MASKED)
LOG2_E = tl.constexpr(1.4426950408889634)
INF = tl.constexpr(float("inf"))

# The first block of a tile's queries, pointers to its q, k and v, and which columns of v exist. `dropout` is None, or
# the rows' seeds with a threshold. `scale` is for base 2. `pages` is None, or a block table's row and the last page.
Heads = namedtuple("Heads", "queries q k v k_key v_key in_value batch key_head dropout scale pages")
Blocks = namedtuple("Blocks", "dim keys segment one_segment precision page")  # constants


@triton.jit
def shift(row_max):  # type: ignore[no-untyped-def]
    """What is subtracted from scores. A row that has seen nothing has no maximum, and -inf minus -inf is NaN."""
    return tl.where(row_max == -INF, 0.0, row_max)


@triton.jit
def merged(row_max, denominator, acc, next_max, next_denominator, next_acc):  # type: ignore[no-untyped-def]
    joint = tl.maximum(row_max, next_max)
    weight, next_weight = tl.exp2(row_max - shift(joint)), tl.exp2(next_max - shift(joint))
    denominator = tl.fma(denominator, weight, next_denominator * next_weight)
    return joint, denominator, tl.fma(acc, weight[:, None], next_acc * next_weight[:, None])


@triton.jit
def normalized(denominator, acc):  # type: ignore[no-untyped-def]
    """Adding 0 turns -0 into the +0 that a masked tile after it would give."""
    return acc * tl.where(denominator == 0, 0.0, 1 / denominator)[:, None] + 0.0


@triton.jit
def lse_of(row_max, denominator):  # type: ignore[no-untyped-def]
    return tl.where(denominator == 0, INF, row_max + tl.log2(denominator))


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
def _segment(heads, tiled, mask, start, stop, ranges, BLOCKS: tl.constexpr):  # type: ignore[no-untyped-def]
    """The online softmax over the tiles from key `start` to `stop`."""
    queries, q, k, v, k_key, v_key, in_value, batch, key_head, dropout, scale, pages = heads
    first, end, low, high, shared_low, shared_high = ranges
    DIM: tl.constexpr = BLOCKS.dim
    KEYS: tl.constexpr = BLOCKS.keys
    PRECISION: tl.constexpr = BLOCKS.precision
    ROWS: tl.constexpr = queries.shape[0]
    DIM_BLOCK: tl.constexpr = queries.shape[1]
    dims = tl.arange(0, DIM_BLOCK)
    row_max = tl.full((ROWS,), -INF, scale.dtype)
    # The order of tl.sum follows the register layout, which follows ROWS. That of a product with ones does not.
    ones = tl.full((KEYS, 16), 1, queries.dtype)
    denominators = tl.zeros((ROWS, 16), scale.dtype)
    acc = tl.zeros((ROWS, in_value.shape[1]), scale.dtype)
    for tile in range(start, stop, KEYS):
        keys = tile + tl.arange(0, KEYS)
        read = (keys >= low) & (keys < high)
        slots = keys.to(tl.int64)
        if pages is not None:
            places = keys.to(tl.uint32)
            page = tl.minimum(tl.load(pages[0] + places // BLOCKS.page, read, 0).to(tl.uint32), pages[1].to(tl.uint32))
            slots = page.to(tl.int64) * BLOCKS.page + places % BLOCKS.page
        key_rows = k + slots[None, :] * k_key + dims[:, None]
        if tiled is None:
            key_tile = tl.load(key_rows, read[None, :] & (dims[:, None] < DIM), 0.0)
        else:
            key_tile = tiled[0].load([batch, key_head, tile, 0]).reshape(KEYS, DIM_BLOCK).T
        scores = add_product(tl.zeros((ROWS, KEYS), scale.dtype), queries, key_tile, PRECISION)
        for offset in tl.range(DIM_BLOCK, DIM, DIM_BLOCK, num_stages=1):
            more_queries = tl.load(q + offset, dims[None, :] + offset < DIM, 0.0)
            key_tile = tl.load(key_rows + offset, read[None, :] & (dims[:, None] + offset < DIM), 0.0)
            scores = add_product(scores, more_queries, key_tile, PRECISION)
        scores *= scale
        if mask is not None:
            scores = biased(scores, tl.load(mask[0] + keys.to(tl.int64)[None, :] * mask[1], read[None, :], -INF))
        elif (tile < shared_low) | (tile + KEYS > shared_high):
            scores = tl.where((keys[None, :] >= first[:, None]) & (keys[None, :] < end[:, None]), scores, -INF)

        next_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - shift(next_max)[:, None]).to(queries.dtype)
        decay = tl.exp2(row_max - shift(next_max))[:, None]
        if tiled is None:
            values = tl.load(v + slots[:, None] * v_key, read[:, None] & in_value, 0.0)
        else:
            values = tiled[1].load([batch, key_head, tile, 0]).reshape(KEYS, in_value.shape[1])
        denominators = add_product(denominators * decay, weights, ones, PRECISION)
        if dropout is not None:
            weights = tl.where(kept(dropout[0][:, None], keys[None, :], dropout[1]), weights, 0.0).to(queries.dtype)
        acc = add_product(acc * decay, weights, values, PRECISION)
        row_max = next_max
    return row_max, tl.sum(tl.where(tl.arange(0, 16)[None, :] == 0, denominators, 0.0), 1), acc


@triton.jit
def sweep(heads, tiled, mask, origin, ranges, BLOCKS: tl.constexpr):  # type: ignore[no-untyped-def]
    """The softmax state of the rows whose anchor is `origin`, or that of their segment program_id(1).

    `tiled` is None or descriptors of k and v, through which whole tiles are read, padding and all.
    `mask` is None or pointers to its rows with a stride.
    """
    SEGMENT: tl.constexpr = BLOCKS.segment
    first_tile = ranges.low - (ranges.low - origin) % BLOCKS.keys
    if BLOCKS.one_segment:
        segment = origin + tl.program_id(1) * SEGMENT
        start, stop = tl.maximum(segment, first_tile), tl.minimum(segment + SEGMENT, ranges.high)
        row_max, denominator, acc = _segment(heads, tiled, mask, start, stop, ranges, BLOCKS)
    else:
        ROWS: tl.constexpr = heads.queries.shape[0]
        row_max, denominator = tl.full((ROWS,), -INF, heads.scale.dtype), tl.zeros((ROWS,), heads.scale.dtype)
        acc = tl.zeros((ROWS, heads.in_value.shape[1]), heads.scale.dtype)
        for segment in range(ranges.low - (ranges.low - origin) % SEGMENT, ranges.high, SEGMENT):
            start, stop = tl.maximum(segment, first_tile), tl.minimum(segment + SEGMENT, ranges.high)
            row_max, denominator, acc = merged(
                row_max, denominator, acc, *_segment(heads, tiled, mask, start, stop, ranges, BLOCKS)
            )
    return row_max, denominator, acc


@triton.jit
def spoiled(state, ranges):  # type: ignore[no-untyped-def]
    """The rows whose NaN may come from a value that only other rows see, since 0 times NaN is NaN."""
    exposed = (state[1] > 0) & ((ranges.first > ranges.low) | (ranges.end < ranges.high))
    return exposed & (tl.max((state[2] != state[2]).to(tl.int32), 1) > 0)
