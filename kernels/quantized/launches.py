"""The launch of each kernel, for a schedule that has been chosen."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from bi_compile.kernels.matmul.precision import dot_precision
from bi_compile.kernels.matmul.schedule import Tile
from bi_compile.kernels.quantized import triton_kernels
from bi_compile.kernels.quantized.op import Layer, Rows, first_half
from bi_compile.kernels.quantized.schedule import Pieces, Stream
from bi_compile.kernels.quantized.triton_loaders import Grid, Operand, Scheme
from bi_compile.kernels.quantized.weight import CODES, PART, Format, Weight, has_block_scales
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.launch import ROUNDING, Launch, ceil_div, power_of_two_from, starting

Product = tuple[Tensor, Layer]  # with its result
DECODED = 16, 256  # the tile of `decode`
GROUP = 8  # columns whose lines lie together in a stream


def _grid(x: Tensor | None) -> Grid | None:
    """A dimension of size 1 has the stride 0, so that any index reads it."""
    return (
        None
        if x is None
        else Grid(x, *[0] * (3 - x.ndim), *(a * (b > 1) for a, b in zip(x.stride(), x.shape, strict=True)))
    )


def operand(out: Tensor, layer: Layer) -> Operand:
    (codes, scales, zeros, *nested), bias = layer
    return Operand(out, bias, codes.shape[-2], _grid(codes), _grid(scales), _grid(zeros), *nested)


def _scheme(form: Format) -> Scheme:
    code = CODES[form.code]
    return Scheme._make([code.bits, *code[2:], form.code == "tiled4", *form[1:]])


def decoding(out: Tensor, weight: Weight, form: Format, in_steps: bool) -> Launch:
    (N, K), (columns, depth) = out.shape[-2:], DECODED
    options = {"SCHEME": _scheme(form), "IN_STEPS": in_steps, "COLUMNS": columns, "DEPTH": depth, "num_warps": 4}
    grid = (out.numel() // (N * K) * ceil_div(N, columns) * ceil_div(K, depth),)
    return Launch(triton_kernels.decode, grid, (operand(out, Layer(weight, None)), K), options | ROUNDING)


def _shared(weight: Weight, rows: Rows, form: Format, height: int) -> tuple[int, int, dict[str, Any]]:
    """The number of row tiles and of matrices, and the options that `multiply` and `stream` have."""
    M, matrices = len(rows.x), len(weight.codes) if rows.route else 1
    tiles = {"": ceil_div(M, height), "grouped": ceil_div(M, height) + min(matrices, M), "gather": M}[rows.route]
    options = {
        "SCHEME": _scheme(form),
        "HALF": first_half(rows, weight.codes.shape[-2]),
        "HAS_BLOCKS": rows.scales is not None and has_block_scales(weight, rows.scales),
        "ROUTE": rows.route,
        "SLOTS": power_of_two_from(matrices + 1) if rows.route == "grouped" else 1,
    }
    return tiles, matrices, options | ROUNDING


def on_a_tile(product: Product, rows: Rows, form: Format, tf32: bool, tile: Tile) -> Launch:
    (out, layer), (M, K) = product, rows.x.shape
    tiles, matrices, options = _shared(layer.weight, rows, form, tile.rows)
    inputs = _grid(rows.x), _grid(rows.scales), rows.routes, M, K, matrices
    options = tile.options() | options | {"PRECISION": dot_precision(rows.x.dtype, tf32)}
    grid = (tiles * ceil_div(out.shape[1], tile.columns),)
    return Launch(triton_kernels.multiply, grid, (operand(out, layer), *inputs), options)


def streaming(
    products: Sequence[Product], rows: Rows, form: Format, settled: bool, stream: Stream, chip: Chip
) -> Launch:
    from bi_compile.kernels.quantized import gluon_stream

    (M, K), three = rows.x.shape, [operand(*each) for each in (*products, products[-1], products[-1])[:3]]
    half = None if stream.turn else first_half(rows, three[0].N)
    half = stream.parts * PART if stream.alternates else half
    lines = 2 if half else 1
    tiles, matrices, options = _shared(products[0][1].weight, rows, form, stream.rows // lines)
    codes, x_blocks = [None] * 3, None
    if stream.in_blocks:
        codes = [_blocks_of_codes(each.codes.data, form, K, lines, stream) for each in three]
        x_blocks = _blocks_of_rows(rows.x, lines, stream)
    inputs = rows.x, x_blocks, _grid(rows.scales), rows.routes, M, matrices, int(settled and not rows.route)
    arguments = *three, *codes, *inputs
    options |= stream.options() | {"K": K, "HALF": half} | starting(chip.overlaps_launches)
    grid = tiles, sum(ceil_div(out.shape[1], stream.columns // lines) for out, _ in products)
    return Launch(gluon_stream.stream, grid, arguments, options)


def _blocks_of_codes(codes: Tensor, form: Format, K: int, halves: int, stream: Stream) -> Any:
    """A stack's matrices follow each other. In a tiled weight, the parts of a group's lines do."""
    from bi_compile.kernels.runtime.gluon import descriptor

    line, parts = codes.shape[-1], K // PART // halves
    size = line * PART // K
    of_part, of_line = (GROUP * size, size) if form.code == "tiled4" else (size, line)
    shape, block = [parts, codes.numel() // (GROUP * line)], [stream.parts, stream.columns // (GROUP * halves)]
    rest, strides = [halves, GROUP, size], [of_part, GROUP * line, parts * of_part, of_line, 1]
    return descriptor(codes, shape + rest, strides, block + rest)


def _blocks_of_rows(x: Tensor, halves: int, stream: Stream) -> Any:
    from bi_compile.kernels.runtime.gluon import descriptor

    (M, K), size = x.shape, 128 // x.itemsize
    shape, block = [K // halves // size, M], [stream.parts * PART // size, stream.rows // halves]
    rest, strides = [halves, 1, size], [size, K, K // halves, K, 1]
    return descriptor(x, shape + rest, strides, block + rest)


def in_pieces(product: Product, rows: Rows, form: Format, pieces: Pieces, chip: Chip) -> Launch:
    from bi_compile.kernels.quantized.gluon_tiles import PIECE, ROWS, multiply_tiles
    from bi_compile.kernels.runtime.gluon import descriptor

    (out, layer), (M, K), height, width = product, rows.x.shape, ROWS.value, PIECE.value
    blocks = (out, [height, width]), (rows.x, [height, PART]), (layer.weight.codes, [width, PART])
    arguments = *(descriptor(x, x.shape, x.stride(), block) for x, block in blocks), operand(out, layer)
    shared = _shared(layer.weight, rows, form, height)[2]
    options = {name: shared[name] for name in ("SCHEME", "HAS_BLOCKS")} | ROUNDING | {"launch_pdl": True}
    tiles = ceil_div(M, 2 * height) * ceil_div(out.shape[1], pieces.pieces * width)
    options |= {"PIECES": pieces.pieces, "STAGES": pieces.stages, "maxnreg": 168}
    return Launch(multiply_tiles, (min(tiles, chip.processors),), (*arguments, _grid(rows.scales), M, K), options)
