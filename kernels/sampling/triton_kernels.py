"""The draw of kernels/sampling/op.py, without a sort. All sums are of integers, so every block size is free.

The vocabulary is cut into groups of WIDTH tokens, and the cut is bracketed between two ranks. For top-k, the groups'
top ranks give the bracket. For top-p it is estimated from a sample of the tokens, and checked later: a wrong estimate
costs only time. Tokens above the bracket add to their group's kept weight, and those inside it are gathered.
Histograms narrow these candidates down, and the cut is found among the last few by bisection or by comparing all pairs.
The token is then found in two steps: its group by the groups' kept weights, and its place in that group.
"""

import triton
import triton.language as tl

from bi_compile.kernels.runtime.launch import let_next_start, wait_for_operands
from bi_compile.kernels.sampling import triton_search as search
from bi_compile.kernels.sampling import triton_steps as steps

NO_CUT = tl.constexpr(-(2**63))
NO_BOUND = tl.constexpr(steps.ABSENT.value + 1)  # the low end of a bracket that holds every token
WEIGHTLESS = tl.constexpr(27.0)  # a token this far below the maximum has no weight
TOO_HEAVY = tl.constexpr(2**62)  # for any token
# A row's notes: its top rank, its bracket and the weight that top-p still needs. Then come the numbers of its listed
# groups, of its candidates, of those that are left after sifting, and of the programs that have sifted.
BEST, LOW, HIGH, NEEDED, LISTED, GATHERED, LEFT, ARRIVED, NOTES = (tl.constexpr(place) for place in range(9))


