"""Convolution as an implicit matrix product: its rows are output positions, read from the input as they are needed."""

import functools
import math
from collections import namedtuple
from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from bi_compile.kernels.conv import boxes_gpu
from bi_compile.kernels.conv.op import is_depthwise
from bi_compile.kernels.matmul.gpu import matmul_into, require_chains
from bi_compile.kernels.matmul.k_loop import k_loop
from bi_compile.kernels.matmul.precision import CHAIN
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.first_use import RESULTS, agree, is_sound, noise
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import (
    Launch,
    ceil_div,
    let_next_start,
    power_of_two_from,
    starting,
    wait_for_operands,
)
from bi_compile.kernels.runtime.launcher import Launcher

Image = namedtuple("Image", "samples rows positions sizes strides geometry taps wide")  # as a tile's rows see it


@triton.jit
def _source(position, tap, size, GEOMETRY: tl.constexpr, AXIS: tl.constexpr):  # type: ignore[no-untyped-def]
    """The input position that a tap reads along one axis, and whether there is one."""
    place = position * GEOMETRY[AXIS] - GEOMETRY[3 + AXIS] + tap * GEOMETRY[6 + AXIS]
    spacing: tl.constexpr = GEOMETRY[9 + AXIS]
    return place // spacing, (place >= 0) & (place < size * spacing) & (place % spacing == 0)


