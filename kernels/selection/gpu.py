"""The top k of each row, by ranks: distinct integers in the order of the stable sort.

A row is cut into groups of WIDTH elements. The k best of the groups' maxima come before all the elements of any other
group, so one program finds the top k among those groups.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import (
    Launch,
    ceil_div,
    let_next_start,
    power_of_two_from,
    starting,
    wait_for_operands,
)
from bi_compile.kernels.runtime.launcher import Launcher, scratch
from bi_compile.kernels.sampling import triton_search as search
from bi_compile.kernels.sampling import triton_steps as steps
from bi_compile.kernels.selection.op import LONG_ROW

MOST_GROUPS, LARGEST_K, MOST_CANDIDATES = 2048, 128, 16384
ELEMENTS_IN_A_PART, RANKS_FOR_A_WARP = 2048, 512


@triton.jit
def _ranks_at(row, stride, size, indices):  # type: ignore[no-untyped-def]
    """By sign and magnitude, as in PyTorch's radix sort. A conversion to float32 could lose those of a NaN."""
    x = tl.load(row + indices.to(tl.int64) * stride, indices < size, 0.0)
    bits = x.to(tl.int32, bitcast=True) if x.dtype == tl.float32 else x.to(tl.int16, bitcast=True).to(tl.int32) << 16
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    ranks = ordered.to(tl.int64) << steps.INDEX_BITS | (steps.LAST_INDEX - indices)
    return tl.where(indices < size, ranks, steps.ABSENT)


@triton.jit
def rank_groups(  # type: ignore[no-untyped-def]
    maxima, x, row_stride, stride, size,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, PART: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    let_next_start(EARLY)
    wait_for_operands(EARLY)
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * PART + tl.arange(0, PART)
    ranks = _ranks_at(x + row * row_stride, stride, size, steps.indices_in(groups, WIDTH))
    tl.store(maxima + row * GROUPS + groups, tl.max(tl.max(steps.in_slices(ranks), 0), 1))


@triton.jit
def _best(ranks, best, low, k, spare, K: tl.constexpr):  # type: ignore[no-untyped-def]
    """From k to K of them in any order, by way of `spare`, and the lowest of those. At least k reach `low`."""
    cut = search.bisect(ranks, None, best, low, best, k, K - k, False, 1)
    count = search.pack(spare, ranks, ranks >= cut)
    tl.debug_barrier()
    return search.ranks_from(spare, 0, count, K), cut


@triton.jit(do_not_specialize=["k"])
def select_in_groups(  # type: ignore[no-untyped-def]
    values, indices, spare, maxima, x, row_stride, stride, size, k,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, K: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    wait_for_operands(EARLY)
    row = tl.program_id(0).to(tl.int64)
    x, spare = x + row * row_stride, spare + row * 2 * K
    tops = search.ranks_from(maxima + row * GROUPS, 0, tl.cdiv(size, WIDTH), GROUPS)
    best = tl.max(tops)
    leaders, low = _best(tops, best, tl.full((), steps.ABSENT + 1, tl.int64), k, spare, K)
    groups = tl.where(leaders == steps.ABSENT, GROUPS, steps.index_of(leaders) // WIDTH)
    candidates = _ranks_at(x, stride, size, groups[:, None] * WIDTH + tl.arange(0, WIDTH))
    ranks, _ = _best(tl.reshape(candidates, (K * WIDTH,)), best, low, k, spare + K, K)
    places = tl.sum((ranks[:, None] > ranks[None, :]).to(tl.int32), 0)
    chosen = steps.index_of(ranks).to(tl.int64)
    tl.store(values + row * k + places, tl.load(x + chosen * stride, places < k), places < k)
    tl.store(indices + row * k + places, chosen, places < k)


def _blocks(size: int, k: int) -> tuple[int, int]:
    """The width of a group, and how many groups one program reads."""
    return max(power_of_two_from(ceil_div(size, MOST_GROUPS)), 8), max(power_of_two_from(k), 16)


def fits(x: Tensor, k: int) -> bool:
    """Then a row has at least k groups."""
    width, groups = _blocks(x.shape[-1], k)
    return x.itemsize <= 4 and x.shape[-1] >= LONG_ROW and k <= LARGEST_K and width * groups <= MOST_CANDIDATES


def plan(values: Tensor, indices: Tensor, x: Tensor, early: bool = False) -> list[Launch]:
    (rows, size), k = x.shape, values.shape[1]
    width, read = _blocks(size, k)
    groups = power_of_two_from(ceil_div(size, width))
    part = min(ELEMENTS_IN_A_PART // width, groups)
    maxima, spare = scratch(x, (rows, groups), torch.long), scratch(x, (rows, 2, read), torch.long)
    inputs, shared = (maxima, x, *x.stride(), size), {"WIDTH": width, "GROUPS": groups} | starting(early)
    warps = min(max(max(groups, read * width, read * read // 4) // RANKS_FOR_A_WARP, 1), 16)
    return [
        Launch(rank_groups, (rows, ceil_div(size, part * width)), inputs, shared | {"PART": part, "num_warps": 4}),
        Launch(
            select_in_groups, (rows,), (values, indices, spare, *inputs, k), shared | {"K": read, "num_warps": warps}
        ),
    ]


@Launcher
def select(chip: Chip, values: Tensor, indices: Tensor, x: Tensor) -> list[Launch]:
    return first_to_fit([plan(values, indices, x, chip.overlaps_launches)], chip)
