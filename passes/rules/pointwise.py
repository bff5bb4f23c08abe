"""Pointwise operators for which Inductor has more than one formula, or none."""

import torch
from torch import Tensor

from bi_compile.kernels.runtime.checks import typed
from bi_compile.passes.registry import rewrites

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


@rewrites(aten.fmax.default)
def fmax(a: Tensor, b: Tensor) -> Tensor:
    """Through `maximum`, whose zero has one sign."""
    return torch.maximum(torch.where(a != a, b, a), torch.where(b != b, a, b))


@rewrites(aten.fmin.default)
def fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.minimum(torch.where(a != a, b, a), torch.where(b != b, a, b))


@rewrites(aten.mul.Tensor)
def complex_product(a: Tensor, b: Tensor) -> Tensor:
    """As rotary embeddings use it. Inductor leaves complex numbers to eager kernels."""
    if not (isinstance(a, Tensor) and a.is_complex()):
        return (
            complex_product(b, a)
            if isinstance(a, Tensor) and isinstance(b, Tensor) and b.is_complex()
            else NotImplemented
        )
    if isinstance(b, complex) or torch.result_type(a, b) != a.dtype:
        return NotImplemented
    if not isinstance(b, Tensor) or not b.is_complex():
        parts = torch.view_as_real(a.resolve_conj())
        return torch.view_as_complex(
            (parts * (b[..., None].to(parts.dtype) if isinstance(b, Tensor) else b)).contiguous()
        )
    (p, q), (r, s) = (torch.view_as_real(x.resolve_conj()).unbind(-1) for x in (a, b))
    return torch.view_as_complex(torch.stack([p * r - q * s, p * s + q * r], -1).to(p.dtype).contiguous())


@rewrites(aten.polar.default)
def polar(magnitude: Tensor, angle: Tensor) -> Tensor:
    typed("abs", magnitude, (torch.float16, torch.float32, torch.float64))
    typed("angle", angle, [magnitude.dtype])
    return torch.view_as_complex(torch.stack([magnitude * angle.cos(), magnitude * angle.sin()], -1).contiguous())
