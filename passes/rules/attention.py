"""Scaled dot-product attention, in every spelling."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from bi_compile.kernels.attention.op import attention, attention_backward, attention_for_training
from bi_compile.kernels.runtime.checks import floats, require, typed
from bi_compile.kernels.runtime.library import PORTABLE
from bi_compile.passes.nodes import is_distributed
from bi_compile.passes.registry import are_rules_traced, intercepts
from bi_compile.passes.rules.engines import FlashInferAttention, goes_to_flashinfer
from bi_compile.passes.rules.precision import imitates_a_cpu, widened
from bi_compile.passes.rules.sharding import attend_locally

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
    if is_distributed(q):
        settings: Any = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
        return attend_locally(functools.partial(scaled_dot_product_attention, **settings), q, k, v, attn_mask)
    floats(q, k, v)
    require(min(q.ndim, k.ndim, v.ndim) >= 2, "shapes of at least 2 dimensions")
    if attn_mask is not None:
        typed("attn_mask", attn_mask, (torch.bool, torch.float32, q.dtype))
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
    # Behind a view, Inductor stores a result with dense heads. Otherwise it may follow a rotary table's strides.
    q, k, v = (x.expand(*batch, -1, -1, -1).flatten(0, -4) for x in (q, k, v))
    if is_causal and mask is not None:
        mask, is_causal = _hiding(mask, ~_causal(q, k)), False

    if guard_or_false(k.shape[2] == 0):
        out = q @ repeated_heads(k, q.shape[1]).mT @ repeated_heads(v, q.shape[1])
    else:
        out = _attend(q, k, v, mask, is_causal, scale, dropout_p).transpose(1, 2)
    return out if rank == 4 else out.reshape((*batch, *out.shape[1:])[-rank:])


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, dropout: float
) -> Tensor:
    if dropout > 0:
        seeds = torch.randint_like(q[..., 0].transpose(1, 2), 2**31 - 1, dtype=torch.int32)
        out, _ = Attention.apply(q, k, v, mask, None, causal, scale, seeds, dropout)
        return out * (1 / (1 - dropout) if dropout < 1 else 0)
    if goes_to_flashinfer(q, v, mask):
        return FlashInferAttention.apply(q, k, v, mask, causal, scale)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, mask)):
        return Attention.apply(q, k, v, mask, None, causal, scale, None, 0.0)[0]
    return attention(q, k, v, mask, None, causal, scale)


class Attention(torch.autograd.Function):
    """`attention_for_training`, with the gradient of its first result."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *settings: Any) -> Any:
        out, lse = attend_and_save(ctx, q, k, v, mask, *settings)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return *gradients_of_saved(ctx, gradients[0]), None, None, None, None, None


def attend_and_save(
    ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *settings: Any
) -> tuple[Tensor, Tensor]:
    summary, ctx.causal, ctx.scale, seeds, ctx.dropout = settings
    out, lse = attention_for_training(q, k, v, mask, *settings)
    ctx.is_portable = imitates_a_cpu(q) and not are_rules_traced.get()  # a graph's pass changes both operators
    ctx.save_for_backward(q, k, v, mask, summary, seeds, out, lse)
    return out, lse


def gradients_of_saved(ctx: Any, gradient: Tensor, of_lse: Tensor | None = None) -> tuple[Tensor | None, ...]:
    """Those of q, k, v and the mask. A query whose gradients are 0, as padding's are, takes no part.

    `of_lse` is for the natural logarithms. Each query head's share of a key's gradient is rounded and then summed, as
    it is behind `repeat_kv`.
    """
    q, k, v, mask, summary, seeds, out, lse = ctx.saved_tensors
    is_zero, projections = (gradient == 0).all(-1), (widened(gradient) * widened(out)).sum(-1)
    if of_lse is not None:
        is_zero, projections = is_zero & (of_lse == 0), projections - of_lse
    idle = is_zero | (lse == math.inf)
    lse, projections = torch.where(idle, math.inf, lse), torch.where(idle, 0, projections)
    by_head = [None if x is None else x.transpose(1, 2).contiguous() for x in (seeds, lse, projections)]
    forward = q, k, v, mask, summary, ctx.causal, ctx.scale, by_head[0], ctx.dropout
    differentiate = PORTABLE[attention_backward] if ctx.is_portable else attention_backward
    results = differentiate(*forward, gradient.transpose(1, 2), *by_head[1:], ctx.needs_input_grad[3])
    of_q, of_k, of_v = (x.transpose(1, 2) for x in results[:3])
    if k.shape[1] != q.shape[1]:
        of_k, of_v = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (of_k, of_v))
    return of_q, of_k, of_v, results[3].sum_to_size(mask.shape) if ctx.needs_input_grad[3] else None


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
    return mask if (mask.shape[-1] == keys) is True else mask.expand(*mask.shape[:-1], keys)


def _one_batch(mask: Tensor, batch: torch.Size) -> Tensor:
    return mask if mask.ndim == 4 else mask.expand(*batch, -1, -1, -1).flatten(0, -4)
