"""Compiles kernels for a GPU that is not there: `python ahead_of_time.py 89` prints what outgrows its shared memory.

With `once` after the number, each kernel is compiled for only the first of its tiles and types.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from bi_compile.kernels.attention_call import Call, Upstream
from bi_compile.kernels.gpu import attention, convolution, matmul, routed_matmul, sampling, scan
from bi_compile.kernels.gpu.attention_schedules import schedules
from bi_compile.kernels.gpu.chip import HOPPER, Chip
from bi_compile.kernels.gpu.launch import dot_precision
from bi_compile.kernels.gpu.matmul_tiles import tiles
from bi_compile.kernels.library import accumulator_type
from bi_compile.sampling import settings_for

CHIPS = {80: Chip((8, 0), 108, 166_912), 89: Chip((8, 9), 128, 101_376), 90: HOPPER}


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, _):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def build(launch, capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)


def launches(chip):
    logits, tokens = torch.empty(2, 128256), torch.empty(2, dtype=torch.long)
    yield from sampling.plan(tokens, tokens, logits, settings_for(logits))
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        x = torch.empty(512, 512, dtype=dtype)
        for tile in tiles(chip, dtype.itemsize):
            yield matmul.plan(x, x, x.T, x[0].expand_as(x), dot_precision(dtype), tile, chip)
        few = x[:16], [(x[:16], x.T, x[0])] * 3, dot_precision(dtype), tiles(chip, dtype.itemsize)[dtype.itemsize < 8]
        yield matmul.plan_siblings(*few, chip)
        routes, image = torch.empty(512, dtype=torch.int32), x.view(1, 1, 32, 64, 128)
        for route, a, count in (("grouped", x, 2), ("chosen", x, 2), ("anchored", x[None], 1)):
            yield routed_matmul.plan(a, a, x.expand(count, -1, -1), routes, route, False, chip)
        for channels in (128, 1):
            weight = torch.empty(128, 1, 3, 3, channels, dtype=dtype)
            yield convolution.plan(image, image, weight, x[0], (1,) * 12, False, chip)
        yield scan.plan_scan(x, x[None], "logcumsumexp")
        if dtype.itemsize > 2:
            yield scan.plan_substitution(x.view(-1, 64, 64), x.view(-1, 64, 64), unit=False)
        for dim in (128, 256) if dtype.itemsize == 2 else (256,):  # the widest heads of each key tile
            q, summary = x.view(1, -1, 512, dim), torch.empty(1, 1, 512, 4, dtype=torch.int32)
            call, rows = Call(q, q, q, x[None, None], summary, False, 1.0), x.to(accumulator_type(dtype))
            for schedule in schedules(chip, dtype.itemsize):
                yield from attention.plan(q.transpose(1, 2).contiguous(), None, call, schedule, chip)
            yield from attention.plan_gradients([q] * 3, x, Upstream(q, rows, rows), call._replace(seeds=routes), chip)


if __name__ == "__main__":
    capability = int(sys.argv[1])
    chosen = list(launches(CHIPS[capability]))
    if sys.argv[2:] == ["once"]:
        chosen = {id(launch.kernel): launch for launch in reversed(chosen)}.values()
    for launch in chosen:
        needed = build(launch, capability).metadata.shared
        print("fits" if needed <= CHIPS[capability].shared_memory else f"{launch.options} needs {needed} bytes")
