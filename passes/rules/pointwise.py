"""Pointwise operators for which Inductor has more than one formula, or none."""

import torch
from torch import Tensor

from bi_compile.passes.table import rewrites

aten = torch.ops.aten


@rewrites(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(a: Tensor | float, b: Tensor | float) -> Tensor:
    """From `fmod`, which is exact. Inductor's vector code divides and multiplies instead."""
    dtype = torch.result_type(a, b)
    if not dtype.is_floating_point:
        return NotImplemented
    if not isinstance(a, Tensor):
        assert isinstance(b, Tensor)
        a = b.new_full((), a, dtype=dtype)
    rest = torch.fmod(a, b)
    return torch.where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)
