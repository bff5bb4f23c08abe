"""A linear layer with a quantized weight, and its gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.matmul.op import matmul
from bi_compile.kernels.matmul.routed_op import gather_matmul, grouped_matmul
from bi_compile.kernels.quantized.op import can_take_8_bits, dequantize, quantized_matmul, rows_of, without_a_copy
from bi_compile.kernels.quantized.weight import PART, WHOLE, Format, Weight
from bi_compile.passes.rules.precision import uses_tf32

# From rows to their 8-bit codes and their float32 scales: [1, 1], [M, 1], or [M, groups].
Quantizer = Callable[[Tensor], tuple[Tensor, Tensor]]


def linear(
    x: Tensor, weight: Weight, form: Format, bias: Tensor | None = None, codes: tuple[Tensor, Tensor] | None = None,
    routes: Tensor | None = None, route: str = "",
) -> Tensor:  # fmt: skip
    """If `x` is quantized too, `codes` are its rows' codes and scales. Its gradient passes straight through."""

    def product(x: Tensor) -> Tensor:
        operands: Any = rows_of(x, weight, form), bias, *(codes or (None, None)), routes, route, *form
        if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            out = _Linear.apply(*operands, *[each if each is None else each.detach() for each in weight])
        else:
            with torch.no_grad():
                out = _product(*operands, *weight)
        return torch.ops.aten._unsafe_view.default(out, (*x.shape[:-1], out.shape[1]))

    return without_a_copy(product, x) if codes is None and routes is None else product(x)


def with_quantized_rows(
    x: Tensor, quantize: Quantizer, group: int, weight: Weight, form: Format, bias: Tensor | None, **routing: Any
) -> Tensor:
    """`quantize` gives a scale to each `group` terms of a row. Codes that do not suit the weight are decoded again."""
    K, (codes, scales) = weight.depth(form.code), quantize(rows_of(x.detach(), weight, form))
    if can_take_8_bits(codes.dtype, K, weight, form) and (group >= K or (group == PART and codes.is_floating_point())):
        return linear(x, weight, form, bias, (codes, scales.expand(codes.shape[0], -1)), **routing)
    rounded = codes.float() * (scales if group >= K else scales.repeat_interleave(group, 1)[:, :K])
    return linear(straight_through(x, rounded.to(x.dtype).view(x.shape)), weight, form, bias, **routing)


def autocast(x: Tensor) -> Tensor:
    """As `torch.nn.functional.linear` would."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x


def straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    return _StraightThrough.apply(x, rounded) if torch.is_grad_enabled() and x.requires_grad else rounded


def format_of(code: str, shape: Any, block: Any) -> Format:
    """A block that covers a side of the weight is given one size, so that layers of all sizes share their kernels."""
    return Format(code, *[WHOLE if side >= size else int(side) for side, size in zip(block, shape[-2:], strict=True)])


def in_groups(rows: Tensor, group: int) -> Tensor:
    """[M, groups, terms], with zeros after a last group that is shorter."""
    K = rows.shape[1]
    if group >= K:
        return rows.unsqueeze(1)
    return (torch.nn.functional.pad(rows, (0, -K % group)) if K % group else rows).unflatten(1, (-1, group))


def _product(x: Tensor, bias: Any, codes: Any, scales: Any, routes: Any, route: str, *rest: Any) -> Tensor:
    rows, layer = x if codes is None else codes, [*rest[3:], bias]
    return quantized_matmul(rows, scales, routes, route, layer, *rest[:3], x.dtype, uses_tf32(x), False)[0]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Any, codes: Any, scales: Any, routes: Any, route: str, *rest: Any) -> Tensor:
        ctx.save_for_backward(routes, *rest[3:])
        ctx.route, ctx.form, ctx.bias_type = route, rest[:3], None if bias is None else bias.dtype
        return _product(x, bias, codes, scales, routes, route, *rest)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (routes, *weight), (gradient,) = ctx.saved_tensors, gradients
        decoded, tf32 = dequantize(weight, *ctx.form, gradient.dtype), uses_tf32(gradient)
        if routes is None:
            of_x = matmul(gradient, decoded, None, gradient.dtype, tf32)
        else:
            of_x = (grouped_matmul if ctx.route == "grouped" else gather_matmul)(gradient, decoded, routes, tf32)
        of_bias = None if ctx.bias_type is None else gradient.sum(0).to(ctx.bias_type)
        return of_x, of_bias, *[None] * (7 + len(weight))


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, x: Tensor, rounded: Tensor) -> Tensor:
        return rounded.clone()

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], None
