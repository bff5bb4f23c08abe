"""Launches a draw."""

import torch
from torch import Tensor

from bi_compile.kernels.runtime.launch import Launch, ceil_div, power_of_two_from, starting
from bi_compile.kernels.sampling import triton_kernels as kernels
from bi_compile.kernels.sampling.op import Settings

MOST_GROUPS = 2048
TOKENS_IN_A_PART, WARPS_FOR_A_PART = 2048, 4
REGISTERS_TO_GATHER = 56  # more would leave room for fewer programs
MOST_WARPS_FOR_A_ROW = 8
CANDIDATES_IN_REGISTERS = 256  # enough for the usual top-k
CANDIDATES_IN_A_STEP = 2048
CANDIDATES_IN_A_SHARE = 512  # of those that a row's programs sift for top-p
MOST_PROGRAMS_FOR_A_ROW, PROGRAMS_AT_ONCE = 16, 128  # a processor has registers for one of them
CANDIDATES_IN_PAIRS = 32  # among so few, comparing all pairs takes the place of bisection
SAMPLE_ONE_IN = 16  # a larger sample narrows the bracket of top-p, and costs more atomic additions
DEVIATIONS = 4.0  # of the sample's error, on each side of the estimate


def plan(tokens: Tensor, cuts: Tensor, logits: Tensor, settings: Settings, early: bool = False) -> list[Launch]:
    rows, size = logits.shape
    width = max(power_of_two_from(ceil_div(size, MOST_GROUPS)), 8)
    groups = max(power_of_two_from(ceil_div(size, width)), 8)
    part = min(max(TOKENS_IN_A_PART // width, 1), groups)

    maxima, masses, listed = logits.new_empty(3, rows, groups, dtype=torch.long)
    candidates, notes, bins = (maxima.new_empty(rows, each) for each in (size, kernels.NOTES.value, groups // 2))
    peaks = logits.new_empty(rows, groups // part, dtype=torch.float32)
    inputs = (logits, *logits.stride(), size, tuple(each.contiguous() for each in settings))
    shared = {"WIDTH": width, "GROUPS": groups, "BINS": groups // 2, "enable_fp_fusion": False, "num_stages": 1}
    shared |= starting(early)
    parts, spread = (rows, ceil_div(size, part * width)), shared | {"PART": part, "num_warps": WARPS_FOR_A_PART}
    alone = shared | {"num_warps": min(max(groups // 128, 1), MOST_WARPS_FOR_A_ROW)}
    sample = {"ONE_IN": SAMPLE_ONE_IN}
    listing = alone | sample | {"DEVIATIONS": DEVIATIONS}
    gathering = spread | {"maxnreg": REGISTERS_TO_GATHER}
    picking = alone | {"FIRST": min(CANDIDATES_IN_REGISTERS, groups), "MORE": min(CANDIDATES_IN_A_STEP, groups * width)}
    picking |= {"FEW": min(CANDIDATES_IN_PAIRS, groups), "SHARE": min(CANDIDATES_IN_A_SHARE, groups)}
    sharing = (rows, max(min(PROGRAMS_AT_ONCE // rows, MOST_PROGRAMS_FOR_A_ROW), 1))
    return [
        Launch(kernels.find_maxima, parts, (maxima, peaks, bins, *inputs), spread),
        Launch(kernels.weigh_groups, parts, (masses, bins, peaks, *inputs), spread | sample),
        Launch(kernels.list_groups, (rows,), (listed, notes, masses, bins, maxima, *inputs[3:]), listing),
        Launch(kernels.gather, parts, (candidates, notes, masses, bins, listed, *inputs), gathering),
        Launch(kernels.pick, sharing, (tokens, cuts, candidates, notes, masses, bins, listed, *inputs), picking),
    ]
