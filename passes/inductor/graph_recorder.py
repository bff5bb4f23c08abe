"""Makes the record of one call of Inductor's code, which graph_records.py then repeats."""

import ctypes
import dataclasses
import functools
import itertools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bi_compile.kernels.attention.call import with_summary
from bi_compile.kernels.runtime import replay
from bi_compile.kernels.runtime.binding import MOST_BINDINGS, Bind, Start
from bi_compile.kernels.runtime.private.core import new_strided
from bi_compile.kernels.runtime.private.inductor import launcher_of, select_algorithm
from bi_compile.passes.inductor.direct_calls import ATTENTIONS

# What a record may add: a share of a GPU's memory, and bytes on a CPU. With more, the kernels take most of the time.
MEMORY_SHARE, CPU_MEMORY = 1 / 128, 2**22
GROUP = 16  # steps that are bound to their addresses together. A CPU's addresses repeat too seldom for that


class _Mask(NamedTuple):
    """An input to summarize. That waits until a step needs it, so that an idle GPU gets the steps before it first."""

    place: int
    q: Tensor  # an empty one
    results: slice  # the places of the additive mask and the summary


class Record(NamedTuple):
    buffers: list[tuple[Any, ...]]  # the layout of each that results lie in, and of a GPU's working memory
    gap: list[int]  # a 0 for each tensor that the masks will give
    groups: list[tuple[Bind, Callable[[list[int]], Any], _Mask | None]]  # with what picks their addresses
    views: list[tuple[Any, ...]]  # each has a tensor's place, and a shape, strides and an offset in it
    constants: list[Any]  # the results that are sizes or None
    results: list[int]  # their places among the tensors, which the views and the constants follow
    device: int  # -1 for the CPU


@dataclasses.dataclass(eq=False)
class _Memory:
    address: int
    size: int
    layout: tuple[Any, ...] = ()  # the shape, strides and dtype that it came with
    place: int | None = None  # among the inputs, the summaries and the buffers. None for working memory
    offset: int = 0  # in the working memory
    steps: list[int] = dataclasses.field(default_factory=list)  # that use it


class Recorder:
    """Runs the generated code once, with globals that note each allocation and launch. It keeps no temporary alive."""

    def __init__(self, args: list[Any], is_backward: bool, device: int) -> None:
        self.args, self.is_backward, self.device, self.is_whole = args, is_backward, device, True
        self.memories: dict[int, _Memory | None] = {}  # by a storage's address. None if several inputs share it
        self.steps: list[tuple[Bind, list[tuple[_Memory, int]]]] = []
        self.masks: dict[int, _Mask] = {}  # by the step that needs each
        self.given: list[Tensor] = []
        for x in args:
            if isinstance(x, Tensor):
                is_shared = (storage := x.untyped_storage().data_ptr()) in self.memories
                self._give(x)
                self.memories[storage] = None if is_shared else self.memories[storage]

    def record(self, call: Any, kernels: dict[str, Any]) -> tuple[Any, Record | None]:
        library = vars(select_algorithm.extern_kernels)
        direct = {name: functools.partial(self._attend, library[name]) for name in ATTENTIONS}
        noting: dict[str, Any] = {"extern_kernels": types.SimpleNamespace(**library | direct)}
        for name, kernel in kernels.items():
            launch = functools.partial(self._launch, kernel)
            noting[name] = launch if self.device < 0 else types.SimpleNamespace(run=launch)
        noting["empty_strided_cuda"] = noting["empty_strided_cpu"] = self._allocate
        copy = types.FunctionType(call.__code__, call.__globals__ | noting)
        token = replay.listener.set(self._note)
        try:
            results = copy(call.__self__, self.args) if isinstance(call, types.MethodType) else copy(self.args)
        finally:
            replay.listener.reset(token)
        return results, self._finish(results)

    def _give(self, x: Tensor) -> None:
        self.memories[x.untyped_storage().data_ptr()] = _Memory(x.data_ptr(), 0, _layout(x), len(self.given))
        self.given.append(x)

    def _allocate(self, *layout: Any) -> Tensor:
        return self._allocated(new_strided[self.device >= 0](*layout))

    def _allocated(self, x: Tensor) -> Tensor:
        self.memories[x.data_ptr()] = _Memory(x.data_ptr(), x.untyped_storage().nbytes(), _layout(x))
        return x

    def _memory_of(self, x: object) -> _Memory | None:
        is_here = isinstance(x, Tensor) and x.get_device() == self.device and x.data_ptr()
        return self.memories.get(x.untyped_storage().data_ptr()) if is_here else None  # type: ignore[attr-defined]

    def _note(self, bind: Bind | None, operands: Sequence[Tensor], made: Sequence[Tensor]) -> None:
        places = [(self._memory_of(x), x.data_ptr()) for x in (*operands, *map(self._allocated, made))]
        found = [(memory, address - memory.address) for memory, address in places if memory]
        if bind is None or len(found) < len(places):
            self.is_whole = False
            return
        for memory, _ in found:
            memory.steps.append(len(self.steps))
        self.steps.append((bind, found))

    def _launch(self, kernel: Any, *arguments: Any, **stream: int) -> None:
        (kernel.run if stream else kernel)(*arguments, **stream)
        slots = [slot for slot, x in enumerate(arguments) if isinstance(x, Tensor)]
        template = [None if slot in slots else x for slot, x in enumerate(arguments)]
        bind, launch = (_bind_triton, launcher_of(kernel)) if stream else (_bind_cpp, kernel)
        self._note(functools.partial(bind, launch, template, slots), [arguments[slot] for slot in slots], ())

    def _attend(self, attend: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
        """The graphs of one step share a mask's summary, so a record asks for that, and takes it as an input."""
        mask, summary = rest[:2]
        if mask is None or summary is not None or self.device < 0:
            return attend(q, k, v, *rest)
        memory, places = self._memory_of(mask), [place for place, x in enumerate(self.given) if x is mask]
        additive, summary = with_summary(q, mask, None)
        if places and memory and not memory.steps and additive is not None and summary is not None:
            self.masks[len(self.steps)] = _Mask(places[0], q.new_empty(0), slice(len(self.given), len(self.given) + 2))
            self._give(additive)
            self._give(summary)
        else:  # the graph has made it, or may have written to it
            self.is_whole = False
        return attend(q, k, v, additive, summary, *rest[2:])

    def _finish(self, results: Sequence[Any]) -> Record | None:
        tensors = {id(x): x for x in results if isinstance(x, Tensor)}
        places = {id(x): place for place, x in enumerate(self.given)}
        buffers: list[tuple[Any, ...]] = []
        viewing: dict[int, tuple[Any, ...]] = {}
        for x in tensors.values():
            if not (memory := self._memory_of(x)) or memory.layout[2] != x.dtype:
                return None
            offset, fills = x.data_ptr() - memory.address, (memory.address, memory.size) == (x.data_ptr(), _span(x))
            if memory.place is None:
                memory.place = len(self.given) + len(buffers)
                buffers.append(_layout(x) if fills else memory.layout)
                places |= {id(x): memory.place} if fills else {}
            if id(x) not in places:
                viewing[id(x)] = memory.place, *_layout(x)[:2], offset // x.itemsize
        working = {memory: None for _, places in self.steps for memory, _ in places if memory.place is None}
        size = _lay_out([*working])
        # A backward graph's code frees the saved tensors as it goes, and so makes room for its results.
        if not self.is_whole or is_too_much(self.device, size, [*tensors.values()] * self.is_backward):
            return None
        buffers += [((size,), (1,), torch.uint8)] * (self.device >= 0)
        constants = {id(x): x for x in results if id(x) not in tensors}
        places |= {key: place for place, key in enumerate([*viewing, *constants], len(self.given) + len(buffers))}
        firsts = range(0, len(self.steps), 1 if self.device < 0 else GROUP)
        cuts = itertools.pairwise(sorted({*firsts, *self.masks, len(self.steps)}))
        groups = [(*_group(self.steps[first:end]), self.masks.get(first)) for first, end in cuts]
        order, gap = [places[id(x)] for x in results], [0, 0] * len(self.masks)
        return Record(buffers, gap, groups, [*viewing.values()], [*constants.values()], order, self.device)


def is_too_much(device: int, size: int, tensors: list[Tensor]) -> bool:
    size += sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())
    return size > (CPU_MEMORY if device < 0 else MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory)


