"""The operators of bitsandbytes, and PyTorch's own products with quantized weights."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import ScalingType

from bi_compile.kernels.matmul.op import matmul
from bi_compile.kernels.quantized.op import dequantize, quantized_matmul, rows_of, without_a_copy
from bi_compile.kernels.quantized.weight import CODE_OF, NARROWEST_GROUP, NESTED_GROUP, PART, WHOLE, Format, Weight
from bi_compile.kernels.runtime.checks import require, same_device, shaped, typed
from bi_compile.passes.registry import rewrites
from bi_compile.passes.rules.precision import uses_tf32
from bi_compile.passes.rules.products import linear

aten = torch.ops.aten
SLICES = 8


def _product(
    x: Tensor,
    weight: Weight,
    form: Format,
    bias: Tensor | None,
    scales: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    rows = rows_of(x, weight, form)
    (out,) = quantized_matmul(rows, scales, None, "", [*weight, bias], *form, dtype or x.dtype, uses_tf32(x), False)
    return out.view(*x.shape[:-1], out.shape[1])


@rewrites("bitsandbytes::gemm_4bit")
def gemm_4bit(
    x: Tensor, codes: Tensor, shape: Sequence[int], absmax: Tensor, blocksize: int, quant_type: str,
    bias: Tensor | None = None, absmax_8bit: Tensor | None = None, absmax_code: Tensor | None = None,
    absmax_offset: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Blocks run on from one row into the next, unless they divide it. Their scales then go to shorter groups."""
    if absmax.ndim != 1:
        return NotImplemented
    (N, K), scales = shape, absmax
    nested: tuple[Tensor, ...] = ()
    if absmax_8bit is not None and absmax_code is not None and absmax_offset is not None:
        scales, nested = absmax_8bit, (absmax_code, absmax, absmax_offset.float())
    if (group := math.gcd(int(K), blocksize)) != blocksize:
        if nested:
            scales = dequantize_blockwise(scales, absmax, nested[0], NESTED_GROUP, torch.float32) + nested[2]
        if group % NARROWEST_GROUP:
            return _in_slices(x, codes, scales, blocksize, quant_type, shape, bias)
        scales, nested = scales.repeat_interleave(blocksize // group)[: N * K // group], ()
    weight = Weight(codes.view(N, -1), scales.view(N, -1), None, *nested)
    return without_a_copy(lambda rows: _product(rows, weight, Format(quant_type, 1, group), bias), x)


def _in_slices(
    x: Tensor, codes: Tensor, scales: Tensor, blocksize: int, quant_type: str, shape: Sequence[int], bias: Tensor | None
) -> Tensor:
    """For rows that no kernel can read. Some of them are decoded at a time, which begin with a block."""
    (N, K), parts = map(int, shape), []
    height, codes = -(-N // (SLICES * blocksize)) * blocksize, codes.flatten().view(torch.uint8)
    slices = zip(range(0, N, height), codes.split(height * K // 2), scales.split(height * K // blocksize), strict=True)
    for top, *packed in slices:
        decoded = dequantize_4bit(packed[0], packed[1], blocksize, quant_type, (min(height, N - top), K), x.dtype)
        parts.append(linear(x, decoded, None if bias is None else bias[top : top + height]))
    return torch.cat(parts, -1)


@rewrites("bitsandbytes::dequantize_4bit")
def dequantize_4bit(
    codes: Tensor, absmax: Tensor, blocksize: int, quant_type: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    if absmax.ndim != 1:
        return NotImplemented
    rows = shape[0] if len(shape) == 2 and shape[1] % blocksize == 0 else 1
    weight = Weight(codes.reshape(rows, -1), absmax.reshape(rows, -1))
    return dequantize(weight, quant_type, 1, blocksize, dtype).flatten()[: math.prod(shape)].view(shape)


@rewrites("bitsandbytes::dequantize_blockwise")
def dequantize_blockwise(codes: Tensor, absmax: Tensor, table: Tensor, blocksize: int, dtype: torch.dtype) -> Tensor:
    blocks = torch.arange(codes.numel(), device=codes.device).view(codes.shape) // blocksize
    return (table[codes.int()] * absmax[blocks]).to(dtype)


@rewrites("bitsandbytes::int8_vectorwise_quant")
def int8_vectorwise_quant(x: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, None]:
    """With a threshold, an outlier in one row takes its column out of all rows."""
    if threshold:
        return NotImplemented
    largest = x.abs().amax(-1, keepdim=True).float()
    factors = torch.where(largest == 0, 0.0, largest.reciprocal() * 127)
    return (x.float() * factors).round().to(torch.int8), largest.flatten(), None


@rewrites("bitsandbytes::int8_vectorwise_dequant")
def int8_vectorwise_dequant(codes: Tensor, largest: Tensor) -> Tensor:
    return codes * largest.view(-1, 1) * (1 / 127)


@rewrites(aten._weight_int8pack_mm.default)
def weight_int8pack_mm(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    typed("the weight", codes, [torch.int8])
    require(x.ndim == codes.ndim == 2 and scales.ndim == 1, "two matrices, and a vector of scales")
    require(x.is_cuda or scales.dtype == x.dtype, "scales with the dtype of the input")
    return _product(x, Weight(codes, scales.unsqueeze(1)), Format("int8", 1, WHOLE), None)


@rewrites(aten._weight_int4pack_mm.default)
def weight_int4pack_mm(x: Tensor, codes: Tensor, group: int, scales_and_shifts: Tensor) -> Tensor:
    """For CUDA's layout with eight inner tiles, which is torchao's."""
    if not x.is_cuda or codes.ndim != 4 or codes.shape[2:] != (32, PART // 32) or group % NARROWEST_GROUP:
        return NotImplemented
    typed("the weight", codes, [torch.int32])
    shaped("the scales and zeros", scales_and_shifts, codes.shape[1] * PART // group, codes.shape[0] * 8, 2)
    weight = Weight(codes.reshape(codes.shape[0] * 8, -1), *(scales_and_shifts[..., each].t() for each in (0, 1)))
    return _product(x, weight, Format("tiled4", 1, group), None)


@rewrites(aten._scaled_mm.default)
def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """With one scale for a tensor or for each line."""
    require(all(x.is_floating_point() and x.itemsize == 1 for x in (a, b)), "matrices of an 8-bit floating-point dtype")
    same_device(a, scale_a, scale_b, bias)
    per_line = all(s.ndim < 2 or s.shape[inner] == 1 for s, inner in ((scale_a, 1), (scale_b, 0)))
    if not per_line or scale_a.dtype != torch.float32 or scale_result is not None:
        return NotImplemented
    require(a.ndim == b.ndim == 2, "two matrices")
    rows, columns = (s.reshape(-1, 1).expand(size, 1) for s, size in ((scale_a, a.shape[0]), (scale_b, b.shape[1])))
    out_dtype, bias = out_dtype or a.dtype, bias if bias is None else bias.flatten()
    wide, largest = torch.float32 if out_dtype.itemsize == 1 else out_dtype, torch.finfo(out_dtype).max
    if a.dtype in CODE_OF and b.dtype in CODE_OF:
        out = _product(a, Weight(b.t(), columns), Format(CODE_OF[b.dtype], 1, WHOLE), bias, rows, wide)
    else:  # AMD's floats, which bfloat16 holds too
        out = matmul(a.bfloat16(), b.bfloat16(), None, torch.float32, False) * scale_a * scale_b
        out = (out if bias is None else out + bias).to(wide)
    return out.clamp(-largest, largest).to(out_dtype) if out_dtype.itemsize == 1 else out


@rewrites(aten._scaled_mm_v2.default)
def scaled_mm_by_recipe(
    a: Tensor,
    b: Tensor,
    scales_a: list[Tensor],
    recipes_a: list[int],
    swizzles_a: list[int],
    scales_b: list[Tensor],
    recipes_b: list[int],
    swizzles_b: list[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    plain = [ScalingType.TensorWise.value], [ScalingType.RowWise.value]
    if recipes_a not in plain or recipes_b not in plain or any((*swizzles_a, *swizzles_b)) or contraction_dim:
        return NotImplemented
    return scaled_mm(a, b, scales_a[0].reshape(-1, 1), scales_b[0].reshape(1, -1), bias, None, out_dtype)
