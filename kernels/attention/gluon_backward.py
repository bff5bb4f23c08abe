"""The simple jobs of triton_backward.py with the same arithmetic, scheduled by hand for Hopper.

A job owns some queries and passes over their keys, or the other way round. One warp fetches both kinds of lines. Two
warp groups each take 64 of the job's own, so one works out its weights while the tensor cores serve the other.

Whole tiles are fetched, and what a line does not see gets a weight of 0. If that gives a NaN, the job is done again.
"""

from collections import namedtuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from bi_compile.kernels.attention.gluon_tiles import ROWS, accumulator, tile_in_turn
from bi_compile.kernels.attention.triton_backward import PLAIN
from bi_compile.kernels.attention.triton_rows import visible
from bi_compile.kernels.attention.triton_softmax import INF
from bi_compile.kernels.runtime.gluon import (
    Ring,
    as_matrix,
    await_free,
    await_full,
    blocks,
    claim,
    load_block,
    new_ring,
    release,
    store_block,
    thread_barrier,
)

Work = namedtuple("Work", "jobs pairs band L S heads group causal factor lse projections spans summary_strides")
Job = namedtuple("Job", "number pair batch head top start stop shared_low shared_high")
# Scores come from `own` and `other`, and the weights' gradients from their twins. `facts` and `ranges` are of queries.
Buffers = namedtuple("Buffers", "own own_twin other other_twin facts ranges results own_ring other_ring")


