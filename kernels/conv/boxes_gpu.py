"""Launches gluon_boxes.py, for the convolutions that it suits."""

import functools
import itertools
import math

from torch import Tensor

from bi_compile.kernels.matmul.schedule import Tile
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.launch import Launch, ceil_div, tma_strides

LEAST_TERMS = 2**30  # of all outputs together. With fewer, it saves too little for the time that its builds take
# With the time that each takes for a step.
TILES = {
    Tile(64, 64, 64, 4, 6): 0.55,
    Tile(64, 128, 64, 4, 4): 0.68,
    Tile(128, 64, 64, 4, 4): 0.7,
    Tile(128, 128, 64, 4, 6): 1.0,
    Tile(256, 64, 64, 8, 4): 1.2,
    Tile(256, 128, 64, 8, 3): 1.97,
}


def suits(out: Tensor, x: Tensor, weight: Tensor, geometry: tuple[int, ...], chip: Chip) -> bool:
    """Zeros fill a tap's last step, which moves no term into another group of a tensor core."""
    channels, has_steps_of_one = x.shape[4], {*geometry[:3], *geometry[9:]} == {1}
    has_its_channels = channels == weight.shape[4] and channels % 16 == 0 and min(channels, len(weight)) >= 48
    is_readable = x.itemsize == 2 and x.numel() > 0 and all(tma_strides(each) for each in (out, x, weight))
    return chip.runs_gluon and has_steps_of_one and has_its_channels and is_readable and out[..., 0].numel() < 2**31


@functools.lru_cache(maxsize=4096)
def box_for(sizes: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """Of the boxes of `rows` places, the widest that covers `sizes` nearly as well as any. Each is a build."""
    sides = [2**power for power in range(rows.bit_length())]
    boxes = [(rows // math.prod(each), *each) for each in itertools.product(sides, repeat=3) if math.prod(each) <= rows]
    counts = {box: math.prod(map(ceil_div, sizes, box)) for box in boxes}
    most = 1.1 * min(counts.values())
    return max((box for box in boxes if counts[box] <= most), key=lambda box: box[::-1])


def choose_tile(out: Tensor, chip: Chip) -> Tile:
    def time(tile: Tile) -> float:
        boxes = math.prod(map(ceil_div, out.shape, box_for(out.shape[:4], tile.rows)))
        return ceil_div(boxes * ceil_div(out.shape[4], tile.columns), chip.processors) * TILES[tile]

    return min(TILES, key=time)


def plan(
    chip: Chip, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple[int, ...], tile: Tile,
    box: tuple[int, ...],
) -> Launch:  # fmt: skip
    from bi_compile.kernels.conv.gluon_boxes import convolve_boxes
    from bi_compile.kernels.runtime.gluon import descriptor

    (outputs, *taps, channels), boxes = weight.shape, [*map(ceil_div, out.shape, box)]
    filters = (outputs, math.prod(taps), channels), (math.prod(taps) * channels, channels, 1)
    operands = (
        descriptor(out, out.shape, tma_strides(out), [*box, tile.columns]),
        descriptor(x, x.shape, tma_strides(x), [*box, tile.depth]),
        descriptor(weight, *filters, [tile.columns, 1, tile.depth]),
    )
    tiles, is_paired = math.prod(boxes) * ceil_div(outputs, tile.columns), tile.rows * tile.columns < 128 * 128
    arguments = *operands, bias, tiles, *boxes[1:], outputs, ceil_div(channels, tile.depth)
    options = {"GEOMETRY": geometry, "TAPS": tuple(taps), "STAGES": tile.stages, "num_warps": tile.warps}
    options |= {"maxnreg": 128 if is_paired else 168, "enable_fp_fusion": False, "launch_pdl": True}
    return Launch(convolve_boxes, (min(tiles, chip.processors * (1 + is_paired)),), arguments, options)
