"""One launch, with no look at the routes from the host, for each product of kernels/matmul/routed_op.py."""

import triton
import triton.language as tl
from torch import Tensor

from bi_compile.kernels.matmul.gpu import require_chains
from bi_compile.kernels.matmul.k_loop import product_from
from bi_compile.kernels.matmul.precision import CHAIN
from bi_compile.kernels.matmul.schedule import Tile, reference_tile, routed_chains, routed_tile
from bi_compile.kernels.matmul.segments import segment_of
from bi_compile.kernels.matmul.triton_routes import chosen_matrix, group_of_tile
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.first_use import RESULTS, agree, is_sound, noise
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import Launch, ceil_div, power_of_two_from
from bi_compile.kernels.runtime.launcher import Launcher


@triton.jit(do_not_specialize=["M", "matrices"])
def routed_matmul(  # type: ignore[no-untyped-def]
    out, a, b, routes, M, N, K, matrices, a_m, a_k, b_batch, b_k, b_n,
    ROUTE: tl.constexpr, SLOTS: tl.constexpr, SEGMENT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """SLOTS is a power of two above the number of groups."""
    tile = tl.program_id(0) // tl.cdiv(N, COLUMNS)
    n = (tl.program_id(0) % tl.cdiv(N, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    if ROUTE == "grouped":  # the rows past the last end are one more group, with nothing to add
        matrix, row, end = group_of_tile(routes, tl.arange(0, SLOTS), tile, M, matrices, ROWS)
        depth = K * ((matrix < matrices) & (end > 0)).to(tl.int32)
    elif ROUTE == "gather":
        matrix, exists = chosen_matrix(routes, tile, matrices)
        row, end, depth = tile, tile + 1, K
    else:
        matrix, row, end, depth = tile // tl.cdiv(M, ROWS), tile % tl.cdiv(M, ROWS) * ROWS, M, K
    m, matrix = (row + tl.arange(0, ROWS)).to(tl.int64)[:, None], matrix.to(tl.int64)
    a += m * a_m
    b += matrix * b_batch + n * b_n

    if ROUTE == "ragged":
        first = tl.maximum(tl.load(routes + matrix - 1, matrix > 0, 0), 0).to(tl.int32)
        last = tl.minimum(tl.load(routes + matrix), K).to(tl.int32)
        acc = product_from(a, b, a_k, b_k, m < end, n < N, first, last, SEGMENT, DEPTH, PRECISION)
        tl.store(out + (matrix * M + m) * N + n, acc, (m < end) & (n < N))
    else:
        acc = product_from(a, b, a_k, b_k, m < end, n < N, 0, depth, SEGMENT, DEPTH, PRECISION)
        if ROUTE == "gather":  # a matrix that does not exist gives NaN, and not another one's product
            acc = tl.where(exists, acc, float("nan"))
        tl.store(out + m * N + n, acc, (m < end) & (n < N))


def routed_matmul_into(out: Tensor, a: Tensor, b: Tensor, routes: Tensor, route: str, precision: str) -> None:
    _launcher((out, a, b, routes), route, precision)


@Launcher
def _launcher(
    chip: Chip, out: Tensor, a: Tensor, b: Tensor, routes: Tensor, route: str, precision: str
) -> list[Launch]:
    require_chains(a, precision, chip)
    tiles = tile_for(a, b, route, precision), reference_tile(a.itemsize)

    def check() -> bool:
        """With two matrices, which lie as the real ones do."""
        M, N, K = 512, RESULTS // 512, 1104
        left, right = noise(a, (K, M) if by_columns[0] else (M, K), (2, N, K) if by_columns[1] else (2, K, N))
        left, right = (x.mT if is_turned else x for x, is_turned in zip((left, right), by_columns, strict=True))
        own = routes.new_tensor({"grouped": [99, M], "gather": [0, 1] * (M // 2), "ragged": [400, K]}[route])
        result, right = (out.new_empty(2, M, N), right[0]) if route == "ragged" else (out.new_empty(M, N), right)
        return agree(chip, [result], *([[plan(result, left, right, own, route, precision, tile)]] for tile in tiles))

    by_columns = a.stride(-1) != 1, b.stride(-1) != 1
    case = "experts", route, tiles[0], precision, a.dtype, out.dtype, *by_columns
    sound = tiles if tiles[0] == tiles[1] or is_sound(a, case, check) else tiles[1:]
    return first_to_fit(([plan(out, a, b, routes, route, precision, tile)] for tile in sound), chip)


def tile_for(a: Tensor, b: Tensor, route: str, precision: str) -> Tile:
    M, K = a.shape
    if segment_of(a):  # the float64 totals of a larger tile would not fit its registers
        return reference_tile(a.itemsize)
    usual_rows = {"grouped": ceil_div(M, max(len(b), 1)), "gather": 1, "ragged": M}[route]
    if precision == CHAIN:
        return routed_chains(usual_rows)
    return routed_tile(a.itemsize, usual_rows, streams=route == "ragged" or K % 16 == 0)


def plan(out: Tensor, a: Tensor, b: Tensor, routes: Tensor, route: str, precision: str, tile: Tile) -> Launch:
    each = b.expand(len(routes), -1, -1) if route == "ragged" else b
    (M, K), (matrices, _, N) = a.shape, each.shape
    row_tiles = ceil_div(M, tile.rows)
    row_tiles = {"grouped": row_tiles + min(matrices, M), "gather": M, "ragged": matrices * row_tiles}[route]
    slots = power_of_two_from(matrices + 1) if route == "grouped" else 1
    order = {"SEGMENT": segment_of(a), "PRECISION": precision}
    options = tile.options() | order | {"ROUTE": route, "SLOTS": slots}
    arguments = (out, a, b, routes, M, N, K, matrices, *a.stride(), *each.stride())
    return Launch(routed_matmul, (row_tiles * ceil_div(N, tile.columns),), arguments, options)
