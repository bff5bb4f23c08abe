"""The blocks of the attention kernel: those that are part of its arithmetic, and those that are free."""

from typing import NamedTuple

from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.fitting import LARGEST_GRID
from bi_compile.kernels.runtime.launch import ceil_div, power_of_two_from

SEGMENT = 256


class Arithmetic(NamedTuple):
    """The blocks that reach the bits. They follow the type and the head sizes, and nothing else."""

    keys: int
    dim: int
    value_dim: int

    @classmethod
    def of(cls, itemsize: int, dim: int, value_dim: int) -> "Arithmetic":
        dim, value_dim = (_block(size, widest=512 // itemsize) for size in (dim, value_dim))
        return cls(64 if itemsize == 2 and max(dim, value_dim) <= 128 else 32, dim, value_dim)


class Schedule(NamedTuple):
    """The choices that do not reach the bits."""

    rows: int
    warps: int
    stages: int
    split: bool  # one program for each segment
    overlapped: bool = False  # the simple tiles go to gluon_forward.py, if the operands suit it
    in_thirds: bool = False  # float32 products go through matmul/thirds.py, which only much work repays checking


PLAIN = Schedule(64, 4, 2, split=False)


def schedules(chip: Chip, itemsize: int) -> list[Schedule]:
    """Every schedule that `choose_schedule` can return."""
    usual = [Schedule(*shape, split) for shape in _shapes(chip, itemsize) for split in (False, True)]
    quickest = {2: [PLAIN._replace(overlapped=True)], 4: [usual[0]._replace(in_thirds=True)], 8: []}[itemsize]
    return usual + quickest * chip.runs_gluon


def choose_schedule(chip: Chip, itemsize: int, pairs: int, rows: int, keys: int) -> Schedule:
    """For `pairs` of a batch row and a key head, each with `rows` rows."""
    shapes = _shapes(chip, itemsize)
    filling = [shape for shape in shapes if shape[0] < 2 * rows and 2 * pairs * rows >= shape[0] * chip.processors]
    height, warps, stages = filling[-1] if filling else shapes[0]
    split = SEGMENT < keys <= SEGMENT * LARGEST_GRID[1] and pairs * ceil_div(rows, height) < chip.processors
    plentiful = chip.runs_gluon and pairs * rows >= 128 * chip.processors
    overlapped = plentiful and itemsize == 2 and keys > SEGMENT and rows >= 128
    return Schedule(height, warps, stages, split, overlapped, in_thirds=plentiful and itemsize == 4)


def plain(schedule: Schedule, itemsize: int) -> Schedule:
    """The one against which `schedule` is checked. It takes one tensor core instruction for every size."""
    return schedule._replace(rows=PLAIN.rows if itemsize == 2 else schedule.rows, overlapped=False, in_thirds=False)


def fallbacks(chip: Chip, schedule: Schedule) -> list[Schedule]:
    """`schedule`, and then those that need less of the chip."""
    lower = (schedule._replace(rows=rows, overlapped=False) for rows in heights(chip, schedule.rows))
    return list(dict.fromkeys((schedule, *lower)))


def heights(chip: Chip, rows: int) -> list[int]:
    """`rows` and its halves, as far as they are known to give its bits."""
    least = 64 if rows >= 64 and chip.has_tall_products else 16
    return [rows >> halvings for halvings in range((rows // least).bit_length())]


def _shapes(chip: Chip, itemsize: int) -> list[tuple[int, int, int]]:
    """Rows, warps and stages, from the fewest rows to the most."""
    if itemsize > 2:
        return [(32, 4, 2 if chip.shared_memory > 200_000 else 1)]
    return [(16, 4, 2), (64, 4, 2)]


class GradientBlocks(NamedTuple):
    """Of one backward kernel. They follow the chip, the type and the head sizes, and so never the batch."""

    rows: int
    step: int
    dim: int
    value_dim: int
    warps: int
    stages: int


def gradient_blocks(chip: Chip, itemsize: int, dim: int, value_dim: int) -> tuple[GradientBlocks, GradientBlocks]:
    """For the queries' gradients, and for those of the keys and values."""
    sizes = _block(dim, widest=256 // itemsize), _block(value_dim, widest=256 // itemsize)
    roomy = chip.shared_memory > 200_000
    if itemsize > 2 or max(dim, value_dim) > 128 or not roomy:
        small = GradientBlocks(64 if itemsize == 2 else 32, 32, *sizes, 4, 2 if roomy else 1)
        return small, small
    return GradientBlocks(128, 64, *sizes, 8, 3), GradientBlocks(64, 32, *sizes, 4, 3)


def overlaps_gradients(chip: Chip, itemsize: int, pairs: int, queries: int, keys: int) -> bool:
    """Whether gluon_backward.py has enough work, for `pairs` of a batch row and a head."""
    shortest = min(queries, keys)
    return chip.runs_gluon and itemsize == 2 and shortest > SEGMENT and pairs * shortest >= 128 * chip.processors


def _block(size: int, widest: int) -> int:
    return min(max(power_of_two_from(size), 16), widest)
