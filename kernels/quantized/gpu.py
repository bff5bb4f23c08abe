"""Chooses the kernel of a quantized product, among those that have given the reference bits on this GPU."""

import functools
import math
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor

from bi_compile.kernels.matmul import gpu as matmul
from bi_compile.kernels.matmul.precision import dot_precision
from bi_compile.kernels.matmul.routed_gpu import routed_matmul_into
from bi_compile.kernels.matmul.schedule import Tile, reference_tile
from bi_compile.kernels.matmul.segments import segment_of
from bi_compile.kernels.quantized import launches, schedule
from bi_compile.kernels.quantized.launches import Product
from bi_compile.kernels.quantized.op import LAYER, MOST_FUSED_ROWS, Rows, as_matmuls, first_half, layers_in
from bi_compile.kernels.quantized.stand_ins import stand_ins
from bi_compile.kernels.quantized.weight import CODES, PART, Format, Weight, has_block_scales
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.first_use import agree, is_sound
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import Launch, ceil_div, tma_strides
from bi_compile.kernels.runtime.launcher import Launcher


def multiply_into(products: list[Product], rows: Rows, form: Format, tf32: bool, settled: bool, portable: bool) -> None:
    has_many_rows = not rows.route and len(rows.x) > MOST_FUSED_ROWS
    if rows.scales is not None or not (portable or has_many_rows or segment_of(rows.x)):
        tensors = [x for _, (weight, bias) in products for x in (*weight, bias)]
        return _fused((*rows[:3], *(out for out, _ in products), *tensors), rows.route, form, tf32, settled)
    precision = dot_precision(rows.x.dtype, tf32, portable)
    for out, (weight, bias) in products:
        decoded = out.new_empty(*weight.codes.shape[:-1], rows.x.shape[1])
        decode_into(decoded, weight, form, in_steps=True)
        if rows.routes is None:
            for operands in as_matmuls(out, rows, decoded, bias, len(decoded)):
                matmul.matmul_into(*operands, precision)
        else:
            routed_matmul_into(out, rows.x, decoded.mT, rows.routes, rows.route, precision)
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
    are_alike = len({_kind(each, rows) for each in products}) == 1
    families = [products] if are_alike else [[each] for each in products]
    return [x for each in families for x in first_to_fit(_sound_plans(each, rows, form, tf32, settled, chip), chip)]


def _check_chip(chip: Chip, form: Format) -> None:
    if CODES[form.code].dtype.is_floating_point and chip.capability < (8, 9):
        raise NotImplementedError(
            "bi_compile needs a GPU of compute capability 8.9 or higher for fp8 weights. Load the model with "
            "dequantize=True in its quantization_config, or quantize it to int8."
        )


def _kind(product: Product, rows: Rows) -> Hashable:
    """What Triton builds another kernel for."""
    out, (weight, bias) = product
    grids = [
        x is None or (x.dtype, *(step == 1 < size for step, size in zip(x.stride(), x.shape, strict=True)))
        for x in weight
    ]
    return (
        out.dtype,
        *grids,
        bias is None or bias.dtype,
        weight.codes.is_contiguous(),
        out.shape[1] == 1,
        first_half(rows, out.shape[1]),
    )


