"""Decodes PART terms of some rows, from shared memory into the registers that the tensor cores read.

There, four threads share each run of eight terms, and each takes a pair. All four load the run, and each picks its own
bytes, so the terms keep their order. A pair is decoded in one 32-bit register.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from bi_compile.kernels.quantized.triton_loaders import PART

RUNS = gl.constexpr(PART.value // 8)


@gluon.constexpr_function
def spread(columns, per_warp, warps, count, threads=0):  # type: ignore[no-untyped-def]
    """The layout of [columns, count], or of [columns, count, threads]. A warp takes `per_warp` columns at a time."""

    def bases(axis, first, end):  # type: ignore[no-untyped-def]
        sizes = [1 << bit for bit in range(first.bit_length() - 1, end.bit_length() - 1)]
        return [[size * (each == axis) for each in range(len(shape))] for size in sizes]

    shape = [columns, count, threads] if threads else [columns, count]
    registers = bases(1, 1, count) + bases(0, 8, per_warp) + bases(0, per_warp * warps, columns)
    lanes = bases(2, 1, 4) + bases(0, 1, 8)
    return gl.DistributedLinearLayout(registers, lanes, bases(0, per_warp, per_warp * warps), [], shape)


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
def _name(dtype):  # type: ignore[no-untyped-def]
    return "bf16x2" if dtype == gl.bfloat16 else "f16x2"


@gluon.constexpr_function
def _in_pairs(step, dtype):  # type: ignore[no-untyped-def]
    """An fma, which Ampere has for bfloat16 too, with a factor of 1 or a term of -0."""
    neutral = 0x80008000 if step == "*" else 0x3F803F80 if dtype == gl.bfloat16 else 0x3C003C00
    operands = "both, neutral" if step == "*" else "neutral, both"
    return f"""{{ .reg .b32 both, neutral; mov.b32 both, {{$2, $2}}; mov.b32 neutral, {neutral};
    fma.rn.{_name(dtype)} $0, $1, {operands}; }}"""


@gluon.jit
def _with_both(pairs, STEP: gl.constexpr, x):  # type: ignore[no-untyped-def]
    return gl.inline_asm_elementwise(_in_pairs(STEP, x.dtype), "=r,r,h", [pairs, x], gl.int32, True, 1)


@gluon.constexpr_function
def _look_up(scheme):  # type: ignore[no-untyped-def]
    """Of four codes at once, from two runs. The levels' low and high bytes lie in two tables of eight bytes each."""
    low, high = ([int.from_bytes(bytes(scheme.level_bytes[half + place :: 2][:4]), "little") for place in (0, 8, 16, 24)] for half in (0, 1))
    lines = [
        "prmt.b32 codes, $2, $3, $4; and.b32 places, codes, 0x7777;",
        "mul.lo.s32 moved, codes, 16; prmt.b32 is_upper, codes, moved, 0x9d8c;",  # each code's top bit, eight times
    ]
    for name, words in ("low", low), ("high", high):
        lines += [f"or.b32 {name}, $6, {words[0]}; prmt.b32 {name}, {name}, {words[1]}, places;"]
        if words[:2] != words[2:]:
            lines += [f"or.b32 upper, $6, {words[2]}; prmt.b32 upper, upper, {words[3]}, places; lop3.b32 {name}, is_upper, upper, {name}, 0xca;"]
    first, second = (0x4051, 0x6273) if scheme.is_high_first else (0x5140, 0x7362)
    lines += [f"prmt.b32 $0, low, high, {first}; prmt.b32 $1, low, high, {second};"]
    return "{ .reg .b32 codes, places, moved, is_upper, low, high, upper;\n" + "\n".join(lines) + " }"


@gluon.constexpr_function
def counting_from(dtype):  # type: ignore[no-untyped-def]
    """The number whose last bit is worth 1. A code that is written into its low bits is added to it."""
    return 128 if dtype == gl.bfloat16 else 1024


@gluon.jit
def _of_4_bits(words, scales, zeros, PAIRS: gl.constexpr, SCHEME: gl.constexpr, DTYPE: gl.constexpr, thread, zero):  # type: ignore[no-untyped-def]
    """`zeros` holds the shifts of a tiled weight, and of another one what is added to its counted codes."""
    if SCHEME.levels is not None:
        operands = [_for_each_thread(words, PAIRS), thread * 0x11 + 0x40, zero]
        pairs = gl.inline_asm_elementwise(_look_up(SCHEME), "=r,=r,r,r,r,r,r,r", operands, gl.int32, True, 2)
    else:
        if SCHEME.is_tiled:
            words = words.reshape([words.shape[0], 4, 4]).permute(0, 2, 1)
            codes = gl.join(gl.join(words, words >> 4), gl.join(words >> 8, words >> 12)).permute(0, 1, 4, 3, 2)
            codes = gl.convert_layout(codes.reshape([words.shape[0], RUNS, 4]), PAIRS)
        else:
            codes = _bytes_of(_for_each_thread(words, PAIRS), 0, thread + 0x4440) * 0x1001
        BASE: gl.constexpr = 0x43004300 if DTYPE == gl.bfloat16 else 0x64006400
        pairs = gl.inline_asm_elementwise("lop3.b32 $0, $1, 0xf000f, $2, 0xea;", "=r,r,r", [codes, BASE], gl.int32, True, 1)
        if zeros is None or SCHEME.is_tiled:
            pairs = _with_both(pairs, "+", gl.cast(-1.0 * counting_from(DTYPE) - SCHEME.middle, DTYPE))
        else:
            pairs = _with_both(pairs, "+", zeros)
    pairs = _with_both(pairs, "*", scales)
    if zeros is not None and SCHEME.is_tiled:
        pairs = _with_both(pairs, "+", zeros)
    return pairs


