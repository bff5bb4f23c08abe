"""Launches gluon_activated.py, for the products that it suits."""

import math
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.matmul import gpu
from bi_compile.kernels.matmul.schedule import ACTIVATED, reference_tile
from bi_compile.kernels.matmul.segments import segment_of
from bi_compile.kernels.pointwise import gpu as pointwise
from bi_compile.kernels.pointwise.activation import Activation
from bi_compile.kernels.runtime.chip import Chip, chip_of
from bi_compile.kernels.runtime.first_use import RESULTS, is_sound, noise
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import ROUNDING, Launch, ceil_div, collected
from bi_compile.kernels.runtime.launcher import Launcher

LEAST_DEPTHS = {1: 384, 2: 2048}  # of a product that hides an activation of one operand, and one of two


def suits(a: Tensor, b: Tensor, bias: Tensor | None, activation: Activation) -> bool:
    chip, (M, K), N = chip_of(a.device), a.shape, b.shape[1]
    has_its_sizes = ACTIVATED.rows <= M and N % 16 == 0 and LEAST_DEPTHS[activation.program.arity] <= K
    if not (chip.runs_gluon and has_its_sizes and not segment_of(a) and gpu.is_linear_layer(a, b, bias)):
        return False

    def check() -> bool:
        """One program takes several tiles. The activation's result is compared, so that it is checked too."""
        side, depth = math.isqrt(RESULTS), 17 * ACTIVATED.depth
        left, right, row, gate, got, product = noise(a, *[(side, depth)] * 2, (side,), *[(side, side)] * 3)
        operands, is_gated = (left / 32, right.T, None if bias is None else row), activation.program.arity == 2
        fused = plan(chip._replace(processors=3), got, gate if is_gated else None, *operands, activation)
        launches = [fused, gpu.plan(product, *operands, "ieee", reference_tile(2), chip)]
        if a.is_meta:
            collected.get().extend(launches)
            return True
        for launch in first_to_fit([launches], chip):
            launch.run(a.device)
        return torch.equal(got.view(torch.int16), activation(*[gate] * is_gated, product).view(torch.int16))

    return is_sound(a, ("activated product", a.dtype, bias is None, activation.as_text()), check, by_hand=True)


@Launcher
def launcher(chip: Chip, *operands: Any) -> list[Launch]:
    return first_to_fit([[plan(chip, *operands)]], chip)


def plan(
    chip: Chip, out: Tensor, gate: Tensor | None, a: Tensor, b: Tensor, bias: Tensor | None, activation: Activation
) -> Launch:
    from bi_compile.kernels.matmul.gluon_activated import multiply_and_activate
    from bi_compile.kernels.runtime.gluon import descriptor

    (M, K), N, (rows, columns, depth, warps, stages, _) = a.shape, b.shape[1], ACTIVATED
    factors = (
        descriptor(a, a.shape, a.stride(), [rows, depth]),
        descriptor(b, (N, K), b.stride()[::-1], [columns, depth]),
    )
    options = {"STAGES": stages, "ACTIVATION": pointwise.function(*activation), "num_warps": warps, "maxnreg": 96}
    grid = (min(ceil_div(M, rows) * ceil_div(N, columns), chip.processors),)
    arguments = out, gate, *factors, bias, M, N, ceil_div(K, depth)
    return Launch(multiply_and_activate, grid, arguments, options | ROUNDING | {"launch_pdl": True})
