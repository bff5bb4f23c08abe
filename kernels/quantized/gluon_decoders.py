"""Decodes PART terms of some lines, from shared memory into the registers that the tensor cores read.

There, four threads share each run of eight terms, and each takes a pair. All four load the run, and each picks its own
bytes, so the terms keep their order. A pair is decoded in one 32-bit register.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from bi_compile.kernels.quantized.triton_loaders import PART, level_of
from bi_compile.kernels.runtime.gluon import pair_of, unpaired

RUNS = gl.constexpr(PART.value // 8)


@gluon.constexpr_function
def _spread(lines, warps, count, threads=0):  # type: ignore[no-untyped-def]
    """The layout of [lines, count], or of [lines, count, threads]. A warp takes 16 lines at a time."""

    def bases(axis, first, end):  # type: ignore[no-untyped-def]
        sizes = [1 << bit for bit in range(first.bit_length() - 1, end.bit_length() - 1)]
        return [[size * (each == axis) for each in range(len(shape))] for size in sizes]

    shape = [lines, count, threads] if threads else [lines, count]
    registers, lanes = (
        bases(1, 1, count) + bases(0, 8, 16) + bases(0, 16 * warps, lines),
        bases(2, 1, 4) + bases(0, 1, 8),
    )
    return gl.DistributedLinearLayout(registers, lanes, bases(0, 16, 16 * warps), [], shape)


@gluon.constexpr_function
def _tiled(layout):  # type: ignore[no-untyped-def]
    """Each of the four threads loads four words of its own."""
    registers, lanes = [each for each in layout.reg_bases if each[1] < 4], [[0, 4], [0, 8], *layout.lane_bases[2:]]
    return gl.DistributedLinearLayout(registers, lanes, layout.warp_bases, [], layout.shape)


@gluon.jit
def _for_each_thread(x, PAIRS: gl.constexpr):  # type: ignore[no-untyped-def]
    """From one value for each run, or for several runs."""
    for _ in gl.static_range(4):
        if x.shape[1] < RUNS:
            x = gl.join(x, x).reshape([x.shape[0], 2 * x.shape[1]])
    return gl.convert_layout(x, gl.SliceLayout(2, PAIRS))[:, :, None]


@gluon.jit
def _bytes_of(low, high, selector):  # type: ignore[no-untyped-def]
    return gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], gl.int32, True, 1)


@gluon.constexpr_function
def _on_pairs(step, dtype):  # type: ignore[no-untyped-def]
    """A sum or a product is an fma, which Ampere has for bfloat16 too, with a factor of 1 or a term of -0."""
    name, one = ("bf16x2", 0x3F803F80) if dtype == gl.bfloat16 else ("f16x2", 0x3C003C00)
    neutral, operands = (0x80008000, "both, neutral") if step == "*" else (one, "neutral, both")
    return f"""{{ .reg .b32 both, neutral; mov.b32 both, {{$2, $2}}; mov.b32 neutral, {neutral};
    fma.rn.{name} $0, $1, {operands}; }}"""


@gluon.jit
def _with_both(pairs, STEP: gl.constexpr, x):  # type: ignore[no-untyped-def]
    return gl.inline_asm_elementwise(_on_pairs(STEP, x.dtype), "=r,r,h", [pairs, x], gl.int32, True, 1)


@gluon.jit
def new_table(SCHEME: gl.constexpr, DTYPE: gl.constexpr):  # type: ignore[no-untyped-def]
    """The address of each byte's pair of levels, once for each of shared memory's 32 banks.

    Gluon 3.6 cannot look values up in its own buffers, so this memory is static, and Triton does not count it.
    """
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [32, 1], [gl.num_warps(), 1], [1, 0])
    start = gl.inline_asm_elementwise(
        "{ .shared .align 128 .b8 table[32768]; mov.u32 $0, table; }", "=r", [], gl.int32, False, 1
    )
    byte = gl.arange(0, 256, gl.SliceLayout(1, LAYOUT))[:, None]
    low, high = level_of(byte % 16, SCHEME), level_of(byte // 16, SCHEME)
    pair = pair_of(high, low, DTYPE) if SCHEME.is_high_first else pair_of(low, high, DTYPE)
    place = start + byte * 128 + (byte + gl.arange(0, 8, gl.SliceLayout(0, LAYOUT))[None, :]) % 8 * 16
    gl.inline_asm_elementwise("st.shared.v4.b32 [$1], {$2, $2, $2, $2};", "=r,r,r", [place, pair], gl.int32, False, 1)
    return gl.inline_asm_elementwise("bar.sync 0; mov.u32 $0, $1;", "=r,r", [start], gl.int32, False, 1)


@gluon.jit
def _looked_up(words, table, thread, PAIRS: gl.constexpr):  # type: ignore[no-untyped-def]
    """One product of four bytes both picks the thread's own and gives its place."""
    line = gl.arange(0, words.shape[0], gl.SliceLayout(1, gl.SliceLayout(2, PAIRS)))[:, None][:, :, None]
    operands = [_for_each_thread(words, PAIRS), 128 << 8 * thread, table + 4 * (line % 8 * 4 + thread)]
    LOAD: gl.constexpr = "{ .reg .b32 place; dp4a.u32.u32 place, $1, $2, $3; ld.shared.b32 $0, [place]; }"
    return gl.inline_asm_elementwise(LOAD, "=r,r,r,r", operands, gl.int32, True, 1)


