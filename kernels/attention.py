"""Attention in which a query's result depends on the keys that it sees, and on nothing else."""

import torch
from torch import Tensor

from bi_compile.kernels import cpu
from bi_compile.kernels.library import define
from bi_compile.kernels.mask_summary import additive_mask, summarize_mask


def empty_result(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    batch, heads, queries, _dim = q.shape
    return q.new_empty(batch, queries, heads, v.shape[-1])


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    summary: Tensor | None,
    causal: bool,
    scale: float | None,
) -> Tensor:
    """softmax(scale * q @ k.mT + mask) @ v, as [B, L, H, Dv]. A query that sees no key gives zeros.

    `q` is [B, H, L, D]; `k` and `v` are [B, Hkv, S, D or Dv], where Hkv divides H and S is not 0.
    `mask` is boolean or additive, [B or 1, H or 1, L or 1, S], and excludes `causal`.
    `summary` is `summarize_mask(mask)`, where the caller has it already.

    Order: stated by each device's kernel. Neither depends on where the visible keys lie, or on the other rows.
    """
    out = empty_result(q, k, v)
    if out.numel() == 0:
        return out
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if k.stride(1) == 0 and v.stride(1) == 0:
        k, v = k[:, :1], v[:, :1]
    if q.is_cuda:
        from bi_compile.kernels.gpu.attention import attention_into

        if mask is not None and summary is None:
            mask = additive_mask(mask, q.dtype) if mask.dtype == torch.bool else mask
            summary = summarize_mask(mask)
        attention_into(out.transpose(1, 2), q, k, v, mask, summary, causal, scale)
    else:
        cpu.attention_into(out.transpose(1, 2), q, k, v, mask, causal, scale)
    return out


attention = define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? summary, bool causal, float? scale) -> Tensor",
    _attention,
    empty_result,
)
