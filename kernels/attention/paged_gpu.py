"""Launches paged attention."""

from typing import Any

from torch import Tensor

from bi_compile.kernels.attention import schedule as scheduling
from bi_compile.kernels.attention.gpu import merging, room_for_segments
from bi_compile.kernels.attention.triton_paged import attend_pages, write_tokens
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import Launch, ceil_div, dot_precision, starting
from bi_compile.kernels.runtime.launcher import Launcher

COPIED = 1024  # elements, by one program


def plan_write(chip: Chip, key_pages: Tensor, value_pages: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> Launch:
    (pages, page, heads, dim), value_dim = key_pages.shape, value_pages.shape[3]
    arguments = key_pages, value_pages, k, v, slots, pages * page, k.stride(), v.stride()
    options = {"HEADS": heads, "DIM": dim, "VALUE_DIM": value_dim, "BLOCK": COPIED} | starting(chip.overlaps_launches)
    return Launch(write_tokens, (len(slots), ceil_div(heads * max(dim, value_dim), COPIED)), arguments, options)


write = Launcher(lambda chip, *tensors: first_to_fit([[plan_write(chip, *tensors)]], chip))


@Launcher
def attend(chip: Chip, out: Tensor, q: Tensor, k: Tensor, v: Tensor, table: Tensor, *rest: Any) -> list[Launch]:
    (tokens, heads, _), (_, key_heads, page, _), (requests, width) = out.shape, k.shape, table.shape
    if chip.runs_gluon and tokens <= requests:  # so that it costs no more than a decode step
        from bi_compile.kernels.attention import gluon_launch

        if gluon_launch.suits_tokens(q, k, v):
            return first_to_fit([gluon_launch.plan_tokens(chip, out, q, k, v, table, *rest)], chip)
    rows = ceil_div(tokens * heads, key_heads * requests)
    schedule = scheduling.choose_schedule(chip, out.itemsize, requests * key_heads, rows, width * page)
    schedules = scheduling.fallbacks(chip, schedule._replace(overlapped=False))
    return first_to_fit((plan(chip, each, out, q, k, v, table, *rest) for each in schedules), chip)


def plan(
    chip: Chip, schedule: scheduling.Schedule, out: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> list[Launch]:
    """q is [1, H, T, D], and k and v are [P, Hkv, page, size]."""
    table, starts, lengths, window, scale = rest
    (tokens, heads, value_dim), (pages, key_heads, page, dim), (requests, width) = out.shape, k.shape, table.shape
    arithmetic, group = scheduling.Arithmetic.of(out.itemsize, dim, value_dim), heads // key_heads
    segments = ceil_div(width * page, scheduling.SEGMENT) if schedule.split else 1
    parts, statistics = room_for_segments(out, segments) if schedule.split else (out, None)
    sizes = tokens, requests, width, pages - 1, window, q.stride(2), q.stride(1)
    options: dict[str, Any] = {"HEADS": key_heads, "GROUP": group, "DIM": dim, "VALUE_DIM": value_dim, "PAGE": page}
    options |= {"DIM_BLOCK": arithmetic.dim, "VALUE_BLOCK": arithmetic.value_dim, "KEYS": arithmetic.keys}
    options |= {"SEGMENT": scheduling.SEGMENT, "PRECISION": dot_precision(out.dtype), "enable_fp_fusion": False}
    options |= {"ROWS": schedule.rows, "SPLIT": schedule.split, "num_warps": schedule.warps}
    options |= {"num_stages": schedule.stages + 1} | starting(chip.overlaps_launches)  # one more for the table
    tiles = tokens * group // schedule.rows + requests
    grid = tiles * key_heads, segments, ceil_div(value_dim, arithmetic.value_dim)
    launch = Launch(attend_pages, grid, (parts, statistics, q, k, v, table, starts, lengths, scale, *sizes), options)
    return [launch, merging(out, None, parts, statistics, chip)] if schedule.split else [launch]
