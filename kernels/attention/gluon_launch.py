"""Launches the kernels in Gluon, which changes from release to release, so a check is the first to import this."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from bi_compile.kernels.attention.call import Call, Upstream
from bi_compile.kernels.attention.gluon_backward import gradients_overlapped
from bi_compile.kernels.attention.gluon_forward import attend_overlapped
from bi_compile.kernels.attention.gluon_tiles import ROWS
from bi_compile.kernels.attention.schedule import Arithmetic
from bi_compile.kernels.attention.triton_softmax import LOG2_E
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.gluon import descriptor
from bi_compile.kernels.runtime.launch import Launch, ceil_div, power_of_two_from, starting, tma_strides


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


def plan_gradients(
    results: Sequence[Any], jobs: Sequence[Tensor], upstream: Upstream, call: Call, band: int, strides: Any, chip: Chip
) -> Launch:
    """`jobs` holds their kinds and their spans. With a second result, they are of keys. `strides` are the summary's."""

    def tiled(heads: Tensor, order: tuple[int, ...] = (0, 1, 2, 3)) -> Any:
        return _descriptor(heads, order, [1, 1, ROWS.value, power_of_two_from(heads.shape[3])])

    (B, H, L, _), (_, key_heads, S, _), of_keys = call.q.shape, call.k.shape, results[1] is not None
    lines = (call.k, call.v, call.q, upstream.gradient) if of_keys else (call.q, upstream.gradient, call.k, call.v)
    tensors = *(x if x is None else tiled(x, (0, 2, 1, 3)) for x in results), *jobs, *map(tiled, lines), *upstream[1:]
    scales, sizes = (call.scale, call.scale * LOG2_E.value), (B * H, band, L, S, H, H // key_heads)
    options = {"STAGES": 3, "num_warps": 4, "maxnreg": 168, "enable_fp_fusion": False}
    arguments = *tensors, call.summary, *scales, call.causal, *sizes, *strides
    return Launch(gradients_overlapped, (min(len(jobs[0]), chip.processors),), arguments, options)


def _descriptor(heads: Tensor, order: tuple[int, ...], block: list[int]) -> Any:
    view = heads.permute(order)
    return descriptor(heads, view.shape, tma_strides(view), block)
