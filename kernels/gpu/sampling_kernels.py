"""The draw of kernels/sampling.py, without a sort.

The vocabulary is cut into groups of WIDTH tokens. Many programs find each group's peak rank and, where no top-k will
drop most of it, its weight. Then one program for each row lists the groups with the highest peaks, which hold every
token that the filters keep, and bisects the ranks in them. All sums are of integers, so every block size is free.
"""

import triton
import triton.language as tl

from bi_compile.kernels import sampling

INDEX_BITS, WEIGHT_BITS = tl.constexpr(sampling.INDEX_BITS), tl.constexpr(sampling.WEIGHT_BITS)
COLDEST, LOG2_E = tl.constexpr(sampling.COLDEST), tl.constexpr(sampling.LOG2_E)
POWER_SERIES = tl.constexpr(sampling.POWER_SERIES)
LAST_INDEX, FULL_WEIGHT = tl.constexpr(2**sampling.INDEX_BITS - 1), tl.constexpr(2.0**sampling.WEIGHT_BITS)
ABSENT = tl.constexpr(-(2**56))  # below every rank
INF = tl.constexpr(float("inf"))


@triton.jit
def _row(logits, row_stride, stride, size, settings):  # type: ignore[no-untyped-def]
    """What `_ranks` needs to read this program's row."""
    row = tl.program_id(0).to(tl.int64)
    temperature = tl.load(settings[3] + row)
    return logits + row * row_stride, stride, size, tl.where(temperature >= COLDEST, temperature, 1.0)


@triton.jit
def _filters(settings, size, best):  # type: ignore[no-untyped-def]
    """top-k or 0, top-p, and the least weight that min-p keeps."""
    row = tl.program_id(0)
    top_k, top_p, min_p = tl.load(settings[2] + row), tl.load(settings[4] + row), tl.load(settings[5] + row)
    top_k = tl.where((tl.load(settings[3] + row) >= COLDEST) & (_score(best) > -INF), top_k, 1)
    top_k = tl.where((top_k > 0) & (top_k < size), top_k, 0).to(tl.int32)
    return top_k, top_p, (tl.where(min_p > 0, tl.minimum(min_p, 1.0), 0.0) * FULL_WEIGHT).to(tl.int64)


@triton.jit
def _ranks(row, indices):  # type: ignore[no-untyped-def]
    logits, stride, size, temperature = row
    scores = tl.div_rn(tl.load(logits + indices.to(tl.int64) * stride, indices < size, 0.0).to(tl.float32), temperature)
    bits = tl.where(scores == scores, scores + 0.0, -INF).to(tl.int32, bitcast=True)
    ordered = (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64)
    return tl.where(indices < size, ordered << INDEX_BITS | (LAST_INDEX - indices), ABSENT)


