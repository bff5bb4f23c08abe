"""`torch.nn.attention.varlen.varlen_attn`, as dense attention over one row in which each query sees a range of keys."""

import math
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.runtime.checks import floats, require, same_device, typed
from bi_compile.passes.registry import intercepts
from bi_compile.passes.rules.attention import attend_and_save, gradients_of_saved
from bi_compile.passes.rules.precision import imitates_a_cpu


@intercepts("torch_attn::_varlen_attn")
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    is_causal: bool = False,
    scale: float | None = None,
    window_size: list[int] | None = None,
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    backend: int = 0,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    floats(query, key, value)
    for each in (cu_seq_q, cu_seq_k, seqused_k, block_table):
        if each is not None:
            same_device(query, each)
            typed("each length and each table", each, [torch.int32])
    require(cu_seq_q.ndim == 1 and cu_seq_q.shape[0] > 1, "cu_seq_q to bound at least one sequence")
    if block_table is not None:
        require(seqused_k is not None and key.ndim == value.ndim == 4, "pages of 4 dimensions, and seqused_k")
        cu_seq_k = torch.arange(block_table.shape[0] + 1, device=key.device) * (block_table.shape[1] * key.shape[1])
        key, value = (x[block_table.clamp(0, x.shape[0] - 1)].flatten(0, 2) for x in (key, value))
    require(query.ndim == key.ndim == value.ndim == 3, "shapes of [tokens, heads, size]")
    require(cu_seq_k is not None and cu_seq_k.shape == cu_seq_q.shape, "as many sequences of keys as of queries")
    require(seqused_k is None or seqused_k.shape == cu_seq_q[1:].shape, "one seqused_k for each sequence")
    require(window_size is None or len(window_size) == 2, "a window_size of two numbers")
    assert cu_seq_k is not None
    (left, right), ends = window_size or (-1, -1), cu_seq_k[1:] if seqused_k is None else cu_seq_k[:-1] + seqused_k
    ranges = _ranges(query.shape[0], key.shape[0], cu_seq_q, cu_seq_k[:-1], ends, left, 0 if is_causal else right)
    q, k, v = (x.transpose(0, 1)[None] for x in (query, key, value))
    out, lse = _AttentionInRanges.apply(q, k, v, ranges, scale)
    lse = (lse if return_lse else lse.detach())[0].T.float().contiguous()
    return out[0], lse, torch.zeros(2, dtype=torch.uint64, device=query.device)


class _AttentionInRanges(torch.autograd.Function):
    """The result and the natural logarithms of the denominators, each with its gradient."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, scale: float | None) -> Any:
        out, lse = attend_and_save(ctx, q, k, v, None, ranges, False, scale, None, 0.0)
        return out, lse * (math.log(2) if q.is_cuda and not imitates_a_cpu(q) else 1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return *gradients_of_saved(ctx, *gradients), None


def _ranges(queries: int, keys: int, bounds: Tensor, starts: Tensor, ends: Tensor, left: int, right: int) -> Tensor:
    """As `summarize_mask` gives them. A sequence's last query lies at its last key, and a side below 0 has no limit."""
    rows = torch.arange(queries, device=bounds.device)
    own = torch.searchsorted(bounds[1:-1].long(), rows, right=True)
    first, end = anchor, last = starts[own].clamp(0, keys), ends[own].clamp(0, keys)
    places = rows + last - bounds[own + 1]
    first = first if left < 0 else first.maximum(places - left)
    end = end if right < 0 else end.minimum(places + right + 1)
    sees = (first < end) & (rows >= bounds[0]) & (rows < bounds[-1])
    fields = first.where(sees, keys), end.where(sees, 0), torch.ones_like(rows), anchor.where(sees, keys)
    return torch.stack([each.int() for each in fields], -1)[None, None]
