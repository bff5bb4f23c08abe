"""A function's result for each value of bfloat16. Those for the usual values can be read from shared memory.

A warp's 32 entries lie in many lines of the L1 cache, which serves them in turn. Shared memory needs fewer steps.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from bi_compile.kernels.runtime.gluon import thread_barrier
from bi_compile.kernels.runtime.launch import let_next_start, wait_for_operands

ENTRIES = gl.constexpr(512)  # that one program works out
LEAST = gl.constexpr(127 - 24 << 7)  # the bits of 2^-24. The usual magnitudes are the next 4096, which reach to 2^8
PAIRS = 8  # of a thread, which are mended together

# The places of a pair among the usual magnitudes. A half that borrows from the other is not usual.
_PLACES = f"and.b32 a, {{x}}, 0x7fff7fff; sub.u32 a, a, {LEAST.value * 0x10001};"
_FROM_SHARED = gl.constexpr(f"""{{ .reg .b32 a, b; .reg .b16 low, high; {_PLACES.format(x="$1")}
    shr.u32 b, $1, 3; lop3.b32 a, a, b, 0x0fff0fff, 0xe4; and.b32 a, a, 0x1fff1fff;
    and.b32 b, a, 0xffff; mad.lo.u32 b, b, 2, $2; ld.shared.b16 low, [b];
    shr.u32 a, a, 16; mad.lo.u32 a, a, 2, $2; ld.shared.b16 high, [a]; mov.b32 $0, {{low, high}}; }}""")


def _for_each_pair(steps: str) -> str:
    return " ".join(steps.format(out=f"${n}", found=f"${PAIRS + n}", x=f"${2 * PAIRS + n}") for n in range(PAIRS))


_FROM_GLOBAL = " ".join(
    f"mad.wide.u16 a, {half}, 2, 0; mad.wide.u32 place, a, 1, ${3 * PAIRS}; ld.global.b16 {half}, [place];"
    for half in ("low", "high")
)
# If one value is not usual, all are read again from global memory.
_MEND = gl.constexpr(f"""{{ .reg .pred usual; .reg .b32 a, beyond; .reg .b16 low, high; .reg .b64 place;
    mov.b32 beyond, 0; {_for_each_pair(_PLACES + "or.b32 beyond, beyond, a; mov.b32 {out}, {found};")}
    and.b32 beyond, beyond, 0xf000f000; setp.eq.u32 usual, beyond, 0; @usual bra DONE;
    {_for_each_pair("mov.b32 {{low, high}}, {x};" + _FROM_GLOBAL + "mov.b32 {out}, {{low, high}};")} DONE: }}""")
_KINDS = gl.constexpr(",".join(["=&r"] * PAIRS + ["r"] * 2 * PAIRS + ["l"] * 2 * PAIRS))
_COUNT = gl.constexpr(2 * PAIRS)


@gluon.jit
def tabulate(table, FUNCTION: gl.constexpr):  # type: ignore[no-untyped-def]
    let_next_start(True)
    bits = gl.program_id(0) * ENTRIES + gl.arange(0, ENTRIES, gl.BlockedLayout([2], [32], [gl.num_warps()], [0]))
    results = FUNCTION((bits << 16).to(gl.float32, bitcast=True))
    wait_for_operands(True)
    gl.store(table + bits, results.to(gl.bfloat16))


@gluon.jit
def usual_entries(table):  # type: ignore[no-untyped-def]
    """Copies them, and gives their address. Gluon 3.6 cannot look values up in a buffer, so this memory is static."""
    start = gl.inline_asm_elementwise(
        "{ .shared .align 128 .b8 usual[16384]; mov.u32 $0, usual; }", "=r", [], gl.int32, False, 1
    )
    pair = gl.arange(0, 4096, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
    both = gl.load(table.to(gl.pointer_type(gl.int32)) + (pair // 2048 * 2**14 + pair % 2048 + LEAST // 2))
    gl.inline_asm_elementwise("st.shared.b32 [$1], $2;", "=r,r,r", [start + 4 * pair, both], gl.int32, False, 1)
    thread_barrier()
    return gl.inline_asm_elementwise("mov.u32 $0, $1;", "=r,r", [start], gl.int32, False, 1)


@gluon.jit
def looked_up(x, table, usual):  # type: ignore[no-untyped-def]
    """`usual` may be None. A thread asks for all its entries before it waits for one."""
    if usual is None:
        return gl.load(table + x.to(gl.uint16, bitcast=True).to(gl.int32))
    else:
        found = gl.inline_asm_elementwise(_FROM_SHARED, "=r,r,r,r", [x, usual], gl.bfloat16, True, 2)
        operands = [found, x, table.to(gl.int64, bitcast=True)]
        return gl.inline_asm_elementwise(_MEND, _KINDS, operands, gl.bfloat16, True, _COUNT)
