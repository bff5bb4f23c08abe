"""Launches the Gluon kernels. Gluon changes from release to release, so only a proven chip imports this."""

from typing import Any

from torch import Tensor

from bi_compile.kernels.attention.call import Call
from bi_compile.kernels.attention.gluon_decode import attend_token
from bi_compile.kernels.attention.gluon_forward import ROWS, attend_overlapped
from bi_compile.kernels.attention.gpu import merging, room_for_segments
from bi_compile.kernels.attention.schedule import SEGMENT, Arithmetic
from bi_compile.kernels.attention.triton_softmax import LOG2_E
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.gluon import descriptor
from bi_compile.kernels.runtime.launch import Launch, ceil_div, power_of_two_from, starting, tma_strides


def suits(out: Tensor, call: Call) -> bool:
    heads = out, call.q, call.k, call.v
    return call.seeds is None and all(32 < x.shape[3] <= 128 and tma_strides(x) for x in heads)


def plan(
    out: Tensor, lse: Tensor | None, left: Tensor, call: Call, group: int, band: int, summary_strides: Any, chip: Chip
) -> Launch:
    (B, H, L, dim), (_, key_heads, S, value_dim) = call.q.shape, call.v.shape
    blocks, positions, pairs = Arithmetic.of(2, dim, value_dim), ROWS.value // group, B * H // group
    descriptors = (
        _descriptor(call.q, (0, 2, 1, 3), [1, positions, group, blocks.dim]),
        _descriptor(call.k, (0, 1, 2, 3), [1, 1, blocks.keys, blocks.dim]),
        _descriptor(call.v, (0, 1, 2, 3), [1, 1, blocks.keys, blocks.value_dim]),
    )
    results = _descriptor(out, (0, 1, 2, 3), [1, positions, group, blocks.value_dim]), lse, left
    sizes = pairs, band, L, S, H // group, H // group // key_heads
    arguments = (*results, *descriptors, call.summary, call.scale * LOG2_E.value, call.causal, *sizes, *summary_strides)
    options = {"STAGES": 4, "num_warps": 4, "maxnreg": 168, "enable_fp_fusion": False}
    programs = min(pairs * ceil_div(L, 2 * positions), chip.processors)
    return Launch(attend_overlapped, (programs,), arguments, options | starting(chip.overlaps_launches))


def _descriptor(heads: Tensor, order: tuple[int, ...], block: list[int]) -> Any:
    view = heads.permute(order)
    return descriptor(heads, view.shape, tma_strides(view), block)


def suits_tokens(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """For the operands of `paged_gpu.plan`."""
    blocks, is_aligned = Arithmetic.of(q.itemsize, k.shape[3], v.shape[3]), all(map(tma_strides, (k, v)))
    has_few_rows = q.shape[1] // k.shape[1] <= 32 and len(k) * k.shape[2] < 2**31
    return q.itemsize == 2 and blocks.dim == blocks.value_dim in (64, 128) and is_aligned and has_few_rows


def plan_tokens(chip: Chip, out: Tensor, q: Tensor, k: Tensor, v: Tensor, table: Tensor, *rest: Any) -> list[Launch]:
    starts, lengths, window, scale = rest
    (tokens, heads, value_dim), (pages, key_heads, page, dim), (requests, width) = out.shape, k.shape, table.shape
    programs, segments = tokens * key_heads, ceil_div(width * page, SEGMENT)
    shares = min(segments, max(2 * chip.processors // programs, 1)) if segments > 2 else 1
    parts, statistics = room_for_segments(out, segments) if shares > 1 else (out, None)
    sizes = requests, width, pages - 1, window, segments if shares > 1 else 1, q.stride(2), q.stride(1)
    options = {"HEADS": key_heads, "GROUP": heads // key_heads, "DIM": dim, "VALUE_DIM": value_dim, "PAGE": page}
    options |= {"ROWS": power_of_two_from(max(heads // key_heads, 8)), "BLOCK": power_of_two_from(dim)}
    options |= {"enable_fp_fusion": False, "launch_pdl": True}
    arguments = parts, statistics, q, k, v, table, starts, lengths, scale * LOG2_E.value, *sizes
    launch = Launch(attend_token, (programs, shares), arguments, options)
    return [launch, merging(out, None, parts, statistics, chip)] if shares > 1 else [launch]
