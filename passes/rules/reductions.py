"""Sums, and what is built on them. PyTorch's own decompositions of the norm layers and losses end in these rules."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from bi_compile.kernels.reduce.cpu_op import squared_distances
from bi_compile.kernels.reduce.op import divide, exact_sum
from bi_compile.kernels.runtime.checks import floats, require, same_device, shaped
from bi_compile.kernels.runtime.private.core import canonicalize_dim
from bi_compile.kernels.runtime.private.dispatcher import in_forward_differentiation, is_transforming
from bi_compile.passes.nodes import is_distributed
from bi_compile.passes.registry import intercepts, rewrites
from bi_compile.passes.rules.precision import widened

aten, prims = torch.ops.aten, torch.ops.prims
Dims = Sequence[int] | None


def chosen_dims(x: Tensor, dims: Dims) -> list[int]:
    """No dimensions means all of them."""
    chosen = sorted(canonicalize_dim(x.ndim, dim) for dim in dims or ())
    require(len(set(chosen)) == len(chosen), "no dimension twice")
    return chosen if chosen and x.ndim else list(range(x.ndim))


def _count(x: Tensor, dims: list[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def total_of(x: Tensor, dims: list[int], mean: bool = False, terms: str = "any") -> Tensor:
    """`exact_sum`, for a scalar and for no terms too."""
    if guard_or_false(_count(x, dims) == 0):
        return x.new_full([1 if dim in dims else size for dim, size in enumerate(x.shape)], math.nan if mean else 0)
    return exact_sum(x, dims, mean, terms) if dims else x + 0.0


def _finished(result: Tensor, dims: list[int], keepdim: bool, dtype: torch.dtype) -> Tensor:
    return (result if keepdim else result.squeeze(dims)).to(dtype)


def _sum_or_mean(x: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None, mean: bool) -> Tensor:
    dtype, dims = dtype or x.dtype, chosen_dims(x, dim)
    if not dtype.is_floating_point:
        return (
            aten.sum(x.to(dtype), dims, keepdim, dtype=dtype) if x.is_floating_point() and not mean else NotImplemented
        )
    return _finished(total_of(widened(x.to(dtype)), dims, mean), dims, keepdim, dtype)


@rewrites(aten.sum.default, aten.sum.dim_IntList)
def sum_(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return _sum_or_mean(x, dim, keepdim, dtype, mean=False)


@rewrites(aten.mean.default, aten.mean.dim)
def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return _sum_or_mean(x, dim, keepdim, dtype, mean=True)


@rewrites(prims.sum.default)
def primitive_sum(x: Tensor, dims: Dims, *, output_dtype: torch.dtype | None = None) -> Tensor:
    return sum_(x, dims, dtype=output_dtype)


def _moments(x: Tensor, dim: Dims, correction: float | None, keepdim: bool, root: bool) -> tuple[Tensor, Tensor]:
    """Two passes: the mean, then the squares around it, less what the mean's rounding adds to them."""
    floats(x)
    wide, dims = widened(x), chosen_dims(x, dim)
    center = total_of(wide, dims, mean=True)
    deviation = wide - center
    correction = 1 if correction is None else correction
    squares = total_of(deviation * deviation, dims, mean=correction == 0)
    drift = total_of(deviation, dims, mean=True)
    excess = drift * drift if correction == 0 else drift * drift * _count(x, dims)
    spread = torch.where(squares < math.inf, (squares - excess).clamp(min=0), squares)
    if correction != 0:
        freedom = _count(x, dims) - (int(correction) if correction == int(correction) else correction)
        spread = divide(spread, torch.sym_max(freedom, 0))
    spread = spread.sqrt() if root else spread
    return _finished(spread, dims, keepdim, x.dtype), _finished(center, dims, keepdim, x.dtype)


