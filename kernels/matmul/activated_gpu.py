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
from bi_compile.kernels.runtime.launcher import Launcher, scratch

LEAST_DEPTH = 384  # of a product that hides its activation
VALUES = 2**16


def suits(a: Tensor, matrices: list[Tensor], biases: list[Any], activation: Activation) -> bool:
    """`biases` has an entry for each matrix."""
    chip, (M, K), N = chip_of(a.device), a.shape, matrices[0].shape[1]
    has_its_sizes = ACTIVATED.rows <= M and N % 16 == 0 and LEAST_DEPTH <= K
    are_layers = all(gpu.is_linear_layer(a, *each) for each in zip(matrices, biases, strict=True))
    if not (chip.runs_gluon and has_its_sizes and not segment_of(a) and are_layers):
        return False

    def check() -> bool:
        """One program takes several tiles. The activation's result is compared, so that it is checked too."""
        side, depth, count = math.isqrt(RESULTS), 17 * ACTIVATED.depth, len(matrices)
        shapes = (side, depth), (side, side), (count, side, depth), (count, side), (count, side, side)
        left, got, rights, rows, products = noise(a, *shapes)
        left, own = left / 32, [None] * count if biases[0] is None else [*rows]
        left[:2] *= 2**10  # beyond the usual values of a table
        launches = plan(chip._replace(processors=3), got, left, *rights.mT, *own, activation)
        for product, right, row in zip(products, rights.mT, own, strict=True):
            launches.append(gpu.plan(product, left, right, row, "ieee", reference_tile(2), chip))
        if a.is_meta:
            collected.get().extend(launches)
            return True
        for launch in first_to_fit([launches], chip):
            launch.run(a.device)
        return torch.equal(got.view(torch.int16), activation(*products).view(torch.int16))

    return is_sound(a, ("activated product", a.dtype, biases[0] is None, activation.as_text()), check, by_hand=True)


@Launcher
def launcher(chip: Chip, *operands: Any) -> list[Launch]:
    return first_to_fit([plan(chip, *operands)], chip)


def plan(chip: Chip, out: Tensor, a: Tensor, *rest: Any) -> list[Launch]:
    """`rest` holds the matrices, their biases and the activation."""
    from bi_compile.kernels.matmul.gluon_activated import multiply_and_activate
    from bi_compile.kernels.matmul.gluon_table import ENTRIES, tabulate
    from bi_compile.kernels.runtime.gluon import descriptor

    (M, K), N, (rows, columns, depth, warps, stages, _) = a.shape, out.shape[1], ACTIVATED
    count, activation = len(rest) // 2, rest[-1]
    matrices = [descriptor(b, (N, K), b.stride()[::-1], [columns // count, depth]) for b in rest[:count]]
    common, launches = ROUNDING | {"launch_pdl": True, "num_warps": warps}, []
    table, options = None, {"KEY": 0, "HEIGHT": 64, "maxnreg": 128}
    if a.dtype == torch.bfloat16 and (parts := activation.for_a_table()):
        key, costly, activation = parts
        table, options = scratch(a, (VALUES,), a.dtype), {"KEY": key, "HEIGHT": 128 // count, "maxnreg": 168}
        function = {"FUNCTION": pointwise.function(*costly)}
        launches.append(Launch(tabulate, (VALUES // ENTRIES.value,), (table,), common | function))
    options |= {"STAGES": stages, "ACTIVATION": pointwise.function(*activation)}
    factors = descriptor(a, a.shape, a.stride(), [rows, depth]), *[*matrices, None][:2], *[*rest[count:-1], None][:2]
    grid = (min(ceil_div(M, rows) * ceil_div(N, columns // count), chip.processors),)
    arguments = out, table, *factors, M, N, ceil_div(K, depth)
    return [*launches, Launch(multiply_and_activate, grid, arguments, common | options)]
