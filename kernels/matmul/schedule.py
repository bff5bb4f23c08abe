"""Which tile a matrix product runs on. The choice follows the sizes at run time and changes no bit.

float32 is the exception: bf16x6 sums its six partial products for each step, so its tiles are 32 deep or are cut
into such parts, and none is swapped. Each ladder runs from small tiles to large ones;
`python -m benchmarks.tiles` measures them.
"""

import functools
from typing import Any, Literal, NamedTuple

import triton

from bi_compile.kernels.matmul.op import FEW
from bi_compile.kernels.matmul.precision import CHAIN
from bi_compile.kernels.runtime.chip import TRITON, Chip
from bi_compile.kernels.runtime.launch import ceil_div


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    style: Literal["plain", "swapped", "general", "tma", "two parts", "persistent"] = "plain"

    def options(self) -> dict[str, Any]:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}


class Problem(NamedTuple):
    batches: int
    M: int
    N: int
    K: int
    itemsize: int
    streams: bool  # K is long, and both operands can be read in aligned 16-byte pieces
    tma: bool  # they are single matrices too, on a chip that has the accelerator
    tma_store: bool  # and the result is 16 bits wide, with aligned rows


PAIRED = Tile(16, 16, 512, 2, 4)  # two of these share a processor at no cost
FEW_ROWS = [
    Tile(16, 8, 512, 1, 5),
    PAIRED,
    Tile(16, 64, 256, 4, 4, "swapped"),
    Tile(16, 64, 128, 4, 5, "swapped"),
    Tile(32, 64, 128, 4, 5, "swapped"),
]
TMA = [
    Tile(64, 16, 256, 4, 5, "tma"),
    Tile(64, 32, 256, 4, 4, "tma"),
    Tile(64, 64, 128, 4, 6, "tma"),
    Tile(64, 128, 128, 4, 4, "tma"),
    Tile(64, 192, 64, 4, 7, "two parts"),
]
STORED_BY_TMA = [Tile(128, 128, 64, 4, 6, "persistent"), Tile(128, 256, 64, 8, 4, "persistent")]
STORED_PLAINLY = [Tile(128, 128, 64, 8, 6, "tma"), Tile(128, 256, 64, 8, 4, "tma")]
ACTIVATED = Tile(128, 256, 64, 8, 3)  # of gluon_activated.py
STREAMING = [Tile(64, 32, 128, 4, 4), Tile(64, 64, 64, 4, 4), Tile(64, 128, 64, 4, 4), Tile(128, 128, 64, 4, 3)]
ANY_LAYOUT = [Tile(16, 32, 64, 4, 3), Tile(64, 64, 32, 4, 3), Tile(128, 128, 32, 8, 3)]
FLOAT32 = [
    Tile(16, 16, 32, 2, 8),
    Tile(64, 16, 32, 4, 6),
    Tile(64, 32, 32, 4, 5),
    Tile(64, 64, 32, 4, 4),
    Tile(64, 128, 32, 4, 3),
]
# Each warp takes a part of a step. With each tile stands the number of its programs that a processor is given.
IN_PARTS = {
    Tile(16, 8, 512, 16, 3): 1,
    Tile(16, 16, 512, 16, 3): 1,
    Tile(16, 32, 256, 8, 4): 1,
    Tile(16, 32, 256, 8, 3): 2,
    Tile(16, 32, 128, 4, 3): 6,
}
LOWEST = 8  # rows, to which those are cut if that is enough. They then have half as much to split into thirds
# One kernel for all sizes and strides, where Triton's build of another would cost far more than it could ever save.
GENERAL = Tile(16, 16, 32, 2, 1, "general")
MOST_GENERAL_OUTPUTS = 2**20
FLOAT64 = [Tile(32, 32, 32, 4, 2)]
CHAINS = [Tile(4, 32, 32, 1, 4), Tile(16, 32, 32, 4, 3), Tile(64, 64, 32, 4, 3), Tile(64, 128, 16, 4, 3)]
TERM_BY_TERM = Tile(32, 32, 1, 4, 1)  # a chain without Triton's product


