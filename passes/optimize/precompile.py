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
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from bi_compile.kernels import anchored_matmul, attention, convolution, matmul, routed_matmul
from bi_compile.kernels.library import gpu
from bi_compile.passes.nodes import tensors, usual_size, value

THREADS = 4
_REHEARSED = {
    *(matmul.matmul, matmul.matmuls, convolution.convolution),
    *(attention.attention, attention.attention_for_training, attention.attention_backward),
    *(routed_matmul.grouped_matmul, routed_matmul.ragged_matmul),
    *(routed_matmul.chosen_matmul, anchored_matmul.anchored_matmul),
}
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


def rehearse(graph: Graph) -> None:
    calls: dict[torch.device, dict[str, Any]] = {}
    for node in graph.nodes:
        if node.target in _REHEARSED and (first := tensors(node)[0]).is_cuda:
            with _disable_current_modes():
                call = node.target, tree_map_only((Tensor, SymInt), _as_traced, value(node.args))
            layouts = tree_map_only(Tensor, lambda x: (x.shape, x.stride(), x.dtype), call)
            calls.setdefault(first.device, {})[repr(layouts)] = call
    for device, distinct in calls.items():
        with _disable_current_modes():
            gpu("rehearsal").build_ahead(distinct.values(), device, _threads.get())


def _as_traced(operand: Any) -> Any:
    if isinstance(operand, SymInt):
        return usual_size(operand)
    shape, strides = ([*map(usual_size, sizes)] for sizes in (operand.shape, operand.stride()))
    return torch.empty_strided(shape, strides, dtype=operand.dtype, device="meta")
