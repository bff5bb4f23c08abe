"""Launches a draw."""

import torch
from torch import Tensor

from bi_compile.kernels.runtime.launch import Launch, ceil_div, power_of_two_from
from bi_compile.kernels.sampling import triton_kernels as kernels
from bi_compile.kernels.sampling.op import Settings

MOST_GROUPS = 2048
TOKENS_IN_A_PART = 2048
CANDIDATES_IN_REGISTERS = 256  # enough for the usual top-k


def plan(tokens: Tensor, cuts: Tensor, logits: Tensor, settings: Settings) -> list[Launch]:
    rows, size = logits.shape
    width = max(power_of_two_from(ceil_div(size, MOST_GROUPS)), 8)
    groups = max(power_of_two_from(ceil_div(size, width)), 8)
    part = min(max(TOKENS_IN_A_PART // width, 1), groups)

    maxima, masses, listed = logits.new_empty(3, rows, groups, dtype=torch.long)
    candidates, counts = maxima.new_empty(rows, size), maxima.new_empty(rows, 2)
    inputs = (logits, *logits.stride(), size, tuple(each.contiguous() for each in settings))
    shared = {"WIDTH": width, "GROUPS": groups, "enable_fp_fusion": False}
    parts, spread = (rows, ceil_div(size, part * width)), shared | {"PART": part, "num_warps": 4}
    alone = shared | {"num_warps": min(max(groups // 128, 1), 8), "num_stages": 1}
    picking = alone | {"FIRST": min(CANDIDATES_IN_REGISTERS, groups), "MORE": part * width}
    return [
        Launch(kernels.find_maxima, parts, (maxima, *inputs), spread),
        Launch(kernels.weigh_groups, parts, (masses, maxima, *inputs), spread),
        Launch(kernels.list_groups, (rows,), (listed, counts, cuts, masses, maxima, *inputs[3:]), alone),
        Launch(kernels.gather, parts, (candidates, listed, counts, cuts, *inputs), spread),
        Launch(kernels.pick, (rows,), (tokens, cuts, candidates, counts, masses, maxima, *inputs), picking),
    ]
