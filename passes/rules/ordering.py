"""Sorting and selection. Of equal values, the one with the lowest index comes first."""

import torch
from torch import Tensor

from bi_compile.passes.table import rewrites

aten = torch.ops.aten


@rewrites(aten.sort.default, aten.sort.stable)
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    return NotImplemented if stable else aten.sort.stable(x, stable=True, dim=dim, descending=descending)


@rewrites(aten.topk.default)
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    values, indices = sort(x, dim, largest)
    if x.ndim == 0:
        return values, indices
    return values.narrow(dim, 0, k).contiguous(), indices.narrow(dim, 0, k).contiguous()
