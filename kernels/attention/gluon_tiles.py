"""What attention's hand-scheduled kernels share: two warp groups, which take jobs of twice ROWS rows in turn."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from bi_compile.kernels.attention.triton_rows import locate

ROWS = gl.constexpr(64)  # of each warp group


@gluon.constexpr_function
def accumulator(columns):  # type: ignore[no-untyped-def]
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def tile_in_turn(turn, jobs, pairs, band):  # type: ignore[no-untyped-def]
    """Every other round of the programs goes backwards, and every other band. That evens out causal work."""
    if turn // gl.num_programs(0) % 2 == 1:
        turn = gl.minimum(turn - gl.program_id(0) + gl.num_programs(0), jobs) - 1 - gl.program_id(0)
    pair, tile = locate(turn, pairs, jobs // pairs, band)
    if (gl.cdiv(pairs, band) - pair // band) % 2 == 0:
        tile = jobs // pairs - 1 - tile
    return pair, tile
