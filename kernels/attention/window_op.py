"""Attention over a cache that has kept only a sliding window, with the bits of a pass over all the keys."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from bi_compile.kernels.attention.call import with_summary
from bi_compile.kernels.attention.op import QKV, attention, check_attention, empty_result
from bi_compile.kernels.runtime.checks import broadcasts, same_device
from bi_compile.kernels.runtime.library import PORTABLE, define, on_gpu


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, positions: Tensor, *_: Any) -> None:
    check_attention(q, k, v, mask, None, False)
    same_device(q, positions)
    broadcasts("positions", positions.shape, (q.shape[0], q.shape[2]))


@define(f"({QKV}, Tensor mask, Tensor positions, SymInt window, float? scale) -> Tensor", empty_result, _check)
def attention_in_window(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    positions: Tensor,
    window: int,
    scale: float | None,
    *,
    portable: bool = False,
) -> Tensor:
    """`attention`, for queries at `positions` [B or 1, L]. A CPU counts from each query's first key, and needs none."""
    if portable or not (on_gpu(q) and q.numel()):
        return PORTABLE[attention](q, k, v, mask, None, False, scale)
    k, v, mask = with_room_for_anchors(k, v, mask.expand(q.shape[0], -1, q.shape[2], -1))
    additive, summary = with_summary(q, mask, None)
    return attention(q, k, v, additive, anchored(summary, positions, window), False, scale)


def with_room_for_anchors(k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One segment of hidden keys before the others."""
    from bi_compile.kernels.attention.schedule import SEGMENT

    k, v = (F.pad(x, (0, 0, SEGMENT, 0)) for x in (k, v))
    return k, v, F.pad(mask, (SEGMENT, 0), value=-math.inf if mask.is_floating_point() else False)


def anchored(summary: Any, positions: Tensor, window: int) -> Tensor:
    """A query whose window is full is anchored a whole number of segments after its position 0."""
    from bi_compile.kernels.attention.schedule import SEGMENT

    first, end, _, anchor = summary.unbind(-1)
    dropped = (positions.unsqueeze(-2) + 1 - window).int()
    anchor.copy_((first - dropped % SEGMENT).where(end - first == window, anchor))
    return summary
