"""Random operands for a check at first use. They have the real ones' K and dtypes, and so get the same kernels."""

import torch
from torch import Tensor

from bi_compile.kernels.quantized.launches import Product
from bi_compile.kernels.quantized.op import Layer, Rows, first_half
from bi_compile.kernels.quantized.weight import CODES, NESTED_GROUP, PART, Format, Weight
from bi_compile.kernels.runtime.launch import ceil_div

WEIGHTS = 2**23  # Another order changes about one 16-bit result in 2^22 / K, and there are at least eight rows
MOST_RESULTS = 2**20


def stand_ins(product: Product, rows: Rows, form: Format, M: int) -> tuple[Product, Rows]:
    """With routes, the stack has one matrix."""
    (out, (weight, bias)), K, stack = product, rows.x.shape[1], [1] * bool(rows.route)
    N = ceil_div(min(WEIGHTS // max(K, 1), MOST_RESULTS // M), PART) * PART
    if first_half(rows, N) != first_half(rows, out.shape[1]):
        N = ceil_div(2 * K + 1, PART) * PART
    generator = None if out.is_meta else torch.Generator(out.device).manual_seed(0)

    def codes(like: Tensor, *shape: int, low: int = 0, high: int = 256) -> Tensor:
        """Of floats, none is NaN or near the largest."""
        drawn = like.new_empty(*shape[:-1], shape[-1] * like.itemsize, dtype=torch.uint8)
        drawn.random_(low, high, generator=generator)
        return (drawn & 0xBF if like.is_floating_point() else drawn).view(like.dtype)

    def numbers(like: Tensor, *shape: int) -> Tensor:
        return like.new_empty(shape).uniform_(0.01, 0.03, generator=generator)

    blocks, groups, (real_codes, scales, zeros, table, *_) = ceil_div(N, form.height), ceil_div(K, form.group), weight
    if scales.is_floating_point():
        scales = numbers(scales, *stack, blocks, groups)
    else:
        scales = codes(scales, *stack, blocks, groups, low=120, high=126)
    if zeros is not None and zeros.is_floating_point():
        zeros = numbers(zeros, *stack, blocks, groups)
    elif zeros is not None:
        count = ceil_div(blocks * CODES[form.code].bits, 32) if zeros.itemsize == 4 else blocks
        zeros = codes(zeros, *stack, count, groups, high=256 if zeros.itemsize == 4 else 8)
    nested = (
        []
        if table is None
        else [numbers(table, *each) for each in ([256], [ceil_div(blocks * groups, NESTED_GROUP)], [])]
    )
    own, routes = Weight(codes(real_codes, *stack, N, real_codes.shape[-1]), scales, zeros, *nested), rows.routes
    if routes is not None:
        routes = routes.new_full([1], M) if rows.route == "grouped" else routes.new_zeros(M)
    if rows.scales is None:
        own_rows = Rows(rows.x.new_empty(M, K).normal_(generator=generator), None, routes, rows.route)
    else:
        own_rows = Rows(codes(rows.x, M, K), numbers(rows.scales, M, rows.scales.shape[1]), routes, rows.route)
    return (out.new_empty(M, N), Layer(own, bias if bias is None else numbers(bias, N))), own_rows
