"""The operands of attention, in the form that the kernels of both devices read."""

from typing import NamedTuple

import torch
from torch import Tensor

from bi_compile.kernels.library import on_gpu
from bi_compile.kernels.mask_summary import additive_mask, summarize_mask

DRAWS = 2**24  # a weight's draw is a whole number below this, hashed from its query's seed and its key's place


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None  # on a GPU, additive
    summary: Tensor | None  # on a GPU, there with the mask
    causal: bool
    scale: float
    seeds: Tensor | None = None
    threshold: int = 0  # a weight is dropped if its draw is below this

    @classmethod
    def of(
        cls,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        summary: Tensor | None,
        causal: bool,
        scale: float | None,
        seeds: Tensor | None,
        dropout: float,
    ) -> "Call":
        if on_gpu(q) and mask is not None and summary is None:
            mask = additive_mask(mask, q.dtype) if mask.dtype == torch.bool else mask
            summary = summarize_mask(mask)
        q, k, v = map(with_dense_heads, (q, k, v))
        scale, seeds = q.shape[-1] ** -0.5 if scale is None else scale, None if seeds is None else seeds.contiguous()
        return cls(q, k, v, mask, summary, causal, scale, seeds, round(dropout * DRAWS))


class Upstream(NamedTuple):
    """What the backward pass knows about each query. See `attention_backward`."""

    gradient: Tensor
    log_totals: Tensor
    projections: Tensor


def with_dense_heads(heads: Tensor) -> Tensor:
    """The kernels read a head's elements side by side."""
    return heads if heads.stride(3) == 1 else heads.clone(memory_format=torch.contiguous_format)
