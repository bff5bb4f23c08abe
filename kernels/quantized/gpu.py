"""Chooses the kernel of a quantized product, among those that have given the reference bits on this GPU."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor

from bi_compile.kernels.matmul import gpu as matmul
from bi_compile.kernels.matmul.routed_gpu import routed_matmul_into
from bi_compile.kernels.matmul.schedule import Tile, reference_tile
from bi_compile.kernels.matmul.segments import segment_of
from bi_compile.kernels.quantized import launches, schedule
from bi_compile.kernels.quantized.launches import Product
from bi_compile.kernels.quantized.op import LAYER, Layer, Rows, layers_in
from bi_compile.kernels.quantized.stand_ins import stand_ins
from bi_compile.kernels.quantized.weight import CODES, PART, Format, Weight, has_block_scales
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.first_use import agree, is_sound
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import Launch, dot_precision, tma_strides
from bi_compile.kernels.runtime.launcher import Launcher

Planner = Callable[[list[Product], Rows], list[Launch]]


def multiply_into(products: list[Product], rows: Rows, form: Format, tf32: bool, settled: bool) -> None:
    has_many_rows = not rows.route and len(rows.x) > schedule.MOST_FUSED_ROWS
    if rows.scales is not None or not (has_many_rows or segment_of(rows.x)):
        tensors = [x for _, (weight, bias) in products for x in (*weight, bias)]
        return _fused((*rows[:3], *(out for out, _ in products), *tensors), rows.route, form, tf32, settled)
    for out, (weight, bias) in products:
        decoded = out.new_empty(*weight.codes.shape[:-1], rows.x.shape[1])
        decode_into(decoded, weight, form, in_steps=True)
        if rows.routes is None:
            matmul.matmul_into(out, rows.x, decoded.T, bias, tf32)
        else:
            routed_matmul_into(out, rows.x, decoded.mT, rows.routes, rows.route, tf32)
        del decoded


def decode_into(out: Tensor, weight: Weight, form: Format, in_steps: bool) -> None:
    _decoding((out, *weight), form, in_steps)


@Launcher
def _decoding(chip: Chip, out: Tensor, *rest: Any) -> list[Launch]:
    *tensors, form, in_steps = rest
    _check_chip(chip, form)
    return first_to_fit([[launches.decoding(out, Weight(*tensors), form, in_steps)]], chip)


@Launcher
def _fused(chip: Chip, x: Tensor, x_scales: Tensor | None, routes: Tensor | None, *rest: Any) -> list[Launch]:
    *tensors, route, form, tf32, settled = rest
    _check_chip(chip, form)
    count, rows = len(tensors) // (LAYER + 1), Rows(x, x_scales, routes, route)
    products = [*zip(tensors[:count], layers_in(tensors[count:]), strict=True)]
    are_alike = len({_kind(each) for each in products}) == 1
    families = [products] if are_alike else [[each] for each in products]
    return [x for each in families for x in first_to_fit(_sound_plans(each, rows, form, tf32, settled, chip), chip)]


def _check_chip(chip: Chip, form: Format) -> None:
    if CODES[form.code].dtype.is_floating_point and chip.capability < (8, 9):
        raise NotImplementedError("bi_compile needs a GPU of compute capability 8.9 or higher for fp8 weights")


def _kind(product: Product) -> Hashable:
    """What Triton builds another kernel for."""
    out, (weight, bias) = product
    grids = [x is None or (x.dtype, *(step == 1 < size for step, size in zip(x.stride(), x.shape, strict=True))) for x in weight]
    return out.dtype, *grids, bias is None or bias.dtype, weight.codes.is_contiguous(), out.shape[1] == 1


def _sound_plans(
    products: list[Product], rows: Rows, form: Format, tf32: bool, settled: bool, chip: Chip
) -> Iterator[list[Launch]]:
    def reference(products: list[Product], rows: Rows) -> list[Launch]:
        """Of a check, which has one product and no routes."""
        ((out, (weight, bias)),) = products
        if rows.scales is not None:
            return [launches.on_a_tile(products[0], rows, form, tf32, schedule.IN_8_BITS)]
        decoded, precision = out.new_empty(out.shape[1], rows.x.shape[1]), dot_precision(out.dtype, tf32)
        product = matmul.plan(out, rows.x, decoded.T, bias, precision, reference_tile(out.itemsize), chip)
        return [launches.decoding(decoded, weight, form, in_steps=True), product]

    def check(planner: Planner, height: int) -> bool:
        own, own_rows = stand_ins(products[0], rows, form, height)
        out, (weight, bias) = own
        single = out, Layer(weight.matrix(0) if rows.route else weight, bias)
        return agree(chip, [out], [planner([own], own_rows)], [reference([single], Rows(*own_rows[:2], None, ""))])

    scales = None if rows.scales is None else rows.scales.shape[1] > 1
    problem = form, rows.x.dtype, rows.x.shape[1], scales, rows.route, tf32, _kind(products[0])
    for choice, planner in _planners(products, rows, form, tf32, settled, chip):
        is_reference = rows.scales is not None and choice == schedule.IN_8_BITS
        own_check = functools.partial(check, planner, choice.rows)
        if is_reference or is_sound(rows.x, ("quantized", choice, *problem), own_check, not isinstance(choice, Tile)):
            yield planner(products, rows)


def _planners(
    products: list[Product], rows: Rows, form: Format, tf32: bool, settled: bool, chip: Chip
) -> Iterator[tuple[Any, Planner]]:
    """The quickest first."""
    x, (out, (weight, _)), widths = rows.x, products[0], [out.shape[1] for out, _ in products]
    usual_rows = {"": len(x), "gather": 1, "grouped": -(-len(x) // len(weight.codes))}[rows.route]
    is_8_bits, has_blocks = rows.scales is not None, rows.scales is not None and has_block_scales(weight, rows.scales)
    tensors = [x, *(layer.weight.codes for _, layer in products)]
    is_aligned = all(map(_has_aligned_rows, tensors)) and all(each.is_contiguous() for each in tensors[1:])
    if is_aligned and x.itemsize <= 2 and min(widths) > 1 and (not has_blocks or form.height % PART == 0):
        can_store = out.itemsize == 2 and all(tma_strides(out) for out, _ in products)
        if is_8_bits and not rows.route and can_store and (pieces := schedule.choose_pieces(chip, len(x), widths)):
            yield pieces, lambda products, rows: [launches.in_pieces(each, rows, form, pieces, chip) for each in products]
        for stream in schedule.choose_streams(chip, usual_rows, widths, bool(rows.route), CODES[form.code].bits, is_8_bits):
            yield stream, functools.partial(_streaming, form, settled, stream, chip)
    for tile in schedule.choose_tiles(usual_rows, x.itemsize):
        yield tile, functools.partial(_on_a_tile, form, tf32, tile)


def _streaming(form: Format, settled: bool, stream: Any, chip: Chip, products: list[Product], rows: Rows) -> list[Launch]:
    return [launches.streaming(products, rows, form, settled, stream, chip)]


def _on_a_tile(form: Format, tf32: bool, tile: Tile, products: list[Product], rows: Rows) -> list[Launch]:
    return [launches.on_a_tile(each, rows, form, tf32, tile) for each in products]


def _has_aligned_rows(x: Tensor) -> bool:
    sizes = x.data_ptr(), x.shape[-1] * x.itemsize, x.stride(-2) * (x.shape[-2] > 1)
    return x.stride(-1) == 1 and x.shape[-1] > 0 and not any(each % 16 for each in sizes)