class Stream(NamedTuple):
    """A tile of gluon_kernel.py."""

    rows: int
    columns: int
    depth: int
    stages: int
    is_tall: bool = True  # whether it takes Hopper's instruction, and not Ampere's

    def programs(self, widths: list[int]) -> int:
        return sum(ceil_div(N, self.columns) for N in widths)


PART = 64  # terms of a stream, which fill one line of shared memory
TALL = 64  # the columns of one instruction. A narrower stream reads on past its own, and drops those sums
# Two programs on one processor share its tensor cores. So the first two of a ladder, which serve while each program can
# have a processor, take over half of its memory. The last leaves room for another program.
STREAMS = {
    8: [Stream(8, 32, 512, 4), Stream(8, 64, 256, 5), Stream(8, 64, 256, 3)],
    16: [Stream(16, 32, 512, 4), Stream(16, 64, 256, 5), Stream(16, 64, 128, 4)],
    32: [Stream(32, 32, 256, 5), Stream(32, 64, 256, 4), Stream(32, 64, 128, 4)],
}
# For that instruction, a narrower stream needs a view of shared memory that spans two parts. Triton 3.8 has none.
VIEWS_MAY_GROW = TRITON == (3, 6)
NARROW_CAN_BE_TALL = VIEWS_MAY_GROW or TRITON >= (3, 9)


class Chains(NamedTuple):
    """A tile of gluon_chains.py."""

    rows: int
    columns: int
    pieces: int  # of 16 bytes, in a part. A thread holds a part of each of its lines
    parts: int  # in one step along K
    stages: int
    lanes: int  # those of a warp that lie along the rows
    warps: tuple[int, int]

    def programs(self, M: int, widths: list[int]) -> int:
        return ceil_div(M, self.rows) * sum(ceil_div(N, self.columns) for N in widths)


# With few rows, a thread has one output, and the time goes into its chain. With many, it has 64.
FEW_CHAINS = [Chains(1, 32, 8, 2, 3, 1, (1, 1)), Chains(4, 32, 8, 2, 4, 1, (4, 1)), Chains(16, 32, 8, 1, 6, 2, (2, 2))]
MANY_CHAINS = [FEW_CHAINS[-1], Chains(64, 64, 4, 1, 4, 4, (2, 2)), Chains(128, 64, 4, 1, 3, 4, (4, 1))]


class Row(NamedTuple):
    """A tile of gluon_row.py."""

    columns: int
    parts: int  # in a step
    steps: int  # in a round
    stages: int
    warps: int

    def programs(self, widths: list[int]) -> int:
        return sum(ceil_div(N, self.columns) for N in widths)


ONE_ROW = [Row(8, 16, 8, 4, 8), Row(16, 8, 16, 4, 8), Row(16, 4, 16, 4, 4)]
SHORTEST_ROW = 2048  # terms, which fill a round of the last
ByHand = Stream | Chains | Row


def choose_by_hand(chip: Chip, precision: str, M: int, K: int, widths: list[int], itemsize: int) -> ByHand | None:
    """For linear layers of one input."""
    if precision == CHAIN and K % 16 == 0 and not triton.knobs.runtime.interpret:
        if M <= FEW:
            return next((each for each in FEW_CHAINS if 2 * each.rows > M), FEW_CHAINS[-1])
        small, middle, large = MANY_CHAINS
        waves = middle.programs(M, widths) / chip.processors
        return small if waves < 0.5 else middle if waves < 4 else large
    if precision == "bf16x6" and chip.runs_gluon and M == 1 and K % 16 == 0 and K >= SHORTEST_ROW:
        return _first_in_one_wave(ONE_ROW, widths, chip)
    if precision == CHAIN or not (chip.runs_gluon and itemsize == 2 and M <= FEW and K % PART == 0):
        return None
    choice = _first_in_one_wave(next(each for rows, each in STREAMS.items() if rows >= M), widths, chip)
    return choice if choice.columns == TALL or NARROW_CAN_BE_TALL else choice._replace(is_tall=False)


