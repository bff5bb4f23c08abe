"""Scaled dot-product attention, in every spelling."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from bi_compile.kernels.attention import attention
from bi_compile.kernels.mask_summary import MASKED
from bi_compile.passes.engines import FlashInferAttention, goes_to_flashinfer
from bi_compile.passes.rules.reductions import widened
from bi_compile.passes.table import intercepts

aten = torch.ops.aten


@intercepts(aten.scaled_dot_product_attention.default)
def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Brings any ranks and broadcasts to the kernel's [batch, heads, length, size]."""
    rank = max(x.ndim for x in (q, k, v))
    if rank == 3 and not enable_gqa:
        mask = attn_mask.unsqueeze(-3) if attn_mask is not None and attn_mask.ndim > 2 else attn_mask
        q, k, v = (x.unsqueeze(-3) for x in (q, k, v))
        return scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal, scale=scale).squeeze(-3)

    q, k, v = (_with_rank(x, max(rank, 4)) for x in (q, k, v))
    batch = torch.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))
    if not enable_gqa:
        q = q.expand(*q.shape[:-3], *torch.broadcast_shapes(*(x.shape[-3:-2] for x in (q, k, v))), -1, -1)
    if k.shape[-3] != v.shape[-3]:
        k, v = (repeated_heads(x, q.shape[-3]) for x in (k, v))
    mask = None if attn_mask is None else _one_batch(_compact(_with_rank(attn_mask, q.ndim), k.shape[-2]), batch)
    q, k, v = (x.expand(*batch, -1, -1, -1).flatten(0, -4) for x in (q, k, v))
    if is_causal and mask is not None:
        mask, is_causal = _hiding(mask, ~_causal(q, k)), False

    if guard_or_false(k.shape[2] == 0) or dropout_p > 0:
        weights = torch.dropout(_weights(q, k, mask, is_causal, scale), dropout_p, train=True)
        out = weights.to(v.dtype) @ repeated_heads(v, q.shape[1])
    else:
        engine = FlashInferAttention if goes_to_flashinfer(q, v, mask) else _Attention
        out = engine.apply(q, k, v, mask, is_causal, scale).transpose(1, 2)
    return out if rank == 4 else out.reshape((*batch, *out.shape[1:])[-rank:])


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, mask)
        ctx.causal, ctx.scale = causal, scale
        return attention(q, k, v, mask, None, causal, scale)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """The textbook formula, with the weights computed again. Its memory is quadratic in the length."""
        q, k, v, mask = ctx.saved_tensors
        gradient, heads = widened(gradients[0].transpose(1, 2)), q.shape[1]
        weights = _weights(q, k, mask, ctx.causal, ctx.scale)
        of_weights = gradient @ widened(repeated_heads(v, heads)).mT
        of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
        scaled = of_scores * _scale(q, ctx.scale)
        of_k, of_v = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (scaled.mT @ widened(q), weights.mT @ gradient))
        of_mask = of_scores.sum_to_size(mask.shape).to(mask.dtype) if ctx.needs_input_grad[3] else None
        of_q = scaled @ widened(repeated_heads(k, heads))
        return of_q.to(q.dtype), of_k.to(k.dtype), of_v.to(v.dtype), of_mask, None, None


def _weights(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    scores = widened(q) @ widened(repeated_heads(k, q.shape[1])).mT * _scale(q, scale)
    mask = _causal(q, k) if causal else mask
    if mask is not None:
        scores = _hiding(scores, ~mask) if mask.dtype == torch.bool else _hiding(scores + mask, mask <= MASKED)
    return aten._safe_softmax(scores, -1)


def _scale(q: Tensor, scale: float | None) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _causal(q: Tensor, k: Tensor) -> Tensor:
    return torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril()


def _hiding(values: Tensor, hidden: Tensor) -> Tensor:
    return values & ~hidden if values.dtype == torch.bool else torch.where(hidden, -math.inf, values)


def repeated_heads(x: Tensor, heads: int) -> Tensor:
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], -1, -1).flatten(-4, -3)


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim >= rank else _with_rank(x.unsqueeze(0), rank)


def _compact(mask: Tensor, keys: int) -> Tensor:
    """The mask with an entry for each key, and without the copies that `expand` made of its rows."""
    for dim in range(mask.ndim - 1):
        if statically_known_true(mask.stride(dim) == 0) and not mask.requires_grad:
            mask = mask[(slice(None),) * dim + (slice(1),)]
    return mask.expand(*mask.shape[:-1], keys)


def _one_batch(mask: Tensor, batch: torch.Size) -> Tensor:
    return mask if mask.ndim == 4 else mask.expand(*batch, -1, -1, -1).flatten(0, -4)
