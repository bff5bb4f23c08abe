"""Quantized products on a CPU, which decodes some rows of the weight at a time and gives them to `matmul`."""

import ctypes
import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from bi_compile.kernels.matmul.op import multiply, on_cpu
from bi_compile.kernels.quantized.op import Layer, Rows, as_matmuls
from bi_compile.kernels.quantized.weight import CODES, NESTED_GROUP, PART, Format, Weight, has_block_scales
from bi_compile.kernels.runtime import cpp

DECODED_AT_ONCE = 2**21  # weights
_PACKINGS = "bytes", "low first", "high first", "tiled"  # as in cpu.cpp


def multiply_into(out: Tensor, rows: Rows, layer: Layer, form: Format) -> None:
    if rows.routes is None:
        return _multiply_into(out, rows, layer, form)
    matrices = len(layer.weight.codes)
    if rows.route == "grouped":
        out.zero_()
        ends = [0, *rows.routes.tolist()]
        chosen = [(matrix, slice(*bounds)) for matrix, bounds in enumerate(itertools.pairwise(ends))]
    else:
        chosen = [(matrix, slice(row, row + 1)) for row, matrix in enumerate(rows.routes.tolist())]
    for matrix, own in chosen:
        if not -matrices <= matrix < matrices:
            out[own] = torch.nan
        elif len(out[own]):
            own_rows = Rows(rows.x[own], rows.scales if rows.scales is None else rows.scales[own], None, rows.route)
            _multiply_into(out[own], own_rows, Layer(layer.weight.matrix(matrix), None), form)


def _multiply_into(out: Tensor, rows: Rows, layer: Layer, form: Format) -> None:
    (x, x_scales, *_), (weight, bias) = rows, layer
    for own, factors in _stretches(weight, form):
        own_bias = None if bias is None else bias[own].float()
        if x_scales is None:
            decoded = x.new_empty(len(factors[0]), x.shape[1])
            _decode_into(decoded, weight.codes[own], factors, form, in_steps=CODES[form.code].bits == 4)
            result = out.new_empty(len(x), len(decoded))
            for operands in as_matmuls(result, rows, decoded, own_bias, out.shape[1]):
                on_cpu("matmul/cpu", *operands)
            out[:, own] = result
        else:
            groups = torch.arange(0, x.shape[1], PART, device="cpu") // form.group
            scales = factors[0][:, groups] if has_block_scales(weight, x_scales) else factors[0]
            total = _in_8_bits(x, x_scales, weight.codes[own], scales)
            out[:, own] = total + 0.0 if own_bias is None else total + (own_bias + 0.0)


def _in_8_bits(x: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """Each of PyTorch's own kernels here is exact, or has one rounding."""
    if x.dtype == torch.int8:
        return multiply(x.double(), codes.double().T, None, torch.float64, False).float() * x_scales * scales.T
    a, b = x.bfloat16(), codes.bfloat16().T
    if scales.shape[1] == 1:
        return multiply(a, b, None, torch.float32, False) * x_scales * scales.T
    total, of_rows = a.new_zeros(len(a), b.shape[1], dtype=torch.float32), x_scales.expand(-1, scales.shape[1])
    for left, right, row, column in zip(a.split(PART, 1), b.split(PART), of_rows.T, scales.T, strict=True):
        total += multiply(left, right, None, torch.float32, False) * (row[:, None] * column)
    return total


def dequantize_into(out: Tensor, weight: Weight, form: Format) -> None:
    matrices = [weight] if out.ndim == 2 else map(weight.matrix, range(len(out)))
    for target, matrix in zip(out.view(-1, *out.shape[-2:]), matrices, strict=True):
        for own, factors in _stretches(matrix, form):
            _decode_into(target[own], matrix.codes[own], factors, form, in_steps=False)


def _stretches(weight: Weight, form: Format) -> Iterator[tuple[slice, list[Tensor]]]:
    """Of rows, each with its scales and any zero points or shifts, in float32."""
    codes, scales, zeros, table, outer, offset = weight
    N, bits, groups = len(codes), CODES[form.code].bits, scales.shape[1]
    height = max(DECODED_AT_ONCE // max(weight.depth(form.code), 1) // 8, 1) * 8
    for start in range(0, N, height):
        block = torch.arange(start, min(start + height, N), device="cpu") // form.height
        own = scales[block]
        if table is not None and outer is not None and offset is not None:
            places = block[:, None] * groups + torch.arange(groups, device="cpu")
            own = table[own.long()] * outer[places // NESTED_GROUP] + offset
        elif own.dtype == torch.uint8:
            own = (own.int() << 23).clamp(min=1 << 22).view(torch.float32)
        factors = [own]
        if zeros is not None and zeros.dtype == torch.int32:
            words, places = zeros[block * bits // 32], (block * bits % 32)[:, None]
            factors.append((words >> places & 2**bits - 1) - 2 ** (bits - 1))
        elif zeros is not None:
            factors.append(zeros[block])
        yield slice(start, start + height), [each.float() for each in factors]


def _decode_into(out: Tensor, codes: Tensor, factors: list[Tensor], form: Format, in_steps: bool) -> None:
    code, (scales, zeros) = CODES[form.code], (*factors, None)[:2]
    packing = "tiled" if form.code == "tiled4" else "bytes" if code.bits == 8 else _PACKINGS[1 + code.is_high_first]
    points, shifts = (None, zeros) if code.has_shifts else (zeros, None)
    tensors = out, codes.view(torch.uint8), _levels(form.code), scales, points, shifts
    settings = ctypes.c_int64(form.group), ctypes.c_int64(_PACKINGS.index(packing)), ctypes.c_bool(in_steps)
    cpp.call("quantized/cpu", tensors, *settings)


@functools.cache
def _levels(name: str) -> Tensor:
    code = CODES[name]
    if code.levels is not None:
        return torch.tensor(code.levels, dtype=torch.float32, device="cpu")
    return (torch.arange(256, dtype=torch.uint8, device="cpu") ^ code.flip).view(code.dtype).float() - code.middle
