"""Running sums and products, and linear solves."""

import functools
import math

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from bi_compile.kernels.runtime.checks import WIDE_FLOATS, alike, require
from bi_compile.kernels.runtime.private.core import canonicalize_dim
from bi_compile.kernels.scan.op import scan, substitute
from bi_compile.passes.registry import rewrites
from bi_compile.passes.rules.precision import widened

aten = torch.ops.aten
LARGEST_SYSTEM = 8  # in unknowns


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


@rewrites(aten._linalg_solve_ex.default)
def solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    """For a small system, as of a diffusion scheduler's coefficients: each column costs some operators."""
    require(a.ndim >= 2 and b.ndim >= 1, "a matrix, and a vector or a matrix")
    alike(a, b)
    if not left or check_errors or a.dtype not in WIDE_FLOATS or not 0 < a.shape[-1] <= LARGEST_SYSTEM:
        return NotImplemented
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    known = b[..., None] if is_vector else b
    require(a.shape[-2] == a.shape[-1] == known.shape[-2], "a square matrix with as many rows as the right-hand side")
    factors, order, pivots = _eliminated(a)
    shape = *torch.broadcast_shapes(a.shape[:-2], known.shape[:-2]), *known.shape[-2:]
    known = known.expand(shape).gather(-2, order[..., None].expand(shape))
    x = solve_triangular(factors, solve_triangular(factors, known, upper=False, unitriangular=True), upper=True)
    is_zero = factors.diagonal(0, -2, -1) == 0
    first_zero = torch.where(is_zero.any(-1), is_zero.int().argmax(-1) + 1, 0)
    return x.squeeze(-1) if is_vector else x, factors, (pivots + 1).int(), first_zero.int()


def _eliminated(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Both triangular factors in one matrix, the order of its rows, and the row that each step took as its pivot."""
    places = torch.arange(size := int(a.shape[-1]), device=a.device)
    order, pivots = places.expand(a.shape[:-1]), []
    for step in range(size):
        pivots.append(pivot := a[..., step:, step].abs().argmax(-1, keepdim=True) + step)
        swap = torch.where(places == step, pivot, torch.where(places == pivot, step, places))
        a, order = a.gather(-2, swap[..., None].expand_as(a)), order.gather(-1, swap)
        top = a[..., step, None, :]
        ratios = a[..., step, None] / top[..., step, None]
        reduced = torch.where(places == step, ratios, a - ratios * top)
        a = torch.where((places[:, None] > step) & (places >= step), reduced, a)
    return a, order, torch.cat(pivots, -1)
