"""The matrix product beside cuBLAS, which is what stock torch.compile calls."""

import functools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks import peer
from benchmarks.timing import Row, Step, captured, microseconds, rest
from benchmarks.turns import Job, Measure
from bi_compile.kernels.matmul.op import matmul

WEIGHTS = [(1024, 4096), (4096, 4096), (6144, 4096), (14336, 4096), (4096, 14336), (128256, 4096)]
ROWS = {torch.bfloat16: [1, 16, 64, 256, 1024, 4096], torch.float32: [1, 4, 16, 32, 64]}


def cold_weights(N: int, K: int, dtype: torch.dtype) -> Tensor:
    """Enough copies that none is still in the L2 cache when its turn comes again."""
    copies = min(32, -(-160_000_000 // (N * K * dtype.itemsize)))
    return torch.randn(copies, N, K, device="cuda", dtype=dtype)


def over(weights: Tensor, product: Callable[[Tensor], object]) -> Step:
    return lambda: [product(weight.T) is None for weight in weights]


def _steps(x: Tensor, weights: Tensor) -> dict[str, Step]:
    """The peers are left out in float32, where they shorten their operands to TF32."""
    with_peers = x.dtype != torch.float32
    products = {"cuBLAS": torch.mm, "ours": lambda x, weight: matmul(x, weight, None, x.dtype, False)}
    products |= peer.kernels("matmul_persistent") if with_peers else {}
    steps = {who: captured(over(weights, functools.partial(product, x))) for who, product in products.items()}
    if with_peers and peer.installed():
        steps[peer.NAME] = peer.captured(over(weights, lambda weight: x @ weight))
    return steps


def _prepare(N: int, K: int, dtype: torch.dtype) -> Measure:
    weights = cold_weights(N, K, dtype)
    steps = {M: _steps(torch.randn(M, K, device="cuda", dtype=dtype), weights) for M in ROWS[dtype]}

    def row(M: int) -> Row:
        rest()
        times = dict(zip(steps[M], microseconds([*steps[M].values()]), strict=True))
        stock = times.pop("cuBLAS")
        ratios = {f"{who}, ratio": time / stock for who, time in times.items()}
        return {"M": M, "cuBLAS, µs": stock / len(weights)} | ratios

    return lambda: [row(M) for M in steps]


def summaries(rows: list[Row]) -> list[Row]:
    columns = dict.fromkeys(column for row in rows for column in row if column.endswith(", ratio"))
    ratios = {column: [float(row[column]) for row in rows if column in row] for column in columns}
    return [
        {"workload": name} | {column: summary(each) for column, each in ratios.items()}
        for name, summary in (("geometric mean", statistics.geometric_mean), ("worst", max))
    ]


def jobs(dtype: torch.dtype) -> dict[str, Job]:
    """By the weight's N x K."""
    return {f"{N} x {K}": functools.partial(_prepare, N, K, dtype) for N, K in WEIGHTS}
