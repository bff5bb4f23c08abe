"""The matrix product beside cuBLAS, which is what stock torch.compile calls."""

import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks import peer
from benchmarks.timing import Row, Step, captured, microseconds
from bi_compile.kernels.matmul.op import matmul

WEIGHTS = [(1024, 4096), (4096, 4096), (6144, 4096), (14336, 4096), (4096, 14336), (128256, 4096)]
ROWS = [1, 16, 64, 256, 1024, 4096]


def cold_weights(N: int, K: int, dtype: torch.dtype) -> Tensor:
    """Enough copies that none is still in the L2 cache when its turn comes again."""
    copies = min(32, -(-160_000_000 // (N * K * dtype.itemsize)))
    return torch.randn(copies, N, K, device="cuda", dtype=dtype)


def over(weights: Tensor, product: Callable[[Tensor], object]) -> Step:
    return lambda: [product(weight.T) is None for weight in weights]


def ratios(x: Tensor, weights: Tensor) -> list[float]:
    """Ours, and the peer's."""
    stock, ours = over(weights, lambda w: x @ w), over(weights, lambda w: matmul(x, w, None, x.dtype, False))
    times = microseconds([captured(stock), captured(ours), *([peer.captured(stock)] if peer.installed() else [])])
    return [each / times[0] for each in times[1:]]


def measure(dtype: torch.dtype = torch.bfloat16) -> list[Row]:
    rows: list[Row] = []
    found: list[list[float]] = []
    for N, K in WEIGHTS:
        weights = cold_weights(N, K, dtype)
        line = {f"M = {M}": ratios(torch.randn(M, K, device="cuda", dtype=dtype), weights) for M in ROWS}
        rows.append({"N x K": f"{N} x {K}"} | {column: each[0] for column, each in line.items()})
        found += line.values()
    for who, every in zip(("all, ours", f"all, {peer.NAME}"), zip(*found, strict=True), strict=False):
        rows.append({"N x K": who, "geometric mean": statistics.geometric_mean(every), "worst": max(every)})
    return rows
