"""Launches paged written-out attention: the scores, their softmax in place, and the weighted values."""

from typing import Any, NamedTuple

from torch import Tensor

from bi_compile.kernels.attention.triton_written_out import Sizes, normalize_scores, score_pages, weigh_values
from bi_compile.kernels.matmul.anchored_gpu import period_of
from bi_compile.kernels.matmul.gpu import require_chains
from bi_compile.kernels.matmul.schedule import reference_tile
from bi_compile.kernels.matmul.segments import SEGMENT
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import Launch, ceil_div, starting
from bi_compile.kernels.runtime.launcher import Launcher, scratch

MOST_SCRATCH = 2**28  # bytes of scores. A step that has more goes in parts
COLUMNS, DEEPEST = 64, 128


class Tiles(NamedTuple):
    rows: int  # of the products
    keys: int  # in one step over the values, in a 16-bit type
    softmax: tuple[int, int]


DECODE, PREFILL = Tiles(16, DEEPEST, (1, 2048)), Tiles(64, 64, (4, 512))


@Launcher
def attend(chip: Chip, out: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Any, *rest: Any) -> list[Launch]:
    is_decode = len(q) * (q.shape[1] // k.shape[2]) <= DECODE.rows * len(rest[0])
    require_chains(q, rest[-1], chip)
    return first_to_fit([plan(chip, DECODE if is_decode else PREFILL, out, q, k, v, sinks, *rest)], chip)


def plan(
    chip: Chip, tiles: Tiles, out: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Any, *rest: Any
) -> list[Launch]:
    table, starts, lengths, window, scale, cap, precision = rest
    (tokens, heads, dim), (pages, page, key_heads, value_dim) = q.shape, v.shape
    room, is_deep = ceil_div(min(table.shape[1] * page, window), DEEPEST) * DEEPEST, precision == "ieee"
    scores = scratch(q, (min(max(MOST_SCRATCH // (heads * room * q.itemsize), 1), tokens), heads, room), q.dtype)
    segment, depth = SEGMENT[q.itemsize] if room > SEGMENT[q.itemsize] else None, reference_tile(q.itemsize).depth
    sizes = Sizes(key_heads, heads // key_heads, dim, value_dim, page, precision)
    options = sizes._asdict() | {"enable_fp_fusion": False} | starting(chip.overlaps_launches)
    products = options | {"ROWS": tiles.rows, "COLUMNS": COLUMNS, "num_stages": 4}
    of_scores = products | {
        "DEPTH": 64 if is_deep else depth,
        "PERIOD": period_of(q.itemsize, None, precision),
        "num_stages": 2,
    }
    of_values = products | {
        "DEPTH": tiles.keys if is_deep else depth,
        "PERIOD": period_of(q.itemsize, segment, precision),
    }
    of_softmax = options | dict(zip(("ROWS", "COLUMNS"), tiles.softmax, strict=True))
    launches = []
    for low in range(0, tokens, len(scores)):
        count = min(len(scores), tokens - low)
        part = scores, table, starts, lengths, low, count, *table.shape, window, room
        tall = (count * sizes.GROUP // tiles.rows + len(table)) * key_heads
        short = (count * sizes.GROUP // tiles.softmax[0] + len(table)) * key_heads
        shares = max(min(16 * chip.processors // tall, room // COLUMNS), 1)
        launches += [
            Launch(score_pages, (tall, shares), (*part, pages - 1, q, k, *q.stride()[:2], scale, cap), of_scores),
            Launch(normalize_scores, (short,), (*part, sinks), of_softmax),
            Launch(
                weigh_values,
                (tall, ceil_div(value_dim, COLUMNS)),
                (*part, pages - 1, out, v),
                of_values | {"SEGMENT": segment},
            ),
        ]
    return launches
