"""Plans and compiles calls for a GPU that is not there: `python ahead_of_time.py 89 [FAMILY ...]`.

For each launch it prints the call, the bytes of shared memory, the chip's limit, and the grid.
"""

import itertools
import re
import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from bi_compile.kernels.attention import (
    backward_gpu,
    flashinfer_plan,
    mask_gpu,
    paged_gpu,
    portable_gpu,
    written_out_gpu,
)
from bi_compile.kernels.attention import gpu as attention
from bi_compile.kernels.attention.paged_op import Requests
from bi_compile.kernels.attention.schedule import fallbacks, schedules
from bi_compile.kernels.conv import gpu as convolution
from bi_compile.kernels.matmul import activated_gpu
from bi_compile.kernels.matmul import anchored_gpu as anchored_matmul
from bi_compile.kernels.matmul import gpu as matmul
from bi_compile.kernels.matmul import routed_gpu as routed_matmul
from bi_compile.kernels.matmul.precision import CHAIN, dot_precision
from bi_compile.kernels.matmul.schedule import tiles
from bi_compile.kernels.pointwise import gpu as pointwise
from bi_compile.kernels.pointwise.activation import Activation
from bi_compile.kernels.pointwise.layout import Layout
from bi_compile.kernels.pointwise.program import Step, program_of
from bi_compile.kernels.quantized import gpu as quantized
from bi_compile.kernels.quantized.weight import Weight
from bi_compile.kernels.reduce import groups_gpu, rows_gpu
from bi_compile.kernels.runtime.chip import HOPPER, Chip
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.library import accumulator_type
from bi_compile.kernels.sampling import gpu as sampling
from bi_compile.kernels.scan import gpu as scan
from bi_compile.kernels.selection import gpu as selection
from bi_compile.sampling import settings_for

CHIPS = {
    80: Chip((8, 0), 108, 166_912),
    86: Chip((8, 6), 84, 101_376),
    89: Chip((8, 9), 128, 101_376),
    90: HOPPER,
    100: Chip((10, 0), 148, 232_448),
    120: Chip((12, 0), 170, 101_376),
}
TYPES = torch.bfloat16, torch.float32, torch.float64
BIASES = {"no": None, "row": (1, -1), "column": (-1, 1), "matrix": (-1, -1), "scalar": (1, 1)}


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, _):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def product(chip, M, N, K, dtype=torch.bfloat16, form="row"):
    out, a, b = (torch.empty(shape, dtype=dtype) for shape in [(M, N), (M, K), (N, K)])
    bias = BIASES[form] and a.new_empty(
        [size if each < 0 else 1 for size, each in zip((M, N), BIASES[form], strict=True)]
    )
    return f"{M} x {K} x {N} in {dtype}, {form} bias", matmul._one.plan(chip, out, a, b.T, bias, dot_precision(dtype))


def heads(dim, dtype, length=512):
    """q, k, v, the mask and its summary."""
    q, mask = torch.empty(1, 8, length, dim, dtype=dtype), torch.empty(1, 1, length, length, dtype=dtype)
    return q, q, q, mask, torch.empty(1, 1, length, 4, dtype=torch.int32)


def forward(chip, dim, dtype=torch.bfloat16, length=512):
    operands = heads(dim, dtype, length)
    out = operands[0].transpose(1, 2).contiguous()
    return f"heads of {dim} in {dtype}", attention._forward.plan(chip, out, None, *operands, None, False, 1.0, 0)


def paged(chip, dim, tokens, dtype=torch.bfloat16):
    q, pages = torch.empty(1, tokens, 16, dim, dtype=dtype), torch.empty(9, 16, 8, dim, dtype=dtype)
    table = torch.empty(2, 64, dtype=torch.long)
    operands = q[0], *(x.transpose(1, 2) for x in (q, pages, pages)), table, table[0], table[0], 2**30, 1.0
    writing = paged_gpu.write.plan(chip, pages, pages, pages[0], pages[0], table[0, :16])
    return f"{tokens} paged heads of {dim} in {dtype}", [*writing, *paged_gpu.attend.plan(chip, *operands)]


def written_out(chip, dim, tokens, dtype=torch.bfloat16, width=64):
    q, pages = torch.empty(tokens, 16, dim, dtype=dtype), torch.empty(9, 16, 8, dim, dtype=dtype)
    table = torch.empty(2, width, dtype=torch.long)
    launches = written_out_gpu.attend.plan(
        chip, q, q, pages, pages, q[0, 0], table, table[0], table[0], 2**30, 1.0, 9.0, dot_precision(dtype)
    )
    return f"{tokens} written-out heads of {dim} in {dtype}", launches


