"""Attention in which a query's result depends on the keys that it sees, and on nothing else."""

import math
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels import cpu
from bi_compile.kernels.attention_call import Call, Upstream, with_dense_heads
from bi_compile.kernels.checks import Unmet, floats, require, same_device, shaped, typed
from bi_compile.kernels.library import accumulator_type, define, gpu, on_gpu


def check_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, summary: Tensor | None, causal: bool, *_: object
) -> None:
    floats(q, k, v)
    if not q.ndim == k.ndim == v.ndim == 4:
        raise Unmet("q, k and v to have shapes of 4 dimensions")
    (batch, heads, queries, dim), (key_batch, key_heads, keys, key_dim), values = q.shape, k.shape, v.shape
    if batch != key_batch or dim != key_dim or values != (batch, key_heads, keys, values[3]):
        raise Unmet("the shapes [B, H, L, D], [B, Hkv, S, D] and [B, Hkv, S, Dv]")
    if heads % key_heads if key_heads else heads:
        raise Unmet("the number of heads in k and v to divide that in q")
    if mask is None:
        return require(summary is None, "a mask with its summary")
    same_device(q, mask, summary)
    typed("mask", mask, (q.dtype, torch.float32) if summary is not None else (q.dtype, torch.float32, torch.bool))
    b, h, rows, columns = mask.shape if mask.ndim == 4 else (None,) * 4
    if columns != keys or b not in (batch, 1) or h not in (heads, 1) or rows not in (queries, 1) or causal:
        raise Unmet("a mask of shape [B or 1, H or 1, L or 1, S], and causal=False with it")
    if summary is not None and (summary.dtype is not torch.int32 or summary.shape != (b, h, rows, 4)):
        raise Unmet(f"summary to have dtype torch.int32 and shape {[b, h, rows, 4]}")


def _check_each_query(name: str, x: Tensor | None, q: Tensor, dtype: torch.dtype, *shape: int) -> None:
    if x is not None:
        same_device(q, x)
        typed(name, x, [dtype])
        shaped(name, x, *shape)


def _check_training(q: Tensor, *rest: Any) -> None:
    check_attention(q, *rest)
    (batch, heads, queries, _), (seeds, dropout) = q.shape, rest[-2:]
    _check_each_query("seeds", seeds, q, torch.int32, batch, queries, heads)
    require(0 <= dropout <= 1, "a dropout probability from 0 to 1")


def _check_backward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> None:
    *settings, seeds, dropout, gradient, log_totals, projections, for_mask = rest
    _check_training(q, k, v, mask, *settings, None, dropout)
    _check_each_query("seeds", seeds, q, torch.int32, *q.shape[:3])
    _check_each_query("gradient", gradient, q, q.dtype, *q.shape[:3], v.shape[3])
    _check_each_query("log_totals", log_totals, q, accumulator_type(q.dtype), *q.shape[:3])
    _check_each_query("projections", projections, q, accumulator_type(q.dtype), *q.shape[:3])
    require(not for_mask or (mask is not None and mask.dtype != torch.bool), "an additive mask, for its gradient")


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

    `q` is [B, H, L, D]; `k` and `v` are [B, Hkv, S, D or Dv], where Hkv divides H.
    `mask` is boolean or additive, [B or 1, H or 1, L or 1, S], and excludes `causal`.
    `summary` is `summarize_mask(mask)`, where the caller has it already.

    Order: stated by each device's kernel. Neither depends on where the visible keys lie, or on the other rows.
    """
    out = empty_result(q, k, v)
    _attend_into(out, None, q, k, v, mask, summary, causal, scale, None, 0.0)
    return out


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    out = empty_result(q, k, v)
    return out, out.new_empty(out.shape[:3], dtype=accumulator_type(q.dtype))


def _attention_for_training(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    summary: Tensor | None,
    causal: bool,
    scale: float | None,
    seeds: Tensor | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """The bits of `attention`, and for `attention_backward` the logarithms [B, L, H] of the softmax's denominators.

    These are in the base of the device's kernel, and inf for a query that sees no key. With `seeds`, an int32
    [B, L, H], each weight is dropped with the probability `dropout`. The others are not scaled up.
    """
    out, log_totals = _empty_results(q, k, v)
    _attend_into(out, log_totals, q, k, v, mask, summary, causal, scale, seeds, dropout)
    return out, log_totals


def _attend_into(
    out: Tensor,
    log_totals: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    summary: Tensor | None,
    causal: bool,
    scale: float | None,
    seeds: Tensor | None,
    dropout: float,
) -> None:
    if out.numel() == 0 or v.numel() == 0:
        out.zero_()
        if log_totals is not None:
            log_totals.fill_(math.inf)
        return
    if k.stride(1) == 0 and v.stride(1) == 0:
        k, v = k[:, :1], v[:, :1]
    call = Call.of(q, k, v, mask, summary, causal, scale, seeds, dropout)
    if on_gpu(q):
        gpu("attention").attention_into(out, log_totals, call)
    else:
        cpu.attention_into(out, log_totals, call)


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> list[Tensor]:
    batch, heads, queries, _dim = q.shape
    gradients = [q.new_empty(batch, x.shape[2], heads, x.shape[3]) for x in (q, k, v)]
    return [*gradients, *([mask.new_empty(batch, heads, queries, k.shape[2])] if rest[-1] and mask is not None else [])]


def _attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    summary: Tensor | None,
    causal: bool,
    scale: float | None,
    seeds: Tensor | None,
    dropout: float,
    gradient: Tensor,
    log_totals: Tensor,
    projections: Tensor,
    for_mask: bool,
) -> list[Tensor]:
    """The gradients of q, k and v as [B, length, H, size], for each query head, and if asked that of the scores.

    `gradient` is that of the result, as [B, H, L, Dv]. `seeds`, `log_totals` and `projections` are [B, H, L]; the
    last is each result's dot product with its gradient. A query whose logarithm is inf takes no part.

    Order: one ascending chain for each element, over keys for a query and over queries for a key. No atomics.
    """
    gradients = _empty_gradients(q, k, v, mask, for_mask)
    if gradient.numel() == 0 or k.shape[2] == 0:
        return [each.zero_() for each in gradients]
    of_scores = gradients[3].zero_() if for_mask else None
    call = Call.of(q, k, v, mask, summary, causal, scale, seeds, dropout)
    upstream = Upstream(with_dense_heads(gradient), log_totals.contiguous(), projections.contiguous())
    if on_gpu(q):
        gpu("attention").gradients_into(gradients[:3], of_scores, upstream, call)
    else:
        cpu.attention_gradients_into(gradients[:3], of_scores, upstream, call)
    return gradients


_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? summary, bool causal, float? scale"
_DROPOUT = "Tensor? seeds, float dropout"
attention = define(f"attention({_OPERANDS}) -> Tensor", _attention, empty_result, check=check_attention)
attention_for_training = define(
    f"attention_for_training({_OPERANDS}, {_DROPOUT}) -> (Tensor, Tensor)",
    _attention_for_training,
    _empty_results,
    check=_check_training,
)
attention_backward = define(
    f"attention_backward({_OPERANDS}, {_DROPOUT}, Tensor gradient, Tensor log_totals, Tensor projections, "
    "bool for_mask) -> Tensor[]",
    _attention_backward,
    _empty_gradients,
    check=_check_backward,
)
