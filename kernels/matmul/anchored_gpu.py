"""Computes again those outputs of a product whose anchor lies inside a segment, or inside a tensor core's group."""

import triton
import triton.language as tl
from torch import Tensor

from bi_compile.kernels.matmul import gpu
from bi_compile.kernels.matmul.anchor_search import SCAN, anchors_of, first_nonzero
from bi_compile.kernels.matmul.anchored_short import multiply_from_anchors
from bi_compile.kernels.matmul.k_loop import product_from
from bi_compile.kernels.matmul.precision import CHAIN
from bi_compile.kernels.matmul.schedule import Tile, reference_tile
from bi_compile.kernels.matmul.segments import segment_of
from bi_compile.kernels.matmul.triton_kernels import with_bias
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.first_use import agree, is_sound, noise
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import (
    Launch,
    ceil_div,
    let_next_start,
    power_of_two_from,
    wait_for_operands,
)
from bi_compile.kernels.runtime.launcher import Launcher

MOST_TILES = tl.constexpr(16)  # side by side in one program, which searches their rows once
# The K and the outputs up to which a product takes one launch. Beyond them, low tiles would slow one without zeros.
SHORT, SCARCE = 128, 2**19
LOW = Tile(16, 64, 32, 4, 1)  # since a tile may need a pass for each row, as where a chunked scan's decays underflow