def backward(chip, dim, dtype=torch.bfloat16):
    q, *_, mask, _ = operands = heads(dim, dtype)
    rows, seeds = mask.to(accumulator_type(dtype)), torch.empty(512, dtype=torch.int32)
    launches = backward_gpu._launcher.plan(chip, q, q, q, mask, q, rows, rows, *operands, seeds, False, 1.0, 9)
    return f"gradients of heads of {dim} in {dtype}", launches


def long_backward(chip):
    q, *_ = operands = heads(128, torch.bfloat16, 4096)
    of_q, rows = q.transpose(1, 2).contiguous(), q[..., 0].float()
    launches = backward_gpu._launcher.plan(chip, of_q, of_q, of_q, None, q, rows, rows, *operands, None, False, 1.0, 0)
    return "gradients of long rows", launches


def small_kernels(chip, dtype):
    x, routes = torch.empty(512, 512, dtype=dtype), torch.empty(512, dtype=torch.int32)
    yield (
        "siblings",
        matmul._siblings.plan(chip, x[:16], *[x[:16]] * 3, *[x.T] * 3, *[x[0]] * 3, dot_precision(dtype), False),
    )
    yield (
        "routed",
        routed_matmul._launcher.plan(chip, x, x, x.expand(2, -1, -1), routes, "grouped", dot_precision(dtype)),
    )
    yield "anchored", anchored_matmul.realign.plan(chip, x, x, x, x[0], dot_precision(dtype))
    for short in (x[:, :48], x[:, :128]) if dtype == torch.float32 else ():
        yield "short anchored", anchored_matmul.in_one_launch.plan(chip, x, short, short.T, x[0], dot_precision(dtype))
    image, weight = x.new_empty(1, 1, 1, 4, 140_000), x.new_empty(140_000, 1, 1, 3, 2)
    yield "70,000 groups", convolution._launcher.plan(chip, image, image, weight, None, (1,) * 12, dot_precision(dtype))
    for lines, kind in ((x[None], "logcumsumexp"), (x.view(2, -1, 1), "cumsum"), (x.view(128, -1, 1), "cumsum")):
        yield kind, scan.plan_scan(x, lines, kind, chip)
    if dtype != torch.float64:
        yield "added rows", rows_gpu.plan(x, x, x.float(), *routes.long().sort())
        yield "groups", groups_gpu.plan(torch.empty(3, 1, 32, 1, 1), x[None].mT, chip)
    for N in (1000, 2000, 4000) if dtype == torch.float32 and chip.runs_gluon else ():
        row, weight = torch.empty(1, 2048), torch.empty(N, 2048)
        yield (
            f"one row of {N}",
            matmul._one.plan(chip, torch.empty(1, N), row, weight.T, weight[:, 0].clone(), "bf16x6"),
        )
    if dtype.itemsize == 2 and chip.runs_gluon:
        image, weight = x.new_empty(8, 1, 32, 64, 128), x.new_empty(128, 1, 3, 3, 128)
        yield "boxes", convolution._launcher.plan(chip, image, image, weight, x[0], (1,) * 12, dot_precision(dtype))
        steps = Step("input", (0,)), Step("erf", (0,)), Step("input", (1,)), Step("constant", (0,))
        program = program_of((*steps, Step("where", (1, 2, 3))), (4,), torch.float32)
        yield "activated", activated_gpu.plan(chip, x, x, x.T, x.T, x[0], x[1], Activation.of(program, [-0.5]))
        program = program_of((*steps[:2], Step("to_bfloat16", (1,))), (2,), torch.float32)
        yield "looked up", activated_gpu.plan(chip, x, x, x.T, None, Activation.of(program, []))


def eager_kernels(chip, dtype):
    x = torch.empty(64, 9000, dtype=dtype)
    for rows in (x[:, :768], x, x.T):
        steps = Step("input", (0,)), Step("erf", (0,)), Step("mean", (1,)), Step("sub", (1, 2)), Step("sin", (3,))
        layout = Layout(tuple(rows.shape), (rows.stride(),) * 2)
        for count in (2, 5) if dtype != torch.float64 else (2,):
            program = program_of(steps[:count], (count - 1,), accumulator_type(dtype))
            yield f"a program of {count} steps in {dtype}", [pointwise.plan(program, layout, [rows, rows], chip)]
    mask = torch.empty(2, 1, 64, 64, dtype=torch.bool)
    yield "a mask's summary", mask_gpu.plan(mask.int()[..., :4], mask.to(dtype), mask)


