"""Launches the backward pass of attention."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from bi_compile.kernels.attention import gpu, schedule
from bi_compile.kernels.attention.call import Call, Upstream
from bi_compile.kernels.attention.first_use import gradients_like, kind_of
from bi_compile.kernels.attention.triton_backward import JOB, MASKED, PLAIN, SIMPLE, attention_gradients, survey_jobs
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.first_use import agree, is_sound
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import Launch, ceil_div
from bi_compile.kernels.runtime.launcher import Launcher, scratch

# Which kernel takes the simple jobs. The last takes what the others leave, so a check against it needs no other build.
Way = Literal["triton", "gluon", "in turns"]


def gradients_into(gradients: list[Tensor], of_scores: Tensor | None, upstream: Upstream, call: Call) -> None:
    _launcher((*gradients, of_scores, *upstream, *call[:6]), *call[6:])


@Launcher
def _launcher(
    chip: Chip, of_q: Tensor, of_k: Tensor, of_v: Tensor, of_scores: Tensor | None, *rest: Any
) -> list[Launch]:
    upstream, call = Upstream(*rest[:3]), Call(*rest[3:])
    way: Way = "gluon" if of_scores is None and _overlaps(upstream, call, chip) else "triton"
    halves = plan((of_q, of_k, of_v), of_scores, upstream, call, way, chip)
    return [launch for plans in halves for launch in first_to_fit(plans, chip)]


def _overlaps(upstream: Upstream, call: Call, chip: Chip) -> bool:
    B, H, L, _ = call.q.shape
    is_plentiful = schedule.overlaps_gradients(chip, call.q.itemsize, B * H, L, call.k.shape[2])
    if not is_plentiful or not gpu.suits_gluon(upstream.gradient, call) or call.q.shape[3] % 8 or call.v.shape[3] % 8:
        return False

    def check() -> bool:
        results, rows, sample = gradients_like(call, upstream)
        few = chip._replace(processors=3)  # so that each program takes several jobs
        gluon, plain = (
            plan(results, None, rows, sample, "gluon", few),
            plan(results, None, rows, sample, "in turns", few),
        )
        return agree(chip, results[:1], gluon[0], plain[0]) and agree(chip, results[1:], gluon[1], plain[1])

    case = "attention's gradients", *kind_of(call, None)
    return is_sound(call.q, case, check, by_hand=True)


def plan(
    gradients: Sequence[Tensor], of_scores: Tensor | None, upstream: Upstream, call: Call, way: Way, chip: Chip
) -> list[list[list[Launch]]]:
    """For the queries and then for the keys, the plans from the tallest tile down."""
    halves = (gradients[0], of_scores), gradients[1:]
    all_blocks = schedule.gradient_blocks(chip, call.q.itemsize, call.q.shape[3], call.v.shape[3])
    return [
        [
            _plan_half(results, of_keys, blocks._replace(rows=rows), upstream, call, way, chip)
            for rows in schedule.heights(chip, blocks.rows)
        ]
        for results, of_keys, blocks in zip(halves, (False, True), all_blocks, strict=True)
    ]


def _plan_half(
    results: Sequence[Any], of_keys: bool, blocks: schedule.GradientBlocks, upstream: Upstream, call: Call, way: Way,
    chip: Chip,
) -> list[Launch]:  # fmt: skip
    (B, H, L, dim), (_, key_heads, S, value_dim) = call.q.shape, call.v.shape
    (strides, *of_summary), length, has_mask = gpu.strides_of(call), S if of_keys else L, call.mask is not None
    tiles = B * H * ceil_div(length, blocks.rows)
    columns = max(ceil_div(dim, blocks.dim), ceil_div(value_dim, blocks.value_dim) * of_keys)
    operands = *upstream, *gpu.operands_of(call), L, S, H, *upstream.gradient.stride()[:3], strides, *of_summary
    options = gpu.options_of(call) | {"ROWS": blocks.rows, "STEP": blocks.step, "OF_KEYS": of_keys}
    options |= {"DIM_BLOCK": blocks.dim, "VALUE_BLOCK": blocks.value_dim}
    options |= {"num_warps": blocks.warps, "num_stages": blocks.stages}

    def launch(kinds: Tensor | None, least: Any, in_turns: bool) -> Launch:
        grid = gpu.programs_in_turns(tiles, chip) if in_turns else tiles, columns
        own = {"IN_TURNS": in_turns, "READS_MASK": in_turns and has_mask}
        return Launch(attention_gradients, grid, (*results, kinds, least.value, tiles, *operands), options | own)

    if way == "triton" and not has_mask:
        return [launch(None, SIMPLE, in_turns=False)]
    count = B * H * ceil_div(length, JOB.value)
    kinds, spans = jobs = [scratch(call.q, shape, torch.int32) for shape in ((count,), (count, 4))]
    arguments = kinds, spans, upstream.lse, call.summary, int(call.causal), L, S, H, *of_summary
    survey = Launch(survey_jobs, (count,), arguments, {"OF_KEYS": of_keys, "num_warps": 4 if of_keys else 1})
    if way == "triton":
        return [survey, launch(kinds, SIMPLE, in_turns=False), launch(kinds, MASKED, in_turns=True)]
    if way == "in turns":
        return [survey, launch(kinds, SIMPLE, in_turns=True)]
    from bi_compile.kernels.attention import gluon_launch

    cached = gpu.CACHED_BYTES // ((L if of_keys else S) * (dim + value_dim) * call.q.itemsize)
    band = gpu.band_of(B * H, cached * (1 if of_keys else H // key_heads))
    overlapped = gluon_launch.plan_gradients(results, jobs, upstream, call, band, of_summary, chip)
    return [survey, overlapped, launch(kinds, PLAIN, in_turns=True)]