@triton.jit
def find_maxima(  # type: ignore[no-untyped-def]
    maxima, peaks, bins, logits, row_stride, stride, size, settings,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, BINS: tl.constexpr, PART: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """The top rank of each group, and in `peaks` the top score of each part."""
    let_next_start(EARLY)
    wait_for_operands(EARLY)
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * PART + tl.arange(0, PART)
    indices = steps.indices_in(groups, WIDTH)
    scores = steps.scores_at(steps.row_of(logits, row_stride, stride, size, settings), indices)
    scores, indices = steps.in_slices(scores), steps.in_slices(indices)
    highest = tl.max(tl.max(scores, 0), 1)
    first = tl.min(tl.min(tl.where(scores == highest[None, :, None], indices, steps.LAST_INDEX), 0), 1)
    tl.store(maxima + row * GROUPS + groups, steps.ranks_of(highest, first))
    tl.store(peaks + row * (GROUPS // PART) + tl.program_id(1), tl.max(highest))
    if tl.program_id(1) == 0:
        tl.store(bins + row * BINS + tl.arange(0, BINS), 0)


@triton.jit
def weigh_groups(  # type: ignore[no-untyped-def]
    masses, bins, peaks, logits, row_stride, stride, size, settings, WIDTH: tl.constexpr, GROUPS: tl.constexpr,
    BINS: tl.constexpr, PART: tl.constexpr, ONE_IN: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """top-p takes its share of the weight before min-p acts. Its sample is binned by the square root of the depth."""
    let_next_start(EARLY)
    wait_for_operands(EARLY)
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * PART + tl.arange(0, PART)
    given = tl.load(settings[steps.TOP_K] + row)
    given = tl.where(tl.load(settings[steps.TEMPERATURE] + row) >= steps.COLDEST, given, 1)
    if (given > 0) & (given < size):
        return
    line = steps.row_of(logits, row_stride, stride, size, settings)
    peaks, parts = peaks + row * (GROUPS // PART), tl.arange(0, GROUPS // PART)
    best = steps.lowest_rank(tl.max(tl.load(peaks + parts, parts < tl.num_programs(1), -steps.INF)))
    _, top_p, least = steps.filters_of(settings, size, best)
    indices = steps.indices_in(groups, WIDTH)
    scores = steps.scores_at(line, indices)
    weights = steps.weights_at(tl.where(indices < size, steps.depths_of(scores, best), steps.INF))
    if top_p < 1:
        runs = tl.program_id(1) * (PART * WIDTH // ONE_IN) + tl.arange(0, PART * WIDTH // ONE_IN)
        scrambled = runs.to(tl.uint32) * 0x2C1B3C6D
        places = ((scrambled ^ scrambled >> 15) * 0x297A2D39 >> 24).to(tl.int32) % ONE_IN
        depths = steps.depths_of(steps.scores_at(line, runs * ONE_IN + places), best)
        chosen = tl.minimum(tl.sqrt(depths * (BINS * BINS / WEIGHTLESS)), BINS - 1).to(tl.int32)
        tl.atomic_add(bins + row * BINS + chosen, steps.weights_at(depths), depths < WEIGHTLESS, sem="relaxed")
    elif least > 0:
        weights = tl.where(weights >= least, weights, 0)
    tl.store(masses + row * GROUPS + groups, steps.group_sums(weights))


@triton.jit
def _depth_of_bin(place, BINS: tl.constexpr):  # type: ignore[no-untyped-def]
    return place * place * (WEIGHTLESS / (BINS * BINS))


@triton.jit
def _estimate(bins, best, dropped, BINS: tl.constexpr, ONE_IN: tl.constexpr, DEVIATIONS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Ranks between which the tokens below very likely come to weigh `dropped`.

    A sample says little of the few heavy tokens, and much of those below. Its variance there is at most their weight
    times the `step` by which one of them moves the estimate.
    """
    places, sums = tl.arange(0, BINS), tl.load(bins + tl.arange(0, BINS))
    below = (tl.sum(sums) - tl.cumsum(sums) + sums).to(tl.float32) * ONE_IN
    step = tl.exp(-_depth_of_bin(places.to(tl.float32), BINS)) * (steps.FULL_WEIGHT * ONE_IN)
    margin = DEVIATIONS * tl.sqrt(step * dropped)
    near = tl.max(tl.where(below > dropped + margin + DEVIATIONS * DEVIATIONS / 2 * step, places - 0.05, 0.0))
    far = tl.min(tl.where(below < dropped - margin, places + 0.05, BINS))
    low = steps.lowest_rank(steps.score_of(best) - _depth_of_bin(far, BINS))
    return low, steps.lowest_rank(steps.score_of(best) - _depth_of_bin(near, BINS)) | steps.LAST_INDEX


@triton.jit
def list_groups(  # type: ignore[no-untyped-def]
    listed, notes, masses, bins, maxima, size, settings, WIDTH: tl.constexpr, GROUPS: tl.constexpr,
    BINS: tl.constexpr, ONE_IN: tl.constexpr, DEVIATIONS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Lists the groups that reach the bracket. A row with a bracket has its masses and bins cleared."""
    let_next_start(EARLY)
    wait_for_operands(EARLY)
    row, groups = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)
    notes, masses, bins = notes + row * NOTES, masses + row * GROUPS, bins + row * BINS
    maxima = search.ranks_from(maxima + row * GROUPS, 0, tl.cdiv(size, WIDTH), GROUPS)
    best, count = tl.max(maxima), 0
    top_k, top_p, _ = steps.filters_of(settings, size, best)
    if (top_k > 0) | (top_p < 1):
        low, high = tl.full((), NO_BOUND, tl.int64), best
        if top_k == 0:
            total = tl.sum(tl.load(masses + groups, groups * WIDTH < size, 0))
            needed = steps.share_of(total, top_p)
            low, high = _estimate(bins, best, (total - needed).to(tl.float32), BINS, ONE_IN, DEVIATIONS)
            tl.store(notes + NEEDED, needed)
        elif top_k < tl.cdiv(size, WIDTH):
            low = search.bisect(maxima, None, best, low, best, top_k, top_k, False, 1)
        count = search.pack(listed + row * GROUPS, groups, maxima >= low)
        tl.debug_barrier()
        tl.store(masses + groups, 0)
        tl.store(bins + tl.arange(0, BINS), 0)
        tl.store(notes + LOW, low)
        tl.store(notes + HIGH, high)
        for counter in tl.static_range(GATHERED, NOTES):
            tl.store(notes + counter, 0)
    tl.store(notes + BEST, best)
    tl.store(notes + LISTED, count)


@triton.jit
def _collect(candidates, gathered, bins, line, indices, inside, best, low, high, is_binned, BINS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Few tokens are inside. So a thread notes those of a run as bits, and then reads them again one by one."""
    RUN: tl.constexpr = min(indices.shape[1], 16)
    RUNS: tl.constexpr = indices.numel // RUN
    ones, starts = tl.reshape(inside, (RUNS, RUN)).to(tl.int32), tl.min(tl.reshape(indices, (RUNS, RUN)), 1)
    both = tl.sum(ones * ((1 << tl.arange(0, RUN)) + 0x10000)[None, :], 1)
    # A reshape that may reorder makes Triton move the runs between threads here, and not in every turn.
    runs = tl.reshape(starts.to(tl.int64) << 32 | both, (RUNS,), can_reorder=True)
    starts, marks, counts = (runs >> 32).to(tl.int32), runs.to(tl.int32) & 0xFFFF, runs.to(tl.int32) >> 16
    candidates += tl.atomic_add(gathered, tl.sum(counts).to(tl.int64), sem="relaxed") + tl.cumsum(counts) - counts
    for turn in range(tl.max(counts)):
        places = ((marks & -marks).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
        ranks = steps.ranks_at(line, tl.where(marks > 0, starts + places, line[2]))
        tl.store(candidates + turn, ranks, marks > 0)
        if is_binned:
            search.add_to_bins(bins, ranks, best, low, high, BINS)
        marks &= marks - 1


@triton.jit
def gather(  # type: ignore[no-untyped-def]
    candidates, notes, masses, bins, listed, logits, row_stride, stride, size, settings,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, BINS: tl.constexpr, PART: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """The ranks whose scores are in the bracket, in any order. For top-p, it bins them and weighs the tokens above."""
    let_next_start(EARLY)
    wait_for_operands(EARLY)
    row, places = tl.program_id(0).to(tl.int64), tl.program_id(1) * PART + tl.arange(0, PART)
    candidates, notes, bins = candidates + row * size, notes + row * NOTES, bins + row * BINS
    count = tl.load(notes + LISTED).to(tl.int32)
    if tl.program_id(1) * PART >= count:
        return
    best, low, high = tl.load(notes + BEST), tl.load(notes + LOW), tl.load(notes + HIGH)
    top_k, _, least = steps.filters_of(settings, size, best)
    groups = tl.load(listed + row * GROUPS + places, places < count, GROUPS).to(tl.int32)
    line, indices = steps.row_of(logits, row_stride, stride, size, settings), steps.indices_in(groups, WIDTH)
    scores = steps.scores_at(line, indices)
    above = scores > steps.score_of(high)
    inside = (scores >= tl.where(low == NO_BOUND, -steps.INF, steps.score_of(low))) & ~above & (indices < size)
    _collect(candidates, notes + GATHERED, bins, line, indices, inside, best, low, high, top_k == 0, BINS)
    if high < best:
        weights = steps.weights_at(tl.where(above, steps.depths_of(scores, best), steps.INF))
        sums = steps.group_sums(weights)
        tl.atomic_add(notes + NEEDED, -tl.sum(sums), sem="relaxed")
        if least > 0:
            sums = steps.group_sums(tl.where(weights >= least, weights, 0))
        tl.store(masses + row * GROUPS + groups, sums, places < count)


@triton.jit
def _add_to_groups(masses, ranks, best, cut, least, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    weights = steps.weights_of(ranks, best)
    tl.atomic_add(masses + steps.index_of(ranks) // WIDTH, weights, (ranks >= cut) & (weights >= least), sem="relaxed")


@triton.jit
def _narrow(candidates, count, masses, best, low, high, least, WIDTH: tl.constexpr, MORE: tl.constexpr):  # type: ignore[no-untyped-def]
    """Leaves the candidates in a range, and gives their number and their extremes. Those above it are kept tokens."""
    left, lowest, highest = 0, tl.full((MORE,), high, tl.int64), tl.full((MORE,), low, tl.int64)
    coming = search.ranks_from(candidates, 0, count, MORE)
    for start in range(0, count, MORE):
        ranks, coming = coming, search.ranks_from(candidates, start + MORE, count, MORE)
        inside = (ranks >= low) & (ranks <= high)
        lowest = tl.where(inside & (ranks < lowest), ranks, lowest)
        highest = tl.where(inside & (ranks > highest), ranks, highest)
        tl.debug_barrier()
        left += search.pack(candidates + left, ranks, inside)
        _add_to_groups(masses, ranks, best, high + 1, least, WIDTH)
    return left, tl.min(lowest), tl.max(highest)


@triton.jit
def _sift(  # type: ignore[no-untyped-def]
    survivors, left, candidates, count, masses, bins, best, low, high, needed, least,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, BINS: tl.constexpr, FEW: tl.constexpr, SHARE: tl.constexpr,
):  # fmt: skip
    """Whether the cut is in the bracket. If it is among many candidates, the bracket shrinks to the bin that reaches.

    Of this program's share of them, those above the bin are kept tokens, and those in it survive while there is room.
    """
    first, step = tl.program_id(1) * SHARE, tl.num_programs(1) * SHARE
    sums, coming = tl.load(bins + tl.arange(0, BINS)), search.ranks_from(candidates, first, count, SHARE)
    holds = (needed > 0) & (needed <= tl.sum(sums))
    if holds & (count > FEW):
        low, high, needed = search.bin_that_reaches(sums, low, high, needed)
        for start in range(first, count, step):
            ranks, coming = coming, search.ranks_from(candidates, start + step, count, SHARE)
            inside = (ranks >= low) & (ranks <= high)
            places = tl.atomic_add(left + tl.zeros((SHARE,), tl.int32), 1, inside, sem="relaxed")
            _add_to_groups(masses, ranks, best, high + 1, least, WIDTH)
            tl.store(survivors + places, ranks, inside & (places < GROUPS))
    return holds, low, high, needed


@triton.jit
def _others_remain(arrived, programs):  # type: ignore[no-untyped-def]
    """False in the last of these programs to ask, which then sees what all their threads have written."""
    tl.debug_barrier()
    if programs > 1:
        programs -= tl.atomic_add(arrived, 1, sem="acq_rel").to(tl.int32)
    return programs > 1


@triton.jit
def _close_in(  # type: ignore[no-untyped-def]
    survivors, left, candidates, count, masses, bins, line, best, holds, low, high, needed, top_p, least,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, BINS: tl.constexpr, FIRST: tl.constexpr, MORE: tl.constexpr,
    FEW: tl.constexpr,
):  # fmt: skip
    """The cut of top-p, once all is sifted. If it is not in the bracket, the whole row takes the bracket's place."""
    if not holds:
        low, high, count, weights = tl.full((), NO_BOUND, tl.int64), best, 0, tl.zeros((MORE,), tl.int64)
        for start in range(0, line[2], MORE):
            ranks = steps.ranks_at(line, start + tl.arange(0, MORE))
            own = steps.weights_of(ranks, best)
            count, weights = count + search.pack(candidates + count, ranks, own > 0), weights + own
        needed = steps.share_of(tl.sum(weights), top_p)
        tl.store(masses + tl.arange(0, GROUPS), 0)
        tl.debug_barrier()
    elif count > FEW:
        survived = tl.load(left, volatile=True).to(tl.int32)
        if survived <= GROUPS:
            candidates, count = survivors, survived
    is_sifted = holds
    while count > FIRST:
        if not is_sifted:
            tl.store(bins + tl.arange(0, BINS), 0)
            tl.debug_barrier()
            for start in range(0, count, MORE):
                search.add_to_bins(bins, search.ranks_from(candidates, start, count, MORE), best, low, high, BINS)
            tl.debug_barrier()
            sums = tl.load(bins + tl.arange(0, BINS), volatile=True)
            low, high, needed = search.bin_that_reaches(sums, low, high, needed)
        lightest = tl.where(is_sifted, TOO_HEAVY, least)  # Sifting has added the tokens above its bin already.
        count, low, high = _narrow(candidates, count, masses, best, low, high, lightest, WIDTH, MORE)
        is_sifted = False
        tl.debug_barrier()
    last = search.ranks_from(candidates, 0, count, FIRST)
    if count <= FEW:
        cut = search.rank_that_reaches(search.ranks_from(candidates, 0, count, FEW), best, needed)
    else:
        cut = search.bisect(last, None, best, low, high, needed, 0, True, MORE)
    _add_to_groups(masses, last, best, cut, least, WIDTH)
    return cut


# Aligned candidates would be loaded in vectors, and then moved between threads for every atomic addition.
@triton.jit(do_not_specialize_on_alignment=["candidates", "survivors"])
def pick(  # type: ignore[no-untyped-def]
    tokens, cuts, candidates, notes, masses, bins, survivors, logits, row_stride, stride, size, settings,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, BINS: tl.constexpr, FIRST: tl.constexpr, MORE: tl.constexpr,
    FEW: tl.constexpr, SHARE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A row's programs share the sifting of top-p's candidates, and the last to finish goes on alone."""
    wait_for_operands(EARLY)
    row, groups = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)
    candidates, notes, masses = candidates + row * size, notes + row * NOTES, masses + row * GROUPS
    bins, survivors = bins + row * BINS, survivors + row * GROUPS
    line, best = steps.row_of(logits, row_stride, stride, size, settings), tl.load(notes + BEST)
    low, high, needed = tl.load(notes + LOW), tl.load(notes + HIGH), tl.load(notes + NEEDED)
    count, uniform = tl.load(notes + GATHERED).to(tl.int32), steps.uniform_of(settings)
    top_k, top_p, least = steps.filters_of(settings, size, best)
    sharing = tl.minimum(tl.cdiv(tl.where((top_k == 0) & (top_p < 1), count, 0), SHARE), tl.num_programs(1))
    if tl.program_id(1) >= tl.maximum(sharing, 1):
        return
    cut = tl.full((), NO_CUT, tl.int64)
    if top_k > 0:
        first, rest = search.ranks_from(candidates, 0, count, FIRST), (candidates + FIRST, count - FIRST)
        cut = search.bisect(first, rest, best, low, high, top_k, 0, False, MORE)
        if top_p < 1:
            needed = steps.share_of(search.tally(first, rest, best, cut, True, MORE)[0], top_p)
            cut = search.bisect(first, rest, best, cut, high, needed, 0, True, MORE)
        _add_to_groups(masses, first, best, cut, least, WIDTH)
        for start in range(FIRST, count, MORE):
            _add_to_groups(masses, search.ranks_from(candidates, start, count, MORE), best, cut, least, WIDTH)
    elif top_p < 1:
        holds, low, high, needed = _sift(
            survivors, notes + LEFT, candidates, count, masses, bins, best, low, high, needed, least,
            WIDTH, GROUPS, BINS, FEW, SHARE,
        )  # fmt: skip
        if _others_remain(notes + ARRIVED, sharing):
            return
        cut = _close_in(
            survivors, notes + LEFT, candidates, count, masses, bins, line, best, holds, low, high, needed, top_p,
            least, WIDTH, GROUPS, BINS, FIRST, MORE, FEW,
        )  # fmt: skip
    tl.debug_barrier()

    sums = tl.load(masses + groups, groups * WIDTH < size, 0, volatile=True)
    target = steps.target_in(tl.sum(sums), uniform)
    before = tl.cumsum(sums) <= target
    start = tl.sum(before.to(tl.int32)) * WIDTH
    ranks = steps.ranks_at(line, start + tl.arange(0, WIDTH))
    weights = steps.weights_of(ranks, best)
    running = tl.cumsum(tl.where((ranks >= cut) & (weights >= least), weights, 0)) + tl.sum(tl.where(before, sums, 0))
    tl.store(tokens + row, start + tl.sum((running <= target).to(tl.int32)))
    tl.store(cuts + row, cut)
