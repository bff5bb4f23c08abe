"""Launches gluon_forward.py. Gluon changes from release to release, so a check is the first to import this."""

from typing import Any

from torch import Tensor

from bi_compile.kernels.attention.call import Call
from bi_compile.kernels.attention.gluon_forward import ROWS, attend_overlapped
from bi_compile.kernels.attention.schedule import Arithmetic
from bi_compile.kernels.attention.triton_softmax import LOG2_E
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.gluon import descriptor
from bi_compile.kernels.runtime.launch import Launch, ceil_div, starting, tma_strides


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
