"""Launches a draw."""

import torch
from torch import Tensor

from bi_compile.kernels.gpu.launch import Launch, ceil_div, power_of_two_from
from bi_compile.kernels.gpu.sampling_kernels import find_peaks, pick, weigh_groups
from bi_compile.kernels.sampling import Settings

MOST_GROUPS = 2048
GROUPS_IN_REGISTERS = 64  # enough for the usual top-k


def plan(tokens: Tensor, cuts: Tensor, logits: Tensor, settings: Settings) -> list[Launch]:
    rows, size = logits.shape
    width = max(power_of_two_from(ceil_div(size, MOST_GROUPS)), 8)
    groups = max(power_of_two_from(ceil_div(size, width)), 8)
    peaks, masses, listed = logits.new_empty(3, rows, groups, dtype=torch.long)
    inputs = (logits, *logits.stride(), size, tuple(each.contiguous() for each in settings))
    shared = {"WIDTH": width, "GROUPS": groups, "enable_fp_fusion": False}

    part = min(max(2048 // width, 1), groups)
    grid, spread = (rows, ceil_div(size, part * width)), shared | {"PART": part, "num_warps": 4}
    part = min(max(8192 // width, 1), GROUPS_IN_REGISTERS, groups)
    alone = shared | {"PART": part, "num_warps": min(max(part * width // 512, 1), 16), "num_stages": 1}
    return [
        Launch(find_peaks, grid, (peaks, *inputs), spread),
        Launch(weigh_groups, grid, (masses, peaks, *inputs), spread),
        Launch(pick, (rows,), (tokens, cuts, listed, masses, peaks, *inputs), alone),
    ]
