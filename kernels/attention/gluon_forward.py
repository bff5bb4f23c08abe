"""The simple tiles of triton_forward.py with the same arithmetic, scheduled by hand for Hopper.

Some warps survey the next job and fetch its queries, and others its keys and values. Two warp groups read those, each
for 64 rows, which halves the traffic to the L2 cache. Each works out a tile's weights while the tensor cores are still
multiplying those of the tile before.
"""

from collections import namedtuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from bi_compile.kernels.attention import schedule
from bi_compile.kernels.attention.gluon_tiles import ROWS, accumulator, tile_in_turn
from bi_compile.kernels.attention.triton_rows import number_of, survey, survey_unmasked, visible
from bi_compile.kernels.attention.triton_softmax import INF, lse_of, merged, normalized, shift
from bi_compile.kernels.runtime.gluon import (
    Ring,
    as_matrix,
    await_free,
    await_full,
    blocks,
    claim,
    load_block,
    new_ring,
    pair_of,
    release,
    send_block,
    thread_barrier,
    unpaired,
)
from bi_compile.kernels.runtime.launch import wait_for_operands

SEGMENT = gl.constexpr(schedule.SEGMENT)

Work = namedtuple("Work", "jobs pairs band L S groups repeats causal scale summary_strides")
Job = namedtuple("Job", "pair batch head top simple origin first_tile high shared_low shared_high")
FIELDS = gl.constexpr(len(Job._fields))
Buffers = namedtuple("Buffers", "q k v ones results notes query_ring tile_ring")