@gluon.jit
def _job(work, turn, OF_KEYS: gl.constexpr):  # type: ignore[no-untyped-def]
    """The longest causal jobs come first, which for keys are the lowest."""
    pair, tile = tile_in_turn(turn, work.jobs, work.pairs, work.band)
    if OF_KEYS:
        tile = work.jobs // work.pairs - 1 - tile
    number = pair * (work.jobs // work.pairs) + tile
    span = work.spans + 4 * number.to(gl.int64)
    place = number, pair, pair // work.heads, pair % work.heads, tile * 2 * ROWS
    return place + (gl.load(span), gl.load(span + 1), gl.load(span + 2), gl.load(span + 3))  # noqa: RUF005


@gluon.jit
def _of_queries(work, summary, job, rows):  # type: ignore[no-untyped-def]
    """Their logarithms, their projections, and the range of keys that each sees."""
    places, strides = job.pair.to(gl.int64) * work.L + rows, work.summary_strides
    lse, projections = (
        gl.load(work.lse + places, rows < work.L, INF),
        gl.load(work.projections + places, rows < work.L, 0),
    )
    rows = gl.minimum(rows, work.L - 1)
    fields = job.batch.to(gl.int64) * strides[0] + job.head.to(gl.int64) * strides[1] + rows.to(gl.int64) * strides[2]
    first, end, _, _ = visible(summary, fields, rows, work.S, work.causal)
    return lse, projections, first, end


@gluon.jit
def _fetch(work, summary, buffers, own, own_twin, other, other_twin, OF_KEYS: gl.constexpr):  # type: ignore[no-untyped-def]
    """A job's first tile comes before its own lines, whose room the job before is still using."""
    STEP: gl.constexpr = other.block_shape[2]
    step, count = 0, 0
    for turn in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job = Job(*_job(work, turn, OF_KEYS))
        own_head = job.head // work.group if OF_KEYS else job.head
        other_head = job.head if OF_KEYS else job.head // work.group
        for tile in range(job.start, job.stop, STEP):
            if OF_KEYS:
                facts = _of_queries(
                    work, summary, job, tile + gl.arange(0, STEP, gl.BlockedLayout([2], [32], [1], [0]))
                )
            stage = await_free(buffers.other_ring, step)
            if OF_KEYS:
                for each in gl.static_range(2):
                    buffers.facts.index(2 * stage + each).store(facts[each])
                    buffers.ranges.index(2 * stage + each).store(facts[2 + each])
                thread_barrier()
            full, corner = buffers.other_ring.full.index(stage), [job.batch, other_head, tile, 0]
            mbarrier.expect(full, other.block_type.nbytes + other_twin.block_type.nbytes)
            load_block(other, corner, full, buffers.other.index(stage))
            load_block(other_twin, corner, full, buffers.other_twin.index(stage))
            step += 1
            if tile == job.start:
                _, full = claim(buffers.own_ring, count, 2 * (own.block_type.nbytes + own_twin.block_type.nbytes))
                for half in gl.static_range(2):
                    corner = [job.batch, own_head, job.top + half * ROWS, 0]
                    load_block(own, corner, full, buffers.own.index(half))
                    load_block(own_twin, corner, full, buffers.own_twin.index(half))
                count += 1


@gluon.jit
def _start_products(own, other):  # type: ignore[no-untyped-def]
    unused = gl.full((ROWS, other.shape[0]), 0, gl.float32, accumulator(other.shape[0]))
    return hopper.warpgroup_mma(as_matrix(own), other.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _operand(wide, lines):  # type: ignore[no-untyped-def]
    return gl.convert_layout(wide.to(lines.dtype), gl.DotOperandLayout(0, wide.type.layout, 2))


@gluon.jit
def _across(buffer, place, like):  # type: ignore[no-untyped-def]
    return buffer.index(place).load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def _sweep_queries(work, buffers, job, step, key_acc, value_acc, HALF: gl.constexpr):  # type: ignore[no-untyped-def]
    for tile in range(job.start, job.stop, buffers.other.shape[3]):
        stage = await_full(buffers.other_ring, step)
        queries, upstream = as_matrix(buffers.other.index(stage)), as_matrix(buffers.other_twin.index(stage))
        scoring = _start_products(buffers.own.index(HALF), queries)
        pending = _start_products(buffers.own_twin.index(HALF), upstream)
        scores = hopper.warpgroup_mma_wait(1, [scoring]) * work.factor
        if tile < job.shared_low:
            keys = job.top + HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, scores.type.layout))[:, None]
            scores = gl.where(keys >= _across(buffers.ranges, 2 * stage, scores), scores, -INF)
            scores = gl.where(keys < _across(buffers.ranges, 2 * stage + 1, scores), scores, -INF)
        weights = gl.exp2(scores - _across(buffers.facts, 2 * stage, scores))
        used = _operand(weights, upstream)
        of_values = hopper.warpgroup_mma(used, upstream, value_acc, is_async=True)
        of_weights = hopper.warpgroup_mma_wait(1, [pending])
        of_scores = _operand(weights * (of_weights - _across(buffers.facts, 2 * stage + 1, scores)), queries)
        of_keys = hopper.warpgroup_mma(of_scores, queries, key_acc, is_async=True)
        key_acc, value_acc, used, of_scores = hopper.warpgroup_mma_wait(0, [of_keys, of_values, used, of_scores])
        release(buffers.other_ring, step)
        step += 1
    return step, key_acc, value_acc


@gluon.jit
def _sweep_keys(work, summary, buffers, job, step, acc, HALF: gl.constexpr):  # type: ignore[no-untyped-def]
    STEP: gl.constexpr = buffers.other.shape[3]
    rows = job.top + HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, accumulator(STEP)))
    lse, projections, first, end = _of_queries(work, summary, job, rows)
    for tile in range(job.start, job.stop, STEP):
        stage = await_full(buffers.other_ring, step)
        keys = as_matrix(buffers.other.index(stage))
        scoring = _start_products(buffers.own.index(HALF), keys)
        pending = _start_products(buffers.own_twin.index(HALF), as_matrix(buffers.other_twin.index(stage)))
        scores = hopper.warpgroup_mma_wait(1, [scoring]) * work.factor
        if (tile < job.shared_low) | (tile + STEP > job.shared_high):
            places = tile + gl.arange(0, STEP, gl.SliceLayout(0, scores.type.layout))[None, :]
            scores = gl.where((places >= first[:, None]) & (places < end[:, None]), scores, -INF)
        weights = gl.exp2(scores - lse[:, None])
        of_weights, weights = hopper.warpgroup_mma_wait(0, [pending, weights])
        of_scores = _operand(weights * (of_weights - projections[:, None]), keys)
        acc, of_scores = hopper.warpgroup_mma_wait(
            0, [hopper.warpgroup_mma(of_scores, keys, acc, is_async=True), of_scores]
        )
        release(buffers.other_ring, step)
        step += 1
    return step, acc


