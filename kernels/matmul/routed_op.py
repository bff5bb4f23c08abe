"""Matrix products in which each row has its own matrix, or each matrix its own stretch of K."""

from functools import partial

from torch import Tensor

from bi_compile.kernels.matmul.op import multiply, on_cpu
from bi_compile.kernels.matmul.precision import dot_precision
from bi_compile.kernels.runtime.checks import INDICES, floats, require, same_device, shaped, typed
from bi_compile.kernels.runtime.library import define, on_gpu

_SCHEMA = "(Tensor a, Tensor b, Tensor routes, bool tf32) -> Tensor"
CHEAP_TO_COPY = 2**14  # elements of a matrix that a CPU copies in less time than a call takes


def _check(route: str, a: Tensor, b: Tensor, routes: Tensor, tf32: bool) -> None:
    """The values of `routes` need none: ends are cut off as a slice's are, and choices are an index."""
    floats(a, b)
    same_device(a, routes)
    typed("routes", routes, INDICES)
    ranks = (2, 2 if route == "ragged" else 3, 1)
    require((a.ndim, b.ndim, routes.ndim) == ranks and a.shape[1] == b.shape[-2], "shapes that can be multiplied")
    if route != "ragged":
        shaped("routes", routes, b.shape[0] if route == "grouped" else a.shape[0])
    require(route != "gather" or b.shape[0] > 0 or a.shape[0] == 0, "a matrix to choose")


def _empty_product(a: Tensor, b: Tensor, *_: object) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-1]))


def _empty_products(a: Tensor, b: Tensor, ends: Tensor, *_: object) -> Tensor:
    return a.new_empty(ends.shape[0], a.shape[0], b.shape[1])


def _launched(route: str, a: Tensor, b: Tensor, routes: Tensor, tf32: bool, portable: bool) -> Tensor:
    out = (_empty_products if route == "ragged" else _empty_product)(a, b, routes)
    if out.numel():
        from bi_compile.kernels.matmul import routed_gpu

        routed_gpu.routed_matmul_into(out, a, b, routes.contiguous(), route, dot_precision(a.dtype, tf32, portable))
    return out


@define(_SCHEMA, _empty_product, partial(_check, "grouped"))
def grouped_matmul(a: Tensor, b: Tensor, ends: Tensor, tf32: bool, *, portable: bool = False) -> Tensor:
    """Rows ends[g - 1] to ends[g] of `a` [M, K] times b[g] [K, N]. Rows past the last end give zeros."""
    if on_gpu(a):
        return _launched("grouped", a, b, ends, tf32, portable)
    out, start = _empty_product(a, b).zero_(), 0
    for matrix, end in zip(b, ends.tolist(), strict=True):
        if out[start:end].numel():
            on_cpu("matmul/cpu", out[start:end], a[start:end], matrix, None)
        start = end
    return out


@define(_SCHEMA, _empty_products, partial(_check, "ragged"))
def ragged_matmul(a: Tensor, b: Tensor, ends: Tensor, tf32: bool, *, portable: bool = False) -> Tensor:
    """out[g] is a [M, K] @ b [K, N] over k from ends[g - 1] to ends[g], as for the gradient of an expert's weight."""
    if on_gpu(a):
        return _launched("ragged", a, b, ends, tf32, portable)
    out, start = _empty_products(a, b, ends), 0
    for product, end in zip(out, ends.tolist(), strict=True):
        if product.numel():
            on_cpu("matmul/cpu", product, a[:, start:end], b[start:end], None)
        start = end
    return out


@define(_SCHEMA, _empty_product, partial(_check, "gather"))
def gather_matmul(a: Tensor, b: Tensor, choices: Tensor, tf32: bool, *, portable: bool = False) -> Tensor:
    """Row m of `a` [M, K] times b[choices[m]] [K, N]. Only a CPU copies those matrices, and only small ones."""
    if on_gpu(a):
        return _launched("gather", a, b, choices, tf32, portable)
    if b.shape[1] * b.shape[2] <= CHEAP_TO_COPY:
        return multiply(a.unsqueeze(1), b[choices], None, a.dtype, tf32).squeeze(1)
    out = _empty_product(a, b)
    for row, choice in enumerate(choices.tolist()):
        on_cpu("matmul/cpu", out[row : row + 1], a[row : row + 1], b[choice], None)
    return out
