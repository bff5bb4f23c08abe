"""Attention in which a query's result depends on the keys that it sees, and on nothing else."""

from typing import Any

from torch import Tensor

from bi_compile.kernels import cpu
from bi_compile.kernels.attention_call import Call, Upstream, with_dense_heads
from bi_compile.kernels.library import accumulator_type, define, gpu, on_gpu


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
    if out.numel() == 0:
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
    if gradient.numel() == 0:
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
attention = define(f"attention({_OPERANDS}) -> Tensor", _attention, empty_result)
attention_for_training = define(
    f"attention_for_training({_OPERANDS}, {_DROPOUT}) -> (Tensor, Tensor)", _attention_for_training, _empty_results
)
attention_backward = define(
    f"attention_backward({_OPERANDS}, {_DROPOUT}, Tensor gradient, Tensor log_totals, Tensor projections, "
    "bool for_mask) -> Tensor[]",
    _attention_backward,
    _empty_gradients,
)
