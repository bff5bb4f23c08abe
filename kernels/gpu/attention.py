"""Launches attention."""

import torch
from torch import Tensor

from bi_compile.kernels.gpu.attention_kernels import attend, merge_segments
from bi_compile.kernels.gpu.attention_schedules import SEGMENT, Arithmetic, Schedule, choose_schedule
from bi_compile.kernels.gpu.chip import chip_of
from bi_compile.kernels.gpu.launch import Launch, ceil_div, dot_precision
from bi_compile.kernels.library import accumulator_type


def attention_into(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    summary: Tensor | None,
    causal: bool,
    scale: float,
) -> None:
    (B, H, L, dim), (_, key_heads, S, value_dim) = q.shape, v.shape
    arithmetic = Arithmetic.of(q.itemsize, dim, value_dim)
    schedule = choose_schedule(chip_of(q.device), q.itemsize, arithmetic, B * key_heads, L * H // key_heads, S)
    for launch in plan(out, q, k, v, mask, summary, causal, scale, schedule):
        launch.run(q.device)


def plan(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    summary: Tensor | None,
    causal: bool,
    scale: float,
    schedule: Schedule,
) -> list[Launch]:
    """`out` is [B, L, H, Dv] in memory."""
    (B, H, L, dim), (_, key_heads, S, value_dim) = q.shape, v.shape
    arithmetic = Arithmetic.of(q.itemsize, dim, value_dim)
    q, k, v = map(_aligned, (q, k, v))
    mask_strides: tuple[int, ...] = (0,) * 7
    if mask is not None and summary is not None:
        mask_strides = (*mask.expand(B, H, L, S).stride(), *summary.expand(B, H, L, 4).stride()[:3])

    segments, parts, statistics = 1, out, None
    if schedule.split:
        segments = ceil_div(S, SEGMENT)
        parts = q.new_empty(B * L * H, segments, value_dim, dtype=accumulator_type(q.dtype))
        statistics = parts.new_empty(B * L * H, segments, 2)
    strides = (*q.stride()[:3], *k.stride()[:3], *v.stride()[:3], *mask_strides)
    row_tiles = ceil_div(L * H // key_heads, schedule.rows)
    grid = (B * key_heads * row_tiles, segments, ceil_div(value_dim, arithmetic.value_dim))
    arguments = (parts, statistics, q, k, v, mask, summary, scale, L, S, key_heads, *strides)
    options = {
        "GROUP": H // key_heads,
        "DIM": dim,
        "VALUE_DIM": value_dim,
        "CAUSAL": causal,
        "ROWS": schedule.rows,
        "DIM_BLOCK": arithmetic.dim,
        "VALUE_BLOCK": arithmetic.value_dim,
        "KEYS": arithmetic.keys,
        "SEGMENT_TILES": SEGMENT // arithmetic.keys,
        "PRECISION": dot_precision(q.dtype),
        "num_warps": schedule.warps,
        "num_stages": schedule.stages,
        "enable_fp_fusion": False,
    }
    # A tall program that can also read the mask runs out of registers, and takes twice as long without reading it.
    shares = ("all",) if mask is None or schedule.rows <= 16 else ("plain", "other")
    launches = [Launch(attend, grid, arguments, options | {"TAKES": share}) for share in shares]
    if schedule.split:
        options = {"VALUE_DIM": value_dim, "ROWS": 1, "VALUE_BLOCK": 128, "num_warps": 1, "enable_fp_fusion": False}
        merges = (B * L * H, ceil_div(value_dim, 128))
        launches.append(Launch(merge_segments, merges, (out, parts, statistics, B * L * H, segments), options))
    return launches


def _aligned(heads: Tensor) -> Tensor:
    """The kernel reads a head's elements side by side."""
    return heads if heads.stride(3) == 1 else heads.clone(memory_format=torch.contiguous_format)