def each_kernel(chip):
    logits, tokens, x = torch.empty(2, 128256), torch.empty(2, dtype=torch.long), torch.empty(2, 256, 256)
    yield "sampling", sampling.plan(tokens, tokens, logits, settings_for(logits), chip.overlaps_launches)
    yield "top-k", selection.select.plan(chip, logits[:, :50], tokens, logits)
    requests, sizes = Requests(tokens[None], tokens, tokens), flashinfer_plan.Sizes(4, 2, 16, 0)
    yield "FlashInfer's plan", flashinfer_plan.plan(requests, range(9), sizes, True)[2:]
    yield "substitution", [scan.plan_substitution(x, x, x, unit=False)]
    yield from small_kernels(chip, torch.bfloat16)
    yield from eager_kernels(chip, torch.bfloat16)
    yield product(chip, 1, 512, 512)
    yield product(chip, 1, 512, 512, torch.float32)
    yield product(chip, 1024, 2048, 256, form="column")
    yield quantized_product(chip, "nf4, nested", 1)
    yield quantized_product(chip, "int4", 16, K=3200)
    yield quantized_product(chip, "int4, signed", 16)
    yield quantized_product(chip, "int8", 16, in_8_bits=True)
    yield quantized_product(chip, "int8", 1024, in_8_bits=True)
    yield forward(chip, 64)
    yield paged(chip, 64, tokens=1)
    yield paged(chip._replace(processors=1), 64, tokens=9)
    yield written_out(chip, 64, tokens=1)
    yield backward(chip, 64)
    yield long_backward(chip)


def largest_product(chip):
    yield product(chip, 512, 14336, 4096)


def widest_heads(chip):
    yield forward(chip, 512, length=16)


def products(chip):
    for sizes, form in itertools.product([(1024, 2048, 256), (512, 14336, 4096), (16, 4096, 4096)], BIASES):
        yield product(chip, *sizes, form=form)
    for dtype in TYPES:
        x = torch.empty(512, 512, dtype=dtype)
        for tile, bias in itertools.product(tiles(chip, dtype.itemsize), (x[0], x)):
            yield tile, first_to_fit([[matmul.plan(x, x, x.T, bias, dot_precision(dtype), tile, chip)]], chip)


def attentions(chip):
    q, k, v, mask, summary = heads(128, torch.bfloat16, 4096)
    operands, rows = (q, k, v, None, summary, None, False, 1.0, 0), mask.float()
    yield "ranges of keys", attention._forward.plan(chip, q.transpose(1, 2).contiguous(), None, *operands)
    yield "gradients of ranges of keys", backward_gpu._launcher.plan(chip, q, q, q, None, q, rows, rows, *operands)
    for dtype, dim, tokens in itertools.product(TYPES, (128, 512), (1, 4096)):
        yield paged(chip, dim, tokens, dtype)
    for dtype, tokens in itertools.product(TYPES[:2], (1, 64)):
        yield written_out(chip, 256, tokens, dtype, width=2048)
    for dtype, dim in [*itertools.product(TYPES[:1], (128, 256, 320, 512)), *itertools.product(TYPES[1:], (512,))]:
        call = attention.Call(*heads(dim, dtype), None, False, 1.0, 0)
        out = call.q.transpose(1, 2).contiguous()
        for schedule in schedules(chip, dtype.itemsize):
            plans = (attention.plan(out, None, call, each, chip) for each in fallbacks(chip, schedule))
            yield f"heads of {dim} in {dtype}, {schedule}", first_to_fit(plans, chip)
        yield backward(chip, dim, dtype)


def others(chip):
    for dtype in TYPES:
        yield from small_kernels(chip, dtype)
        yield from eager_kernels(chip, dtype)
        x, routes = torch.empty(512, 512, dtype=dtype), torch.empty(2, dtype=torch.int32)
        for route, b in (("gather", x.expand(2, -1, -1)), ("ragged", x)):
            yield route, routed_matmul._launcher.plan(chip, x, x, b, routes, route, dot_precision(dtype))
        long = x.new_empty(2, 2**18 + 16)
        yield "long anchored", anchored_matmul.realign.plan(chip, x[:2, :2], long, long.T, None, dot_precision(dtype))
        yield "long routed", routed_matmul._launcher.plan(chip, x, long, long.T, routes, "ragged", dot_precision(dtype))
        for channels in (128, 1):
            image, weight = x.view(1, 1, 32, 64, 128), x.new_empty(128, 1, 3, 3, channels)
            yield (
                "convolution",
                convolution._launcher.plan(chip, image, image, weight, x[0], (1,) * 12, dot_precision(dtype)),
            )


