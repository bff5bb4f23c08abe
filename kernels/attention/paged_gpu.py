"""Launches paged attention."""

from typing import Any

from torch import Tensor

from bi_compile.kernels.attention import schedule as scheduling
from bi_compile.kernels.attention.first_use import paged_like
from bi_compile.kernels.attention.gpu import merging, room_for_segments
from bi_compile.kernels.attention.triton_paged import attend_pages, write_tokens
from bi_compile.kernels.attention.triton_softmax import LOG2_E
from bi_compile.kernels.matmul.precision import dot_precision
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.first_use import agree, is_sound
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import Launch, ceil_div, power_of_two_from, starting, tma_strides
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
    """Token by token, no step of at most as many tokens as requests takes longer than a decode step."""
    (tokens, heads, _), (_, key_heads, page, _), (requests, width) = out.shape, k.shape, table.shape
    operands, by_hand = (out, q, k, v, table, *rest), chip.runs_gluon and suits_tokens(q, k, v)
    by_hand = by_hand and _is_sound(chip, q, k, v, None)
    if by_hand and tokens <= requests:
        return first_to_fit([plan_tokens(chip, *operands)], chip)
    is_mixed = by_hand and 2 * requests * key_heads >= chip.processors  # so that its singles need no split
    chunks, queries = (1, tokens - requests) if is_mixed else (requests, tokens)
    rows = ceil_div(queries * heads, key_heads * chunks)
    schedule = scheduling.choose_schedule(chip, out.itemsize, chunks * key_heads, rows, width * page)
    schedule = schedule._replace(overlapped=False, in_thirds=False, split=schedule.split and not is_mixed)
    plain = scheduling.plain(schedule, out.itemsize)
    sound = schedule if schedule == plain or _is_sound(chip, q, k, v, schedule) else plain
    schedules = scheduling.fallbacks(chip, sound)
    singles = plan_tokens(chip, *operands, only_singles=True) if is_mixed else []
    return first_to_fit((singles + plan(chip, each, *operands, skips_singles=is_mixed) for each in schedules), chip)


def _is_sound(chip: Chip, q: Tensor, k: Tensor, v: Tensor, schedule: scheduling.Schedule | None) -> bool:
    """None stands for the kernel by hand, with and without a split."""

    def check() -> bool:
        sample: Any = paged_like(q, k, v)
        if schedule is None:
            plans = [plan_tokens(chip._replace(processors=count), *sample) for count in (1, 2**30)]
        else:
            plans = [plan(chip, schedule, *sample)]
        plain = [plan(chip, each, *sample) for each in scheduling.fallbacks(chip, scheduling.PLAIN)]
        return agree(chip, sample[:1], plain, *([each] for each in plans))

    case = "paged attention", schedule, q.dtype, q.shape[1], k.shape[3], *v.shape[1:]
    return is_sound(q, case, check, by_hand=schedule is None)


def plan(
    chip: Chip, schedule: scheduling.Schedule, out: Tensor, *operands: Any, skips_singles: bool = False
) -> list[Launch]:
    """q is [1, H, T, D], and k and v are [P, Hkv, page, size]."""
    q, k, v, table, starts, lengths, window, scale = operands
    sizes, options = sizes_of(q, k, v, table, window)
    arithmetic = scheduling.Arithmetic.of(out.itemsize, k.shape[3], v.shape[3])
    segments = _segments(k, table) if schedule.split else 1
    parts, statistics = room_for_segments(out, segments) if schedule.split else (out, None)
    options |= {"DIM_BLOCK": arithmetic.dim, "VALUE_BLOCK": arithmetic.value_dim, "KEYS": arithmetic.keys}
    options |= {"SEGMENT": scheduling.SEGMENT, "PRECISION": dot_precision(out.dtype)}
    options |= {"ROWS": schedule.rows, "SPLIT": schedule.split, "num_warps": schedule.warps}
    options |= {"num_stages": schedule.stages + 1} | starting(chip.overlaps_launches)  # one more for the table
    tiles = len(out) * options["GROUP"] // schedule.rows + len(table)
    grid = tiles * options["HEADS"], segments, ceil_div(v.shape[3], arithmetic.value_dim)
    arguments = parts, statistics, q, k, v, table, starts, lengths, scale, *sizes, int(skips_singles)
    launch = Launch(attend_pages, grid, arguments, options)
    return [launch, merging(out, None, parts, statistics, chip)] if schedule.split else [launch]


def suits_tokens(q: Tensor, k: Tensor, v: Tensor) -> bool:
    blocks, is_aligned = scheduling.Arithmetic.of(q.itemsize, k.shape[3], v.shape[3]), all(map(tma_strides, (k, v)))
    is_small = q.shape[1] // k.shape[1] <= 32 and len(k) * k.shape[2] < 2**31
    return q.itemsize == 2 and blocks.dim == blocks.value_dim in (64, 128) and is_aligned and is_small


def plan_tokens(chip: Chip, out: Tensor, *operands: Any, only_singles: bool = False) -> list[Launch]:
    """As `plan`, for gluon_decode.py. Two segments are not worth a launch that merges them."""
    from bi_compile.kernels.attention.gluon_decode import attend_token

    q, k, v, table, starts, lengths, window, scale = operands
    (sizes, options), segments = sizes_of(q, k, v, table, window), _segments(k, table)
    programs = len(table if only_singles else out) * options["HEADS"]
    shares = min(segments, 2 * chip.processors // programs)
    shares, segments = (1, 1) if shares < 2 or segments <= 2 or only_singles else (shares, segments)
    parts, statistics = room_for_segments(out, segments) if shares > 1 else (out, None)
    options |= {"ROWS": power_of_two_from(max(options["GROUP"], 8)), "BLOCK": power_of_two_from(k.shape[3])}
    numbers = scale * LOG2_E.value, *sizes, int(only_singles), segments
    arguments = parts, statistics, q, k, v, table, starts, lengths, *numbers
    launch = Launch(attend_token, (programs, shares), arguments, options | {"launch_pdl": True})
    return [launch, merging(out, None, parts, statistics, chip)] if shares > 1 else [launch]


def sizes_of(q: Tensor, k: Tensor, v: Tensor, table: Tensor, window: int) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The arguments and the options that both kernels take."""
    (_, heads, tokens, dim), (pages, key_heads, page, value_dim) = q.shape, v.shape
    options = {"HEADS": key_heads, "GROUP": heads // key_heads, "DIM": dim, "VALUE_DIM": value_dim, "PAGE": page}
    return (tokens, *table.shape, pages - 1, window, q.stride(2), q.stride(1)), options | {"enable_fp_fusion": False}


def _segments(k: Tensor, table: Tensor) -> int:
    return ceil_div(table.shape[1] * k.shape[2], scheduling.SEGMENT)
