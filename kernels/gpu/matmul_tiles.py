"""Which tile a matrix product runs on. The choice follows the sizes at run time and changes no bit."""

from typing import Literal, NamedTuple

from bi_compile.kernels.gpu.chip import Chip


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    style: Literal["plain", "swapped", "tma", "persistent"] = "plain"


def reference_tile(itemsize: int) -> Tile:
    return Tile(64, 64, 32, 4, 3) if itemsize < 8 else Tile(32, 32, 32, 4, 2)


def choose_tile(chip: Chip, batches: int, M: int, N: int, itemsize: int, precision: str, tma: bool) -> Tile:
    if itemsize > 2:
        return reference_tile(itemsize)
    if M <= 16:
        return Tile(16, 64, 128, 4, 5, "swapped") if N > 2048 else Tile(16, 16, 512, 2, 4)
    if not tma:
        return Tile(64, 64, 64, 4, 4)
    if M <= 64:
        return Tile(64, 32, 256, 4, 4, "tma") if N <= 4096 else Tile(64, 64, 128, 4, 6, "tma")
    if M <= 256:
        return Tile(64, 128, 128, 4, 4, "tma")
    return Tile(128, 256, 64, 8, 3, "persistent")


def tiles(chip, itemsize, precision):
    return list(dict.fromkeys([reference_tile(itemsize)] + [choose_tile(chip, 1, M, N, itemsize, precision, t) for M in (1, 64, 256, 4096) for N in (64, 8192) for t in (False, True)]))
