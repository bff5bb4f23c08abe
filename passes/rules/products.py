"""Matrix products. All add their terms in one order, so a row's bits do not follow the operator that computed it."""

import math

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bi_compile.kernels.matmul.anchored_op import anchored_matmul
from bi_compile.kernels.matmul.op import matmul as plain_matmul
from bi_compile.kernels.runtime.checks import alike, broadcasts, require, same_device, typed
from bi_compile.kernels.runtime.library import accumulator_type
from bi_compile.passes.nodes import is_distributed
from bi_compile.passes.registry import intercepts, rewrites
from bi_compile.passes.rules.anchoring import is_anchored, unanchored, with_like_gradients
from bi_compile.passes.rules.precision import uses_tf32
from bi_compile.passes.rules.sharding import linear_locally

aten = torch.ops.aten


@rewrites(aten.addmm.default, aten.addmm.dtype, aten.baddbmm.default, aten.baddbmm.dtype)
def addmm(
    bias: Tensor | None,
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: float = 1,
    alpha: float = 1,
) -> Tensor:
    """As in BLAS, a term whose factor is 0 is not read, so its NaNs do not spread."""
    out_dtype, tf32 = out_dtype or a.dtype, uses_tf32(a)
    alike(a, b)
    if bias is not None:
        same_device(a, bias)
        typed("the bias", bias, (a.dtype, out_dtype))
    if not a.is_floating_point():
        return NotImplemented
    if beta == 0:
        bias = None
    product = anchored_matmul if is_anchored() else plain_matmul
    if alpha == 1 and (bias is None or beta == 1):
        return product(a, b, bias, out_dtype, tf32)
    wide = accumulator_type(a.dtype)
    if alpha == 0:
        acc = a.new_zeros((*a.shape[:-1], b.shape[-1]), dtype=wide)
    else:
        acc = product(a, b, None, wide, tf32) * alpha
    if bias is None:
        return acc.to(out_dtype)
    broadcasts("the bias", bias.shape, acc.shape)
    return (acc + bias.to(wide) * beta).to(out_dtype)


@rewrites(aten.mm.default, aten.mm.dtype, aten.bmm.default, aten.bmm.dtype)
def mm(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    return addmm(None, a, b, out_dtype)


@rewrites(aten.addbmm.default)
def addbmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """The batches lie end to end along K."""
    require(a.ndim == b.ndim == 3 and a.shape[0] == b.shape[0], "two batches of as many matrices")
    return aten.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@rewrites(aten.addmv.default)
def addmv(bias: Tensor, matrix: Tensor, vector: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """A vector is a matrix of one column. On a GPU, eager takes a bias of any dtype."""
    bias = bias.to(matrix.dtype) if bias.is_cuda else bias
    return aten.addmm(bias.unsqueeze(-1), matrix, vector.unsqueeze(-1), beta=beta, alpha=alpha).squeeze(-1)


@rewrites(aten.mv.default)
def mv(matrix: Tensor, vector: Tensor) -> Tensor:
    return aten.mm(matrix, vector.unsqueeze(-1)).squeeze(-1)


@rewrites(aten.dot.default, aten.vdot.default)
def dot(a: Tensor, b: Tensor) -> Tensor:
    alike(a, b)
    if not a.is_floating_point():
        return NotImplemented
    return mv(a.unsqueeze(0), b).squeeze(0)


@intercepts(aten.linear.default)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is not None and bias.dtype != x.dtype and x.ndim != 2 and not (bias.ndim == 1 and x.is_contiguous()):
        bias = bias.to(x.dtype)  # here eager adds it in a step of its own, which takes any dtype
    return unanchored(_affine, x, weight, bias)


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The bias joins the accumulator whatever the strides of `x`. PyTorch adds it after rounding for some."""
    if is_distributed(weight) and (local := linear_locally(_affine, x, weight, bias)) is not None:
        return local
    if weight.ndim == 1:
        return _affine(x, weight.unsqueeze(0), None if bias is None else bias.unsqueeze(-1)).squeeze(-1)
    shape = (*x.shape[:-1], weight.shape[0])
    if bias is None:
        return _new_shape(with_like_gradients(aten.mm.default(_rows(x), weight.t())), shape)
    if bias.ndim > 1:
        bias = _rows(bias.expand(shape))
    return _new_shape(with_like_gradients(aten.addmm.default(bias, _rows(x), weight.t())), shape)


@intercepts(aten.matmul.default)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if b.ndim == 1:
        return matmul(a, b.unsqueeze(-1)).squeeze(-1)
    if b.ndim == 2:
        return _affine(a, b.t())
    if a.ndim == 1:
        return matmul(a.unsqueeze(0), b).squeeze(-2)
    if a.ndim == b.ndim == 3 and statically_known_true(a.shape[0] == b.shape[0]):
        return aten.bmm.default(a, b)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b))
    return _new_shape(aten.bmm.default(a, b), (*batch, a.shape[1], b.shape[2]))


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _new_shape(result: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A view that autograd takes for a new tensor, so that the caller may change it in place."""
    return result if result.ndim == len(shape) else aten._unsafe_view.default(result, shape)