@gluon.jit
def held_zero(zero, SCHEME: gl.constexpr, DTYPE: gl.constexpr):  # type: ignore[no-untyped-def]
    """A 4-bit code is written into the low bits of the number whose last bit is worth 1. This takes that away too."""
    if SCHEME.bits == 4 and not SCHEME.has_shifts:
        zero = -(zero + ((128 if gl.bfloat16 == DTYPE else 1024) + SCHEME.middle))
    return zero


@gluon.jit
def _counted(words, zeros, thread, PAIRS: gl.constexpr, SCHEME: gl.constexpr, DTYPE: gl.constexpr):  # type: ignore[no-untyped-def]
    """Codes of 4 bits, less their zero points."""
    if SCHEME.is_tiled:
        words = words.reshape([words.shape[0], 4, 4]).permute(0, 2, 1)
        codes = gl.join(gl.join(words, words >> 4), gl.join(words >> 8, words >> 12)).permute(0, 1, 4, 3, 2)
        codes = gl.convert_layout(codes.reshape([words.shape[0], RUNS, 4]), PAIRS)
    else:
        codes = _bytes_of(_for_each_thread(words, PAIRS), 0, thread + 0x4440) * 0x1001
    BASE: gl.constexpr = ((0x4300 if gl.bfloat16 == DTYPE else 0x6400) + SCHEME.flip) * 0x10001
    pairs = gl.inline_asm_elementwise("lop3.b32 $0, $1, 0xf000f, $2, 0x6a;", "=r,r,r", [codes, BASE], gl.int32, True, 1)
    if zeros is None or SCHEME.has_shifts:
        return _with_both(pairs, "+", gl.cast((-128.0 if gl.bfloat16 == DTYPE else -1024.0) - SCHEME.middle, DTYPE))
    else:
        return _with_both(pairs, "+", zeros)


@gluon.constexpr_function
def _widening(codes):  # type: ignore[no-untyped-def]
    name = "e4m3x2" if codes == gl.float8e4nv else "e5m2x2"
    return f"""{{ .reg .b16 a, b; .reg .b32 both; mov.b32 {{a, b}}, $2; cvt.rn.f16x2.{name} both, a;
    mov.b32 {{a, b}}, both; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }}"""


@gluon.jit
def _widened(words, zeros, thread, PAIRS: gl.constexpr, CODES: gl.constexpr):  # type: ignore[no-untyped-def]
    """Two codes of 8 bits in float32, less their zero points."""
    low, high = words.reshape([words.shape[0], RUNS, 2]).split()
    codes = _bytes_of(_for_each_thread(low, PAIRS), _for_each_thread(high, PAIRS), thread * 0x22 + 0x10)
    if CODES.is_floating():
        return gl.inline_asm_elementwise(_widening(CODES), "=f,=f,r", [codes], (gl.float32, gl.float32), True, 1)
    else:  # a byte takes the place of the lowest of 2^23. With the thread's number there, that stays in a register
        codes, base = codes ^ 0x8080 if gl.int8 == CODES else codes, thread + 0x4B000000
        start = 2.0**23 + 128 if zeros is None else zeros + (2.0**23 + 128)
        first, second = _bytes_of(codes, base, 0x7550), _bytes_of(codes, base, 0x7551)
        return first.to(gl.float32, bitcast=True) - start, second.to(gl.float32, bitcast=True) - start


@gluon.jit
def decoded(words, scales, zeros, table, SCHEME: gl.constexpr, CODES: gl.constexpr, DTYPE: gl.constexpr):  # type: ignore[no-untyped-def]
    """[lines, PART]. The first three are in shared memory, and have a row for each line."""
    LINES: gl.constexpr = words.shape[0]
    PAIRS: gl.constexpr = _spread(LINES, gl.num_warps(), RUNS, 4)
    WORDS: gl.constexpr = _spread(LINES, gl.num_warps(), words.shape[1])
    GROUPS: gl.constexpr = _spread(LINES, gl.num_warps(), scales.shape[1])
    thread = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, PAIRS)))[None, :][:, None, :]
    codes, scale = words.load(_tiled(WORDS) if SCHEME.is_tiled else WORDS), _for_each_thread(scales.load(GROUPS), PAIRS)
    zero = None if zeros is None else _for_each_thread(zeros.load(GROUPS), PAIRS)
    if SCHEME.bits == 8:
        earlier, later = _widened(codes, zero, thread, PAIRS, CODES)
        pairs = pair_of(earlier * scale, later * scale, DTYPE)
    elif table is None:
        pairs = _with_both(_counted(codes, zero, thread, PAIRS, SCHEME, DTYPE), "*", scale)
    else:
        pairs = _with_both(_looked_up(codes, table, thread, PAIRS), "*", scale)
    if zero is not None and SCHEME.has_shifts:
        pairs = _with_both(pairs, "+", zero)
    return unpaired(pairs, DTYPE).reshape([LINES, PART])
