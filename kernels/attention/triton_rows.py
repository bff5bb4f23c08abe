"""Which rows a tile of attention holds, and which keys they see."""

from collections import namedtuple

import triton
import triton.language as tl

NEVER = tl.constexpr(2**31 - 1)
MOST_TURNS = tl.constexpr(256)  # tiles for each program of a launch that takes what a quicker one has left
# Each row's visible keys, then the keys that any row of a tile sees, and those that all of them see.
Ranges = namedtuple("Ranges", "first end low high shared_low shared_high")


@triton.jit
def locate(tile, pairs, row_tiles, band):  # type: ignore[no-untyped-def]
    """A tile's pair of a batch row and a key head, and its place among that pair's tiles.

    The tiles of `band` pairs take turns, so that their keys stay in the L2 cache. The last rows, which see most, lead.
    """
    start, tile_in_band = tile // (band * row_tiles) * band, tile % (band * row_tiles)
    width = tl.minimum(pairs - start, band)
    return start + tile_in_band % width, row_tiles - 1 - tile_in_band // width


@triton.jit
def number_of(pair, row_tile, pairs, row_tiles, band):  # type: ignore[no-untyped-def]
    """The inverse of `locate`."""
    start = pair // band * band
    return start * row_tiles + (row_tiles - 1 - row_tile) * tl.minimum(pairs - start, band) + pair - start


@triton.jit
def visible(summary, offsets, position, S, causal):  # type: ignore[no-untyped-def]
    """The four fields of mask_summary.py for each row, also where there is no mask."""
    if summary is None:
        first = position * 0
        end, plain, anchor = tl.where(causal, tl.minimum(position + 1, S), S), first + 1, first
    else:
        fields = summary + offsets
        first, end, plain, anchor = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)
    return first, end, plain, anchor


@triton.jit
def survey_unmasked(first, end, top, bottom, S, causal):  # type: ignore[no-untyped-def]
    """`survey` of the positions from `top` to `bottom`, without its reduction."""
    high, shared_high = tl.where(causal, tl.minimum(bottom + 1, S), S), tl.where(causal, tl.minimum(top + 1, S), S)
    return top * 0, top >= 0, Ranges(first, end, top * 0, high, top * 0, shared_high)


@triton.jit
def _widest(a, b, c, d, e, f, g, other_a, other_b, other_c, other_d, other_e, other_f, other_g):  # type: ignore[no-untyped-def]
    a, b, c, d = tl.minimum(a, other_a), tl.minimum(b, other_b), tl.minimum(c, other_c), tl.minimum(d, other_d)
    return a, b, c, d, tl.maximum(e, other_e), tl.maximum(f, other_f), tl.maximum(g, other_g)


@triton.jit
def survey(first, end, plain, anchor, active):  # type: ignore[no-untyped-def]
    """Of the active rows: their lowest anchor, whether it is the only one and all are plain, and their Ranges."""
    seeing = active & (first < end)
    anchors = tl.where(seeing, anchor, NEVER)
    lows = anchors, tl.where(active, plain, 1), tl.where(active, first, NEVER), tl.where(active, end, NEVER)
    highs = tl.where(seeing, anchor, 0), tl.where(active, end, 0), tl.where(active, first, 0)
    found = tl.reduce(lows + highs, 0, _widest)
    origin, all_plain, low, shared_high, last_anchor, high, shared_low = found
    ranges = Ranges(first, end, low, high, shared_low, shared_high)
    return tl.minimum(origin, low), (all_plain > 0) & (last_anchor <= origin), ranges


@triton.jit
def narrowed(strict, active, first, end):  # type: ignore[no-untyped-def]
    """If `strict`, only those of the active rows that see one range of keys. `first` is None if it follows `end`.

    It does not branch: where a loop's bounds follow from a branch, Triton 3.8 makes its loads one element wide.
    """
    alike = active if first is None else active & (first == tl.min(tl.where(active, first, NEVER)))
    return tl.where(strict > 0, alike & (end == tl.max(tl.where(alike, end, 0))), active)