def _first_in_one_wave(ladder: list[Any], widths: list[int], chip: Chip) -> Any:
    return next((each for each in ladder if each.programs(widths) <= chip.processors), ladder[-1])


def reference_tile(itemsize: int) -> Tile:
    """The tile that fits every chip, and against which the others are checked."""
    return Tile(64, 64, 32, 4, 3) if itemsize < 8 else FLOAT64[0]


def tiles(chip: Chip, itemsize: int) -> list[Tile]:
    """Every tile that `choose_tile` can return for the tensor cores, the reference first."""
    halves = FEW_ROWS + STREAMING + ANY_LAYOUT + (TMA + STORED_BY_TMA + STORED_PLAINLY if chip.has_tma else [])
    singles = [*FLOAT32, *IN_PARTS, *(each._replace(rows=LOWEST) for each in IN_PARTS), GENERAL]
    ladder = [reference_tile(itemsize), *{2: halves, 4: singles, 8: FLOAT64}[itemsize]]
    return list(dict.fromkeys(_trimmed(tile, chip, itemsize) for tile in ladder))


@functools.lru_cache(maxsize=4096)
def choose_tile(chip: Chip, problem: Problem, precision: str) -> Tile:
    """The smallest tile that covers the result in one wave of programs, or else the largest that its rows can use."""

    def waves(tile: Tile) -> int:
        programs = problem.batches * ceil_div(problem.M, tile.rows) * ceil_div(problem.N, tile.columns)
        paired = tile == PAIRED and tile.rows >= problem.M
        return ceil_div(programs, chip.processors * IN_PARTS.get(tile, 2 if problem.itemsize > 2 or paired else 1))

    ladder = _ladder(problem, precision)
    if precision == "bf16x6" and problem.streams and problem.K > 128:
        ladder = [*IN_PARTS, *(ladder[2:] if problem.M > 48 else [])]
    choice = next((tile for tile in ladder if waves(tile) == 1), ladder[-1])
    if choice.columns == 256 and waves(ladder[-2]) < 1.85 * waves(choice):  # a tile twice as wide takes 1.85 as long
        choice = ladder[-2]
    if choice in IN_PARTS and problem.M <= LOWEST:
        choice = choice._replace(rows=LOWEST)
    return _trimmed(choice, chip, problem.itemsize)


def routed_tile(itemsize: int, rows: int, streams: bool) -> Tile:
    """For products of about `rows` rows each, whose true sizes are known only on the device."""
    if itemsize > 2 or not streams:
        return reference_tile(itemsize)
    return Tile(16, 64, 128, 4, 4) if rows <= 16 else STREAMING[2] if rows <= 128 else STREAMING[3]


def routed_chains(rows: int) -> Tile:
    return next((tile for tile in CHAINS[:2] if tile.rows >= rows), CHAINS[2])


def _ladder(problem: Problem, precision: str) -> list[Tile]:
    outputs = problem.batches * problem.M * problem.N
    if problem.itemsize == 4 and GENERAL.depth >= problem.K and outputs <= MOST_GENERAL_OUTPUTS:
        ladder = [GENERAL]  # as for the angles of a rotary embedding
    elif precision == CHAIN:
        ladder = CHAINS
    elif problem.itemsize > 2:
        ladder = FLOAT32 if problem.itemsize == 4 else FLOAT64
    elif not problem.streams:
        ladder = ANY_LAYOUT
    elif problem.M <= FEW:
        ladder = FEW_ROWS
    elif problem.tma:
        ladder = TMA + (STORED_BY_TMA if problem.tma_store else STORED_PLAINLY)
    else:
        ladder = STREAMING
    return [tile for tile in ladder if tile.rows < 2 * problem.M or tile.rows == ladder[0].rows]


def _trimmed(tile: Tile, chip: Chip, itemsize: int) -> Tile:
    """Without the stages whose operands alone would not fit. That spares `fitted` from compiling them to find out."""
    stage = (tile.rows + tile.columns) * tile.depth * itemsize
    return tile._replace(stages=min(tile.stages, (chip.shared_memory - 1024) // stage))
