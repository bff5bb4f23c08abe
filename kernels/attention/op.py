"""Attention in which a query's result depends on the keys that it sees, and on nothing else."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.attention.call import Call, Operands, Upstream, with_dense_heads
from bi_compile.kernels.attention.mask_summary import MASKED
from bi_compile.kernels.matmul.precision import CHAIN, dot_precision
from bi_compile.kernels.pointwise.printing import cpp_definition
from bi_compile.kernels.runtime import cpp
from bi_compile.kernels.runtime.checks import Unmet, floats, require, same_device, shaped, typed
from bi_compile.kernels.runtime.library import accumulator_type, define, on_gpu

QKV = "Tensor q, Tensor k, Tensor v"
_OPERANDS = f"{QKV}, Tensor? mask, Tensor? summary, bool causal, float? scale"
_DROPOUT = "Tensor? seeds, float dropout"
_UPSTREAM = "Tensor gradient, Tensor lse, Tensor projections"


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
    same_device(q, mask, summary)
    if mask is None:
        _check_each_query("summary", summary, q, torch.int32, 1, 1, queries, 4)
        return require(summary is None or not causal, "causal=False with a summary")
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
    *settings, seeds, dropout, gradient, lse, projections, for_mask = rest
    _check_training(q, k, v, mask, *settings, None, dropout)
    _check_each_query("seeds", seeds, q, torch.int32, *q.shape[:3])
    _check_each_query("gradient", gradient, q, q.dtype, *q.shape[:3], v.shape[3])
    _check_each_query("lse", lse, q, accumulator_type(q.dtype), *q.shape[:3])
    _check_each_query("projections", projections, q, accumulator_type(q.dtype), *q.shape[:3])
    require(not for_mask or (mask is not None and mask.dtype != torch.bool), "an additive mask, for its gradient")


def empty_result(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    batch, heads, queries, _dim = q.shape
    return q.new_empty(batch, queries, heads, v.shape[-1])


@define(f"({_OPERANDS}) -> Tensor", empty_result, check_attention)
def attention(*operands: Any, portable: bool = False) -> Tensor:
    """softmax(scale * q @ k.mT + mask) @ v, as [B, L, H, Dv], for `Operands`. A query that sees no key gives zeros.

    Order: stated by each device's kernel. Neither depends on where the visible keys lie, or on the other rows.
    """
    _attend_into(out := empty_result(*operands), None, Operands(*operands), portable)
    return out


def _empty_by_head(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty(*q.shape[:3], v.shape[-1])


@define(f"({_OPERANDS}) -> Tensor", _empty_by_head, check_attention)
def attention_by_head(*operands: Any, portable: bool = False) -> Tensor:
    """`attention` as [B, H, L, Dv]."""
    _attend_into((out := _empty_by_head(*operands)).transpose(1, 2), None, Operands(*operands), portable)
    return out


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    out = empty_result(q, k, v)
    return out, out.new_empty(out.shape[:3], dtype=accumulator_type(q.dtype))


@define(f"({_OPERANDS}, {_DROPOUT}) -> (Tensor, Tensor)", _empty_results, _check_training)
def attention_for_training(*operands: Any, portable: bool = False) -> tuple[Tensor, Tensor]:
    """The bits of `attention`, and for `attention_backward` the logarithms [B, L, H] of the softmax's denominators.

    These are in base 2 on a GPU unless they are portable, and inf for a query that sees no key. `seeds` is [B, L, H].
    """
    out, lse = _empty_results(*operands)
    _attend_into(out, lse, Operands(*operands), portable)
    return out, lse


def _attend_into(out: Tensor, lse: Tensor | None, operands: Operands, portable: bool) -> None:
    q, k, v = operands[:3]
    if out.numel() == 0 or v.numel() == 0:
        out.zero_()
        if lse is not None:
            lse.fill_(math.inf)
        return
    call = Call.of(operands._replace(k=k[:, :1], v=v[:, :1]) if k.stride(1) == v.stride(1) == 0 else operands)
    if on_gpu(q):
        from bi_compile.kernels.attention import gpu, portable_gpu

        (portable_gpu if is_in_chains(q, portable) else gpu).attention_into(out, lse, call)
    else:
        on_cpu("attention/cpu_forward", call, out, lse)


def is_in_chains(q: Tensor, portable: bool) -> bool:
    return dot_precision(q.dtype, portable=portable) == CHAIN


def on_cpu(source: str, call: Call, *others: Tensor | None, window: int = 0) -> None:
    """Only paged attention has a `window`."""
    mask = None if call.mask is None else call.mask.expand(*call.q.shape[:3], call.k.shape[2])
    ranges = call.summary if mask is None else None
    numbers = ctypes.c_double(call.scale), ctypes.c_double(MASKED), ctypes.c_uint32(call.threshold)
    tensors = *call[:3], mask, ranges, call.seeds, *others
    cpp.call(
        source, tensors, ctypes.c_bool(call.causal), *numbers, ctypes.c_int64(window), generated=cpp_definition("log")
    )


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> list[Tensor]:
    batch, heads, queries, _dim = q.shape
    gradients = [q.new_empty(batch, x.shape[2], heads, x.shape[3]) for x in (q, k, v)]
    return [*gradients, *([mask.new_empty(batch, heads, queries, k.shape[2])] if rest[-1] and mask is not None else [])]


@define(f"({_OPERANDS}, {_DROPOUT}, {_UPSTREAM}, bool for_mask) -> Tensor[]", _empty_gradients, _check_backward)
def attention_backward(*arguments: Any, portable: bool = False) -> list[Tensor]:
    """The gradients of q, k and v as [B, length, H, size], for each query head, and if asked that of the scores.

    `gradient` is that of the result, as [B, H, L, Dv]. `seeds`, `lse` and `projections` are [B, H, L]; the
    last is each result's dot product with its gradient. A query whose logarithm is inf takes no part.

    Order: one running sum for each element, over keys for a query and over queries for a key. No atomics.
    """
    operands, (gradient, lse, projections, for_mask) = Operands(*arguments[:-4]), arguments[-4:]
    gradients = _empty_gradients(*arguments)
    if gradient.numel() == 0 or operands.k.shape[2] == 0:
        return [each.zero_() for each in gradients]
    of_scores = gradients[3].zero_() if for_mask else None
    call, upstream = Call.of(operands), Upstream(with_dense_heads(gradient), lse.contiguous(), projections.contiguous())
    if on_gpu(gradient):
        from bi_compile.kernels.attention import backward_gpu, portable_gpu

        kernels = portable_gpu if is_in_chains(gradient, portable) else backward_gpu
        kernels.gradients_into(gradients[:3], of_scores, upstream, call)
    else:
        on_cpu("attention/cpu_backward", call, *gradients[:3], of_scores, *upstream)
    return gradients


DENSE_ATTENTIONS = attention, attention_by_head, attention_for_training, attention_backward