@gluon.jit
def _visible(work, summary, batch, head, rows, GROUP: gl.constexpr):  # type: ignore[no-untyped-def]
    rows, strides = gl.minimum(rows, work.L * GROUP - 1), work.summary_strides
    fields = batch.to(gl.int64) * strides[0] + (head + rows % GROUP).to(gl.int64) * strides[1]
    return visible(summary, fields + (rows // GROUP).to(gl.int64) * strides[2], rows // GROUP, work.S, work.causal)


@gluon.jit
def _job(work, summary, buffers, turn):  # type: ignore[no-untyped-def]
    GROUP: gl.constexpr = buffers.q.shape[3]
    pair, row_tile = tile_in_turn(turn, work.jobs, work.pairs, work.band)
    batch, head, top = pair // work.groups, pair % work.groups * GROUP, row_tile * 2 * ROWS
    if summary is None:
        bottom = gl.minimum((top + 2 * ROWS - 1) // GROUP, work.L - 1)
        origin, simple, ranges = survey_unmasked(top, top, top // GROUP, bottom, work.S, work.causal)
    else:
        rows = top + gl.arange(0, 2 * ROWS, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
        origin, simple, ranges = survey(*_visible(work, summary, batch, head, rows, GROUP), rows >= 0)
    _, _, low, high, shared_low, shared_high = ranges
    first_tile = low - (low - origin) % buffers.k.shape[3]
    return pair, batch, head, top, simple, origin, first_tile, gl.where(simple, high, 0), shared_low, shared_high


@gluon.jit
def _pass_on(job, notes, place):  # type: ignore[no-untyped-def]
    """It arrives with its queries."""
    for field in gl.static_range(len(job)):
        one = gl.full([1], job[field].to(gl.int32), gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        notes.index(place * len(job) + field).store(one)
    thread_barrier()


@gluon.jit
def _received(notes, place):  # type: ignore[no-untyped-def]
    job = ()  # type: tuple
    for field in gl.static_range(FIELDS):
        job += (
            gl.max(notes.index(place * FIELDS + field).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0),
        )
    return job


@gluon.jit
def _prepare(work, summary, buffers, q):  # type: ignore[no-untyped-def]
    GROUP: gl.constexpr = q.block_shape[2]
    for turn in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job = Job(*_job(work, summary, buffers, turn))
        _pass_on(job, buffers.notes, await_free(buffers.query_ring, turn // gl.num_programs(0)))
        place, full = claim(buffers.query_ring, turn // gl.num_programs(0), 2 * q.block_type.nbytes)
        for half in gl.static_range(2):
            corner = [job.batch, (job.top + half * ROWS) // GROUP, job.head, 0]
            load_block(q, corner, full, buffers.q.index(2 * place + half))


@gluon.jit
def _fetch(work, buffers, k, v):  # type: ignore[no-untyped-def]
    step = 0
    for count in range(gl.cdiv(work.jobs - gl.program_id(0), gl.num_programs(0))):
        job = Job(*_received(buffers.notes, await_full(buffers.query_ring, count)))
        release(buffers.query_ring, count)
        key_head = job.head // buffers.q.shape[3] // work.repeats
        for tile in range(job.first_tile, job.high, k.block_shape[2]):
            stage, arrived = claim(buffers.tile_ring, step, k.block_type.nbytes + v.block_type.nbytes)
            load_block(k, [job.batch, key_head, tile, 0], arrived, buffers.k.index(stage))
            load_block(v, [job.batch, key_head, tile, 0], arrived, buffers.v.index(stage))
            step += 1


@gluon.jit
def _start_scores(queries, buffers, step):  # type: ignore[no-untyped-def]
    keys = as_matrix(buffers.k.index(await_full(buffers.tile_ring, step))).permute((1, 0))
    unused = gl.full((ROWS, keys.shape[1]), 0, gl.float32, accumulator(keys.shape[1]))
    return hopper.warpgroup_mma(queries, keys, unused, use_acc=False, is_async=True)


@gluon.jit
def _start_mixing(weights, buffers, step, acc, goes_on):  # type: ignore[no-untyped-def]
    values = as_matrix(buffers.v.index(step % buffers.v.shape[0]))
    return hopper.warpgroup_mma(weights, values, acc, use_acc=goes_on, is_async=True)


@gluon.jit
def _weigh(scores, row_max, tile, job, first, end):  # type: ignore[no-untyped-def]
    if (tile < job.shared_low) | (tile + scores.shape[1] > job.shared_high):
        keys = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        fixed, start = keys & ~6, tile + (keys & 6)  # bits 1 and 2 are the thread's, so `fixed` needs no registers
        scores = gl.where((fixed >= first[:, None] - start) & (fixed < end[:, None] - start), scores, -INF)
    next_max = gl.maximum(row_max, gl.max(scores, 1))
    return gl.exp2(scores - shift(next_max)[:, None]), next_max, gl.exp2(row_max - shift(next_max))


@gluon.jit
def _in_pairs(wide, DTYPE: gl.constexpr):  # type: ignore[no-untyped-def]
    """Rounded, with two in a register. Triton 3.9 would carry each through a loop alone, and pack them again."""
    return pair_of(*wide.reshape([ROWS, wide.shape[1] // 2, 2]).split(), DTYPE)


@gluon.jit
def _as_operand(pairs, DTYPE: gl.constexpr):  # type: ignore[no-untyped-def]
    KEYS: gl.constexpr = 2 * pairs.shape[1]
    weights = unpaired(pairs, DTYPE).reshape([ROWS, KEYS])
    return gl.convert_layout(weights, gl.DotOperandLayout(0, accumulator(KEYS), 2), assert_trivial=True)


@gluon.jit
def _rows_of(matrix, vector):  # type: ignore[no-untyped-def]
    return gl.convert_layout(vector, gl.SliceLayout(1, matrix.type.layout), assert_trivial=True)


@gluon.jit
def _merge(state, row_max, denominators, acc):  # type: ignore[no-untyped-def]
    """The columns of `denominators` are all equal."""
    return merged(*state, _rows_of(acc, row_max), _rows_of(acc, gl.max(denominators, 1)), acc)


@gluon.jit
def _sweep(queries, buffers, step, state, job, first, end, scale):  # type: ignore[no-untyped-def]
    """Over one key tile or more."""
    KEYS: gl.constexpr = buffers.k.shape[3]
    denominators, acc = gl.full((ROWS, 8), 0, gl.float32, accumulator(8)), gl.zeros_like(state[2])
    scores = hopper.warpgroup_mma_wait(0, [_start_scores(queries, buffers, step)])
    row_max = gl.full((ROWS,), -INF, gl.float32, first.type.layout)
    wide, row_max, _ = _weigh(scores * scale, row_max, job.first_tile, job, first, end)
    pairs, goes_on = _in_pairs(wide, queries.dtype), False
    for tile in range(job.first_tile + KEYS, job.high, KEYS):
        pending, weights = _start_scores(queries, buffers, step + 1), _as_operand(pairs, queries.dtype)
        counting = hopper.warpgroup_mma(weights, buffers.ones, denominators, use_acc=goes_on, is_async=True)
        mixing = _start_mixing(weights, buffers, step, acc, goes_on)
        starts_segment = (tile - job.origin) % SEGMENT == 0
        scores = hopper.warpgroup_mma_wait(2, [pending]) * scale
        wide, next_max, decay = _weigh(scores, gl.where(starts_segment, -INF, row_max), tile, job, first, end)
        if starts_segment:  # each branch has its own wait, or the assembler would move it before the weights
            denominators, acc, weights, wide = hopper.warpgroup_mma_wait(0, [counting, mixing, weights, wide])
            state = _merge(state, row_max, denominators, acc)
        else:
            acc, denominators, weights, wide = hopper.warpgroup_mma_wait(0, [mixing, counting, weights, wide])
            denominators = denominators * _rows_of(denominators, decay)[:, None]
            acc = acc * _rows_of(acc, decay)[:, None]
        release(buffers.tile_ring, step)
        goes_on = ~starts_segment
        pairs, row_max, step = _in_pairs(wide, queries.dtype), next_max, step + 1
    weights = _as_operand(pairs, queries.dtype)
    counting = hopper.warpgroup_mma(weights, buffers.ones, denominators, use_acc=goes_on, is_async=True)
    mixing = _start_mixing(weights, buffers, step, acc, goes_on)
    denominators, acc, weights = hopper.warpgroup_mma_wait(0, [counting, mixing, weights])
    release(buffers.tile_ring, step)
    return _merge(state, row_max, denominators, acc), step + 1


@gluon.jit
def _compute(work, summary, buffers, out, lse, left, HALF: gl.constexpr):  # type: ignore[no-untyped-def]
    GROUP: gl.constexpr = out.block_shape[2]
    SCORES: gl.constexpr = accumulator(buffers.k.shape[3])
    ACC: gl.constexpr = accumulator(out.block_shape[3])
    step = 0
    for count in range(gl.cdiv(work.jobs - gl.program_id(0), gl.num_programs(0))):
        place = await_full(buffers.query_ring, count)
        job = Job(*_received(buffers.notes, place))
        top = job.top + HALF * ROWS
        rows = top + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
        first, end, _, _ = _visible(work, summary, job.batch, job.head, rows, GROUP)
        row_max = gl.full((ROWS,), -INF, gl.float32, gl.SliceLayout(1, ACC))
        state = row_max, gl.zeros_like(row_max), gl.full((ROWS, out.block_shape[3]), 0, gl.float32, ACC)
        queries = as_matrix(buffers.q.index(2 * place + HALF))
        if job.first_tile < job.high:
            state, step = _sweep(queries, buffers, step, state, job, first, end, work.scale)
        tma.store_wait(0)
        release(buffers.query_ring, count)

        row_max, denominator, acc = state
        as_matrix(buffers.results.index(HALF)).store(normalized(denominator, acc).to(out.dtype))
        hopper.fence_async_shared()
        thread_barrier()
        send_block(out, [job.batch, top // GROUP, job.head, 0], buffers.results.index(HALF))
        if lse is not None:
            rows_of_total = _rows_of(acc, rows)
            place = (job.batch.to(gl.int64) * work.L + rows_of_total // GROUP) * (work.groups * GROUP) + job.head
            inside = rows_of_total < work.L * GROUP
            gl.store(lse + place + rows_of_total % GROUP, lse_of(row_max, denominator), inside)
        check = gl.sum(gl.sum(acc, 1), 0)
        flag = left + number_of(job.pair, top // ROWS, work.pairs, gl.cdiv(work.L * GROUP, ROWS), work.band)
        gl.store(flag, ((job.simple == 0) | (check != check)).to(gl.int32), top < work.L * GROUP)
    tma.store_wait(0)


_SIZES = ["pairs", "band", "L", "S", "groups", "repeats", "summary_batch", "summary_head", "summary_row"]


@gluon.jit(do_not_specialize=_SIZES)
def attend_overlapped(  # type: ignore[no-untyped-def]
    out, lse, left, q, k, v, summary, scale: gl.float64, causal, pairs, band, L, S, groups, repeats,
    summary_batch, summary_head, summary_row, STAGES: gl.constexpr, EARLY: gl.constexpr,
):  # fmt: skip
    """`out` and `q` are descriptors of [B, L, H, size], and `k` and `v` of [B, heads, S, size].

    `left` marks the tiles of ROWS rows that `attend` must do again, as its "rest". `scale` is for base 2.
    """
    unit = gl.full((k.block_shape[2], 8), 1, q.dtype, gl.BlockedLayout([4, 1], [16, 2], [1, 4], [0, 1]))
    ones = gl.allocate_shared_memory(q.dtype, unit.shape, gl.NVMMASharedLayout(128, 16, transposed=True), unit)
    notes = gl.allocate_shared_memory(gl.int32, [2 * FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    rings = Ring(*new_ring(2, 3)), Ring(*new_ring(STAGES, 2))
    buffers = Buffers(blocks(4, q), blocks(STAGES, k), blocks(STAGES, v), ones, blocks(2, out), notes, *rings)
    hopper.fence_async_shared()
    jobs, strides = pairs * gl.cdiv(L * q.block_shape[2], 2 * ROWS), (summary_batch, summary_head, summary_row)
    work = Work(jobs, pairs, band, L, S, groups, repeats, causal, scale.to(gl.float32), strides)
    wait_for_operands(EARLY)
    gl.warp_specialize(
        [
            (_compute, (work, summary, buffers, out, lse, left, 0)),
            (_compute, (work, summary, buffers, out, lse, left, 1)),
            (_prepare, (work, summary, buffers, q)),
            (_fetch, (work, buffers, k, v)),
        ],
        [4, 2, 2],
        [240, 24, 24],
    )
