"""The matrix product beside cuBLAS, which is what stock torch.compile calls."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.timing import Step, captured, microseconds
from bi_compile.kernels.matmul import matmul

WEIGHTS = [(1024, 4096), (4096, 4096), (6144, 4096), (14336, 4096), (4096, 14336), (128256, 4096)]
ROWS = [1, 16, 64, 256, 1024, 4096]


def cold_weights(N: int, K: int, dtype: torch.dtype) -> Tensor:
    """Enough copies that none is still in the L2 cache when its turn comes again."""
    copies = min(32, -(-160_000_000 // (N * K * dtype.itemsize)))
    return torch.randn(copies, N, K, device="cuda", dtype=dtype)


def over(weights: Tensor, product: Callable[[Tensor], object]) -> Step:
    return captured(lambda: [product(weight.T) is None for weight in weights])


def ratio(x: Tensor, weights: Tensor) -> float:
    steps = [over(weights, lambda w: matmul(x, w, None, x.dtype, False)), over(weights, lambda w: x @ w)]
    ours, stock = microseconds(steps)
    return ours / stock


def report(dtype: torch.dtype = torch.bfloat16) -> None:
    print(f"\nTime over cuBLAS, {dtype}\n| N x K | " + " | ".join(f"M = {M}" for M in ROWS) + " |")
    print("|---" * (len(ROWS) + 1) + "|")
    for N, K in WEIGHTS:
        weights = cold_weights(N, K, dtype)
        ratios = [ratio(torch.randn(M, K, device="cuda", dtype=dtype), weights) for M in ROWS]
        print(f"| {N} x {K} | " + " | ".join(f"{each:.2f}" for each in ratios) + " |", flush=True)
