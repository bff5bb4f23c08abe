"""Which kernel and tile a quantized product runs on. The choice follows the sizes at run time and changes no bit.

The tiles were measured on an H200, with the layers of an 8B Llama.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from bi_compile.kernels.matmul.schedule import Tile, reference_tile
from bi_compile.kernels.quantized.weight import PART
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.launch import ceil_div, power_of_two_from

MOST_ROWS_SIDE_BY_SIDE = 128  # With more, the halves of K fill the GPU if they run in turn
IN_8_BITS = Tile(64, 64, PART, 4, 3)  # the reference. A lower tile would get another instruction, with other bits
TABLE = 2**15  # bytes of static shared memory, for a code that has levels
# Triton asks for more shared memory than this only if its own part is larger. So beside a table, that must be larger.
USUAL_SHARED_MEMORY = 48 * 2**10


class Problem(NamedTuple):
    """Its rows and columns count lines, of which each has two if the halves of K run side by side."""

    kind: Literal["nibbles", "levels", "bytes", "8-bit rows"]
    rows: int  # with routes, those that a matrix usually has
    widths: tuple[int, ...]
    matrices: int  # that are read
    parts: int  # of a line
    scale_bytes: int  # that a stream holds for each part of a column, or of a row if that is in 8 bits
    turn: int = 0  # the parts of the first half, if the halves run in turn
    has_whole_blocks: bool = False  # all lines have the same whole number of parts, and the columns fill their groups


class Stream(NamedTuple):
    """A tile of gluon_stream.py."""

    rows: int
    columns: int
    parts: int  # in a step
    stages: int
    warps: int = 4
    is_tall: bool = True
    registers: int | None = None  # with a limit, the assembler reads ahead. Without one, it saves registers
    lags: bool = False
    turn: int = 0  # the steps of the first half, if the halves run in turn
    in_blocks: bool = False  # whether the tensor memory accelerator reads the operands
    alternates: bool = False  # whether each column and each row in 8 bits is two lines

    def options(self) -> dict[str, Any]:
        names = "ROWS", "COLUMNS", "PARTS", "STAGES", "num_warps", "IS_TALL", "maxnreg", "LAGS", "TURN"
        return dict(zip(names, self[:-2], strict=True))


class Pieces(NamedTuple):
    """A tile of gluon_tiles.py."""

    pieces: int
    stages: int
    rows: int = 128


def choose(chip: Chip, problem: Problem, may_store_tiles: bool) -> Iterator[Stream | Pieces]:
    """The hand-scheduled kernels that suit it, the quickest first."""
    if problem.kind == "8-bit rows":
        if chip.runs_gluon and may_store_tiles and (pieces := _pieces(chip, problem)):
            yield pieces
        streams = [_in_8_bits(chip, problem)] if chip.runs_gluon else []
    elif chip.runs_gluon:
        streams = [first := _decoding(chip, problem), Stream(min(first.rows, 64), 64, 1, 4)]
    else:
        streams = [Stream(_height(problem, 32), 64, 2, 3, 4, False, 128)]
    if problem.turn:  # which is no whole number of longer steps, or leaves them no room beside the scales of all K
        streams = [each._replace(parts=1, stages=each.stages * each.parts, turn=problem.turn) for each in streams]
    if chip.runs_gluon and problem.has_whole_blocks and _gains_by_blocks(streams[0], problem):
        streams.insert(0, streams[0]._replace(in_blocks=True))
    yield from filter(None, (_with_fitting_stages(each, chip, problem) for each in streams))


def tiles(M: int, itemsize: int) -> list[Tile]:
    """For `multiply`, by the size of the rows' elements."""
    if itemsize == 1:
        return [IN_8_BITS]
    few = Tile(16, 32, 128, 2, 3) if itemsize == 2 else Tile(16, 32, 32, 2, 4)
    return [few] * (M <= 16) + [reference_tile(itemsize)]


def _height(problem: Problem, most: int) -> int:
    return min(max(power_of_two_from(problem.rows), 8), most)


def _rounds(chip: Chip, problem: Problem, rows: int, columns: int) -> int:
    """The most programs that a processor gets."""
    across = sum(ceil_div(N, columns) for N in problem.widths)
    return ceil_div(problem.matrices * ceil_div(problem.rows, rows) * across, chip.processors)


