"""Records a call as one CUDA graph without Dynamo, whichever executor runs its parts."""

import contextlib
import contextvars
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.runtime.private.core import tree_leaves
from bi_compile.kernels.runtime.private.dispatcher import RecordingMode
from bi_compile.wrapping.resuming import setting

aten = torch.ops.aten
_FOLLOW_THE_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class HostWatch(RecordingMode):
    """Notes whether a call involves the host. A capture of it would fail, and leave PyTorch unable to go on."""

    needs_host = False
    number: Tensor | None = None  # one that has just become a tensor on the host, as the 0 of `x[:1] = 0` does

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        made = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if operator is aten.lift_fresh.default and result.is_cpu and not result.ndim and self.number is None:
            self.number = result
            return result
        if self.number is not None and any(x is self.number for x in given):
            self.number, self.needs_host = None, self.needs_host or operator is not aten.fill_.Tensor
        if operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            waits = any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
        else:  # `lift_fresh` follows a copy that no mode sees
            waits = operator is aten.lift_fresh.default or not _FOLLOW_THE_DATA.isdisjoint(operator.tags)
        takes_numbers = torch.Tag.pointwise in operator.tags or operator is aten.fill_.Tensor
        operands = [x for x in given if x.ndim or not takes_numbers]
        self.needs_host |= waits or not all(x.is_cuda for x in (*operands, *made))
        return result


class Graph:
    """Destroying a CUDA graph ends any capture on that thread, and Python may collect a model at any time."""

    def __init__(self, graph: torch.cuda.CUDAGraph, growth: int) -> None:
        """`growth` is that of its pool, in bytes."""
        self.replay, self.pool, self.growth = graph.replay, graph.pool(), growth
        weakref.finalize(self, _release, graph).atexit = False


_spared: list[torch.cuda.CUDAGraph] = []


def _release(graph: torch.cuda.CUDAGraph) -> None:
    _spared.append(graph)
    if not torch.cuda.is_current_stream_capturing():
        _spared.clear()


class _Last(threading.local):
    """A graph's memory serves the next one, for as long as one of them lives. So a thread keeps its last."""

    def __init__(self) -> None:
        self.graphs: dict[torch.cuda.Stream, tuple[Graph | None, torch.cuda.Stream]] = {}


_last = _Last()
_one_at_a_time = threading.Lock()  # as PyTorch asks
_cached_casts_before: contextvars.ContextVar[bool | None] = contextvars.ContextVar("cached_casts", default=None)


def captured(call: Callable[[], Any], device: torch.device, pool: Any = None) -> tuple[Graph, Any]:
    """And the result that each replay overwrites, as may that of the pool's other graphs. Nothing runs yet.

    Without a `pool`, it is that of this thread's last graph.
    """
    with _one_at_a_time, torch.cuda.device(device), _without_cached_casts(), _without_collection():
        graph, queue = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        before, stream = _last.graphs.get(queue) or (None, torch.cuda.Stream())
        reserved = torch.cuda.memory_reserved()
        with torch.cuda.stream(stream):
            graph.capture_begin(before.pool if before and not pool else pool, capture_error_mode="thread_local")
            try:
                result = call()
            finally:
                graph.capture_end()
        made = Graph(graph, torch.cuda.memory_reserved() - reserved)
    _last.graphs[queue] = before if pool else made, stream
    return made, result


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The garbage may hold another library's CUDA graph."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _without_cached_casts() -> Iterator[None]:
    """Autocast frees its copies of the weights when it ends, and a graph would go on reading them.

    An inner autocast, such as accelerate's, switches the cache on again. So it is emptied too, on both sides.
    """
    torch.clear_autocast_cache()
    try:
        with setting(_cached_casts_before, torch.is_autocast_cache_enabled()), _caching_casts(False):
            yield
    finally:
        torch.clear_autocast_cache()


def as_before_any_capture() -> contextlib.AbstractContextManager[None]:
    """For a compiled call. It caches no casts, but Dynamo guards on that switch, and a capture compiles nothing."""
    before = _cached_casts_before.get()
    return contextlib.nullcontext() if before is None else _caching_casts(before)


@contextlib.contextmanager
def _caching_casts(enabled: bool) -> Iterator[None]:
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(enabled)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
