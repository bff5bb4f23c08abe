"""Paged attention with soft caps and sinks. Models write those out, so it has the bits of the written-out steps."""

import collections
import ctypes
import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.attention.paged_op import OPERANDS, check_attention, empty_result, require_dense
from bi_compile.kernels.matmul.anchored_op import anchored_matmul
from bi_compile.kernels.matmul.precision import dot_precision
from bi_compile.kernels.pointwise import call
from bi_compile.kernels.pointwise.program import ROUNDINGS, Step, program_of
from bi_compile.kernels.runtime.checks import alike, shaped, typed
from bi_compile.kernels.runtime.library import define, on_gpu

TYPES = torch.bfloat16, torch.float16, torch.float32
HEIGHT, MOST_KEYS = 64, 2**13  # the queries of a tile on a CPU, and the keys of all tiles that are computed together


def _check(q: Tensor, *rest: Any) -> None:
    check_attention(q, *rest)
    typed("q", q, TYPES)
    if (sinks := rest[-1]) is not None:
        alike(q, sinks)
        shaped("sinks", sinks, q.shape[1])


@define(f"({OPERANDS}, float scale, float? cap, Tensor? sinks) -> Tensor", empty_result, _check)
def paged_written_out_attention(
    q: Tensor, key_pages: Tensor, value_pages: Tensor, *rest: Any, portable: bool = False
) -> Tensor:
    """As `paged_attention`, with the bits that these steps have over a query's visible keys, in the type of q:

        scores = q @ k.mT * scale
        scores = tanh(scores / cap) * cap           with a cap
        scores = cat([scores, sink]) - their max    with sinks, of which each head has one
        softmax(scores), without the sink's weight, @ v

    Order: both products are `anchored_matmul`, and the softmax has the exact sum.
    """
    require_dense(key_pages, value_pages)
    out, (*requests, window, scale, cap, sinks) = empty_result(q, key_pages, value_pages), rest
    if out.numel() and on_gpu(q):
        from bi_compile.kernels.attention import written_out_gpu

        q, sinks = q if q.stride(2) == 1 else q.contiguous(), sinks if sinks is None else sinks.contiguous()
        tensors = out, q, key_pages, value_pages, sinks, *(x.contiguous() for x in requests)
        written_out_gpu.attend(tensors, window, scale, cap, dot_precision(q.dtype, portable=portable))
    elif out.numel():
        _on_cpu(out.zero_(), q, key_pages, value_pages, *rest)
    return out


def _on_cpu(out: Tensor, q: Tensor, key_pages: Tensor, value_pages: Tensor, table: Tensor, *rest: Any) -> None:
    """A tile is some queries of one request. Tiles of one height and of about as many keys are computed together."""
    (starts, lengths, window, *settings), page, kinds = rest, key_pages.shape[1], collections.defaultdict(list)
    heads = torch.arange(key_pages.shape[2], device=q.device)[:, None]
    spans = zip(itertools.pairwise(starts.tolist()), lengths.tolist(), strict=True)
    for request, ((start, stop), length) in enumerate(spans):
        for top in range(max(start, stop - length), stop, HEIGHT):
            height, position = min(HEIGHT, stop - top), top + length - stop
            kinds[height, (min(position, window - 1) + height).bit_length()].append((request, top, position))
    for (height, bits), tiles in kinds.items():
        for part in table.new_tensor(tiles).split(max(MOST_KEYS >> bits, 1)):
            (owners, tops, positions), rows = part.T[:, :, None], torch.arange(height, device=q.device)
            count, at = min(int(positions.max()), window - 1) + height, positions + rows
            keys = (positions - (window - 1)).clamp(min=0) + torch.arange(count, device=q.device)
            read, distances = keys.minimum(at[:, -1:]), at[:, None, :, None] - keys[:, None, None]
            slots = (table[owners, read // page] * page + read % page)[:, None], heads
            k, v = (pages.flatten(0, 1)[slots].flatten(0, 1) for pages in (key_pages, value_pages))
            is_hidden = (distances < 0) | (distances >= window)
            out[tops + rows] = _written_out(q[tops + rows].transpose(1, 2), k, v, is_hidden, *settings).transpose(1, 2)


def _written_out(
    q: Tensor, k: Tensor, v: Tensor, is_hidden: Tensor, scale: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """For q [N, H, L, D], and k and v [N * Hkv, S, size]. PyTorch's own steps here are exact or correctly rounded."""
    (groups, keys, dim), rows = k.shape, q.shape[:3]
    scores = anchored_matmul(q.reshape(groups, -1, dim), k.mT, None, q.dtype, False)
    (scores,) = call.run(_scaling(q.dtype, cap is not None), [scores], bytes((ctypes.c_float * 2)(scale, cap or 0)))
    scores = scores.view(*rows, keys).masked_fill_(is_hidden, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*rows, 1)], 3)
        scores -= scores.amax(3, keepdim=True)
    (weights,) = call.run(_softmax(q.dtype), [scores.view(groups, -1, scores.shape[3])], bytes(ctypes.c_float(1)))
    return anchored_matmul(weights[..., :keys], v, None, q.dtype, False).view(*rows, -1)


@functools.cache
def _scaling(dtype: torch.dtype, has_cap: bool) -> call.Form:
    steps = [Step("constant", (0,)), Step("constant", (1,)), Step("input", (0,))]
    for operation, *constant in [("mul", 0), *[("div", 1), ("tanh",), ("mul", 1)] * has_cap]:
        steps.append(Step(operation, (len(steps) - 1, *constant)))  # type: ignore[arg-type]
        steps += [Step(ROUNDINGS[dtype], (len(steps) - 1,))] if dtype in ROUNDINGS else []
    return call.Form(program_of(tuple(steps), (len(steps) - 1,), torch.float32), (dtype,))


@functools.cache
def _softmax(dtype: torch.dtype) -> call.Form:
    steps = [("input", (0,)), ("amax", (0,)), ("sub", (0, 1)), ("exp", (2,)), ("sum", (3,)), ("constant", (0,))]
    steps += [("div", (5, 4)), ("mul", (3, 6))]
    return call.Form(program_of(tuple(map(Step._make, steps)), (7,), torch.float32), (dtype,), (2,))
