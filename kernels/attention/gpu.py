"""Launches attention."""

import math
from collections import namedtuple
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from bi_compile.kernels.attention import schedule as scheduling
from bi_compile.kernels.attention.call import Call
from bi_compile.kernels.attention.first_use import dense_like, kind_of
from bi_compile.kernels.attention.triton_forward import attend, merge_segments
from bi_compile.kernels.attention.triton_rows import MOST_TURNS
from bi_compile.kernels.matmul.precision import dot_precision
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.first_use import agree, is_sound
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import Launch, ceil_div, starting, tma_strides
from bi_compile.kernels.runtime.launcher import Launcher, scratch
from bi_compile.kernels.runtime.library import accumulator_type

CACHED_BYTES = 2**24  # of keys and values that are read at one time, and so stay in the L2 cache
Strides = namedtuple(
    "Strides", "q_batch q_head q_row k_batch k_head k_key v_batch v_head v_key mask_batch mask_head mask_row mask_key"
)


def attention_into(out: Tensor, lse: Tensor | None, call: Call) -> None:
    _forward((out, lse, *call[:6]), *call[6:])


@Launcher
def _forward(chip: Chip, out: Tensor, lse: Tensor | None, *rest: Any) -> list[Launch]:
    call = Call(*rest)
    (B, H, L, _), (_, key_heads, S, _) = call.q.shape, call.v.shape
    schedule = scheduling.choose_schedule(chip, out.itemsize, B * key_heads, L * H // key_heads, S)
    plain, case = scheduling.plain(schedule, out.itemsize), ("attention", schedule, *kind_of(call, lse))

    def plans(schedule: scheduling.Schedule, out: Tensor, lse: Tensor | None, call: Call) -> Iterator[list[Launch]]:
        return (plan(out, lse, call, each, chip) for each in scheduling.fallbacks(chip, schedule))

    def check() -> bool:
        sample = dense_like(call, lse)
        return agree(chip, sample[:2], [*plans(schedule, *sample)], [*plans(plain, *sample)])

    sound = schedule if schedule == plain or is_sound(out, case, check, schedule.overlapped) else plain
    return first_to_fit(plans(sound, out, lse, call), chip)


def plan(out: Tensor, lse: Tensor | None, call: Call, schedule: scheduling.Schedule, chip: Chip) -> list[Launch]:
    """`out` is [B, L, H, Dv] and dense, or without `lse` the transpose of a dense [B, H, L, Dv]."""
    (B, H, L, dim), (_, key_heads, S, value_dim) = call.q.shape, call.v.shape
    arithmetic = scheduling.Arithmetic.of(out.itemsize, dim, value_dim)
    segments, parts, statistics = 1, out, None
    if schedule.split:
        segments = ceil_div(S, scheduling.SEGMENT)
        parts, statistics = room_for_segments(out, segments)
    overlapped = schedule.overlapped and suits_gluon(out, call)
    group = math.gcd(H // key_heads, schedule.rows) if overlapped else H // key_heads  # heads that share a tile
    repeats, pairs = H // key_heads // group, B * H // group
    tiles, others = pairs * ceil_div(L * group, schedule.rows), (segments, ceil_div(value_dim, arithmetic.value_dim))
    left: Any = None
    launches, shares = [], {"all": tiles}
    if call.summary is None and not call.causal and not overlapped:
        shares = {"simple": tiles}
    elif schedule.rows > 16:  # with fewer, a second launch would take longer than it saves
        left = scratch(out, (tiles, *others), torch.int32)
        shares = {"simple": tiles, "rest": programs_in_turns(tiles, chip)}
    band = band_of(pairs, CACHED_BYTES * (1 + overlapped) // (S * (dim + value_dim) * out.itemsize) * repeats)
    results = parts, lse, statistics, left
    strides, *of_summary = strides_of(call)
    of_mask, strides = strides[-4:-1], strides._replace(mask_batch=0, mask_head=0, mask_row=0)
    operands = *operands_of(call), tiles, band, L, S, H // group, strides, *of_summary
    start = starting(chip.overlaps_launches)
    blocks = {"ROWS": schedule.rows, "DIM_BLOCK": arithmetic.dim, "VALUE_BLOCK": arithmetic.value_dim}
    options = options_of(call) | start | blocks | {"GROUP": group, "REPEATS": repeats, "KEYS": arithmetic.keys}
    options |= {"SEGMENT": scheduling.SEGMENT, "num_warps": schedule.warps, "num_stages": schedule.stages}
    options["BY_HEAD"] = not out.is_contiguous()
    if schedule.in_thirds:  # two warps hold 32 rows, if their registers have room for the heads
        options |= {"PRECISION": "thirds", "num_warps": 2 if max(dim, value_dim) <= 64 else schedule.warps}
    if overlapped:
        from bi_compile.kernels.attention import gluon_launch

        del shares["simple"]
        launches.append(gluon_launch.plan(out, lse, left, call, group, band, of_summary, chip))
    for share, programs in shares.items():
        quick = share == "simple" and schedule.rows > 16 and out.itemsize == 2 and chip.has_tma
        tiled = _descriptors(call, arithmetic) if quick else (None, None)
        unit = 16 if share == "rest" and not any(each % 16 for each in of_mask) else 1  # for wide loads
        # Code without the merges saves registers. Only the launches that gain by that get a kernel of their own.
        gains = schedule.rows > 16 and (share == "simple" or unit > 1)
        one_segment = schedule.split or (gains and S <= scheduling.SEGMENT)
        limit = {"maxnreg": 128 if one_segment else 168} if quick and max(dim, value_dim) <= 64 else {}
        arguments = (*results, *tiled, *operands, *(each // unit for each in of_mask))
        own = limit | {"TAKES": share, "MASK_UNIT": unit, "ONE_SEGMENT": one_segment}
        launches.append(Launch(attend, (programs, *others), arguments, options | own))
    if schedule.split:
        launches.append(merging(out, lse, parts, statistics, chip))
    return launches


def suits_gluon(result: Tensor, call: Call) -> bool:
    return call.seeds is None and all(32 < x.shape[3] <= 128 and tma_strides(x) for x in (result, *call[:3]))


def programs_in_turns(tiles: int, chip: Chip) -> int:
    return max(min(tiles, 2 * chip.processors), ceil_div(tiles, MOST_TURNS.value))


def band_of(pairs: int, most: int) -> int:
    """The size of equal bands."""
    return ceil_div(pairs, ceil_div(pairs, max(most, 1)))


def room_for_segments(out: Tensor, segments: int) -> tuple[Tensor, Tensor]:
    """For their numerators, and for their maxima and denominators."""
    rows, dtype = math.prod(out.shape[:-1]), accumulator_type(out.dtype)
    return scratch(out, (rows, segments, out.shape[-1]), dtype), scratch(out, (rows, segments, 2), dtype)


def merging(out: Tensor, lse: Tensor | None, parts: Tensor, statistics: Tensor | None, chip: Chip) -> Launch:
    rows, segments, value_dim = parts.shape
    options = {"VALUE_DIM": value_dim, "ROWS": 1, "VALUE_BLOCK": 128, "num_warps": 1, "enable_fp_fusion": False}
    arguments = out, lse, parts, statistics, rows, segments
    options |= starting(chip.overlaps_launches)
    return Launch(merge_segments, (rows, ceil_div(value_dim, 128)), arguments, options)


def _descriptors(call: Call, arithmetic: scheduling.Arithmetic) -> tuple[Any, Any]:
    """Of k and v for the tensor memory accelerator, which spares the kernel its addresses, if they suit it."""
    found = []
    for heads, block in ((call.k, arithmetic.dim), (call.v, arithmetic.value_dim)):
        if (strides := tma_strides(heads)) is None or heads.shape[3] > block:
            return None, None
        found.append(TensorDescriptor(heads, heads.shape, strides, [1, 1, arithmetic.keys, block]))
    return found[0], found[1]


def operands_of(call: Call) -> tuple[Any, ...]:
    return *call[:6], call.threshold, call.scale


def strides_of(call: Call) -> tuple[Any, ...]:
    """The Strides, and those of the summary. Triton would specialize a kernel on these if they were in a tuple."""
    heads, rows = (*call.q.stride()[:3], *call.k.stride()[:3], *call.v.stride()[:3]), call.q.shape[:3]
    of_mask = (0,) * 4 if call.mask is None else call.mask.expand(*rows, call.k.shape[2]).stride()
    of_summary = (0,) * 3 if call.summary is None else call.summary.expand(*rows, 4).stride()[:3]
    return Strides._make((*heads, *of_mask)), *of_summary


def options_of(call: Call) -> dict[str, Any]:
    return {
        "GROUP": call.q.shape[1] // call.k.shape[1],
        "DIM": call.q.shape[3],
        "VALUE_DIM": call.v.shape[3],
        "CAUSAL": call.causal,
        "PRECISION": dot_precision(call.q.dtype),
        "enable_fp_fusion": False,
    }
