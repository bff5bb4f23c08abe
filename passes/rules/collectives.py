"""Sums over ranks. A transport adds in an order that follows the message's size, so here it only moves the terms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.runtime.private.core import process_groups
from bi_compile.passes.nodes import size_hint
from bi_compile.passes.registry import rewrites
from bi_compile.passes.rules.reductions import mean, sum_

functional = torch.ops._c10d_functional
_REDUCTIONS = {"sum": sum_, "avg": mean}
_SMALL = 2**16  # elements, up to which one exchange is quicker than two that move less


def group_sizes() -> list[tuple[str, int]]:
    """A graph names a group without its size, so a cache key needs these."""
    return sorted((name, group.size()) for group, name in process_groups().items())


def _adds_floats(x: Tensor, operation: Any) -> bool:
    return x.is_floating_point() and operation in _REDUCTIONS


@rewrites("_c10d_functional::reduce_scatter_tensor")
def reduce_scatter(x: Tensor, operation: Any, ranks: int, group: Any, *_: Any) -> Tensor:
    if not _adds_floats(x, operation):
        return NotImplemented
    parts = x.contiguous().view(ranks, x.shape[0] // ranks, *x.shape[1:])
    terms = functional.wait_tensor(functional.all_to_all_single(parts, [1] * ranks, [1] * ranks, group))
    return _REDUCTIONS[operation](terms, [0])


@rewrites("_c10d_functional::all_reduce")
def all_reduce(x: Tensor, operation: Any, group: Any, *_: Any) -> Tensor:
    """Both ways give the same bits. The second moves as much as a ring does."""
    if not _adds_floats(x, operation):
        return NotImplemented
    ranks = dict(group_sizes())[group] if isinstance(group, str) else group.size()

    def gathered(part: Tensor) -> Tensor:
        return functional.wait_tensor(functional.all_gather_into_tensor(part.contiguous(), ranks, group))

    if ranks <= 2 or size_hint(x.numel()) <= _SMALL:
        return _REDUCTIONS[operation](gathered(x.unsqueeze(0)), [0])
    share = (x.numel() + ranks - 1) // ranks
    padded = torch.nn.functional.pad(x.flatten(), (0, ranks * share - x.numel())).view(ranks, share)
    return gathered(reduce_scatter(padded, operation, ranks, group)).as_strided([x.numel()], [1]).view(x.shape)


@rewrites("_c10d_functional::all_reduce_coalesced")
def all_reduce_each(tensors: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
    return [functional.all_reduce(x, *arguments) for x in tensors]


@rewrites("_c10d_functional::reduce_scatter_tensor_coalesced")
def reduce_scatter_each(tensors: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
    return [functional.reduce_scatter_tensor(x, *arguments) for x in tensors]