@gluon.jit
def _zeros(result):  # type: ignore[no-untyped-def]
    return gl.full((ROWS, result.block_shape[3]), 0, gl.float32, accumulator(result.block_shape[3]))


@gluon.jit
def _store(result, room, job, acc, HALF: gl.constexpr):  # type: ignore[no-untyped-def]
    """Returns each row's sum, which shows a NaN."""
    store_block(result, [job.batch, job.head, job.top + HALF * ROWS, 0], room.index(HALF), acc + 0.0)
    return gl.sum(acc, 1)


@gluon.jit
def _compute(work, summary, buffers, result, of_v, kinds, scale, HALF: gl.constexpr):  # type: ignore[no-untyped-def]
    step, count = 0, 0
    for turn in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job, acc = Job(*_job(work, turn, of_v is not None)), _zeros(result)
        if job.start < job.stop:
            await_full(buffers.own_ring, count)
        if of_v is None:
            step, acc = _sweep_keys(work, summary, buffers, job, step, acc, HALF)
        else:
            step, acc, value_acc = _sweep_queries(work, buffers, job, step, acc, _zeros(of_v), HALF)
        release(buffers.own_ring, count, job.start < job.stop)
        count += (job.start < job.stop).to(gl.int32)
        sums = _store(result, buffers.results[0], job, acc * scale, HALF)
        if of_v is not None:
            sums += gl.convert_layout(_store(of_v, buffers.results[1], job, value_acc, HALF), sums.type.layout)
        gl.store(kinds + job.number + gl.zeros_like(sums).to(gl.int32), PLAIN, sums != sums)
    tma.store_wait(0)


_SIZES = ["pairs", "band", "L", "S", "heads", "group", "summary_batch", "summary_head", "summary_row"]


@gluon.jit(do_not_specialize=_SIZES)
def gradients_overlapped(  # type: ignore[no-untyped-def]
    result, of_v, kinds, spans, own, own_twin, other, other_twin, lse, projections, summary, scale: gl.float64,
    factor: gl.float64, causal, pairs, band, L, S, heads, group, summary_batch, summary_head, summary_row,
    STAGES: gl.constexpr,
):  # fmt: skip
    """With `of_v`, the jobs own keys and values, and otherwise queries and their results' gradients.

    The lines and the results are descriptors of [B, heads, length, size]. `factor` is `scale` for base 2.
    """
    OF_KEYS: gl.constexpr = of_v is not None
    SHAPE: gl.constexpr = [2 * STAGES, other.block_shape[2]]
    facts = gl.allocate_shared_memory(gl.float32, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [0]))
    ranges = gl.allocate_shared_memory(gl.int32, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [0]))
    lines = blocks(2, own), blocks(2, own_twin), blocks(STAGES, other), blocks(STAGES, other_twin)
    room = blocks(2, result)
    results = room, room if own.block_shape[3] == own_twin.block_shape[3] or not OF_KEYS else blocks(2, of_v)
    buffers = Buffers(*lines, facts, ranges, results, Ring(*new_ring(1, 2)), Ring(*new_ring(STAGES, 2)))
    hopper.fence_async_shared()
    jobs, strides = pairs * gl.cdiv(S if OF_KEYS else L, 2 * ROWS), (summary_batch, summary_head, summary_row)
    work = Work(jobs, pairs, band, L, S, heads, group, causal, factor.to(gl.float32), lse, projections, spans, strides)
    gl.warp_specialize(
        [
            (_compute, (work, summary, buffers, result, of_v, kinds, scale.to(gl.float32), 0)),
            (_compute, (work, summary, buffers, result, of_v, kinds, scale.to(gl.float32), 1)),
            (_fetch, (work, summary, buffers, own, own_twin, other, other_twin, OF_KEYS)),
        ],
        [4, 1],
        [232, 40],
    )
