"""Linear layers of one float32 row, with the bits of thirds.py. The warps share out a step's parts of 32 terms.

Several steps of the row lie side by side in the place of the tensor cores' rows, and each step keeps the sums of its
own. So the row is split into thirds once in such a round, and only at its end do the warps exchange their sums.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from bi_compile.kernels.matmul.gluon_chains import halves
from bi_compile.kernels.matmul.thirds import third
from bi_compile.kernels.matmul.triton_kernels import with_bias
from bi_compile.kernels.runtime.gluon import load_lines, thread_barrier
from bi_compile.kernels.runtime.launch import let_next_start, wait_for_operands


@gluon.jit
def _places(PARTS: gl.constexpr, LINES: gl.constexpr, LAYOUT: gl.constexpr):  # type: ignore[no-untyped-def]
    """The line and the term of each element of a step, [PARTS, LINES, 32]."""
    parts = gl.arange(0, PARTS, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    lines = gl.arange(0, LINES, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    return lines, parts * 32 + gl.arange(0, 32, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]


@gluon.jit
def _fetch(ring, b, k, step, K):  # type: ignore[no-untyped-def]
    start = step * (ring.shape[1] * 32)
    load_lines(ring.index(step % ring.shape[0]), b + start, k < K - start)
    async_copy.commit_group()


@gluon.jit
def _thirds(x):  # type: ignore[no-untyped-def]
    return third(x, 0, 0, False), third(x, 1, 0, False), third(x, 2, 0, False)


@gluon.jit
def _six_products(a, b, zeros):  # type: ignore[no-untyped-def]
    small = mma_v2(a[0], b[2], mma_v2(a[2], b[0], mma_v2(a[1], b[1], zeros)))
    small = mma_v2(a[0], b[1], mma_v2(a[1], b[0], small))
    return mma_v2(a[0], b[0], gl.where(small == small, small, 0.0))


@gluon.jit
def _added_in_order(acc, parts):  # type: ignore[no-untyped-def]
    if len(parts.shape) == 1:
        return acc + gl.convert_layout(parts, acc.type.layout, assert_trivial=True)
    else:
        first, second = halves(parts)
        return _added_in_order(_added_in_order(acc, first), second)


@gluon.jit(do_not_specialize=["N", "N_2", "N_3", "b_n", "b_2_n", "b_3_n", "steps"])
def row_siblings(  # type: ignore[no-untyped-def]
    out, b, bias, N, b_n, out_2, b_2, bias_2, N_2, b_2_n, out_3, b_3, bias_3, N_3, b_3_n, a, K, steps,
    COLUMNS: gl.constexpr, PARTS: gl.constexpr, ROUND: gl.constexpr, STAGES: gl.constexpr, EARLY: gl.constexpr,
):  # fmt: skip
    """The strides count 16 bytes. Columns that do not exist repeat the last."""
    WARPS: gl.constexpr = gl.num_warps()
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    LINES: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 4, 8], [WARPS, 1, 1], [2, 1, 0])
    TOTALS: gl.constexpr = gl.BlockedLayout([1, ROUND * PARTS], [32, 1], [WARPS, 1], [1, 0])
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 4, [2, 1, 0])
    let_next_start(EARLY)
    first = gl.program_id(0) * COLUMNS
    for later in gl.static_range(2):
        if first >= N:
            first -= gl.cdiv(N, COLUMNS) * COLUMNS
            out, b, N, b_n = (out_3, b_3, N_3, b_3_n) if later else (out_2, b_2, N_2, b_2_n)
            if bias is not None:
                bias = bias_3 if later else bias_2
    ring = gl.allocate_shared_memory(gl.float32, [STAGES, PARTS, COLUMNS, 32], SWIZZLED)
    columns, k = _places(PARTS, COLUMNS, LINES)
    b += gl.minimum(first + columns, N - 1).to(gl.int64) * b_n * 4 + k
    slots, k_in_a = _places(PARTS, ROUND, gl.DotOperandLayout(0, SUMS, 2))
    k_in_a += slots * (PARTS * 32)
    wait_for_operands(EARLY)
    terms = gl.load(a + k_in_a, k_in_a < K, 0.0)
    for stage in gl.static_range(STAGES - 1):
        _fetch(ring, b, k, stage, K)

    acc = gl.zeros((COLUMNS,), gl.float32, gl.SliceLayout(1, TOTALS))
    zeros, slots = gl.zeros((PARTS, ROUND, COLUMNS), gl.float32, SUMS), _places(PARTS, ROUND, SUMS)[0]
    for start in range(0, steps, ROUND):
        row, sums = _thirds(terms), zeros
        k_in_a += ROUND * PARTS * 32
        terms = gl.load(a + k_in_a, k_in_a < K, 0.0)
        for step in range(start, gl.minimum(start + ROUND, steps)):
            async_copy.wait_group(STAGES - 2)
            thread_barrier()
            _fetch(ring, b, k, step + STAGES - 1, K)
            tile = ring.index(step % STAGES).permute((0, 2, 1)).load(gl.DotOperandLayout(1, SUMS, 2))
            sums = gl.where(slots == step - start, _six_products(row, _thirds(tile), zeros), sums)
        acc = _added_in_order(acc, gl.convert_layout(sums.permute(2, 1, 0).reshape(COLUMNS, ROUND * PARTS), TOTALS))
    async_copy.wait_group(0)

    n = first + gl.arange(0, COLUMNS, acc.type.layout)
    gl.store(out + n, with_bias(acc, bias, 0, 1, 0, n, 1, N, True), n < N)
