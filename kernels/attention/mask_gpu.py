"""`additive_mask` and `summarize_mask` in two launches, for a call that has no graph around it to share them.

Nothing is kept here: between two steps a mask may change with no sign on the host, as under a CUDA graph.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bi_compile.kernels.attention.mask_summary import MASKED
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import Launch, ceil_div
from bi_compile.kernels.runtime.launcher import Launcher, scratch

ROWS, KEYS, SCANNED = tl.constexpr(4), tl.constexpr(512), tl.constexpr(1024)
_MASKED = tl.constexpr(MASKED)


@triton.jit(do_not_specialize=["count", "H", "L", "S", "mask_batch", "mask_head", "mask_row"])
def summarize_rows(summary, additive, solid, mask, count, H, L, S, mask_batch, mask_head, mask_row, mask_key):  # type: ignore[no-untyped-def]
    """Each row is its own anchor so far."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    start = (row // L // H * mask_batch + row // L % H * mask_head + row % L * mask_row)[:, None]
    zeros = tl.zeros((ROWS, KEYS), tl.int32)
    firsts, ends, seen, unbiased = zeros + S, zeros, zeros, zeros
    for block in range(0, S, KEYS):
        key = block + tl.arange(0, KEYS)[None, :]
        inside = (row < count)[:, None] & (key < S)
        values = tl.load(mask + start + key.to(tl.int64) * mask_key, inside, 0)
        if additive is not None:
            values = tl.where(values != 0, 0.0, float("-inf"))
            tl.store(additive + row[:, None] * S + key, values, inside)
        visible = inside & ~(values <= _MASKED)
        firsts, ends = tl.where(visible, tl.minimum(firsts, key), firsts), tl.where(visible, key + 1, ends)
        seen, unbiased = seen + visible.to(tl.int32), unbiased + (inside & (values == 0)).to(tl.int32)
    first, end = tl.min(firsts, 1), tl.max(ends, 1)
    span = tl.maximum(end - first, 0)
    tl.store(summary + 4 * row, first, row < count)
    tl.store(summary + 4 * row + 1, end, row < count)
    tl.store(summary + 4 * row + 2, (tl.sum(unbiased, 1) == span).to(tl.int32), row < count)
    tl.store(summary + 4 * row + 3, first, row < count)
    if solid is not None:
        tl.store(solid + row, (tl.sum(seen, 1) == span).to(tl.int32), row < count)


@triton.jit
def _larger(a, b):  # type: ignore[no-untyped-def]
    return tl.maximum(a, b)


@triton.jit
def _row(summary, solid, row, L):  # type: ignore[no-untyped-def]
    row = tl.minimum(tl.maximum(row, 0), L - 1)
    return tl.load(summary + 4 * row), tl.load(summary + 4 * row + 1), tl.load(solid + row) != 0


@triton.jit(do_not_specialize=["L"])
def share_anchors(summary, solid, L):  # type: ignore[no-untyped-def]
    """`_anchors` of mask_summary.py, for one matrix of the mask."""
    summary, solid = summary + tl.program_id(0).to(tl.int64) * L * 4, solid + tl.program_id(0).to(tl.int64) * L
    latest = tl.zeros((), tl.int32)
    for block in range(0, L, SCANNED):
        row = block + tl.arange(0, SCANNED)
        first, end, is_solid = _row(summary, solid, row, L)
        first_1, end_1, is_solid_1 = _row(summary, solid, row - 1, L)
        first_2, end_2, is_solid_2 = _row(summary, solid, row - 2, L)
        follows = (first == first_1 + 1) & (first < end_1) & (end >= end_1)
        slides = follows & (first_2 <= first_1) & (first_1 < end_2) & is_solid & is_solid_1 & is_solid_2 & (row >= 2)
        leader = tl.maximum(tl.associative_scan(tl.where(slides, 0, row), 0, _larger), latest)
        tl.store(summary + 4 * row + 3, tl.load(summary + 4 * leader, row < L), row < L)
        latest = tl.max(leader)


def summarized(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The mask in additive form, and its summary."""
    summary = mask.new_empty((*mask.shape[:3], 4), dtype=torch.int32)
    additive = mask.new_empty(mask.shape, dtype=dtype) if mask.dtype == torch.bool else None
    _launcher((summary, additive, mask))
    return mask if additive is None else additive, summary


@Launcher
def _launcher(chip: Chip, summary: Tensor, additive: Tensor | None, mask: Tensor) -> list[Launch]:
    return first_to_fit([plan(summary, additive, mask)], chip)


def plan(summary: Tensor, additive: Tensor | None, mask: Tensor) -> list[Launch]:
    B, H, L, S = mask.shape
    solid = scratch(summary, (B * H * L,), torch.int32) if L > 1 else None
    arguments = summary, additive, solid, mask, B * H * L, H, L, S, *mask.stride()
    rows = Launch(summarize_rows, (ceil_div(B * H * L, ROWS.value),), arguments, {})
    return [rows] if solid is None else [rows, Launch(share_anchors, (B * H,), (summary, solid, L), {})]
