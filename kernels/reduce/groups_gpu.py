"""The kernels of `group_means`. Programs join their integers with atomics, for which order does not matter.

Rounding never reverses two values, so a group's highest and lowest value also give the largest term of the later sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bi_compile.kernels.reduce.triton_steps import larger, max_or_nan, on_grid, special_terms, sum_from_grid
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import ROUNDING, Launch, ceil_div, starting, wait_for_operands
from bi_compile.kernels.runtime.launcher import Launcher, scratch

CHANNELS, POSITIONS, GROUPS = tl.constexpr(64), tl.constexpr(64), tl.constexpr(128)  # of a tile
FIELDS = tl.constexpr(5)  # of a group: the ranks of its highest value and of the lowest one's negative, and three sums
PROGRAMS = 2  # for each processor. With more, the atomics wait for each other


@triton.jit
def _rank(x):  # type: ignore[no-untyped-def]
    """An integer in the order of the values, NaN last, and above 0."""
    bits = tl.where(x == x, x.to(tl.int32, bitcast=True), 0x7FFFFFFF).to(tl.int64)
    return tl.where(bits < 0, ~bits, bits + 2**31)


@triton.jit
def _ranked(rank):  # type: ignore[no-untyped-def]
    return tl.where(rank < 2**31, ~rank, rank - 2**31).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _extremes(fields):  # type: ignore[no-untyped-def]
    return _ranked(tl.load(fields)), -_ranked(tl.load(fields + 1))


@triton.jit
def _largest(high, low):  # type: ignore[no-untyped-def]
    return larger(high.to(tl.int32, bitcast=True) & 0x7FFFFFFF, low)


@triton.jit
def _mean(total, high, low, count):  # type: ignore[no-untyped-def]
    return sum_from_grid(tl.load(total), _largest(high, low), special_terms(high) + special_terms(low), count)


@triton.jit(do_not_specialize=["total", "count"])
def begin_or_end(out, state, total, count, EARLY: tl.constexpr):  # type: ignore[no-untyped-def]
    """Clears the `total` groups' fields, or with `out` turns them into the means of `count` terms."""
    groups = tl.minimum(tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS), total - 1)[:, None]
    fields = state + groups * FIELDS
    wait_for_operands(EARLY)
    if out is None:
        for field in tl.static_range(FIELDS):
            tl.store(fields + field, 0)
    else:
        high, low = _extremes(fields)
        center = _mean(fields + 2, high, low, count)
        high, low = high - center, low - center
        tl.store(out + groups, center)
        tl.store(out + groups + total, _mean(fields + 3, high * high, low * low, count))
        tl.store(out + groups + total + total, _mean(fields + 4, high, low, count))


@triton.jit(do_not_specialize=["groups", "width", "length", "span", "count"])
def pass_over_groups(  # type: ignore[no-untyped-def]
    state, x, channels, groups, width, length, span, count, x_sample, x_channel, x_position,
    PASS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Pass 0 finds the extremes, 1 the sum, and 2 the sums around the mean. A program takes `span` positions."""
    tiles, spans = tl.cdiv(channels, CHANNELS), tl.cdiv(length, span)
    sample, start = (tl.program_id(0) // tiles // spans).to(tl.int64), tl.program_id(0) // tiles % spans * span
    channel = (tl.program_id(0) % tiles * CHANNELS + tl.arange(0, CHANNELS))[:, None]
    fields = state + (sample * groups + tl.minimum(channel // width, groups - 1)) * FIELDS
    x, exists, stop = x + sample * x_sample + channel.to(tl.int64) * x_channel, channel < channels, start + span
    wait_for_operands(EARLY)
    if PASS == 0:
        first = tl.full((CHANNELS, POSITIONS), float("-inf"), tl.float32)
    else:
        first = tl.zeros((CHANNELS, POSITIONS), tl.int64)
        high, low = _extremes(fields)
    second = first
    if PASS == 2:
        center = _mean(fields + 2, high, low, count)
        high, low = high - center, low - center
    for place in range(start, tl.minimum(stop, length), POSITIONS):
        positions = place + tl.arange(0, POSITIONS)[None, :]
        inside = positions < length
        terms = tl.load(x + positions.to(tl.int64) * x_position, exists & inside, 0.0).to(tl.float32)
        if PASS == 0:
            first = tl.where(inside, max_or_nan(first, terms), first)
            second = tl.where(inside, max_or_nan(second, -terms), second)
        elif PASS == 1:
            first += on_grid(terms, _largest(high, low))
        else:
            terms = tl.where(inside, terms - center, 0.0)
            first += on_grid(terms * terms, _largest(high * high, low * low))
            second += on_grid(terms, _largest(high, low))
    if PASS == 0:
        tl.atomic_max(fields, _rank(tl.reduce(first, 1, max_or_nan, keep_dims=True)), exists, "relaxed")
        tl.atomic_max(fields + 1, _rank(tl.reduce(second, 1, max_or_nan, keep_dims=True)), exists, "relaxed")
    else:
        tl.atomic_add(fields + 1 + PASS, tl.sum(first, 1, keep_dims=True), exists, "relaxed")
    if PASS == 2:
        tl.atomic_add(fields + 4, tl.sum(second, 1, keep_dims=True), exists, "relaxed")


def plan(out: Tensor, x: Tensor, chip: Chip) -> list[Launch]:
    """`x` is [batch, channels, positions]."""
    (batch, channels, length), groups = x.shape, out.shape[2]
    state, width = scratch(x, (batch * groups, FIELDS.value), torch.int64), channels // groups
    tiles, options = (
        batch * ceil_div(channels, CHANNELS.value),
        ROUNDING | starting(chip.overlaps_launches) | {"num_warps": 8},
    )
    span = ceil_div(length, max(PROGRAMS * chip.processors // tiles, 1) * POSITIONS.value) * POSITIONS.value
    arguments = state, x, channels, groups, width, length, span, width * length, *x.stride()
    grid, of_groups = (tiles * ceil_div(length, span),), (ceil_div(len(state), GROUPS.value),)
    begin, end = (
        Launch(begin_or_end, of_groups, (each, state, len(state), width * length), options) for each in (None, out)
    )
    return [begin, *(Launch(pass_over_groups, grid, arguments, options | {"PASS": each}) for each in range(3)), end]


@Launcher
def launcher(chip: Chip, out: Tensor, x: Tensor) -> list[Launch]:
    return first_to_fit([plan(out, x, chip)], chip)
