"""Random weights in each format, and their values in float64, worked out by indexing."""

import torch

from bi_compile.kernels.quantized.weight import CODES, NESTED_GROUP, WHOLE, Format, Weight

# With the dtype of the scales and of the zeros. "nested" scales are bytes with a table.
FORMATS = {
    "nf4, nested": (Format("nf4", 1, 64), "nested", None),
    "fp4": (Format("fp4", 1, 64), torch.float32, None),
    "mxfp4": (Format("e2m1", 1, 32), torch.uint8, None),
    "int4": (Format("uint4", 1, 128), torch.bfloat16, None),
    "int4, zero points": (Format("uint4", 1, 32), torch.float16, torch.int32),
    "int4, signed": (Format("int4", 1, 128), torch.bfloat16, torch.bfloat16),
    "int4, tiled": (Format("tiled4", 1, 64), torch.bfloat16, torch.bfloat16),
    "uint8, zero points": (Format("uint8", 1, 128), torch.bfloat16, torch.int32),
    "int8, zero points": (Format("int8", 1, 96), torch.float32, torch.int8),
    "int8": (Format("int8", 1, WHOLE), torch.float32, None),
    "fp8": (Format("e4m3", 1, WHOLE), torch.float32, None),
    "fp8, one scale": (Format("e5m2", WHOLE, WHOLE), torch.float32, None),
    "fp8, blocks": (Format("e4m3", 128, 128), torch.float32, None),
}
IN_8_BITS = ["int8", "fp8", "fp8, one scale", "fp8, blocks"]


def packed(values, bits, high_first=False):
    """Unsigned codes as bytes, along the last dimension."""
    if bits == 8:
        return values.to(torch.uint8)
    first, second = values[..., ::2], values[..., 1::2]
    return (first * 16 + second if high_first else second * 16 + first).to(torch.uint8)


def tiled(values):
    *stack, N, K = values.shape
    by_thread = values.reshape(-1, 8, K // 128, 4, 4, 4, 2).permute(0, 2, 1, 5, 3, 6, 4)
    return packed(by_thread.reshape(*stack, N, K), 4)


def case(name, *shape, device="cpu"):
    """A weight of `shape`, its format and its values."""
    form, scales_type, zeros_type = FORMATS[name]
    code, (*stack, N, K) = CODES[form.code], shape
    blocks = *stack, -(-N // form.height), -(-K // form.group)

    def of_each_weight(x):
        return x.double()[..., torch.arange(N) // form.height, :][..., torch.arange(K) // form.group]

    with torch.device(device):
        if code.dtype.is_floating_point:
            codes = (torch.randn(shape) * 2 ** torch.empty(shape).uniform_(-9, 5)).to(code.dtype)
            values = codes.double()
        else:
            drawn = torch.randint(2**code.bits, shape)
            codes = tiled(drawn) if form.code == "tiled4" else packed(drawn ^ code.flip, code.bits, code.is_high_first)
            if code.levels:
                values = torch.tensor(code.levels).double()[drawn]
            else:
                values = codes.view(torch.int8).double() if code.dtype == torch.int8 else drawn.double() - code.middle

        nested = []
        if scales_type == "nested":
            scales, count = torch.randint(256, blocks, dtype=torch.uint8), blocks[0] * blocks[1]
            nested = torch.rand(256) * 2 - 1, torch.rand(-(-count // NESTED_GROUP)) / 9, torch.tensor(0.15)
            outer = nested[1][torch.arange(count) // NESTED_GROUP].view(blocks)
            factors = nested[0][scales.long()] * outer + nested[2]
        elif scales_type == torch.uint8:
            scales = torch.randint(120, 126, blocks, dtype=torch.uint8)
            factors = 2.0 ** (scales.double() - 127)
        else:
            factors = scales = torch.empty(blocks).uniform_(0.004, 0.02).to(scales_type)

        zeros, shifts = None, 0
        if zeros_type in (torch.int8, torch.int32):
            middle = 2 ** (code.bits - 1)
            points = torch.randint(-middle, middle, blocks)
            values, zeros = values - of_each_weight(points), points.to(torch.int8)
            if zeros_type == torch.int32:
                whole = torch.nn.functional.pad(points.mT + middle, (0, -N % 8))[..., : N + -N % (32 // code.bits)]
                zeros = packed(whole, code.bits).contiguous().view(torch.int32).mT.contiguous()
        elif zeros_type:
            both = torch.stack([scales.mT, (torch.randn(blocks) / 50).to(zeros_type).mT], -1)
            scales, zeros = both[..., 0].mT, both[..., 1].mT
            shifts = of_each_weight(zeros)
        return Weight(codes, scales, zeros, *nested), form, values * of_each_weight(factors) + shifts


def rows_in_8_bits(name, M, K, device="cpu"):
    """Rows for that format's 8-bit product, their scales and their values."""
    with torch.device(device):
        x = torch.randn(M, K) * 2 ** torch.empty(M, K).uniform_(-1, 5)
        x = x.clamp(-127, 127).to(torch.int8 if name == "int8" else torch.float8_e4m3fn)
        scales = torch.rand(M, -(-K // 128) if "blocks" in name else 1) + 0.5
        return x, scales, x.double() * scales.double()[:, torch.arange(K) // 128 % scales.shape[1]]