@triton.jit
def _score(ranks):  # type: ignore[no-untyped-def]
    ordered = (ranks >> INDEX_BITS).to(tl.int32)
    return (ordered ^ (ordered >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _weights(ranks, best):  # type: ignore[no-untyped-def]
    scores, peak = _score(ranks), _score(best)
    exponent = tl.maximum(tl.where(scores == peak, 0.0, (scores - peak) * LOG2_E), -64.0)
    exponent = tl.where(ranks == ABSENT, -64.0, exponent)
    whole = tl.floor(exponent + 0.5)
    power = tl.zeros_like(scores)
    for step in tl.static_range(7):
        power = power * (exponent - whole) + POWER_SERIES[step]
    return (power * (whole.to(tl.int32) + 127 + WEIGHT_BITS << 23).to(tl.float32, bitcast=True)).to(tl.int64)


@triton.jit
def _peaks(peaks, size, WIDTH: tl.constexpr, GROUPS: tl.constexpr):  # type: ignore[no-untyped-def]
    groups = tl.arange(0, GROUPS)
    return tl.load(peaks + tl.program_id(0).to(tl.int64) * GROUPS + groups, groups * WIDTH < size, ABSENT)


@triton.jit
def find_peaks(  # type: ignore[no-untyped-def]
    peaks, logits, row_stride, stride, size, settings, WIDTH: tl.constexpr, GROUPS: tl.constexpr, PART: tl.constexpr
):
    groups = tl.program_id(1) * PART + tl.arange(0, PART)
    ranks = _ranks(_row(logits, row_stride, stride, size, settings), groups[:, None] * WIDTH + tl.arange(0, WIDTH))
    tl.store(peaks + tl.program_id(0).to(tl.int64) * GROUPS + groups, tl.max(ranks, 1))


@triton.jit
def weigh_groups(  # type: ignore[no-untyped-def]
    masses, peaks, logits, row_stride, stride, size, settings,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, PART: tl.constexpr,
):  # fmt: skip
    """top-p takes its share of the weight before min-p acts."""
    given = tl.load(settings[2] + tl.program_id(0))
    if (given > 0) & (given < size):
        return
    best = tl.max(_peaks(peaks, size, WIDTH, GROUPS))
    _, top_p, least = _filters(settings, size, best)
    groups = tl.program_id(1) * PART + tl.arange(0, PART)
    ranks = _ranks(_row(logits, row_stride, stride, size, settings), groups[:, None] * WIDTH + tl.arange(0, WIDTH))
    weights = _weights(ranks, best)
    weights = tl.where(weights >= tl.where(top_p < 1, 0, least), weights, 0)
    tl.store(masses + tl.program_id(0).to(tl.int64) * GROUPS + groups, tl.sum(weights, 1))


@triton.jit
def _part(source, start, WIDTH: tl.constexpr, PART: tl.constexpr):  # type: ignore[no-untyped-def]
    """The ranks and weights of PART listed groups, in the order of their indices."""
    row, best, listed, count = source
    places = start + tl.arange(0, PART * WIDTH) // WIDTH
    groups = tl.load(listed + places, places < count, (LAST_INDEX + 1) // WIDTH).to(tl.int32)
    ranks = _ranks(row, groups * WIDTH + tl.arange(0, PART * WIDTH) % WIDTH)
    return ranks, _weights(ranks, best)


@triton.jit
def _amount_in(part, cut, least):  # type: ignore[no-untyped-def]
    """The weight from rank `cut` up, of the tokens that weigh at least `least`; or with no `least`, their number."""
    ranks, weights = part
    if least is None:
        amount = tl.sum((ranks >= cut).to(tl.int32))
    else:
        amount = tl.sum(tl.where((ranks >= cut) & (weights >= least), weights, 0))
    return amount


@triton.jit
def _amount(first, source, cut, least, WIDTH: tl.constexpr, PART: tl.constexpr):  # type: ignore[no-untyped-def]
    """The first part is held in registers. Any others are read from `source` each time."""
    amount = _amount_in(first, cut, least)
    if source is not None:
        for start in range(PART, source[3], PART):
            amount += _amount_in(_part(source, start, WIDTH, PART), cut, least)
    return amount


@triton.jit
def _nearest(ranks, cut, upward):  # type: ignore[no-untyped-def]
    """The highest rank below `cut`, or minus the lowest one from `cut` up."""
    return tl.max(tl.where((ranks >= cut) == upward, tl.where(upward, -ranks, ranks), ABSENT))


@triton.jit
def _cut(  # type: ignore[no-untyped-def]
    first, source, needed, low, high, least, WIDTH: tl.constexpr, PART: tl.constexpr
):
    """The highest rank in [low, high] from which the amount is at least `needed`. `high` is a token's rank."""
    while low < high:
        middle = (low + high + 1) >> 1
        amount = _amount(first, source, middle, least, WIDTH, PART)
        enough = amount >= needed
        nearest = _nearest(first[0], middle, enough)
        if source is not None:
            for start in range(PART, source[3], PART):
                nearest = tl.maximum(nearest, _nearest(_part(source, start, WIDTH, PART)[0], middle, enough))
        low, high = tl.where(enough, -nearest, low), tl.where(enough, high, nearest)
        if least is None:
            high = tl.where(amount == needed, low, high)
    return high


@triton.jit
def _list_groups(listed, peaks, best, wanted, groups):  # type: ignore[no-untyped-def]
    """Lists the `wanted` highest groups. Returns their number, and a rank from which they hold every token."""
    cut = tl.full((), ABSENT + 1, tl.int64)
    if wanted < groups:
        cut = _cut((peaks, peaks), None, wanted, cut, best, None, 1, 1)
    tl.store(listed + tl.cumsum((peaks >= cut).to(tl.int32)) - 1, tl.arange(0, peaks.shape[0]), peaks >= cut)
    tl.debug_barrier()
    return tl.minimum(wanted, groups), cut


@triton.jit
def _share(total, top_p):  # type: ignore[no-untyped-def]
    needed = tl.ceil(total.to(tl.float64) * tl.maximum(top_p, 0.0).to(tl.float64)).to(tl.int64)
    return tl.minimum(tl.maximum(needed, 1), total)


@triton.jit
def _target(settings, total):  # type: ignore[no-untyped-def]
    seed, position = tl.load(settings[0] + tl.program_id(0)), tl.load(settings[1] + tl.program_id(0))
    zero = tl.zeros((), tl.uint32)
    high, low, _, _ = tl.philox(seed, position.to(tl.uint32), (position >> 32).to(tl.uint32), zero, zero)
    uniform = (high.to(tl.int64) << 21 | low.to(tl.int64) >> 11).to(tl.float64) * tl.full((), 2.0**-53, tl.float64)
    return tl.minimum((uniform * total.to(tl.float64)).to(tl.int64), total - 1)


@triton.jit
def _token_at(part, cut, least, target):  # type: ignore[no-untyped-def]
    """The first token at which the running weight passes `target`. LAST_INDEX if there is none."""
    ranks, weights = part
    passed = tl.cumsum(tl.where((ranks >= cut) & (weights >= least), weights, 0)) > target
    return tl.min(tl.where(passed & (ranks != ABSENT), LAST_INDEX - (ranks & LAST_INDEX).to(tl.int32), LAST_INDEX))


@triton.jit
def pick(  # type: ignore[no-untyped-def]
    tokens, cuts, listed, masses, peaks, logits, row_stride, stride, size, settings,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, PART: tl.constexpr,
):  # fmt: skip
    row, groups = _row(logits, row_stride, stride, size, settings), tl.cdiv(size, WIDTH)
    listed += tl.program_id(0).to(tl.int64) * GROUPS
    masses += tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    peaks = _peaks(peaks, size, WIDTH, GROUPS)
    best = tl.max(peaks)
    top_k, top_p, least = _filters(settings, size, best)

    if (top_k > 0) | (top_p < 1):
        count, cut = _list_groups(listed, peaks, best, tl.where(top_k > 0, top_k, PART), groups)
        total = tl.zeros((), tl.int64)
        if top_k == 0:
            total = tl.sum(tl.load(masses, peaks != ABSENT, 0))
            needed = _share(total, top_p)
            while _listed_weight((row, best, listed, count), cut, WIDTH, PART) < needed:
                count, cut = _list_groups(listed, peaks, best, 4 * count, groups)
        source = row, best, listed, count
        first = _part(source, 0, WIDTH, PART)
        if top_k > 0:
            cut = _cut(first, source, top_k, cut, best, None, WIDTH, PART)
            total = _amount(first, source, cut, 0, WIDTH, PART)
        if top_p < 1:
            cut = _cut(first, source, _share(total, top_p), cut, best, 0, WIDTH, PART)
        target = _target(settings, _amount(first, source, cut, least, WIDTH, PART))
        token = _token_at(first, cut, least, target)
        for start in range(PART, count, PART):
            target -= _amount_in(first, cut, least)
            first = _part(source, start, WIDTH, PART)
            token = tl.minimum(token, _token_at(first, cut, least, target))
    else:
        cut = tl.full((), -(2**63), tl.int64)
        sums = tl.load(masses, peaks != ABSENT, 0)
        target = _target(settings, tl.sum(sums))
        before = tl.cumsum(sums) <= target
        ranks = _ranks(row, tl.sum(before.to(tl.int32)) * WIDTH + tl.arange(0, WIDTH))
        token = _token_at((ranks, _weights(ranks, best)), cut, least, target - tl.sum(tl.where(before, sums, 0)))
    tl.store(tokens + tl.program_id(0), token)
    tl.store(cuts + tl.program_id(0), cut)


@triton.jit
def _listed_weight(source, cut, WIDTH: tl.constexpr, PART: tl.constexpr):  # type: ignore[no-untyped-def]
    return _amount(_part(source, 0, WIDTH, PART), source, cut, 0, WIDTH, PART)
