"""Launches the matrix product."""

import functools

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from bi_compile.kernels.gpu.chip import Chip, chip_of
from bi_compile.kernels.gpu.launch import Launch, ceil_div, dot_precision
from bi_compile.kernels.gpu.matmul_kernels import pointer_matmul, tma_matmul
from bi_compile.kernels.gpu.matmul_tiles import Problem, Tile, choose_tile, reference_tile


def matmul_into(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, tf32: bool) -> None:
    chip, precision = chip_of(a.device), dot_precision(a.dtype, tf32)
    tile = choose_tile(chip, describe(out, a, b, chip))
    if not chip.proven:
        tile = _checked(tile, a.device, a.dtype, precision)
    plan(out, a, b, bias, precision, tile, chip).run(a.device)


def describe(out: Tensor, a: Tensor, b: Tensor, chip: Chip) -> Problem:
    streams = a.shape[-1] > 128 and _aligned(a) and _aligned(b)
    tma = streams and chip.has_tma and a.ndim == 2 and min(out.shape) > 1
    M, N = out.shape[-2:]
    return Problem(len(a) if a.ndim == 3 else 1, M, N, a.itemsize, streams, tma, tma and _stores_by_tma(out))


def plan(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, precision: str, tile: Tile, chip: Chip) -> Launch:
    (M, K), N = a.shape[-2:], b.shape[-1]
    tiles, steps = ceil_div(M, tile.rows) * ceil_div(N, tile.columns), ceil_div(K, tile.depth)
    bias_strides = (0, 0, 0) if bias is None else _strides(bias)
    options = {
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "DEPTH": tile.depth,
        "ROW_BIAS": bias_strides[1] == 0,
        "PRECISION": precision,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
    if tile.style in ("plain", "swapped"):
        arguments = (out, a, b, bias, M, N, K, steps, *_strides(a), *_strides(b), *bias_strides)
        grid = (out.numel() // (M * N) * tiles,)
        return Launch(pointer_matmul, grid, arguments, options | {"SWAPPED": tile.style == "swapped"})

    persistent = tile.style == "persistent"
    options |= {
        "A_TRANSPOSED": a.stride(1) != 1,
        "B_TRANSPOSED": b.stride(1) != 1,
        "PERSISTENT": persistent,
    }
    operands = (
        _descriptor(out, tile.rows, tile.columns) if persistent else out,
        _descriptor(a, tile.rows, tile.depth),
        _descriptor(b, tile.depth, tile.columns),
    )
    grid = (min(tiles, chip.processors) if persistent else tiles,)
    return Launch(tma_matmul, grid, (*operands, bias, M, N, steps, *bias_strides[1:]), options)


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


def _strides(matrices: Tensor) -> tuple[int, ...]:
    return matrices.stride() if matrices.ndim == 3 else (0, *matrices.stride())


def _checked(tile: Tile, device: torch.device, dtype: torch.dtype, precision: str) -> Tile:
    """`tile` if it gives the reference tile's bits on this GPU, and otherwise the reference tile."""
    reference = reference_tile(dtype.itemsize)
    verdicts = _verdicts(device, dtype, precision)
    if tile not in verdicts and tile != reference and not torch.cuda.is_current_stream_capturing():
        verdicts[tile] = torch.equal(*(_sample_product(t, device, dtype, precision) for t in (tile, reference)))
    return tile if verdicts.get(tile) else reference


@functools.cache
def _verdicts(device: torch.device, dtype: torch.dtype, precision: str) -> dict[Tile, bool]:
    return {}


def _sample_product(tile: Tile, device: torch.device, dtype: torch.dtype, precision: str) -> Tensor:
    """One fixed product whose terms cancel, so that a change of order shows even in a 16-bit result."""
    values = torch.randn(2, 2, 272, 552, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    a, b = (values[0] * values[1].exp()).to(device, dtype)
    a, b = torch.cat([a, a], 1), torch.cat([b, -b], 1)
    out = a.new_empty(len(a), len(b))
    plan(out, a, b.T, None, precision, tile, chip_of(device)).run(device)
    return out