@triton.jit
def _gather(image, tap, channel, wanted):  # type: ignore[no-untyped-def]
    at_d, has_d = _source(image.positions[0], tap // (image.taps[2] * image.taps[1]), image.sizes[0], image.geometry, 0)
    at_h, has_h = _source(image.positions[1], tap // image.taps[2] % image.taps[1], image.sizes[1], image.geometry, 1)
    at_w, has_w = _source(image.positions[2], tap % image.taps[2], image.sizes[2], image.geometry, 2)
    if image.wide:
        at_d, at_h, at_w, channel = at_d.to(tl.int64), at_h.to(tl.int64), at_w.to(tl.int64), channel.to(tl.int64)
    place = at_d * image.strides[0] + at_h * image.strides[1] + at_w * image.strides[2] + channel * image.strides[3]
    return tl.load(image.samples + place, image.rows & has_d & has_h & has_w & wanted, 0.0)


@triton.jit
def _load_patches(operand, cursor, step):  # type: ignore[no-untyped-def]
    """`operand` is an Image, the places of one step, the group's first channel, its number of channels, K and DEPTH."""
    places, first = operand[1], operand[2]
    CHANNELS: tl.constexpr = operand[3]
    DEPTH: tl.constexpr = operand[5]
    if CHANNELS % DEPTH == 0:  # one tap for the whole step, so each row is one dense read
        tap, channel, wanted = step // (CHANNELS // DEPTH), first + step % (CHANNELS // DEPTH) * DEPTH + places, True
    else:
        k = step * DEPTH + places
        tap, channel, wanted = k // CHANNELS, first + k % CHANNELS, k < operand[4]
    return _gather(operand[0], tap, channel, wanted), cursor


@triton.jit
def _load_filters(operand, cursor, step):  # type: ignore[no-untyped-def]
    filters, exists, places, K = operand
    k = step * places.shape[0] + places
    return tl.load(filters + k, exists & (k < K), 0.0), cursor


@triton.jit(do_not_specialize=["M", "steps"])
def convolve(  # type: ignore[no-untyped-def]
    out, x, weight, bias, M, steps, out_d, out_h, out_w, in_d, in_h, in_w, x_batch, x_d, x_h, x_w, x_channel,
    GEOMETRY: tl.constexpr, TAPS: tl.constexpr, GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTHWISE: tl.constexpr, WIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """CHANNELS and OUTPUTS are those of one group. A DEPTHWISE program spans groups, and takes one tap at a time.

    WIDE counts positions in 64 bits.
    """
    K: tl.constexpr = TAPS[0] * TAPS[1] * TAPS[2] * CHANNELS
    WIDTH: tl.constexpr = GROUPS * OUTPUTS if DEPTHWISE else OUTPUTS
    column_tiles: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile, group = tl.program_id(0), 0
    if GROUPS > 1 and not DEPTHWISE:  # a grid's other axes end at 65,535
        tile, group = tile % (tl.num_programs(0) // GROUPS), tile // (tl.num_programs(0) // GROUPS)
    m = ((tile // column_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tile % column_tiles * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    n = (group * OUTPUTS + column).to(tl.int64)
    line = m if WIDE else m.to(tl.int32)  # a GPU divides 64-bit numbers slowly
    w, h = (line % out_w).to(tl.int32), (line // out_w % out_h).to(tl.int32)
    d = (line // out_w // out_h % out_d).to(tl.int32)
    x += (line // out_w // out_h // out_d).to(tl.int64) * x_batch
    accumulator: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    acc = tl.zeros((ROWS, COLUMNS), accumulator)
    places, sizes, strides, k = (d, h, w), (in_d, in_h, in_w), (x_d, x_h, x_w, x_channel), tl.arange(0, DEPTH)
    rows, columns = m < M, column < WIDTH
    let_next_start(EARLY)
    wait_for_operands(EARLY)
    if DEPTHWISE:
        for tap in range(steps):
            x_tile = _gather(Image(x, rows, places, sizes, strides, GEOMETRY, TAPS, WIDE), tap, n // OUTPUTS, columns)
            acc += x_tile.to(accumulator) * tl.load(weight + n * K + tap, columns, 0.0).to(accumulator)
    else:  # Triton keeps the constants in a tuple only if it is written out in the call
        acc = k_loop(
            acc, steps, _load_patches,
            (Image(x, rows, places, sizes, strides, GEOMETRY, TAPS, WIDE), k[None, :], group * CHANNELS, CHANNELS, K,
             DEPTH), (), _load_filters, (weight + n * K, columns, k[:, None], K), (), PRECISION,
        )  # fmt: skip
    if bias is not None:
        acc += tl.load(bias + n, columns).to(accumulator)
    tl.store(out + m * (GROUPS * OUTPUTS) + n, acc + 0.0, rows & columns)


def convolution_into(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple[int, ...], precision: str
) -> None:
    if geometry == _POINTWISE and weight[0].numel() == weight.shape[4] == x.shape[4] and out.shape[:4] == x.shape[:4]:
        matmul_into(out.flatten(0, 3), x.flatten(0, 3), weight.flatten(1).T, bias, precision)
    else:
        _launcher((out, x, weight.contiguous(), None if bias is None else bias.contiguous()), geometry, precision)


_POINTWISE = (1, 1, 1, 0, 0, 0, 1, 1, 1, 1, 1, 1)


@Launcher
def _launcher(chip: Chip, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> list[Launch]:
    launch, geometry = plan(chip, out, x, weight, bias, *settings), settings[0]
    if settings[1] == CHAIN:
        require_chains(x, CHAIN, chip)
        return first_to_fit([[launch]], chip)
    outputs = out.numel() // out.shape[4] * launch.options["OUTPUTS"]
    faster: Callable[..., Launch]
    kind: Hashable
    if out.numel() * weight[0].numel() >= boxes_gpu.LEAST_TERMS and boxes_gpu.suits(out, x, weight, geometry, chip):
        tile = boxes_gpu.choose_tile(out, chip)
        box = boxes_gpu.box_for(out.shape[:4], tile.rows)
        faster, kind = functools.partial(boxes_gpu.plan, geometry=geometry, tile=tile, box=box), (tile, box)
    elif x.itemsize == 2 and outputs >= 256 * launch.options["COLUMNS"] * chip.processors:
        faster, kind = lambda *operands: plan(*operands, *settings, is_plentiful=True), "plentiful"
    else:
        return first_to_fit([[launch]], chip)

    def check() -> bool:
        """On a corner of the image. What lies outside it counts as padding."""
        sides, corner = ([min(size, most) for size in each.shape[1:4]] for each, most in ((out, 16), (x, 32)))
        batch = ceil_div(RESULTS, math.prod(sides) * len(weight))
        own = noise(x, (batch, *sides, len(weight)), (batch, *corner, x.shape[4]), weight.shape)
        operands: Any = chip._replace(processors=3), *own, None if bias is None else noise(bias, bias.shape)[0]
        return agree(chip, own[:1], [[faster(*operands)]], [[plan(*operands, *settings)]])

    case = "convolution", kind, x.dtype, x.shape[4], weight.shape, bias is None, *settings
    is_faster = not is_depthwise(x, weight) and is_sound(x, case, check, by_hand=kind != "plentiful")
    return first_to_fit([[faster(chip, out, x, weight, bias) if is_faster else launch]], chip)


def plan(
    chip: Chip, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any, is_plentiful: bool = False
) -> Launch:
    """`settings` are the precision and, before it, the strides, paddings, dilations and spacings, three of each."""
    geometry, precision = settings
    channels, depthwise = weight.shape[4], is_depthwise(x, weight)
    groups, M, K = x.shape[4] // channels, out.numel() // out.shape[4], weight[0].numel()
    width = len(weight) if depthwise else len(weight) // groups
    columns = min(max(power_of_two_from(width), 16), {2: 128, 4: 64, 8: 32}[x.itemsize])
    columns = min(columns, 64) if precision == CHAIN else columns
    rows = 32 if depthwise or x.dtype == torch.float64 else 64
    depth, stages = 1 if depthwise else 64 if precision == "ieee" and x.itemsize == 2 and channels % 64 == 0 else 32, 3
    if is_plentiful:  # a photograph's few channels are read one by one, which a pipeline cannot do
        rows, depth, stages = (128, depth, stages) if channels >= 8 else (rows, 16, 1)
    tensors, extent = (out, x, weight, bias), sum(size * step for size, step in zip(x.shape, x.stride(), strict=True))
    options = {
        "TAPS": tuple(weight.shape[1:4]),
        "GEOMETRY": geometry,
        "GROUPS": groups,
        "CHANNELS": channels,
        "OUTPUTS": len(weight) // groups,
        "DEPTHWISE": depthwise,
        "WIDE": max(M, extent) >= 2**30,
        "ROWS": rows,
        "COLUMNS": columns,
        "DEPTH": depth,
        "PRECISION": precision,
        "num_warps": 8 if rows == 128 else 4,
        "num_stages": stages,
        "enable_fp_fusion": False,
    }
    grid = (ceil_div(M, rows) * ceil_div(width, columns) * (1 if depthwise else groups),)
    sizes = M, ceil_div(K, depth), *out.shape[1:4], *x.shape[1:4]
    return Launch(convolve, grid, (*tensors, *sizes, *x.stride()), options | starting(chip.overlaps_launches))