@triton.jit(do_not_specialize=["M", "tiles"])
def realign_outputs(  # type: ignore[no-untyped-def]
    out, a, b, bias, M, N, K, tiles, a_batch, a_m, a_k, b_batch, b_k, b_n, bias_batch, bias_m, bias_n,
    PERIOD: tl.constexpr, SEGMENT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    EARLY: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """`out` holds the plain product, whose order repeats after PERIOD terms.

    A NaN in `out` stays: it may be a zero on the left times inf, which a pass that starts later would not meet.
    """
    strips, row_tiles = tl.cdiv(N, tiles * COLUMNS), tl.cdiv(M, ROWS)
    row_tile, left = tl.program_id(0) // strips, (tl.program_id(0) % strips).to(tl.int64) * tiles * COLUMNS
    batch, right = (row_tile // row_tiles).to(tl.int64), tl.minimum(left + tiles * COLUMNS, N)
    m = (row_tile % row_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    out += batch * M * N
    a += batch * a_batch
    b += batch * b_batch
    if bias is not None:
        bias += batch * bias_batch
    wait_for_operands(EARLY)
    let_next_start(EARLY)

    strip = left + tl.arange(0, MOST_TILES * COLUMNS)
    late_columns = tl.load(b + strip * b_n, strip < right, 1.0) == 0
    row_firsts = first_nonzero(a + m * a_m, a_k, m < M, K)
    late_rows = (row_firsts > 0) & (row_firsts < K)
    if tl.max(late_rows.to(tl.int32)) + tl.max(late_columns.to(tl.int32)) > 0:
        for tile in range(tl.cdiv(right - left, COLUMNS).to(tl.int32)):
            n = left + tile * COLUMNS + tl.arange(0, COLUMNS)
            column_firsts = first_nonzero(b + n * b_n, b_k, n < N, K)
            anchors = anchors_of(a + m * a_m, b + n * b_n, a_k, b_k, row_firsts, column_firsts, K)
            _realign_tile(
                out, a, b, bias, tl.where(anchors % PERIOD == 0, K, anchors), m[:, None], n[None, :], M, N, K,
                a_m, a_k, b_k, b_n, bias_m, bias_n, PERIOD, SEGMENT, DEPTH, PRECISION,
            )  # fmt: skip


@triton.jit
def _realign_tile(  # type: ignore[no-untyped-def]
    out, a, b, bias, anchors, m, n, M, N, K, a_m, a_k, b_k, b_n, bias_m, bias_n,
    PERIOD: tl.constexpr, SEGMENT: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """An anchor of K or more marks an output that needs no pass. One pass serves those whose groups fall alike."""
    first, wanted = tl.min(anchors), anchors < K
    if first < K:
        acc = tl.zeros(anchors.shape, tl.float64 if a.dtype.element_ty == tl.float64 else tl.float32)
        while first < K:
            again = product_from(a + m * a_m, b + n * b_n, a_k, b_k, m < M, n < N, first, K, SEGMENT, DEPTH, PRECISION)
            active = (anchors < K) & (((anchors - first) & (PERIOD - 1)) == 0)
            acc, anchors = tl.where(active, again, acc), tl.where(active, K, anchors)
            first = tl.min(anchors)
        plain = tl.load(out + m * N + n, wanted, 0.0)
        tl.store(out + m * N + n, with_bias(acc, bias, bias_m, bias_n, m, n, M, N, False), wanted & (plain == plain))


def period_of(itemsize: int, segment: int | None, precision: str) -> int:
    """The terms after which a product's order repeats."""
    return segment or (1 if precision == CHAIN else 16 if itemsize == 2 else reference_tile(itemsize).depth)


def anchored_into(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, precision: str) -> None:
    M, K = a.shape[-2:]
    if precision == "bf16x6" and out.numel() <= SCARCE and LOW.rows < M and K <= SHORT and not segment_of(a):
        return in_one_launch((out, a, b, bias), precision)
    gpu.matmul_into(out, a, b, bias, precision)
    realign((out, a, b, bias), precision)


@Launcher
def in_one_launch(chip: Chip, out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, precision: str) -> list[Launch]:
    def in_two(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> list[Launch]:
        operands = out, a, b, bias, precision
        return [gpu.plan(*operands, reference_tile(4), chip), plan(*operands, chip)]

    def check() -> bool:
        """In half of the matrices, each row has another anchor."""
        left, right, own = noise(a, (16, 64, depth), (16, depth, 256), (16, 64, 256))
        left[:8].triu_()
        laid_out = [x if is_dense else x.mT.contiguous().mT for x, is_dense in zip((left, right), layout, strict=True)]
        short = _plan_short(own, laid_out[0], laid_out[1], None, precision, tile, chip)
        return agree(chip, [own], [[short]], [in_two(own, left, right, None)])

    layout = a.stride(-1) == 1, b.stride(-1) == 1
    depth = max(power_of_two_from(a.shape[-1]), SCAN.value)
    tile = LOW._replace(rows=8) if depth < SHORT and out.numel() <= SCARCE // 2 else LOW
    if not is_sound(a, ("anchors", tile, depth, layout), check):
        return first_to_fit([in_two(out, a, b, bias)], chip)
    return first_to_fit([[_plan_short(out, a, b, bias, precision, tile, chip)]], chip)


@Launcher
def realign(chip: Chip, out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, precision: str) -> list[Launch]:
    return first_to_fit([[plan(out, a, b, bias, precision, chip)]], chip)


def _plan_short(
    out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, precision: str, tile: Tile, chip: Chip
) -> Launch:
    (M, K), N = a.shape[-2:], b.shape[-1]
    tiles = out.numel() // (M * N) * ceil_div(M, tile.rows) * ceil_div(N, tile.columns)
    words = power_of_two_from(ceil_div(K, SCAN.value))
    options = gpu.options_of(tile, precision, chip) | {"WORDS": words, "maxnreg": 128 if words <= 2 else 168}
    return Launch(multiply_from_anchors, (tiles,), (out, a, b, bias, M, N, K, *_strides(out, a, b, bias)), options)


def plan(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, precision: str, chip: Chip) -> Launch:
    (M, K), N, segment, tile = a.shape[-2:], b.shape[-1], segment_of(a), reference_tile(a.itemsize)
    row_tiles, column_tiles = out.numel() // (M * N) * ceil_div(M, tile.rows), ceil_div(N, tile.columns)
    tiles = max(1, min(row_tiles * column_tiles // (2 * chip.processors), column_tiles, MOST_TILES.value))
    arguments = (out, a, b, bias, M, N, K, tiles, *_strides(out, a, b, bias))
    order = {"PERIOD": period_of(a.itemsize, segment, precision), "SEGMENT": segment}
    options = gpu.options_of(tile, precision, chip) | order
    return Launch(realign_outputs, (row_tiles * ceil_div(column_tiles, tiles),), arguments, options)


def _strides(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> tuple[int, ...]:
    of_bias = (0, 0, 0) if bias is None else gpu.batch_strides(bias.expand(out.shape))
    return *gpu.batch_strides(a), *gpu.batch_strides(b), *of_bias