def quantized_product(chip, name, M, in_8_bits=False, route="", N=4096, K=4096, dtype=torch.bfloat16):
    from quantized_cases import case, rows_in_8_bits

    weight, form, _ = case(name, *[2] * bool(route), N, K, device="meta")
    weight = Weight(*(x if x is None else torch.empty_like(x, device="cpu") for x in weight)).in_bytes(form.code)
    x, scales = rows_in_8_bits(name, M, K)[:2] if in_8_bits else (torch.empty(M, K, dtype=dtype), None)
    operands = x, scales, torch.empty(2, dtype=torch.int32) if route else None, torch.empty(M, N, dtype=dtype)
    launches = quantized._fused.plan(chip, *operands, *weight, None, route, form, False, False)
    if M == 1 and not in_8_bits:
        launches += quantized._decoding.plan(chip, x.new_empty(N, K), *weight, form, True)
    return f"{M} rows in {x.dtype} by {name}", launches


def quantized_products(chip):
    from quantized_cases import FORMATS, IN_8_BITS

    formats = [name for name in FORMATS if "fp8" not in name or chip.capability >= (8, 9)]
    for name, M in itertools.product(formats, (1, 16, 200)):
        yield quantized_product(chip, name, M, K=14336)
    for name, M in itertools.product([name for name in IN_8_BITS if name in formats], (1, 16, 100, 4096)):
        yield quantized_product(chip, name, M, in_8_bits=True)
    yield quantized_product(chip, "mxfp4", 16, route="grouped", N=2880, K=2880)
    yield quantized_product(chip, "nf4, nested", 16, dtype=torch.float32)


def portable(chip):
    for dtype in TYPES[:2]:
        x, routes = torch.empty(512, 512, dtype=dtype), torch.empty(2, dtype=torch.int32)
        for M, b in itertools.product((1, 16, 8192), (x.T, x)):
            a = x.new_empty(M, 512)
            yield f"{M} portable rows", matmul._one.plan(chip, a, a, b, x[0], CHAIN)
        yield "experts", routed_matmul._launcher.plan(chip, x, x, x.expand(2, -1, -1), routes, "grouped", CHAIN)
        image, weight = x.view(1, 1, 32, 64, 128), x.new_empty(128, 1, 3, 3, 128)
        yield "convolution", convolution._launcher.plan(chip, image, image, weight, x[0], (1,) * 12, CHAIN)
    for dim, length in ((64, 1), (512, 512)):
        q, *_, mask, _ = operands = heads(dim, torch.bfloat16, length)
        call, rows = (*operands, routes, False, 1.0, 9), mask.float()
        yield "portable attention", portable_gpu._forward.plan(chip, q.transpose(1, 2).contiguous(), rows, *call)
    yield "portable gradients", portable_gpu._backward.plan(chip, q, q, q, mask, q, rows, rows, *call)


def check_instructions(launch):
    """A kernel that starts early waits before it touches memory. Those in Gluon are not written in that order."""
    code = launch.compile().asm["ptx"]
    if launch.options.get("launch_pdl") and not launch.kernel.is_gluon():
        before, wait, _ = code.partition("griddepcontrol.wait")
        assert wait and not re.search(r"\b(ld|st|atom|red)\.\S*global|cp\.async", before), launch.kernel
    if launch.options.get("PRECISION") == CHAIN or "portably" in launch.kernel.__name__:
        assert "fma.rn.f32" in code and not re.search(r"mma|\.ftz|\.approx|div\.full", code), launch.kernel
    assert not ("cvt.rni.s64.f32" in code and "cvt.rn.f32.s64" in code), "an exact sum skips its rounding to float64"


_FAMILIES = each_kernel, largest_product, widest_heads, products, quantized_products, attentions, others, portable
FAMILIES = {each.__name__: each for each in _FAMILIES}

if __name__ == "__main__":
    capability = int(sys.argv[1])
    sys.path.append(str(Path(__file__).parents[2]))
    triton.runtime.driver.set_active(AbsentGpu(capability))
    for family in sys.argv[2:] or FAMILIES:
        for call, launches in FAMILIES[family](CHIPS[capability]):
            for launch in launches:
                check_instructions(launch)
                schedule = {name: launch.options.get(name) for name in ("ROWS", "num_stages")}
                needs = launch.compile().metadata.shared, CHIPS[capability].shared_memory, max((*launch.grid[1:], 1))
                print(f"{call}: {launch.kernel.__name__} {schedule}:", *needs, flush=True)
