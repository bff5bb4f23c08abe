"""Repeats a frequent call from a record of its allocations and launches, without the steps that chose them."""

import contextvars
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bi_compile.kernels.runtime.binding import Bind, Start, recording, remembered
from bi_compile.kernels.runtime.library import KERNELS
from bi_compile.kernels.runtime.private.core import current_device, current_stream, new_strided, schema
from bi_compile.kernels.runtime.private.dispatcher import OUR_KEYS, RecordingMode, aliases, are_modes_off, excluding

aten = torch.ops.aten
RECORDED_CALL = 3  # the first may build and check kernels, and a record takes as long as several calls
MOST_CALLS = 4096  # of one function
ALIGNMENT = 512
_ALLOCATIONS = aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty

Place = tuple[int, int] | None  # an input, a result or the working memory, in this order, and an offset in bytes
# While it is set, it is told how each call was repeated, with its operands and its allocations. None if it was not.
Listener = Callable[[Bind | None, Sequence[Tensor], Sequence[Tensor]], None]
listener: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("listener", default=None)


class _Record(NamedTuple):
    buffers: list[tuple[Any, ...]]  # the shape, strides and dtype of the results, and of the working memory if any
    results: int | None  # None for a single tensor
    bind: Bind
    device: int


def replaying(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a `function(args, kwargs, *settings)` of plain tensors, which needs no gradient and changes no operand.

    Its steps may follow the layouts of the tensors, the other arguments and the settings, but nothing else.
    """
    known: dict[tuple[Any, ...], Any] = {}  # how often a call has come, and then its record, or None

    def run(args: Any, kwargs: dict[str, Any], *settings: Any) -> Any:
        values = (*args, *kwargs.values()) if kwargs else args
        layouts, addresses = [*settings, *kwargs], []
        for x in values:
            if isinstance(x, Tensor):
                addresses.append(address := x.data_ptr())
                layouts += x.shape, x.stride(), x.dtype, x.get_device(), address % 16
            else:
                layouts.append(repr(x))  # which tells 1 from 1.0, and 0.0 from -0.0
        record, listen = known.get(key := tuple(layouts), 1), listener.get()
        if type(record) is _Record and (record.device < 0 or record.device == current_device()):
            buffers, count, bind, device = record
            allocate = new_strided[device >= 0]
            made = [allocate(*each) for each in buffers]
            queue = torch.get_num_threads() if device < 0 else current_stream(device)
            for start in remembered(bind, queue, *addresses, *map(Tensor.data_ptr, made)):
                start()
            if listen:
                listen(bind, _tensors(values), made)
            return made[0] if count is None else made[:count]
        if listen:
            listen(None, (), ())
        if record == RECORDED_CALL:
            if are_modes_off():  # so that the record would miss PyTorch's own kernels
                return function(args, kwargs, *settings)
            result, known[key] = _recorded(lambda: function(args, kwargs, *settings), _tensors(values))
            return result
        if type(record) is int:
            if len(known) >= MOST_CALLS:
                known.clear()
            known[key] = record + 1
        return function(args, kwargs, *settings)

    return run


def aligned(offset: int) -> int:
    return math.ceil(offset / ALIGNMENT) * ALIGNMENT


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor)]


class _Watch(RecordingMode):
    """Notes an operator of PyTorch's that does more than allocate or view."""

    def __init__(self, launches: list[Any]) -> None:
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator in KERNELS:
            with self, excluding(OUR_KEYS):
                return KERNELS[operator](*args)
        result = operator(*args, **(kwargs or {}))
        is_view = isinstance(result, Tensor) and args and isinstance(args[0], Tensor) and aliases(result, args[0])
        if schema(operator).is_mutable or not (is_view or operator.overloadpacket in _ALLOCATIONS):
            self.launches.append(None)
        return result


def _recorded(call: Callable[[], Any], inputs: list[Tensor]) -> tuple[Any, _Record | None]:
    launches: list[Any] = []
    token = recording.set(launches)
    try:
        with _Watch(launches):
            result = call()
    finally:
        recording.reset(token)
    results = [result] if isinstance(result, Tensor) else result
    if not launches or None in launches or not isinstance(results, list | tuple):
        return result, None
    if not all(_fills_its_memory(x) and sum(aliases(x, y) for y in (*inputs, *results)) == 1 for x in results):
        return result, None
    return result, _record(launches, inputs, results, None if isinstance(result, Tensor) else len(results))


def _record(launches: list[Any], inputs: list[Tensor], results: Sequence[Tensor], count: int | None) -> _Record | None:
    """None if a launch reads an address that is not that of exactly one input. Another call's may lie apart."""
    working: dict[int, int] = {}  # where each other allocation lies in one
    size, steps = 0, []
    for bind, tensors in launches:
        places: list[Place] = []
        for x in tensors:
            if x is None:
                places.append(None)
            elif any(aliases(x, y) for y in (*inputs, *results)):
                found = [place for place, y in enumerate((*inputs, *results)) if y.data_ptr() == x.data_ptr()]
                if len(found) != 1:
                    return None
                places.append((found[0], 0))
            else:
                if (memory := x.untyped_storage()).data_ptr() not in working:
                    working[memory.data_ptr()] = size
                    size += aligned(memory.nbytes())
                places.append((-1, working[memory.data_ptr()] + x.storage_offset() * x.itemsize))
        steps.append((bind, places))
    buffers = [(tuple(x.shape), x.stride(), x.dtype) for x in results] + [((size,), (1,), torch.uint8)] * bool(working)
    return _Record(buffers, count, functools.partial(bind_steps, steps), results[0].get_device())


def _fills_its_memory(x: object) -> bool:
    return isinstance(x, Tensor) and 0 < x.nbytes == x.untyped_storage().nbytes()


def bind_steps(steps: Sequence[tuple[Bind, Sequence[Place]]], queue: int, *addresses: int) -> list[Start]:
    return [
        start
        for bind, places in steps
        for start in bind(queue, *(0 if place is None else addresses[place[0]] + place[1] for place in places))
    ]
