"""Launches attention with the CPU's bits."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from bi_compile.kernels.attention import gpu, paged_gpu
from bi_compile.kernels.attention.call import Call, Upstream
from bi_compile.kernels.attention.triton_portable import attend_pages_portably, attend_portably
from bi_compile.kernels.attention.triton_portable_backward import differentiate_portably
from bi_compile.kernels.matmul.gpu import require_chains
from bi_compile.kernels.matmul.precision import CHAIN
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import ROUNDING, Launch, ceil_div, power_of_two_from, starting
from bi_compile.kernels.runtime.launcher import Launcher


class Tile(NamedTuple):
    rows: int
    keys: int
    columns: int  # of the values, at most
    depth: int  # of a step of the scores, at most
    warps: int

    def options(self, dim: int, value_dim: int) -> dict[str, Any]:
        columns, depth = (
            max(min(power_of_two_from(n), most), 16) for n, most in ((value_dim, self.columns), (dim, self.depth))
        )
        sizes = {"ROWS": self.rows, "KEYS": self.keys, "COLUMNS": columns, "DEPTH": depth}
        return sizes | ROUNDING | {"num_warps": self.warps, "num_stages": 2}


SINGLE, DECODE, PREFILL = Tile(1, 128, 128, 128, 4), Tile(4, 64, 128, 64, 4), Tile(32, 32, 128, 32, 4)
BACKWARD = Tile(32, 32, 64, 32, 4)


def attention_into(out: Tensor, lse: Tensor | None, call: Call) -> None:
    _forward((out, lse, *call[:6]), *call[6:])


def gradients_into(gradients: list[Tensor], of_scores: Tensor | None, upstream: Upstream, call: Call) -> None:
    _backward((*gradients, of_scores, *upstream, *call[:6]), *call[6:])


@Launcher
def _forward(chip: Chip, out: Tensor, lse: Tensor | None, *rest: Any) -> list[Launch]:
    call = Call(*rest)
    tile = _tile_for(chip, math.prod(call.q.shape[:3]), math.prod(call.k.shape[:2]))
    return _checked([plan(chip, tile, out, lse, call)], out, chip)


@Launcher
def attend_pages(chip: Chip, out: Tensor, q: Tensor, k: Tensor, v: Tensor, table: Tensor, *rest: Any) -> list[Launch]:
    tile = _tile_for(chip, len(out) * q.shape[1], len(table) * k.shape[1])
    return _checked([plan_pages(chip, tile, out, q, k, v, table, *rest)], out, chip)


@Launcher
def _backward(chip: Chip, *operands: Any) -> list[Launch]:
    return _checked(plan_backward(operands[:4], Upstream(*operands[4:7]), Call(*operands[7:])), operands[0], chip)


def _tile_for(chip: Chip, rows: int, key_heads: int) -> Tile:
    """For all rows and all heads of keys, over the batch."""
    return SINGLE if rows <= 2 * chip.processors else DECODE if 2 * rows < PREFILL.rows * key_heads else PREFILL


def _checked(launches: list[Launch], like: Tensor, chip: Chip) -> list[Launch]:
    require_chains(like, CHAIN, chip)
    return first_to_fit([launches], chip)


def plan(chip: Chip, tile: Tile, out: Tensor, lse: Tensor | None, call: Call) -> Launch:
    (batch, heads, queries, dim), (_, key_heads, _, value_dim) = call.q.shape, call.v.shape
    operands, options = _of_call(call)
    options |= tile.options(dim, value_dim) | starting(chip.overlaps_launches)
    grid = (
        batch * key_heads * ceil_div(queries * heads // key_heads, tile.rows),
        ceil_div(value_dim, options["COLUMNS"]),
    )
    return Launch(attend_portably, grid, (out, lse, *operands, out.stride()[:3]), options)


def plan_pages(chip: Chip, tile: Tile, out: Tensor, *operands: Any) -> Launch:
    """The operands are those of `paged_gpu.plan`."""
    q, k, v, table, starts, lengths, window, scale = operands
    sizes, options = paged_gpu.sizes_of(q, k, v, table, window)
    options |= tile.options(k.shape[3], v.shape[3]) | starting(chip.overlaps_launches)
    tiles = len(out) * options["GROUP"] // tile.rows + len(table)
    grid = tiles * options["HEADS"], ceil_div(v.shape[3], options["COLUMNS"])
    return Launch(attend_pages_portably, grid, (out, q, k, v, table, starts, lengths, scale, *sizes), options)


def plan_backward(results: tuple[Any, ...], upstream: Upstream, call: Call) -> list[Launch]:
    """`results` are the gradients of q, k and v, and that of the scores or None."""
    (batch, heads, queries, dim), (_, _, keys, value_dim) = call.q.shape, call.v.shape
    operands, options = _of_call(call)
    options |= BACKWARD.options(dim, widest := max(dim, value_dim))
    del options["KEYS"]
    arguments = *results, *upstream, *operands, upstream.gradient.stride()[:3]
    return [
        Launch(
            differentiate_portably,
            (batch * heads * ceil_div(count, BACKWARD.rows), ceil_div(width, options["COLUMNS"])),
            arguments,
            options | {"FOR_KEYS": for_keys},
        )
        for for_keys, count, width in ((False, queries, dim), (True, keys, widest))
    ]


def _of_call(call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments and the options that both passes take."""
    (_, heads, queries, _), (strides, *of_summary) = call.q.shape, gpu.strides_of(call)
    options = {name: value for name, value in gpu.options_of(call).items() if name != "PRECISION"}
    return (*gpu.operands_of(call), queries, call.k.shape[2], heads, strides, tuple(of_summary)), options