@rewrites(aten.var_mean.correction)
def var_mean(
    x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> Sequence[Tensor]:
    return NotImplemented if x.is_complex() else _moments(x, dim, correction, keepdim, root=False)


@rewrites(aten.std_mean.correction)
def std_mean(
    x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> Sequence[Tensor]:
    return NotImplemented if x.is_complex() else _moments(x, dim, correction, keepdim, root=True)


@rewrites(aten.var.correction)
def var(x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    return NotImplemented if x.is_complex() else _moments(x, dim, correction, keepdim, root=False)[0]


@rewrites(aten.std.correction)
def std(x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    return NotImplemented if x.is_complex() else _moments(x, dim, correction, keepdim, root=True)[0]


@rewrites(prims.var.default)
def primitive_var(x: Tensor, dims: Dims, correction: float | None = 1, *, output_dtype: None = None) -> Tensor:
    return var(x, dims, correction=correction)


@rewrites(aten.native_layer_norm.default)
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """It divides by the spread around the very mean that it subtracts, and so needs one sum less than `var`."""
    floats(x)
    same_device(x, weight, bias)
    require(0 < len(shape) <= x.ndim, "a normalized_shape of 1 to all of the input's dimensions")
    shaped("the input", x, *x.shape[: x.ndim - len(shape)], *shape)
    wide, dims = widened(x), [*range(x.ndim - len(shape), x.ndim)]
    center = total_of(wide, dims, mean=True)
    deviation = wide - center
    scale = (total_of(deviation * deviation, dims, mean=True) + eps).rsqrt()
    out = deviation * scale
    for name, operand, combine in (("weight", weight, torch.mul), ("bias", bias, torch.add)):
        if operand is not None:
            shaped(name, operand, *shape)
            out = combine(out, operand)
    saved = x.dtype if x.is_cpu else wide.dtype  # as PyTorch's fake kernel has them
    return out.to(x.dtype).contiguous(), center.to(saved), scale.to(saved)


@rewrites(aten.linalg_vector_norm.default)
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    require(x.is_floating_point() or x.is_complex(), "a floating-point or complex dtype")
    require(dtype is None or torch.promote_types(x.dtype, dtype) == dtype, "a dtype that does not narrow the input")
    magnitude, dims = x.to(dtype or x.dtype).abs(), chosen_dims(x, dim)
    wide = widened(magnitude)
    if ord in (math.inf, -math.inf):
        norm = wide.amax(dims, keepdim=True) if ord > 0 else wide.amin(dims, keepdim=True)
    elif ord == 0:
        norm = total_of((wide != 0).to(wide.dtype), dims)
    elif ord == 1:
        norm = total_of(wide, dims)
    elif ord == 2:
        norm = total_of(wide * wide, dims).sqrt()
    else:
        norm = total_of(wide**ord, dims) ** (1 / ord)
    return _finished(norm, dims, keepdim, magnitude.dtype)


@rewrites(aten.norm.Scalar, aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dtype, aten.norm.ScalarOpt_dim_dtype)
def norm(
    x: Tensor, p: float | None = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    return vector_norm(x, 2 if p is None else p, dim, keepdim, dtype=dtype)


def _softmax(x: Tensor, dim: int, half_to_float: bool, log: bool) -> Tensor:
    floats(x)
    dtype, dims = torch.float32 if half_to_float else x.dtype, chosen_dims(x, [dim])
    if guard_or_false(x.numel() == 0):
        return x.new_empty(x.shape, dtype=dtype)
    wide = widened(x)
    row_max = wide.amax(dims, keepdim=True)
    shifted = wide - row_max
    weights = shifted.exp()
    total = torch.where(row_max.abs() < math.inf, total_of(weights, dims, terms="weights"), math.nan)
    return (shifted - total.log() if log else weights * total.reciprocal()).to(dtype).contiguous()


@rewrites(aten._softmax.default)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _softmax(x, dim, half_to_float, log=False)


@rewrites(aten._log_softmax.default)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _softmax(x, dim, half_to_float, log=True)


@rewrites(aten._softmax_backward_data.default)
def softmax_backward(gradient: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    dtype = _gradient_type(gradient, output, input_dtype)
    shares, dims = widened(gradient) * widened(output), chosen_dims(output, [dim])
    return (shares - widened(output) * total_of(shares, dims)).to(dtype).contiguous()


@rewrites(aten._log_softmax_backward_data.default)
def log_softmax_backward(gradient: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    dtype = _gradient_type(gradient, output, input_dtype)
    wide, dims = widened(gradient), chosen_dims(output, [dim])
    return (wide - widened(output).exp() * total_of(wide, dims)).to(dtype).contiguous()


def _gradient_type(gradient: Tensor, output: Tensor, input_dtype: torch.dtype) -> torch.dtype:
    """Only a GPU takes a softmax from float16 to float32."""
    floats(gradient, output.to(gradient.dtype) if output.is_cuda and output.dtype == input_dtype else output)
    shaped("the gradient", gradient, *output.shape)
    return input_dtype if output.is_cuda else output.dtype


@intercepts(aten.cdist.default)
def cdist(a: Tensor, b: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    """PyTorch's default takes differences up to 25 rows, and a matrix product for more."""
    floats(a, b)
    require(min(a.ndim, b.ndim) >= 2 and a.shape[-1] == b.shape[-1], "matrices with as many columns")
    require(p >= 0, "a p that is not negative")
    if p == 2 and compute_mode == 1:
        return aten._euclidean_dist(a, b)
    has_gradient = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    is_plain = not (has_gradient or is_transforming() or in_forward_differentiation() or is_distributed(a))
    if p == 2 and is_plain and a.is_cpu and a.dtype == b.dtype == torch.float32:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b))
        return squared_distances(a, b).view(*batch, a.shape[1], b.shape[1]).sqrt()
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@intercepts(aten.pdist.default)
def pdist(x: Tensor, p: float = 2) -> Tensor:
    floats(x)
    require(x.ndim == 2 and p >= 0, "a matrix, and a p that is not negative")
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)
