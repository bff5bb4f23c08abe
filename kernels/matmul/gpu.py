"""Launches the matrix product."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from bi_compile.kernels.matmul.first_use import Product, StandIns
from bi_compile.kernels.matmul.op import FEW
from bi_compile.kernels.matmul.precision import CHAIN
from bi_compile.kernels.matmul.schedule import (
    GENERAL,
    PART,
    TERM_BY_TERM,
    Problem,
    Row,
    Tile,
    choose_by_hand,
    choose_tile,
    reference_tile,
)
from bi_compile.kernels.matmul.segments import add_segments, segment_of
from bi_compile.kernels.matmul.triton_kernels import (
    general_matmul,
    pointer_matmul,
    sibling_kernel,
    tma_matmul,
    two_part_matmul,
)
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.first_use import RESULTS, agree, is_sound, noise
from bi_compile.kernels.runtime.fitting import first_to_fit, fitted
from bi_compile.kernels.runtime.launch import Launch, ceil_div, collected, starting
from bi_compile.kernels.runtime.launcher import Launcher


def matmul_into(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, precision: str) -> None:
    if segment_of(a):
        add_segments(lambda *operands: _one((*operands, None), precision), out, a, b, bias)
    else:
        _one((out, a, b, bias), precision)


def siblings_into(outs: list[Tensor], a: Tensor, matrices: list[Tensor], biases: list[Tensor], *settings: Any) -> None:
    _siblings((a, *outs, *matrices, *biases, *[None] * (len(outs) - len(biases))), *settings)


@Launcher
def _one(chip: Chip, out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, precision: str) -> list[Launch]:
    if launches := _by_hand(chip, a, [(out, b, bias)], precision, settled=False):
        return launches
    problem = describe(out, a, b, chip)
    if bias is not None and bias.itemsize > 2 and batch_strides(bias.expand(out.shape))[1]:
        problem = problem._replace(tma_store=False)  # beside a tile of it, a persistent program has room for one stage
    tile = choose_tile(chip, problem, precision)
    return _on_a_tile(_plan_one, a, [(out, b, bias)], precision, tile, chip)


@Launcher
def _siblings(chip: Chip, a: Tensor, *rest: Any) -> list[Launch]:
    """With few rows, one narrow product leaves most of the chip idle. With many, there is nothing to gain."""
    *tensors, precision, settled = rest
    count = len(tensors) // 3
    products: list[Any] = [tensors[index::count] for index in range(count)]
    if launches := _by_hand(chip, a, products, precision, settled):
        return launches
    problems = [describe(out, a, b, chip) for out, b, _ in products]
    dense_biases = all(bias is None or bias.stride() == (1,) for *_, bias in products)
    alike = dense_biases and len({b.stride() for _, b, _ in products}) == 1
    if count == 1 or len(a) > FEW or not alike or not all(problem.streams for problem in problems):
        return [launch for out, b, bias in products for launch in _one.plan(chip, out, a, b, bias, precision)]
    tile = choose_tile(chip, problems[0]._replace(N=sum(each.N for each in problems)), precision)
    return _on_a_tile(plan_siblings, a, products, precision, tile, chip)


def _by_hand(chip: Chip, a: Tensor, products: list[Product], precision: str, settled: bool) -> list[Launch] | None:
    if not (a.ndim == 2 and all(is_linear_layer(a, b, bias) for _, b, bias in products)):
        return None
    (out, _, bias), widths = products[0], [b.shape[1] for _, b, _ in products]
    if not (choice := choose_by_hand(chip, precision, len(a), a.shape[1], widths, a.itemsize)):
        return None

    def by_hand(a: Tensor, products: list[Product]) -> list[Launch]:
        from bi_compile.kernels.matmul import gluon_launch

        return [gluon_launch.plan(choice, a, products, settled, chip)]

    def check() -> bool:
        if isinstance(choice, Row):
            height, width, depth = 1, 1021, 81 * PART  # over a round. In float32, another order moves most results
        else:
            height, width, depth = max(choice.rows, 8), RESULTS // max(choice.rows, 8), 17 * PART
        (left, right), tile = noise(a, (height, depth), (width, depth)), reference_tile(a.itemsize)
        own = out.new_empty(height, width), right.T, None if bias is None else noise(bias, [width])[0]
        return agree(chip, own[:1], [by_hand(left, [own])], [[_plan_one(left, [own], precision, tile, chip)]])

    require_chains(a, precision, chip)
    case = "product by hand", choice, a.dtype, out.dtype, None if bias is None else bias.dtype
    return first_to_fit([by_hand(a, products)], chip) if is_sound(a, case, check, by_hand=True) else None


def require_chains(like: Tensor, precision: str, chip: Chip) -> None:
    """Every portable kernel counts on Triton to add the terms of a product of tiles one by one."""

    def check() -> bool:
        a, b = noise(like, (64, 96), (96, 64))
        out, tiles = like.new_empty(64, 64, dtype=torch.float32), (TERM_BY_TERM, reference_tile(like.itemsize))
        return agree(chip, [out], *([[plan(out, a, b, None, CHAIN, tile, chip)]] for tile in tiles))

    if precision == CHAIN and not is_sound(like, ("chains", like.dtype), check):
        raise RuntimeError(
            f"bi_compile cannot give portable results with Triton {triton.__version__} on this GPU, where a product is "
            "not a chain of fused multiply-adds. In the capture of a CUDA graph, it may only need an earlier call."
        )


def is_linear_layer(a: Tensor, b: Tensor, bias: Tensor | None) -> bool:
    """Whether the operands have the layouts of one, and can be streamed."""
    has_row = bias is None or (bias.shape in (b.shape[1:], (1, b.shape[1])) and bias.is_contiguous())
    return a.stride(1) == b.stride(0) == 1 and has_row and _streams(a, b)


def _streams(a: Tensor, b: Tensor) -> bool:
    is_long = a.shape[-1] > 128 or (a.shape[-1] >= 64 and a.shape[-2] * b.shape[-1] >= 2**22)
    return is_long and _aligned(a) and _aligned(b)


def _on_a_tile(
    planner: Callable[..., Launch], a: Tensor, products: list[Product], precision: str, tile: Tile, chip: Chip
) -> list[Launch]:
    """`tile` gives way to the reference tile if it does not fit, or has other bits on this GPU."""
    require_chains(a, precision, chip)
    reference = reference_tile(a.itemsize)

    def may_run(tile: Tile) -> bool:
        if a.is_cpu or a.shape[-1] == 0:  # a sum of no terms has no order
            return True
        case = planner.__name__, tile, precision, StandIns.of(a, products)
        check = functools.partial(has_reference_bits, planner, a, products, precision, tile, chip)
        return is_sound(a, case, check) or (tile == reference and torch.cuda.is_current_stream_capturing())

    sound = filter(may_run, dict.fromkeys((tile, reference)))
    return first_to_fit(([planner(a, products, precision, each, chip)] for each in sound), chip)


def has_reference_bits(
    planner: Callable[..., Launch], a: Tensor, products: list[Product], precision: str, tile: Tile, chip: Chip
) -> bool:
    def runner(planner: Callable[..., Launch], tile: Tile) -> Callable[..., None]:
        def run(*operands: Any) -> None:
            if launch := fitted(planner(*operands, precision, tile, chip), chip):
                launch.run(a.device)

        return run

    stand_ins, reference = StandIns.of(a, products), reference_tile(a.itemsize)
    if a.is_meta:  # the candidate's kernel is that of the call itself
        collected.get().extend(_plan_one(*each, precision, reference, chip) for each in stand_ins.on_meta())
        return True
    return stand_ins.agree(a.device, runner(planner, tile), runner(_plan_one, reference))


def _plan_one(a: Tensor, products: list[Product], precision: str, tile: Tile, chip: Chip) -> Launch:
    ((out, b, bias),) = products
    return plan(out, a, b, bias, precision, tile, chip)


def describe(out: Tensor, a: Tensor, b: Tensor, chip: Chip) -> Problem:
    streams = _streams(a, b)
    tma = streams and chip.has_tma and a.ndim == 2 and min(out.shape) > 1
    (M, K), N = a.shape[-2:], out.shape[-1]
    return Problem(len(a) if a.ndim == 3 else 1, M, N, K, a.itemsize, streams, tma, tma and _stores_by_tma(out))


def plan_siblings(a: Tensor, products: list[Any], precision: str, tile: Tile, chip: Chip) -> Launch:
    """`products` holds the result, the matrix and the bias of each."""
    (M, K), widths = a.shape, [b.shape[1] for _, b, _ in products]
    three = [x for out, b, bias in (*products, products[-1])[:3] for x in (out, b, bias, b.shape[1])]
    arguments = (*three, a, M, K, ceil_div(K, tile.depth), *a.stride(), *products[0][1].stride())
    options = options_of(tile, precision, chip) | {"ROW_BIAS": True, "SWAPPED": tile.style == "swapped"}
    tiles = ceil_div(M, tile.rows) * sum(ceil_div(N, tile.columns) for N in widths)
    return Launch(sibling_kernel, (tiles,), arguments, options)


def options_of(tile: Tile, precision: str, chip: Chip) -> dict[str, Any]:
    """The reference tile keeps Triton's own bf16x6, so that thirds.py is checked against it."""
    if precision == "bf16x6" and tile not in (reference_tile(4), GENERAL) and not triton.knobs.runtime.interpret:
        precision = "thirds"
    return tile.options() | starting(chip.overlaps_launches) | {"PRECISION": precision}


