"""Products with quantized weights, which stay packed."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bi_compile.kernels.matmul.segments import segment_of
from bi_compile.kernels.quantized.weight import CODE_OF, CODES, FLOATS, PART, Format, Weight, check_weight
from bi_compile.kernels.runtime.checks import INDICES, require, same_device, shaped, typed
from bi_compile.kernels.runtime.library import define, on_gpu
from bi_compile.kernels.runtime.replay import replaying

LAYER = len(Weight._fields) + 1  # tensors: those of a weight, and a bias
MOST_INTEGER_TERMS = 2**17 - 1  # whose sum fits 32 bits
LEAST_HALVED = 3072  # terms
# The fast loop's largest decode step. With more, a GPU decodes a weight once, and not once for each tile of rows.
MOST_FUSED_ROWS = 512
_FORMAT = "str code, int height, int group"
Operands = tuple[Tensor, Tensor, Tensor, Tensor | None]


class Layer(NamedTuple):
    weight: Weight
    bias: Tensor | None


class Rows(NamedTuple):
    """The left factor, and which matrix of a stack each of its rows takes."""

    x: Tensor
    scales: Tensor | None  # if it is quantized too: [M, 1], or [M, K / PART]
    routes: Tensor | None
    route: str  # "grouped" or "gather", as in kernels/matmul/routed_op.py, or "" for a single matrix


def rows_of(x: Tensor, weight: Weight, form: Format) -> Tensor:
    """As a matrix. The comparison also makes K a constant of a graph, which its loops over a row need to be quick."""
    if x.shape[-1] != (K := weight.depth(form.code)):
        raise RuntimeError(f"A quantized weight has rows of {K} terms, but its input has the shape {[*x.shape]}")
    return x.reshape(math.prod(x.shape[:-1]), K)


def without_a_copy(product: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """For many rows, a GPU decodes the weight first. So a large decode step, [batch, 1, K], is taken in parts."""
    if x.is_cuda and x.ndim == 3 and (x.shape[1] == 1) & (x.shape[0] > MOST_FUSED_ROWS):  # one guard, seldom true
        return torch.cat([product(each) for each in x.split(MOST_FUSED_ROWS)])
    return product(x)


def first_half(rows: Rows, N: int) -> int | None:
    """Its length, if K is cut in two. With few columns, one chain over a long K would leave a GPU waiting."""
    K = rows.x.shape[1]
    is_cut = rows.x.itemsize == 2 and not rows.route and max(LEAST_HALVED, N / 2) <= K and not segment_of(rows.x)
    return -(-K // (2 * PART)) * PART if is_cut else None


def as_matmuls(out: Tensor, rows: Rows, decoded: Tensor, bias: Tensor | None, N: int) -> list[Operands]:
    """The result, the factors and the bias of each product, for `decoded` rows of a weight that has N."""
    if (half := first_half(rows, N)) is None:
        return [(out, rows.x, decoded.T, bias)]
    first = torch.empty_like(out, dtype=torch.float32, memory_format=torch.contiguous_format)
    return [(first, rows.x[:, :half], decoded.T[:half], bias), (out, rows.x[:, half:], decoded.T[half:], first)]


def layers_in(tensors: Sequence[Any]) -> list[Layer]:
    starts = range(0, len(tensors), LAYER)
    return [Layer(Weight(*tensors[start : start + LAYER - 1]), tensors[start + LAYER - 1]) for start in starts]


def _check_product(x: Tensor, x_scales: Any, routes: Any, route: str, tensors: Any, *settings: Any) -> None:
    form, dtype = Format(*settings[:3]), settings[3]
    require(len(tensors) in (LAYER, 2 * LAYER, 3 * LAYER) and x.ndim == 2, "a matrix, and one to three layers")
    require(dtype in FLOATS and (x_scales is not None or dtype == x.dtype), "a result in a 16- or 32-bit dtype")
    require(route in ("grouped", "gather") if routes is not None else not route, "routes together with their kind")
    M, K = x.shape
    require(K > 0, "rows of at least one term")
    for weight, bias in layers_in(tensors):
        check_weight(weight, form)
        same_device(x, x_scales, routes, weight.codes, bias)
        require(weight.depth(form.code) == K, f"rows of {weight.depth(form.code)} terms, as the weight has")
        require(weight.codes.ndim == 2 + bool(route), "routes for a stack of matrices, and only for that")
        if bias is not None:
            require(not route, "no bias beside routes")
            shaped("bias", bias, weight.codes.shape[0])
            typed("bias", bias, FLOATS)
        if route:
            typed("routes", routes, INDICES)
            shaped("routes", routes, weight.codes.shape[0] if route == "grouped" else M)
            require(weight.codes.shape[0] > 0, "a matrix to choose")
        if x_scales is not None:
            require(can_take_8_bits(x.dtype, K, weight, form), "8-bit factors of one kind, without zero points")
            typed("x_scales", x_scales, [torch.float32])
            is_blocks = x.dtype.is_floating_point and x_scales.ndim == 2 and x_scales.shape[1] != 1
            shaped("x_scales", x_scales, M, -(-K // PART) if is_blocks else 1)


def can_take_8_bits(dtype: torch.dtype, K: int, weight: Weight, form: Format) -> bool:
    """Whether the tensor cores can multiply rows of `dtype` by the codes themselves."""
    own = CODES[form.code].dtype
    if dtype not in CODE_OF or weight.zeros is not None or weight.table is not None:
        return False
    if dtype == torch.int8:
        return own == dtype and form.group >= K and K <= MOST_INTEGER_TERMS
    return own.is_floating_point and (form.group >= K or form.group % PART == 0)


def _empty_products(x: Tensor, _: Any, __: Any, ___: str, tensors: Any, *settings: Any) -> list[Tensor]:
    return [x.new_empty((x.shape[0], codes.shape[-2]), dtype=settings[3]) for codes in tensors[::LAYER]]


_PRODUCT = f"""(Tensor x, Tensor? x_scales, Tensor? routes, str route, Tensor?[] layers, {_FORMAT},
    ScalarType out_dtype, bool tf32, bool settled) -> Tensor[]"""


@define(_PRODUCT, _empty_products, _check_product)
def quantized_matmul(
    x: Tensor,
    x_scales: Tensor | None,
    routes: Tensor | None,
    route: str,
    layers: Sequence[Any],
    *settings: Any,
    portable: bool = False,
) -> list[Tensor]:
    """x @ weight.T + bias, for each of up to three layers of one format. `settled` is that of `sibling_matmul`.

    Without `x_scales`, it is `matmul` with the decoded weights. An 8-bit weight is decoded in float32 and rounded to
    the type of `x`. Of a 4-bit one, the level and the scale are first rounded to that type, and so is each step.
    Where `first_half` cuts K, each half is such a product in float32. The first has the bias, and the second is added.

    With them, `x` has 8 bits. Integers are summed exactly. Floats are summed from 0 for each PART terms, by a GPU's fp8
    tensor cores, and those sums are added in order in float32. Scales that change along K multiply each such sum, and
    others multiply the total: first the row's, then the weight's. A CPU sums the terms of one scale as `matmul` does.
    """
    form, (_, tf32, settled) = Format(*settings[:3]), settings[3:]
    outs = _empty_products(x, x_scales, routes, route, layers, *settings)
    rows = Rows(x, x_scales, routes if routes is None else routes.contiguous(), route)
    filled = [(out, each) for out, each in zip(outs, layers_in(layers), strict=True) if out.numel()]
    products = [
        (out, Layer(weight.in_bytes(form.code), bias if bias is None else bias.contiguous()))
        for out, (weight, bias) in filled
    ]
    if products and on_gpu(x):
        from bi_compile.kernels.quantized import gpu

        read = [x for _, (weight, _) in filled for x in (weight.codes, *weight[3:]) if x is not None]
        is_settled = settled and all(map(Tensor.is_contiguous, read))  # else it is copied
        gpu.multiply_into(products, rows, form, tf32, is_settled, portable)
    elif products:
        from bi_compile.kernels.quantized import cpu

        for out, layer in products:
            cpu.multiply_into(out, rows, layer, form)
    return outs


def replaying_product(kernel: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    """The kernel of `quantized_matmul`, repeated from records. A record sees no tensor that lies in a list."""
    replay = replaying(lambda args, _, *settings: kernel(*args[:4], args[4:], *settings))
    return lambda *args: replay((*args[:4], *args[4]), {}, *args[5:])


def _check_weight(tensors: Sequence[Any], code: str, height: int, group: int, dtype: torch.dtype) -> None:
    require(len(tensors) == LAYER - 1 and dtype in FLOATS, "the tensors of one weight, and a 16- or 32-bit dtype")
    check_weight(Weight(*tensors), Format(code, height, group))


def _empty_weight(tensors: Sequence[Any], code: str, _: int, __: int, dtype: torch.dtype) -> Tensor:
    return tensors[0].new_empty((*tensors[0].shape[:-1], Weight(*tensors).depth(code)), dtype=dtype)


@define(f"(Tensor?[] weight, {_FORMAT}, ScalarType dtype) -> Tensor", _empty_weight, _check_weight)
def dequantize(tensors: Sequence[Any], code: str, height: int, group: int, dtype: torch.dtype) -> Tensor:
    """Each step in float32, and one rounding to `dtype`."""
    out, form = _empty_weight(tensors, code, height, group, dtype), Format(code, height, group)
    if out.numel() and on_gpu(out):
        from bi_compile.kernels.quantized import gpu

        gpu.decode_into(out, Weight(*tensors).in_bytes(code), form, in_steps=False)
    elif out.numel():
        from bi_compile.kernels.quantized import cpu

        cpu.dequantize_into(out, Weight(*tensors).in_bytes(code), form)
    return out
