"""`attend_pages` for one token at a time with the same arithmetic, scheduled by hand for Hopper.

The rows are the few heads that share a key head, and stand on the short side of the tensor core's instruction. So
scores, weights and sums are transposed here. All rows see the same keys, and none can be spoiled.
"""

from collections import namedtuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from bi_compile.kernels.attention import schedule
from bi_compile.kernels.attention.triton_forward import store_rows
from bi_compile.kernels.attention.triton_paged import start_of
from bi_compile.kernels.attention.triton_softmax import INF, merged, shift
from bi_compile.kernels.runtime.gluon import load_lines, thread_barrier
from bi_compile.kernels.runtime.launch import let_next_start, wait_for_operands

KEYS = gl.constexpr(64)
STAGES = gl.constexpr(3)  # with which two programs of up to 16 rows fit a processor
SEGMENT = gl.constexpr(schedule.SEGMENT)

Pages = namedtuple("Pages", "table last first end")  # a row of the block table, the last page, and the keys to read


@gluon.constexpr_function
def _by_lines(width):  # type: ignore[no-untyped-def]
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])


@gluon.jit
def _owner(token, guess, starts, lengths, requests, most):  # type: ignore[no-untyped-def]
    """A token's request, and the end of its keys. In decode, the guess is right."""
    low, high, request, end = token * 0, requests - 1, token * 0, token * 0
    tried = gl.minimum(guess, high)
    while low <= high:
        start, stop, length = gl.load(starts + tried), gl.load(starts + tried + 1), gl.load(lengths + tried)
        if (start <= token) & (token < stop):
            request, end = tried, gl.maximum(gl.minimum(length, most) - stop + token + 1, 0).to(gl.int32)
        low, high = gl.where(start <= token, tried + 1, low), gl.where(token < stop, tried - 1, high)
        tried = (low + high) // 2
    return request, end