def plan(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, precision: str, tile: Tile, chip: Chip) -> Launch:
    (M, K), N = a.shape[-2:], b.shape[-1]
    tiles, steps = ceil_div(M, tile.rows) * ceil_div(N, tile.columns), ceil_div(K, tile.depth)
    bias_strides = (0, 0, 0) if bias is None else batch_strides(bias.expand(out.shape))
    options = options_of(tile, precision, chip) | {"ROW_BIAS": bias_strides[1] == 0}
    if tile.style in ("plain", "swapped", "general"):
        arguments = (out, a, b, bias, M, N, K, steps, *batch_strides(a), *batch_strides(b), *bias_strides)
        grid = (out.numel() // (M * N) * tiles,)
        kernel = general_matmul if tile.style == "general" else pointer_matmul
        return Launch(kernel, grid, arguments, options | {"SWAPPED": tile.style == "swapped"})

    options |= {"A_TRANSPOSED": a.stride(1) != 1, "B_TRANSPOSED": b.stride(1) != 1}
    rest = bias, M, N, steps, *bias_strides[1:]
    if tile.style == "two parts":
        parts = [_descriptor(b, tile.depth, tile.columns // 3 * thirds) for thirds in (2, 1)]
        return Launch(two_part_matmul, (tiles,), (out, _descriptor(a, tile.rows, tile.depth), *parts, *rest), options)
    persistent = tile.style == "persistent"
    operands = (
        _descriptor(out, tile.rows, min(tile.columns, 128)) if persistent else out,
        _descriptor(a, tile.rows, tile.depth),
        _descriptor(b, tile.depth, tile.columns),
    )
    grid = (min(tiles, chip.processors) if persistent else tiles,)
    return Launch(tma_matmul, grid, (*operands, *rest), options | {"PERSISTENT": persistent})


def _aligned(matrices: Tensor) -> bool:
    """Whether each is dense in one direction, and its lines start on 16-byte boundaries without overlapping."""
    if matrices.data_ptr() % 16 or max(matrices.shape) >= 2**31:
        return False
    along, across = (-1, -2) if matrices.stride(-1) == 1 else (-2, -1)
    pitch = matrices.stride(across) if matrices.shape[across] > 1 else 2**31  # a single line's stride means nothing
    return matrices.stride(along) == 1 and pitch >= matrices.shape[along] and pitch * matrices.itemsize % 16 == 0


def _stores_by_tma(out: Tensor) -> bool:
    return out.itemsize == 2 and out.stride(1) == 1 and _aligned(out)


def _descriptor(matrix: Tensor, height: int, width: int) -> TensorDescriptor:
    if matrix.stride(1) == 1:
        return TensorDescriptor(matrix, matrix.shape, matrix.stride(), [height, width])
    return TensorDescriptor(matrix, matrix.shape[::-1], matrix.stride()[::-1], [width, height])


def batch_strides(matrices: Tensor) -> tuple[int, ...]:
    return matrices.stride() if matrices.ndim == 3 else (0, *matrices.stride())
