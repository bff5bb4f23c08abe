"""The pass `read_experts_in_place`, without a graph: `experts[ids]` leaves a mark on the memory of its result."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bi_compile.eager import state
from bi_compile.kernels.matmul.anchored_op import anchored_matmul
from bi_compile.kernels.matmul.routed_op import gather_matmul
from bi_compile.kernels.runtime.library import KERNELS, PORTABLE
from bi_compile.passes.numerics.experts import picks_matrices

_MARK = "bi_compile_picked"


def picked(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    with state.suspended():
        result = torch.ops.aten.index.Tensor(x, indices)
    if picks_matrices(x, indices):
        setattr(result.untyped_storage(), _MARK, _layout(result))
    return result


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def _product(
    general: Any, gathering: Any, a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype, tf32: bool
) -> Tensor:
    if a.ndim == b.ndim == 3 and bias is None and dtype == a.dtype:
        for tokens, matrices, dim in ((a, b, 1), (b, a, 2)):
            if tokens.shape[dim] == 1 and getattr(matrices.untyped_storage(), _MARK, None) == _layout(matrices):
                each = torch.arange(len(matrices), device=a.device)
                rows = gathering(tokens.squeeze(dim), matrices if dim == 1 else matrices.mT, each, tf32)
                return rows.unsqueeze(dim)
    return KERNELS[general](a, b, bias, dtype, tf32)


REPLACED = {
    general: functools.partial(_product, general, gathering)
    for general, gathering in ((anchored_matmul, gather_matmul), (PORTABLE[anchored_matmul], PORTABLE[gather_matmul]))
}