@gluon.jit
def _look_up(pages, tile, PAGE: gl.constexpr, LINES: gl.constexpr):  # type: ignore[no-untyped-def]
    """The page of each key of a tile. It is loaded one turn before it is needed."""
    keys = tile + gl.arange(0, KEYS, gl.SliceLayout(1, LINES))
    return gl.load(pages.table + keys.to(gl.uint32) // PAGE, (keys >= pages.first) & (keys < pages.end), 0).to(gl.int32)


@gluon.jit
def _fetch(sources, pages, tile, found, PAGE: gl.constexpr, LINES: gl.constexpr):  # type: ignore[no-untyped-def]
    """Each source has one head's first token, its pitch, its size and a ring. A key that is not read gives zeros."""
    keys = tile + gl.arange(0, KEYS, gl.SliceLayout(1, LINES))
    slots = gl.minimum(found.to(gl.uint32), pages.last.to(gl.uint32)) * PAGE + keys.to(gl.uint32) % PAGE
    read = ((keys >= pages.first) & (keys < pages.end))[:, None]
    for which in gl.static_range(2):
        heads, pitch, size, ring = sources[which]
        dims = gl.arange(0, ring.shape[2], gl.SliceLayout(0, LINES))[None, :]
        lines = heads + slots.to(gl.int64)[:, None] * pitch + dims
        load_lines(ring.index(tile // KEYS % ring.shape[0]), lines, read & (dims < size))
    async_copy.commit_group()


@gluon.jit(do_not_specialize=["tokens", "requests", "width", "last_page", "window", "only_singles", "segments"])
def attend_token(  # type: ignore[no-untyped-def]
    out, statistics, q, k, v, table, starts, lengths, scale: gl.float64, tokens, requests, width, last_page, window,
    q_row, q_head, only_singles, segments, HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr,
    VALUE_DIM: gl.constexpr, PAGE: gl.constexpr, ROWS: gl.constexpr, BLOCK: gl.constexpr,
):  # fmt: skip
    """One token, for one of the HEADS key heads. `scale` is for base 2.

    With `only_singles`, the programs count requests, and leave those that do not have exactly one token.
    With `statistics`, the programs along axis 1 share the token's segments, and store all `segments` of them for
    `merge_segments`.
    """
    LINES: gl.constexpr = _by_lines(BLOCK)
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    SHARED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    dtype: gl.constexpr = q.dtype.element_ty
    let_next_start(True)
    number, key_head = gl.program_id(0) // HEADS, gl.program_id(0) % HEADS
    key_ring, value_ring = [gl.allocate_shared_memory(dtype, [STAGES, KEYS, BLOCK], SHARED) for _ in (k, v)]
    of_keys = k + key_head * DIM, HEADS * DIM, DIM, key_ring
    sources = of_keys, (v + key_head * VALUE_DIM, HEADS * VALUE_DIM, VALUE_DIM, value_ring)
    shared_weights = gl.allocate_shared_memory(dtype, [KEYS, ROWS], gl.NVMMASharedLayout(128, 16, transposed=True))
    rows, dims = gl.arange(0, ROWS, gl.SliceLayout(1, LINES)), gl.arange(0, BLOCK, gl.SliceLayout(0, LINES))[None, :]
    head = (key_head * GROUP + rows).to(gl.int64)
    wait_for_operands(True)
    token = number
    if only_singles != 0:
        token = start_of(starts, number, number >= 0, tokens)
        if start_of(starts, number + 1, number >= 0, tokens) != token + 1:
            return
    q_rows = q + (token.to(gl.int64) * q_row + head * q_head)[:, None] + dims
    queries = gl.load(q_rows, (rows[:, None] < GROUP) & (dims < DIM), 0.0)
    request, end = _owner(token, number, starts, lengths, requests, width * PAGE)

    first = gl.maximum(end - window, 0)
    seen = first // SEGMENT, gl.cdiv(end, SEGMENT)
    share = gl.cdiv(seen[1] - seen[0], gl.num_programs(1))
    low = seen[0] + gl.program_id(1) * share
    high = gl.minimum(low + share, seen[1])
    pages = Pages(table + request.to(gl.int64) * width, last_page, first, gl.minimum(end, high * SEGMENT))
    first_tile = gl.maximum(low * SEGMENT, first - first % KEYS)
    ahead = [_look_up(pages, first_tile + stage * KEYS, PAGE, LINES) for stage in (0, 1, 2)]
    for stage in gl.static_range(STAGES - 1):
        _fetch(sources, pages, first_tile + stage * KEYS, ahead[stage], PAGE, LINES)
    gl.static_assert(len(ahead) == STAGES)
    found = ahead[STAGES - 1]
    shared_queries = gl.allocate_shared_memory(dtype, [ROWS, BLOCK], SHARED, queries).permute((1, 0))
    hopper.fence_async_shared()

    place = (token.to(gl.int64) * (HEADS * GROUP) + head) * segments
    nothing = gl.zeros_like(rows, dtype=gl.float32)
    total = nothing - INF, nothing, gl.zeros((ROWS, BLOCK), gl.float32, LINES)
    ones = gl.full((KEYS, KEYS), 1, dtype, gl.DotOperandLayout(0, SUMS, 2))
    zeros = gl.zeros((KEYS, ROWS), gl.float32, SUMS)
    for segment in range(low, high):
        row_max = gl.full((ROWS,), -INF, gl.float32, gl.SliceLayout(0, SUMS))
        denominators, acc = zeros, gl.zeros((BLOCK, ROWS), gl.float32, SUMS)
        for tile in range(gl.maximum(segment * SEGMENT, first_tile), gl.minimum((segment + 1) * SEGMENT, end), KEYS):
            async_copy.wait_group(STAGES - 2)
            thread_barrier()
            turn = tile // KEYS % STAGES
            pending = hopper.warpgroup_mma(key_ring.index(turn), shared_queries, zeros, is_async=True)
            _fetch(sources, pages, tile + (STAGES - 1) * KEYS, found, PAGE, LINES)
            found = _look_up(pages, tile + STAGES * KEYS, PAGE, LINES)
            scores = hopper.warpgroup_mma_wait(0, [pending]) * scale.to(gl.float32)
            keys = tile + gl.arange(0, KEYS, gl.SliceLayout(1, SUMS))[:, None]
            scores = gl.where((keys >= first) & (keys < end), scores, -INF)

            next_max = gl.maximum(row_max, gl.max(scores, 0))
            shared_weights.store(gl.exp2(scores - shift(next_max)[None, :]).to(dtype))
            decay = gl.exp2(row_max - shift(next_max))[None, :]
            denominators, acc, row_max = denominators * decay, acc * decay, next_max
            hopper.fence_async_shared()
            thread_barrier()
            counting = hopper.warpgroup_mma(ones, shared_weights, denominators, is_async=True)
            mixing = hopper.warpgroup_mma(value_ring.index(turn).permute((1, 0)), shared_weights, acc, is_async=True)
            denominators, acc = hopper.warpgroup_mma_wait(0, [counting, mixing])
        row_max, denominator = gl.convert_layout(row_max, rows.type.layout), gl.max(denominators, 0)
        state = row_max, gl.convert_layout(denominator, rows.type.layout), gl.convert_layout(acc.permute(1, 0), LINES)
        if statistics is None:
            total = merged(*total, *state)
        else:
            store_rows((out, None, statistics), place + segment, dims, rows < GROUP, *state, VALUE_DIM, True)
    async_copy.wait_group(0)
    if statistics is None:
        store_rows((out, None, None), place, dims, rows < GROUP, *total, VALUE_DIM, True)
    else:
        for segment in range(gl.program_id(1), segments, gl.num_programs(1)):
            unseen = (rows < GROUP) & ((segment < seen[0]) | (segment >= seen[1]))
            store_rows((out, None, statistics), place + segment, dims, unseen, *total, VALUE_DIM, True)