def _layout(x: Tensor) -> tuple[Any, ...]:
    return tuple(x.shape), x.stride(), x.dtype


def _span(x: Tensor) -> int:
    """The bytes that a new tensor of this layout gets. An expanded view has fewer than the kernels write."""
    return x.itemsize * (1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)))


def _lay_out(memories: list[_Memory]) -> int:
    """In the order of their first steps, each takes the lowest offset that is free. Returns the size of all."""
    held: list[_Memory] = []
    for memory in memories:
        held = sorted((each for each in held if each.steps[-1] >= memory.steps[0]), key=lambda each: each.offset)
        for other in held:
            if memory.offset + memory.size > other.offset:
                memory.offset = replay.aligned(other.offset + other.size)
        held.append(memory)
    return max((each.offset + each.size for each in memories), default=0)


def _group(steps: list[tuple[Bind, list[tuple[_Memory, int]]]]) -> tuple[Bind, Callable[[list[int]], Any]]:
    """It is given only the addresses that it uses, and last that of the working memory."""
    used = [*{memory.place: None for _, places in steps for memory, _ in places if memory.place is not None}]
    placed = [
        (bind, [(-1, x.offset + offset) if x.place is None else (used.index(x.place), offset) for x, offset in places])
        for bind, places in steps
    ]
    return functools.partial(replay.bind_steps, placed), operator.itemgetter(*used or [-1], -1)


def _bind_triton(launch: Any, template: list[Any], slots: list[int], stream: int, *addresses: int) -> list[Start]:
    return [functools.partial(launch, *_filled(template, slots, addresses), stream=stream)]


def _bind_cpp(kernel: Any, template: list[Any], slots: list[int], _: int, *addresses: int) -> list[Start]:
    return [functools.partial(kernel, *_filled(template, slots, [*map(_pointer, addresses)]))]


def _filled(template: list[Any], slots: list[int], operands: Sequence[Any]) -> list[Any]:
    arguments = template.copy()
    for slot, operand in zip(slots, operands, strict=True):
        arguments[slot] = operand
    return arguments


@functools.lru_cache(MOST_BINDINGS)
def _pointer(address: int) -> Tensor:
    """A generated C++ kernel takes tensors, and reads only their addresses."""
    return torch.frombuffer(ctypes.c_char.from_address(address), dtype=torch.uint8)