def _sound_plans(
    products: list[Product], rows: Rows, form: Format, tf32: bool, settled: bool, chip: Chip
) -> Iterator[list[Launch]]:
    def plan(choice: Any, products: list[Product], rows: Rows) -> list[Launch]:
        if isinstance(choice, schedule.Stream):
            return [launches.streaming(products, rows, form, settled, choice, chip)]
        if isinstance(choice, schedule.Pieces):
            return [launches.in_pieces(each, rows, form, choice, chip) for each in products]
        return [launches.on_a_tile(each, rows, form, tf32, choice) for each in products]

    def check(choice: Any) -> bool:
        """The reference has no routes. It decodes the weight first, unless the rows are in 8 bits."""
        (out, layer), own = stand_ins(products[0], rows, form, choice.rows)
        weight = layer.weight.matrix(0) if rows.route else layer.weight
        if rows.scales is None:
            decoded, tile = out.new_empty(out.shape[1], rows.x.shape[1]), reference_tile(out.itemsize)
            steps = as_matmuls(out, own, decoded, layer.bias, len(decoded))
            reference = [launches.decoding(decoded, weight, form, in_steps=True)]
            reference += [matmul.plan(*each, dot_precision(out.dtype, tf32), tile, chip) for each in steps]
        else:
            reference = plan(schedule.IN_8_BITS, [(out, layer._replace(weight=weight))], Rows(*own[:2], None, ""))
        return agree(chip, [out], [plan(choice, [(out, layer)], own)], [reference])

    groups = None if rows.scales is None else rows.scales.shape[1]
    case = "quantized", form, rows.x.dtype, rows.x.shape[1], groups, rows.route, tf32, _kind(products[0], rows)
    for choice in _choices(products, rows, form, chip):
        is_reference, by_hand = rows.scales is not None and choice == schedule.IN_8_BITS, not isinstance(choice, Tile)
        if is_reference or is_sound(rows.x, (*case, choice), functools.partial(check, choice), by_hand):
            yield plan(choice, products, rows)


def _choices(products: list[Product], rows: Rows, form: Format, chip: Chip) -> Iterator[Any]:
    """The quickest first."""
    problem, weight = _problem(products, rows, form), products[0][1].weight
    is_dense = all(map(_has_aligned_rows, (rows.x, *(layer.weight.codes for _, layer in products))))
    has_low_blocks = rows.scales is not None and has_block_scales(weight, rows.scales) and form.height % PART
    if is_dense and rows.x.itemsize <= 2 and not has_low_blocks and all(out.shape[1] > 1 for out, _ in products):
        may_store_tiles = not rows.route and all(out.itemsize == 2 and tma_strides(out) for out, _ in products)
        yield from schedule.choose(chip, problem, may_store_tiles)
    tiles = schedule.tiles(problem.rows, rows.x.itemsize)
    stops_the_pipeliner = chip.capability[0] in (10, 11) and rows.scales is None  # by its `hiding_origin`
    yield from (tile._replace(stages=1) for tile in tiles) if stops_the_pipeliner else tiles


def _problem(products: list[Product], rows: Rows, form: Format) -> schedule.Problem:
    (M, K), (out, (weight, _)), code = rows.x.shape, products[0], CODES[form.code]
    half, matrices = first_half(rows, out.shape[1]), len(weight.codes)
    turn = half // PART if half and M > schedule.MOST_ROWS_SIDE_BY_SIDE else 0
    lines, parts = (2, half // PART) if half and not turn else (1, ceil_div(K, PART))
    usual = {"": M * lines, "gather": 1, "grouped": min(ceil_div(2 * M, matrices), M)}[rows.route]
    sizes = usual, tuple(out.shape[1] * lines for out, _ in products), min(M, matrices) if rows.route else 1
    is_whole = lines * parts * PART == K and all(out.shape[1] % launches.GROUP == 0 for out, _ in products)
    if rows.scales is not None:
        return schedule.Problem("8-bit rows", *sizes, parts, 4 * has_block_scales(weight, rows.scales), 0, is_whole)
    scale_bytes = PART // math.gcd(form.group, PART) * code.bits // 2 * (1 if weight.zeros is None else 2)
    kind: Any = "bytes" if code.bits == 8 else "levels" if code.levels else "nibbles"
    return schedule.Problem(kind, *sizes, parts if form.group < K else 1, scale_bytes, turn, is_whole)


def _has_aligned_rows(x: Tensor) -> bool:
    return x.is_contiguous() and x.numel() > 0 and x.data_ptr() % 16 == 0 and x.shape[-1] * x.itemsize % 16 == 0
