"""Running sums and products, and triangular solves."""

import functools
import math

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from bi_compile.kernels.runtime.private.core import canonicalize_dim
from bi_compile.kernels.scan.op import scan, substitute
from bi_compile.passes.registry import rewrites
from bi_compile.passes.rules.precision import widened

aten = torch.ops.aten


def _running(kind: str, x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    if not (dtype or x.dtype).is_floating_point:
        return getattr(aten, kind)(x.to(dtype), dim, dtype=dtype) if x.is_floating_point() else NotImplemented
    x, dim = x.to(dtype or x.dtype), canonicalize_dim(x.ndim, dim)
    return scan(x, dim, kind) if x.ndim else x.clone()


rewrites(aten.cumsum.default)(functools.partial(_running, "cumsum"))
rewrites(aten.cumprod.default)(functools.partial(_running, "cumprod"))
rewrites(aten.logcumsumexp.default, aten._logcumsumexp.default)(functools.partial(_running, "logcumsumexp"))


@rewrites(aten.prod.default, aten.prod.dim_int)
def prod(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    if dim is None or x.ndim == 0:
        x, dim, keepdim = x.flatten(), 0, False
    if guard_or_false(x.shape[dim] == 0):
        x = x.new_ones([1 if axis == dim % x.ndim else size for axis, size in enumerate(x.shape)])
    running = _running("cumprod", x, dim, dtype=dtype)
    if running is NotImplemented:
        return running
    return (running.narrow(dim, -1, 1) if keepdim else running.select(dim, -1)).clone(
        memory_format=torch.contiguous_format
    )


@rewrites(aten.linalg_solve_triangular.default)
def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """Every form is a forward substitution, transposed or read backwards. As in eager, `b` takes the type of `a`."""
    if not a.is_floating_point():
        return NotImplemented
    b = b.to(a.dtype)
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    if upper:
        return solve_triangular(a.flip(-2, -1), b.flip(-2), upper=False, unitriangular=unitriangular).flip(-2)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    lower, known = (widened(x).expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b))
    return substitute(known, lower, unitriangular).view(*batch, *b.shape[-2:]).to(b.dtype)