def _decoding(chip: Chip, problem: Problem) -> Stream:
    """While each program can have a processor, it takes over half of its memory, so that no two share one."""
    kind, rows = problem.kind, _height(problem, 128)
    narrow, wide = (_rounds(chip, problem, rows, columns) for columns in (64, 128))
    if rows > 32:
        return Stream(rows, 64, 1, 4) if narrow == 1 else Stream(rows, 128, 2, 2, 8)
    if narrow == 1 and rows == 8:
        return Stream(8, 64, 4, {"nibbles": 5, "levels": 4, "bytes": 3}[kind], 4, False, 255)
    if narrow == 1:
        has_room = kind == "nibbles" or (kind == "levels" and rows == 16)
        return Stream(rows, 64, 4, 4 if has_room else 3, lags=has_room)
    if narrow == 2 and (rows > 8 or kind != "bytes"):
        stages = 4 if kind == "nibbles" else 3  # over a third of the memory, or an idle processor would take three
        return (
            Stream(8, 64, 4, stages, 4, False, 255) if rows == 8 else Stream(rows, 64, 2, stages, lags=kind != "bytes")
        )
    if rows <= {"nibbles": 8, "levels": 0, "bytes": 16}[kind]:
        return Stream(rows, 32, 2, 3, 2, False, 128)
    if 1.12 * narrow < 2 * wide:  # a tile twice as wide takes 1.8 times as long
        return Stream(rows, 64, 2, 2 if kind == "levels" else 3)
    if rows == 16 and kind != "bytes":
        return Stream(16, 128, 1, 5, lags=True) if kind == "levels" else Stream(16, 128, 2, 3, lags=True)
    return Stream(rows, 128, 2, 2) if rows <= 16 else Stream(rows, 128, 1, 4, 8)


def _in_8_bits(chip: Chip, problem: Problem) -> Stream:
    """Half of the processors cannot use all of the memory's bandwidth, so a narrow layer gets twice the programs."""
    rows = _height(problem, 64)
    if problem.matrices == 1 and problem.rows <= rows and _rounds(chip, problem, rows, 32) == 1:
        lines = max(power_of_two_from(2 * problem.rows), 8)
        return Stream(lines, 64, *{32: (2, 6), 64: (2, 5), 128: (1, 6)}.get(lines, (4, 4)), alternates=True)
    if _rounds(chip, problem, rows, 64) == 1:
        return Stream(rows, 64, 4, 4) if rows <= 16 else Stream(rows, 64, 2, 5)
    if problem.rows > 64:
        return Stream(64, 128, 1, 4, 8)
    return Stream(16, 128, 2, 3, 8) if rows == 16 else Stream(rows, 64, 2, 3)


def _gains_by_blocks(stream: Stream, problem: Problem) -> bool:
    """Blocks spare the warps their copies. Where the memory is the limit, their longer runs are quicker."""
    if problem.kind == "8-bit rows":
        return stream.rows >= 64 and not stream.alternates
    return stream.warps > 2 or stream.rows > 8


def _pieces(chip: Chip, problem: Problem) -> Pieces | None:
    """Siblings have a launch each, so a narrow one needs many rows."""
    if problem.rows <= 128 or (problem.rows <= 512 and min(problem.widths) < 4096):
        return None
    widest = problem._replace(widths=(max(problem.widths),))
    return Pieces(2, 4) if 1.88 * _rounds(chip, widest, 128, 256) <= _rounds(chip, widest, 128, 128) else Pieces(1, 6)


def _with_fitting_stages(stream: Stream, chip: Chip, problem: Problem) -> Stream | None:
    is_8_bits, table = problem.kind == "8-bit rows", TABLE * (problem.kind == "levels")
    code_bytes = PART if is_8_bits or problem.kind == "bytes" else PART // 2
    stage = stream.parts * (stream.columns * code_bytes + stream.rows * PART * (1 if is_8_bits else 2))
    scales = problem.scale_bytes * (stream.rows if is_8_bits else stream.columns)
    room = chip.shared_memory - table - scales * power_of_two_from(max(problem.parts, stream.parts)) - 2048
    least = (USUAL_SHARED_MEMORY - scales * problem.parts) // stage + 1 if table else 0
    stages = min(max(stream.stages, least), room // stage)
    return stream._replace(stages=stages) if stages >= max(least, 2) else None
