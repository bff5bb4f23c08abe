"""The steps of the mapping in kernels/sampling/op.py, for the row of a program."""

import triton
import triton.language as tl

from bi_compile.kernels.sampling import op as sampling

INDEX_BITS, WEIGHT_BITS = tl.constexpr(sampling.INDEX_BITS), tl.constexpr(sampling.WEIGHT_BITS)
COLDEST, LOG2_E = tl.constexpr(sampling.COLDEST), tl.constexpr(sampling.LOG2_E)
POWER_SERIES = tl.constexpr(sampling.POWER_SERIES)
LAST_INDEX, FULL_WEIGHT = tl.constexpr(2**sampling.INDEX_BITS - 1), tl.constexpr(2.0**sampling.WEIGHT_BITS)
ABSENT = tl.constexpr(-(2**56))  # below every rank
SEED, POSITION, TOP_K, TEMPERATURE, TOP_P, MIN_P = (
    tl.constexpr(sampling.Settings._fields.index(name))
    for name in ("seed", "position", "top_k", "temperature", "top_p", "min_p")
)
SLICES = tl.constexpr(4)  # of a group. A thread holds a piece of each, and so exchanges less with the others.
INF = tl.constexpr(float("inf"))


@triton.jit
def row_of(logits, row_stride, stride, size, settings):  # type: ignore[no-untyped-def]
    """What `scores_at` needs to read this program's row."""
    row = tl.program_id(0).to(tl.int64)
    temperature = tl.load(settings[TEMPERATURE] + row)
    return logits + row * row_stride, stride, size, tl.where(temperature >= COLDEST, temperature, 1.0)


@triton.jit
def filters_of(settings, size, best):  # type: ignore[no-untyped-def]
    """top-k or 0, top-p, and the least weight that min-p keeps."""
    row = tl.program_id(0)
    top_k, top_p, min_p = tl.load(settings[TOP_K] + row), tl.load(settings[TOP_P] + row), tl.load(settings[MIN_P] + row)
    top_k = tl.where((tl.load(settings[TEMPERATURE] + row) >= COLDEST) & (score_of(best) > -INF), top_k, 1)
    top_k = tl.where((top_k > 0) & (top_k < size), top_k, 0).to(tl.int32)
    return top_k, top_p, (tl.where(min_p > 0, tl.minimum(min_p, 1.0), 0.0) * FULL_WEIGHT).to(tl.int64)


@triton.jit
def lowest_rank(scores):  # type: ignore[no-untyped-def]
    """The lowest that a token of this score can have."""
    bits = (scores + 0.0).to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) << INDEX_BITS


@triton.jit
def ranks_of(scores, indices):  # type: ignore[no-untyped-def]
    return lowest_rank(scores) | (indices ^ LAST_INDEX).to(tl.uint32).to(tl.int64)


@triton.jit
def index_of(ranks):  # type: ignore[no-untyped-def]
    return ~ranks.to(tl.int32) & LAST_INDEX


@triton.jit
def indices_in(groups, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    """A row for each slice of each group. With three dimensions, Triton would give the slices to different threads."""
    starts = tl.reshape(groups[None, :] * SLICES + tl.arange(0, SLICES)[:, None], (SLICES * groups.shape[0],))
    return starts[:, None] * (WIDTH // SLICES) + tl.arange(0, WIDTH // SLICES)[None, :]


@triton.jit
def in_slices(x):  # type: ignore[no-untyped-def]
    """What is laid out like `indices_in`, as [slice, group, place]."""
    return tl.reshape(x, (SLICES, x.shape[0] // SLICES, x.shape[1]))


@triton.jit
def group_sums(x):  # type: ignore[no-untyped-def]
    return tl.sum(tl.sum(in_slices(x), 0), 1)


@triton.jit
def scores_at(row, indices):  # type: ignore[no-untyped-def]
    """-inf beyond the row's end."""
    logits, stride, size, temperature = row
    scores = tl.load(logits + indices.to(tl.int64) * stride, indices < size, -INF).to(tl.float32)
    if temperature != 1:
        scores = tl.div_rn(scores, temperature)
    return tl.where(scores == scores, scores, -INF)


@triton.jit
def ranks_at(row, indices):  # type: ignore[no-untyped-def]
    return tl.where(indices < row[2], ranks_of(scores_at(row, indices), indices), ABSENT)


@triton.jit
def score_of(ranks):  # type: ignore[no-untyped-def]
    ordered = (ranks >> INDEX_BITS).to(tl.int32)
    return (ordered ^ (ordered >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def depths_of(scores, best):  # type: ignore[no-untyped-def]
    """How far below the row's maximum."""
    return tl.where(scores == score_of(best), 0.0, score_of(best) - scores)


@triton.jit
def weights_at(depths):  # type: ignore[no-untyped-def]
    exponent = tl.maximum(depths * -LOG2_E, -64.0)
    whole = tl.floor(exponent + 0.5)
    power = tl.full(depths.shape, POWER_SERIES[0], tl.float32)
    for step in tl.static_range(1, 7):
        power = power * (exponent - whole) + POWER_SERIES[step]
    biased = (whole + (2.0**23 + 127 + WEIGHT_BITS)).to(tl.int32, bitcast=True)  # in the last bits, unconverted
    return (power * (biased << 23).to(tl.float32, bitcast=True)).to(tl.int64)


@triton.jit
def weights_of(ranks, best):  # type: ignore[no-untyped-def]
    return weights_at(tl.where(ranks == ABSENT, INF, depths_of(score_of(ranks), best)))


@triton.jit
def share_of(total, top_p):  # type: ignore[no-untyped-def]
    needed = tl.ceil(total.to(tl.float64) * tl.maximum(top_p, 0.0).to(tl.float64)).to(tl.int64)
    return tl.minimum(tl.maximum(needed, 1), total)


@triton.jit
def uniform_of(settings):  # type: ignore[no-untyped-def]
    seed, position = tl.load(settings[SEED] + tl.program_id(0)), tl.load(settings[POSITION] + tl.program_id(0))
    zero = tl.zeros((), tl.uint32)
    high, low, _, _ = tl.philox(seed, position.to(tl.uint32), (position >> 32).to(tl.uint32), zero, zero)
    return (high.to(tl.int64) << 21 | low.to(tl.int64) >> 11).to(tl.float64) * tl.full((), 2.0**-53, tl.float64)


@triton.jit
def target_in(total, uniform):  # type: ignore[no-untyped-def]
    return tl.minimum((uniform * total.to(tl.float64)).to(tl.int64), total - 1)
