"""The operands of attention, for the kernels of both devices."""

from typing import NamedTuple

import torch
from torch import Tensor

from bi_compile.kernels.attention import shared_masks
from bi_compile.kernels.runtime.library import on_gpu

DRAWS = 2**24  # a weight's draw is a whole number below this, hashed from its query's seed and its key's place


class Operands(NamedTuple):
    """The arguments that every attention operator begins with."""

    q: Tensor  # [B, H, L, D]
    k: Tensor  # [B, Hkv, S, D], where Hkv divides H
    v: Tensor  # [B, Hkv, S, Dv]
    mask: Tensor | None  # boolean or additive, [B or 1, H or 1, L or 1, S]; it excludes `causal`
    summary: Tensor | None  # `summarize_mask(mask)`, if the caller has it. Alone, it stands for a mask of plain rows
    causal: bool
    scale: float | None
    seeds: Tensor | None = None  # int32, one for each query. With them, weights are dropped, and no other is scaled up
    dropout: float = 0.0


class Call(NamedTuple):
    """The operands as the kernels read them. The first six are the tensors."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None  # on a GPU, additive
    summary: Tensor | None  # on a GPU, there with the mask
    seeds: Tensor | None
    causal: bool
    scale: float
    threshold: int  # a weight is dropped if its draw is below this

    @classmethod
    def of(cls, operands: Operands) -> "Call":
        q, k, v, mask, summary, causal, scale, seeds, dropout = operands
        mask, summary = with_summary(q, mask, summary)
        q, k, v = map(with_dense_heads, (q, k, v))
        scale, seeds = q.shape[-1] ** -0.5 if scale is None else scale, None if seeds is None else seeds.contiguous()
        summary = summary.contiguous() if mask is None and summary is not None else summary
        return cls(q, k, v, mask, summary, seeds, causal, scale, round(dropout * DRAWS))


class Upstream(NamedTuple):
    """What the backward pass knows about each query. See `attention_backward`."""

    gradient: Tensor
    lse: Tensor
    projections: Tensor


def with_summary(q: Tensor, mask: Tensor | None, summary: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Only a GPU needs one."""
    if not on_gpu(q) or mask is None or summary is not None or not mask.numel():
        return mask, summary
    from bi_compile.kernels.attention import mask_gpu

    return shared_masks.summarized(mask, q.dtype, mask_gpu.summarized)


def with_dense_heads(heads: Tensor) -> Tensor:
    """The kernels read a head's elements side by side."""
    return heads if heads.stride(3) == 1 else heads.clone(memory_format=torch.contiguous_format)
