"""Has our GPU kernels built while Inductor generates the code around them. Only speed depends on it."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph

from bi_compile.kernels.attention.op import DENSE_ATTENTIONS
from bi_compile.kernels.conv.op import convolution
from bi_compile.kernels.matmul.activated_op import activated_matmul
from bi_compile.kernels.matmul.anchored_op import anchored_matmul
from bi_compile.kernels.matmul.op import matmul, sibling_matmul
from bi_compile.kernels.matmul.routed_op import gather_matmul, grouped_matmul, ragged_matmul
from bi_compile.kernels.quantized.op import quantized_matmul
from bi_compile.kernels.reduce.groups_op import group_means
from bi_compile.kernels.runtime.library import PORTABLE
from bi_compile.kernels.runtime.private.core import tree_map_only, without_dispatch_modes
from bi_compile.passes.nodes import size_hint, tensors, value

THREADS = 4
_PRODUCTS = matmul, activated_matmul, sibling_matmul, anchored_matmul, gather_matmul, grouped_matmul, ragged_matmul
_PRECOMPILED = {*_PRODUCTS, *DENSE_ATTENTIONS, convolution, group_means, quantized_matmul}
_PRECOMPILED |= {
    PORTABLE[each] for each in _PRECOMPILED - {convolution, group_means}
}  # that one may run PyTorch's kernels
_threads: contextvars.ContextVar[ThreadPoolExecutor] = contextvars.ContextVar("threads")


@contextlib.contextmanager
def builders() -> Iterator[None]:
    """For one compilation. No thread outlives it, so none meets a fork or the capture of a CUDA graph."""
    with warnings.catch_warnings(), ThreadPoolExecutor(THREADS) as threads:  # Triton's threads mix up the filters
        token = _threads.set(threads)
        try:
            yield
        finally:
            _threads.reset(token)


def precompile(graph: Graph) -> None:
    calls: dict[torch.device, dict[str, Any]] = {}
    for node in graph.nodes:
        if node.target in _PRECOMPILED and (first := tensors(node)[0]).is_cuda:
            with without_dispatch_modes():
                call = node.target, tree_map_only((Tensor, SymInt), _as_traced, value(node.args))
            layouts = tree_map_only(Tensor, lambda x: (x.shape, x.stride(), x.dtype), call)
            calls.setdefault(first.device, {})[repr(layouts)] = call
    for device, distinct in calls.items():
        from bi_compile.kernels.runtime.precompile import build_ahead

        with without_dispatch_modes():
            build_ahead(distinct.values(), device, _threads.get())


def _as_traced(operand: Any) -> Any:
    if isinstance(operand, SymInt):
        return size_hint(operand)
    shape, strides = ([*map(size_hint, sizes)] for sizes in (operand.shape, operand.stride()))
    return torch.empty_strided(shape, strides, dtype=operand.dtype, device="meta")
