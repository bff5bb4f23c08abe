"""Which kernel and tile a quantized product runs on. The choice follows the sizes at run time and changes no bit."""

from typing import Any, NamedTuple

from bi_compile.kernels.matmul.schedule import Tile, reference_tile
from bi_compile.kernels.quantized.weight import PART
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.launch import ceil_div, power_of_two_from

MOST_FUSED_ROWS = 512  # With more, a weight is decoded once, and not once for each tile of rows
IN_8_BITS = Tile(64, 64, PART, 4, 3)  # the reference. A lower tile would get another instruction, with other bits


class Stream(NamedTuple):
    """A tile of gluon_stream.py."""

    rows: int
    columns: int
    parts: int  # in a step
    stages: int
    warps: int = 4
    is_tall: bool = True
    swap: bool = False
    lut: bool = False
    regs: int | None = None
    ahead: bool = False

    def options(self) -> dict[str, Any]:
        names = "ROWS", "COLUMNS", "PARTS", "STAGES", "num_warps", "IS_TALL", "SWAP", "LUT", "maxnreg", "AHEAD"
        return dict(zip(names, self, strict=True))


class Pieces(NamedTuple):
    """A tile of gluon_tiles.py."""

    pieces: int
    stages: int
    rows: int = 128


def choose_pieces(chip: Chip, M: int, widths: list[int]) -> Pieces | None:
    return Pieces(2, 4) if chip.runs_gluon and M > 256 else None


def choose_streams(chip: Chip, M: int, widths: list[int], is_routed: bool, bits: int, is_8_bits: bool) -> list[Stream]:
    return [Stream(min(max(power_of_two_from(M), 8), 64), 64, 2, 3)] if chip.runs_gluon else []


def choose_tiles(M: int, itemsize: int) -> list[Tile]:
    """For `multiply`, by the size of the rows' elements."""
    if itemsize == 1:
        return [IN_8_BITS]
    few = Tile(16, 32, 128, 2, 3) if itemsize == 2 else Tile(16, 32, 32, 2, 4)
    return [few] * (M <= 16) + [reference_tile(itemsize)]