@gluon.constexpr_function
def _widening(codes):  # type: ignore[no-untyped-def]
    name = "e4m3x2" if codes == gl.float8e4nv else "e5m2x2"
    return f"""{{ .reg .b16 a, b; .reg .b32 both; mov.b32 {{a, b}}, $2; cvt.rn.f16x2.{name} both, a;
    mov.b32 {{a, b}}, both; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }}"""


@gluon.constexpr_function
def _narrowing(dtype):  # type: ignore[no-untyped-def]
    return f"cvt.rn.{_name(dtype)}.f32 $0, $2, $1;"


@gluon.jit
def _of_8_bits(words, scales, zeros, PAIRS: gl.constexpr, CODES: gl.constexpr, DTYPE: gl.constexpr, thread, zero):  # type: ignore[no-untyped-def]
    low, high = words.reshape([words.shape[0], RUNS, 2]).split()
    codes = _bytes_of(_for_each_thread(low, PAIRS), _for_each_thread(high, PAIRS), thread * 0x22 + 0x10)
    if CODES.is_floating():
        first, second = gl.inline_asm_elementwise(_widening(CODES), "=f,=f,r", [codes], (gl.float32, gl.float32), True, 1)
    else:  # a byte in the low bits of 2^23 is added to it
        codes = codes ^ 0x8080 if CODES == gl.int8 else codes
        start = 2.0**23 + 128 if zeros is None else zeros + (2.0**23 + 128)
        first = _bytes_of(codes, zero | 0x4B000000, 0x7440).to(gl.float32, bitcast=True) - start
        second = _bytes_of(codes, zero | 0x4B000000, 0x7441).to(gl.float32, bitcast=True) - start
    return gl.inline_asm_elementwise(_narrowing(DTYPE), "=r,f,f", [first * scales, second * scales], gl.int32, True, 1)


@gluon.jit
def new_table(SCHEME: gl.constexpr, DTYPE: gl.constexpr):  # type: ignore[no-untyped-def]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [gl.num_warps(), 1], [1, 0])
    start = gl.inline_asm_elementwise("{ .shared .align 128 .b8 table[32768]; mov.u32 $0, table; }", "=r", [], gl.int32, False, 1)
    byte, place = gl.arange(0, 256, gl.SliceLayout(1, LAYOUT))[:, None], gl.arange(0, 8, gl.SliceLayout(0, LAYOUT))[None, :]
    if SCHEME.levels is None:
        pair = gl.inline_asm_elementwise(_narrowing(DTYPE), "=r,f,f", [(byte % 16 - 8).to(gl.float32), (byte // 16 - 8).to(gl.float32)], gl.int32, True, 1)
    else:
        pair, _ = gl.inline_asm_elementwise(_look_up(SCHEME), "=r,=r,r,r,r,r,r", [byte, byte, 0x40, 0, 0], (gl.int32, gl.int32), True, 1)
    gl.inline_asm_elementwise("st.shared.v4.b32 [$1], {$2, $2, $2, $2};", "=r,r,r", [start + byte * 128 + place * 16, pair], gl.int32, False, 1)
    return gl.inline_asm_elementwise("bar.sync 0; mov.u32 $0, $1;", "=r,r", [start], gl.int32, False, 1)


@gluon.jit
def decoded(  # type: ignore[no-untyped-def]
    words, scales, zeros, SCHEME: gl.constexpr, CODES: gl.constexpr, DTYPE: gl.constexpr, PER_WARP: gl.constexpr, zero, table
):
    """[columns, PART]. Each operand is in shared memory, and has a row for each column."""
    COLUMNS: gl.constexpr = words.shape[0]
    PAIRS: gl.constexpr = spread(COLUMNS, PER_WARP, gl.num_warps(), RUNS, 4)
    WORDS: gl.constexpr = spread(COLUMNS, PER_WARP, gl.num_warps(), words.shape[1])
    GROUPS: gl.constexpr = spread(COLUMNS, PER_WARP, gl.num_warps(), scales.shape[1])
    thread = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, PAIRS)))[None, :][:, None, :]
    codes, own = words.load(_tiled(WORDS) if SCHEME.is_tiled else WORDS), _for_each_thread(scales.load(GROUPS), PAIRS)
    own_zeros = None if zeros is None else _for_each_thread(zeros.load(GROUPS), PAIRS)
    if table is not None:
        lane = gl.arange(0, COLUMNS, gl.SliceLayout(1, gl.SliceLayout(2, PAIRS)))[:, None][:, :, None] % 8 * 4 + thread
        operands = [_for_each_thread(codes, PAIRS), 128 << 8 * thread, table + 4 * lane]
        pairs = gl.inline_asm_elementwise("{ .reg .b32 a; dp4a.u32.u32 a, $1, $2, $3; ld.shared.b32 $0, [a]; }", "=r,r,r,r", operands, gl.int32, True, 1)
        pairs = _with_both(pairs, "*", own)
    elif SCHEME.bits == 4:
        pairs = _of_4_bits(codes, own, own_zeros, PAIRS, SCHEME, DTYPE, thread, thread & zero)
    else:
        pairs = _of_8_bits(codes, own, own_zeros, PAIRS, CODES, DTYPE, thread, thread & zero)
    first, second = gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (gl.int16, gl.int16), True, 1)
    return gl.join(first, second).reshape([COLUMNS, PART]).to(DTYPE, bitcast=True)
