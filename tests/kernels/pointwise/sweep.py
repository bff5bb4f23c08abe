"""The largest error of each of our functions: `python tests/kernels/pointwise/sweep.py [STRIDE]`.

It tries every STRIDE-th of all 2^32 floats, against float64. With a GPU it also compares the two devices' bits.
"""

import math
import sys

import torch

from bi_compile.kernels.pointwise.call import Form, run
from bi_compile.kernels.pointwise.functions import FUNCTIONS
from bi_compile.kernels.pointwise.program import Step, program_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LIMITS = {name: 4 if name in ("sigmoid", "pow") else 2 for name in FUNCTIONS} | {"sqrt": 0.5, "div": 0.5}
SPECIAL = [0.0, 1.0, 0.5, 2.0, 3.0, 2.5, 1e-45, 1e-40, 2.0**-126, 2.0**23 + 1, 2.0**24, 3.4e38, math.inf, math.nan]
SPECIAL += [-x for x in SPECIAL]


def ours(name, *operands):
    steps = (*(Step("input", (i,)) for i in range(len(operands))), Step(name, tuple(range(len(operands)))))
    return run(Form(program_of(steps, (len(operands),), torch.float32), (torch.float32,)), operands, b"")[0]


def error(name, *operands):
    """In units in the last place. A wrong NaN or a zero of the wrong sign counts as inf."""
    got, exact = ours(name, *operands).double(), getattr(torch, name)(*(x.double() for x in operands))
    unit = 2.0 ** (exact.abs().clamp(2.0**-126, 2.0**127).frexp().exponent - 24).double()
    if name == "sigmoid":  # as in eager, it is 0 once exp(-x) is inf
        unit = unit.where(exact > 2.0**-127, 2.0**-127)
    off = (got.clamp(-(2.0**128), 2.0**128) - exact.clamp(-(2.0**128), 2.0**128)).abs() / unit
    wrong = (got.isnan() != exact.isnan()) | ((got.signbit() != exact.signbit()) & ~exact.isnan())
    wrong |= (exact.isinf() & ~got.isinf()) | ((exact == 0) & (got != 0))
    return float(off.nan_to_num(0).masked_fill(wrong, math.inf).max())


def floats(start, end, stride):
    return torch.arange(start, end, stride, device=DEVICE).int().view(torch.float32)


def operands_of(name, x):
    special = torch.tensor(SPECIAL, device=DEVICE)
    if name not in ("pow", "div"):
        return [torch.cat([x, special])]
    # Exponents that take the result anywhere in its range, whole ones, and any at all.
    spread = (torch.rand_like(x) * 300 - 160) / x.abs().log2()
    y = torch.stack([spread, spread.round(), x[torch.randperm(len(x), device=DEVICE)]]).flatten()
    pairs = torch.cartesian_prod(special, special)
    return [torch.cat([x.repeat(3), pairs[:, 0]]), torch.cat([y, pairs[:, 1]])]


def largest_error(name, stride):
    span = 2**24 * stride
    starts = range(-(2**31), 2**31, span)
    return max(error(name, *operands_of(name, floats(i, min(i + span, 2**31), stride))) for i in starts)


def differing_between_devices(name):
    operands = operands_of(name, floats(-(2**31), 2**31, 1021))
    here, there = ours(name, *operands).cpu(), ours(name, *(x.cpu() for x in operands))
    return int(((here.view(torch.int32) != there.view(torch.int32)) & ~(here.isnan() & there.isnan())).sum())


if __name__ == "__main__":
    stride = int(sys.argv[1]) if sys.argv[1:] else 1
    for name in LIMITS:
        found = largest_error(name, max(stride, 17) if name in ("pow", "div") else stride)
        print(f"{name:8} {found:.3f}", differing_between_devices(name) if DEVICE == "cuda" else "", flush=True)
