"""The samples on which a fast schedule of attention is compared with the plain one, before its first use."""

import torch
from torch import Tensor

from bi_compile.kernels.attention import mask_gpu
from bi_compile.kernels.attention.call import Call, Upstream
from bi_compile.kernels.attention.schedule import SEGMENT
from bi_compile.kernels.runtime.first_use import RESULTS, noise
from bi_compile.kernels.runtime.launch import ceil_div
from bi_compile.kernels.runtime.library import accumulator_type

SHORT, LONG = SEGMENT - 6, 3 * SEGMENT - 70  # keys, which end inside a tile
PADDING, WINDOW = 37, 2 * SEGMENT + 30


def kind_of(call: Call, lse: Tensor | None) -> tuple[object, ...]:
    """What the dense kernels are built for."""
    (_, heads, _, dim), (_, key_heads, keys, value_dim) = call.q.shape, call.v.shape
    optional = [None if x is None else x.dtype for x in (lse, call.mask, call.summary, call.seeds)]
    return call.q.dtype, heads // key_heads, dim, value_dim, keys <= SEGMENT, call.causal, *optional


def dense_like(call: Call, lse: Tensor | None) -> tuple[Tensor, Tensor | None, Call]:
    """Room for the results, and a call of that kind. Its batch has a causal row, a padded one, and one with a bias."""
    (_, heads, _, dim), (_, key_heads, keys, value_dim) = call.q.shape, call.v.shape
    length, group = SHORT if keys <= SEGMENT else LONG, heads // key_heads
    key_heads = max(ceil_div(RESULTS, 3 * length * group * value_dim), 2)
    sizes = [(key_heads * group, dim), (key_heads, dim), (key_heads, value_dim), (key_heads * group, value_dim)]
    q, k, v, out, bias = noise(call.q, *[(3, length, *each) for each in sizes], (length, length))
    mask = summary = seeds = None
    if call.summary is not None:
        places = torch.arange(length, device=q.device)
        mask = (q if call.mask is None else call.mask).new_zeros(3, 1, length, length)
        mask.masked_fill_(places > places[:, None], -torch.inf)[1, :, :, :PADDING] = -torch.inf
        mask[2] = 0 if call.mask is None else bias
        summary = mask_gpu.summarized(mask, q.dtype)[1]
    if call.seeds is not None:
        seeds = torch.arange(q[..., 0].numel(), dtype=torch.int32, device=q.device).view(q.shape[:3])
    operands = *(x.transpose(1, 2) for x in (q, k, v)), None if call.mask is None else mask, summary, seeds
    lse = None if lse is None else q.new_empty(q.shape[:3], dtype=accumulator_type(q.dtype))
    return out, lse, Call._make((*operands, call.causal, dim**-0.5, call.threshold))


def gradients_like(call: Call, upstream: Upstream) -> tuple[list[Tensor], Upstream, Call]:
    """As `dense_like`, for the backward pass. Padding takes no part, and nor do the first queries, as of a prompt."""
    gradient, _, sample = dense_like(call, None)
    results = [gradient.new_empty(*gradient.shape[:3], x.shape[3]) for x in sample[:3]]
    lse, projections = noise(upstream.lse, *[sample.q.shape[:3]] * 2)
    lse[0, :, :5] = lse[1, :, :PADDING] = torch.inf
    return results, Upstream(gradient.transpose(1, 2), lse, projections), sample


def paged_like(q: Tensor, k: Tensor, v: Tensor) -> tuple[object, ...]:
    """Room for the result, and the other operands of `paged_gpu.plan`. Each request has one query, and a window."""
    (_, heads, _, dim), (_, key_heads, page, value_dim) = q.shape, v.shape
    requests, width = max(ceil_div(RESULTS, heads * value_dim), 16), ceil_div(LONG, page)
    pages = [(width, page, key_heads, size) for size in (dim, value_dim)]
    out, q, k, v = noise(q, (requests, heads, value_dim), (1, requests, heads, dim), *pages)
    starts, columns = (torch.arange(size, device=q.device) for size in (requests + 1, width))
    table, lengths = (starts[1:, None] + columns) % width, starts[1:] * PADDING % LONG + 1
    return out, *(x.transpose(1, 2) for x in (q, k, v)), table, starts, lengths, WINDOW, dim**-0.5
