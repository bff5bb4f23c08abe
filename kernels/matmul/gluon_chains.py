"""Linear layers with the CPU's arithmetic, scheduled by hand. It takes no instruction that an Ampere lacks.

A thread reads its rows and its columns from shared memory 16 bytes at a time, along K, as they lie in the weight.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from bi_compile.kernels.matmul.thirds import widened
from bi_compile.kernels.matmul.triton_kernels import tile_origin, with_bias
from bi_compile.kernels.runtime.gluon import load_lines, thread_barrier
from bi_compile.kernels.runtime.launch import let_next_start, wait_for_operands


@gluon.jit
def _source(x, first, count, pitch, parts):  # type: ignore[no-untyped-def]
    """The pointers of a block's first part, and their places along K. Lines that do not exist repeat the last."""
    PIECE: gl.constexpr = parts.layout.vec
    ALONG: gl.constexpr = parts.shape[2] // PIECE
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, PIECE], [32 // ALONG, ALONG], [gl.num_warps(), 1], [1, 0])
    lines = gl.minimum(first + gl.arange(0, parts.shape[1], gl.SliceLayout(1, LAYOUT)), count - 1).to(gl.int64)
    k = gl.arange(0, parts.shape[2], gl.SliceLayout(0, LAYOUT))[None, :]
    return x + (lines * pitch * PIECE)[:, None] + k, k


@gluon.jit
def _fetch(buffers, sources, step, K, PARTS: gl.constexpr):  # type: ignore[no-untyped-def]
    """Past K, it writes zeros."""
    first = step % (buffers[0].shape[0] // PARTS) * PARTS
    for side in gl.static_range(2):
        pointers, k = sources[side]
        for part in gl.static_range(PARTS):
            start = (step * PARTS + part) * buffers[0].shape[2]
            load_lines(buffers[side].index(first + part), pointers + start, k < K - start)
    async_copy.commit_group()


@gluon.jit
def halves(lines):  # type: ignore[no-untyped-def]
    if lines.shape[1] == 2:
        return gl.split(lines)
    else:
        return gl.split(lines.reshape(lines.shape[0], 2, lines.shape[1] // 2).permute(0, 2, 1))


@gluon.jit
def _add_terms(acc, left, right):  # type: ignore[no-untyped-def]
    """A thread holds whole lines of both, so no value leaves its register."""
    if len(left.shape) == 1:
        left = gl.convert_layout(left, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)
        right = gl.convert_layout(right, gl.SliceLayout(0, acc.type.layout), assert_trivial=True)
        return gl.fma(left[:, None], right[None, :], acc)
    else:
        lefts, rights = halves(left), halves(right)
        return _add_terms(_add_terms(acc, lefts[0], rights[0]), lefts[1], rights[1])


@gluon.jit(do_not_specialize=["N", "N_2", "N_3", "b_n", "b_2_n", "b_3_n", "a_m", "M", "steps"])
def chain_siblings(  # type: ignore[no-untyped-def]
    out, b, bias, N, b_n, out_2, b_2, bias_2, N_2, b_2_n, out_3, b_3, bias_3, N_3, b_3_n, a, a_m, M, K, steps,
    ROWS: gl.constexpr, COLUMNS: gl.constexpr, PIECES: gl.constexpr, PARTS: gl.constexpr, STAGES: gl.constexpr,
    LANES: gl.constexpr, WARPS: gl.constexpr, EARLY: gl.constexpr,
):  # fmt: skip
    """A step has PARTS of PIECES of 16 bytes, in which the strides count too. LANES and WARPS lie along the rows."""
    PIECE: gl.constexpr = 128 // a.dtype.element_ty.primitive_bitwidth
    DEPTH: gl.constexpr = PIECES * PIECE
    ACROSS: gl.constexpr = gl.num_warps() // WARPS
    SUMS: gl.constexpr = gl.BlockedLayout([1, 1], [LANES, 32 // LANES], [WARPS, ACROSS], [1, 0])
    TERMS: gl.constexpr = gl.BlockedLayout([1, 1, DEPTH], [LANES, 32 // LANES, 1], [WARPS, ACROSS, 1], [2, 1, 0])
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(PIECE, 8 // PIECES, PIECES, [1, 0])
    let_next_start(EARLY)
    tile = gl.program_id(0)
    for later in gl.static_range(2):
        if tile >= gl.cdiv(M, ROWS) * gl.cdiv(N, COLUMNS):
            tile -= gl.cdiv(M, ROWS) * gl.cdiv(N, COLUMNS)
            out, b, N, b_n = (out_3, b_3, N_3, b_3_n) if later else (out_2, b_2, N_2, b_2_n)
            if bias is not None:
                bias = bias_3 if later else bias_2
    row_tile, column_tile = tile_origin(tile, M, N, ROWS, COLUMNS)
    lefts = gl.allocate_shared_memory(a.dtype.element_ty, [STAGES * PARTS, ROWS, DEPTH], SWIZZLED)
    rights = gl.allocate_shared_memory(a.dtype.element_ty, [STAGES * PARTS, COLUMNS, DEPTH], SWIZZLED)
    sources = _source(a, row_tile * ROWS, M, a_m, lefts), _source(b, column_tile * COLUMNS, N, b_n, rights)
    wait_for_operands(EARLY)
    for step in gl.static_range(STAGES - 1):
        _fetch((lefts, rights), sources, step, K, PARTS)

    acc = gl.zeros((ROWS, COLUMNS), gl.float32, SUMS)
    for step in range(steps):
        async_copy.wait_group(STAGES - 2)
        thread_barrier()
        _fetch((lefts, rights), sources, step + STAGES - 1, K, PARTS)
        for part in gl.static_range(PARTS):
            left = lefts.index(step % STAGES * PARTS + part).load(gl.SliceLayout(1, TERMS))
            right = rights.index(step % STAGES * PARTS + part).load(gl.SliceLayout(0, TERMS))
            acc = _add_terms(acc, widened(left), widened(right))
    async_copy.wait_group(0)

    m = (row_tile * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SUMS))).to(gl.int64)[:, None]
    n = column_tile * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, SUMS))[None, :]
    acc = with_bias(acc, bias, 0, 1, m, n, M, N, True)
    gl.store(out + m * N + n, acc.to(out.dtype.element_ty), (m < M) & (n < N))
