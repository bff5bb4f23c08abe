"""A quantized matrix [N, K], or a stack of them, in the memory layout that its library gave it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bi_compile.kernels.runtime.checks import Unmet, require, same_device, shaped, typed

WHOLE = 2**30  # as a side of a block: all the rows, or all the terms, share a scale
PART = 128  # terms that the fp8 tensor cores sum from 0. A tile of the code "tiled4" is as deep
NARROWEST_GROUP = 32
NESTED_GROUP = 256  # quantized scales that share an outer one
FLOATS = torch.bfloat16, torch.float16, torch.float32


class Code(NamedTuple):
    """What a weight's bits stand for."""

    bits: int
    dtype: torch.dtype = torch.uint8  # as which the kernels read them
    levels: tuple[float, ...] | None = None  # for a code that is no number
    middle: int = 0  # the unsigned code of 0
    is_high_first: bool = False  # which half of a byte is the earlier weight
    flip: int = 0  # the bit that makes a code of 4 bits in two's complement an unsigned one
    has_shifts: bool = False  # in the place of zero points


def _signed(*magnitudes: float) -> tuple[float, ...]:
    return (*magnitudes, *(-each for each in magnitudes))


_NORMAL_QUANTILES = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
CODES = {
    "nf4": Code(4, levels=_NORMAL_QUANTILES, is_high_first=True),
    "fp4": Code(4, levels=_signed(*(each / 12 for each in (0, 0.0625, 8, 12, 4, 6, 2, 3))), is_high_first=True),
    "e2m1": Code(4, levels=_signed(0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)),
    "uint4": Code(4, middle=8),
    "int4": Code(4, middle=8, flip=8, has_shifts=True),
    "tiled4": Code(4, middle=8, has_shifts=True),  # in the order of aten._convert_weight_to_int4pack on CUDA
    "uint8": Code(8, middle=128),
    "int8": Code(8, torch.int8),
    "e4m3": Code(8, torch.float8_e4m3fn),
    "e5m2": Code(8, torch.float8_e5m2),
}
CODE_OF = {code.dtype: name for name, code in CODES.items() if code.dtype != torch.uint8}


class Format(NamedTuple):
    code: str
    height: int  # of the block of weights that share a scale
    group: int  # and its width, along K


class Weight(NamedTuple):
    """weight[n, k] = (code[n, k] - zero point) * scale + shift, with those of the block that holds it."""

    codes: Tensor  # [..., N, row], of any dtype: only the bytes count
    scales: Tensor  # [..., blocks, groups]. Bytes are a power of two's exponent plus 127, or are looked up in `table`
    zeros: Tensor | None = None  # int8 zero points, int32 ones that are packed along N as the codes are, or shifts
    table: Tensor | None = None  # scale = table[byte] * outer[its place // NESTED_GROUP] + offset
    outer: Tensor | None = None
    offset: Tensor | None = None

    def depth(self, code: str) -> int:
        return self.codes.shape[-1] * self.codes.dtype.itemsize * 8 // CODES[code].bits

    def matrix(self, index: int) -> "Weight":
        """Of a stack."""
        return Weight(*(x if x is None else x[index] for x in self))  # type: ignore[arg-type]

    def in_bytes(self, code: str) -> "Weight":
        """With the dtypes that the kernels know."""
        codes = self.codes if self.codes.stride(-1) == 1 and code != "tiled4" else self.codes.contiguous()
        scales = self.scales.view(torch.uint8) if self.scales.dtype == torch.float8_e8m0fnu else self.scales
        nested = [x if x is None else x.contiguous() for x in self[3:]]
        return Weight(codes.view(CODES[code].dtype), scales, self.zeros, *nested)


def check_weight(weight: Weight, form: Format) -> None:
    """No kernel reads outside a weight that passes."""
    codes, scales, zeros, table, outer, offset = weight
    require(form.code in CODES, f"one of the codes {', '.join(CODES)}")
    require(codes is not None and scales is not None and codes.ndim in (2, 3), "codes of two or three dimensions")
    same_device(*weight)
    (*stack, N, _), K, code = codes.shape, weight.depth(form.code), CODES[form.code]
    if form.height < 1 or form.group < 1 or form.group % NARROWEST_GROUP:
        raise Unmet(f"groups of a multiple of {NARROWEST_GROUP} weights")
    require(form.code != "tiled4" or (N % 8 == 0 and K % PART == 0), "whole tiles")
    blocks, groups = -(-N // form.height), -(-K // form.group)
    shaped("scales", scales, *stack, blocks, groups)
    typed("scales", scales, (*FLOATS, torch.uint8, torch.float8_e8m0fnu))
    if zeros is not None:
        require(code.levels is None and not code.dtype.is_floating_point, "no zero points for this code")
        typed("zeros", zeros, FLOATS if code.has_shifts else (torch.int8, torch.int32))
        shaped("zeros", zeros, *stack, -(-blocks * code.bits // 32) if zeros.dtype == torch.int32 else blocks, groups)
    if any(x is not None for x in (table, outer, offset)):
        require(not stack and scales.dtype == torch.uint8, "nested scales to be bytes, of one matrix")
        for name, x, shape in ("table", table, [256]), ("outer", outer, [-(-blocks * groups // NESTED_GROUP)]):
            _check_floats(name, x, shape)
        _check_floats("offset", offset, [])


def _check_floats(name: str, x: Tensor | None, shape: Sequence[int]) -> None:
    if x is None:
        raise Unmet(f"{name} beside the other parts of nested scales")
    typed(name, x, [torch.float32])
    shaped(name, x, *shape)


def has_block_scales(weight: Weight, x_scales: Tensor) -> bool:
    """Whether the scales of an 8-bit product change along K."""
    return weight.scales.shape[-1] > 1 or x_scales.shape[-1] > 1
