"""Repeats a frequent call of a whole graph on a GPU from a record of its launches.

Inductor's code spends more time on allocations, views and checks than on launching. A record allocates the results and
one piece of working memory, and starts the same kernels with the same numbers. Unlike a CUDA graph it takes any
addresses, so all blocks of a model share it.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
import re
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bi_compile.kernels.attention.call import with_summary
from bi_compile.kernels.runtime import replay
from bi_compile.kernels.runtime.binding import Bind, Start, remembered
from bi_compile.kernels.runtime.library import NAMESPACE
from bi_compile.kernels.runtime.private.core import current_device, current_stream, new_strided, patched, reinterpret
from bi_compile.kernels.runtime.private.inductor import V, launcher_of, select_algorithm, wrapper
from bi_compile.passes.inductor.direct_calls import ATTENTIONS, NAMES

RECORDED_CALL = 16  # the blocks of one small model do not repay the record of a shape that comes once
MOST_RECORDS = 256
MEMORY_SHARE = 1 / 128  # of the GPU's, that a record may add. With more, the GPU is busier than the host
GROUP = 16  # steps that are bound to their addresses together

# Generated code that has any other name may do something that a record would miss.
_KNOWN_NAMES = {
    *("clear", "reinterpret_tensor", "empty_strided_cuda", "run", "extern_kernels", *NAMES.values()),
    *("torch", "cuda", "_DeviceGuard", "set_device", "get_raw_stream", "copy_if_misaligned"),
    *("assert_size_stride", "assert_size_stride_grouped", "assert_alignment", "assert_tensor_metadata"),
    *("math", "floor", "ceil", "trunc", "sqrt", "min", "max", "float"),
    *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype)),
}
# The last are those with fixed blocks. A template or a user's kernel may ask for memory as it starts.
_LOOP = re.compile(r"triton_(poi|red|per|unk)_")

Call = Callable[[list[Any]], Any]


class _Mask(NamedTuple):
    """An input to summarize. That waits until a step needs it, so that an idle GPU gets the steps before it first."""

    place: int
    q: Tensor  # an empty one
    results: slice  # the places of the additive mask and the summary


class _Record(NamedTuple):
    buffers: list[tuple[Any, ...]]  # the layout of each that results lie in, and of the working memory
    gap: list[int]  # a 0 for each tensor that the masks will give
    groups: list[tuple[Bind, Callable[[list[int]], Any], _Mask | None]]  # with what picks their addresses
    views: list[tuple[Any, ...]]  # each has a tensor's place, and a shape, strides and an offset in it
    constants: list[Any]  # the results that are sizes or None
    results: list[int]  # their places among the tensors, which the views and the constants follow
    device: int


@dataclasses.dataclass(eq=False)
class _Memory:
    address: int
    size: int
    layout: tuple[Any, ...] = ()  # the shape, strides and dtype that it came with
    place: int | None = None  # among the inputs, the summaries and the buffers. None for working memory
    offset: int = 0  # in the working memory
    steps: list[int] = dataclasses.field(default_factory=list)  # that use it


def recording_graphs() -> contextlib.AbstractContextManager[None]:
    """The generated code names `repeating` itself, so that it still does when it comes from a cache."""
    stock = wrapper.PythonWrapperCodegen.generate_after_suffix

    def generate_after_suffix(generator: Any, code: Any) -> None:
        stock(generator, code)
        graph = V.graph
        is_plain = all(isinstance(x, Tensor | int | torch.SymInt) for x in graph.example_inputs or ())
        if is_plain and set(graph.device_types) == {"cuda"}:
            code.writeline(f"call = extern_kernels.{NAMESPACE}_repeating(call, {graph.is_backward})")

    return patched([(wrapper.PythonWrapperCodegen, "generate_after_suffix", generate_after_suffix)])


def repeating(call: Any, is_backward: bool) -> Call:
    """For the function that Inductor has generated."""
    names = set(call.__code__.co_names)
    kernels = {name: call.__globals__[name] for name in names if _LOOP.match(name) and name in call.__globals__}
    has_inner_code = any(isinstance(each, types.CodeType) for each in call.__code__.co_consts)
    is_interpreted = any(each.triton_interpret for each in kernels.values())
    if has_inner_code or is_interpreted or names - kernels.keys() - _KNOWN_NAMES:
        return call
    known: dict[tuple[Any, ...], Any] = {}  # how often a call has come, and then its record, or None

    def run(args: list[Any]) -> Any:
        """The code reads no size or stride, so Dynamo's guards make all layouts follow from the numbers.

        A backward graph has no guards, and a hook may have given a saved tensor another layout.
        """
        tensors = [x for x in args if type(x) is not int]
        addresses = [*map(Tensor.data_ptr, tensors)]
        if math.gcd(16, *addresses) == 16:  # another input may be copied, or get other kernels
            layouts = [*map(Tensor.size, tensors), *map(Tensor.stride, tensors)] if is_backward else []
            record = known.get(key := (*[x for x in args if type(x) is int], *layouts), 1)
            if type(record) is _Record and record.device == current_device():
                args.clear()
                return _repeat(record, tensors, addresses)
            if record == RECORDED_CALL and not (is_backward and _is_too_much(0, tensors)):  # which it would all keep
                results, known[key] = _Recorder(args, is_backward).record(call, kernels)
                return results
            if type(record) is int:
                if len(known) >= MOST_RECORDS:
                    known.clear()
                known[key] = record + 1
        del tensors  # the code frees each input after its last use
        return call(args)

    return run


setattr(select_algorithm.extern_kernels, f"{NAMESPACE}_repeating", repeating)


def _repeat(record: _Record, values: list[Any], addresses: list[int]) -> tuple[Any, ...]:
    """`values` begins with the tensors among the inputs."""
    buffers, gap, groups, views, constants, results, device = record
    torch.cuda.set_device(device)  # a new thread has no context yet
    made = [new_strided[True](*each) for each in buffers]
    values += *gap, *made
    addresses += *gap, *map(Tensor.data_ptr, made)
    stream = current_stream(device)
    for bind, pick, mask in groups:
        if mask:
            values[mask.results] = with_summary(mask.q, values[mask.place], None)
            addresses[mask.results] = map(Tensor.data_ptr, values[mask.results])
        for start in remembered(bind, stream, *pick(addresses)):
            start()
    values += [reinterpret(values[place], *view) for place, *view in views]
    values += constants
    return tuple([values[place] for place in results])


class _Recorder:
    """Runs the generated code once, with globals that note each allocation and launch. It keeps no temporary alive."""

    def __init__(self, args: list[Any], is_backward: bool) -> None:
        self.args, self.is_backward, self.device, self.is_whole = args, is_backward, current_device(), True
        self.memories: dict[int, _Memory | None] = {}  # by a storage's address. None if several inputs share it
        self.steps: list[tuple[Bind, list[tuple[_Memory, int]]]] = []
        self.masks: dict[int, _Mask] = {}  # by the step that needs each
        self.given: list[Tensor] = []
        for x in args:
            if isinstance(x, Tensor):
                is_shared = (storage := x.untyped_storage().data_ptr()) in self.memories
                self._give(x)
                self.memories[storage] = None if is_shared else self.memories[storage]

    def record(self, call: Any, kernels: dict[str, Any]) -> tuple[Any, _Record | None]:
        library = vars(select_algorithm.extern_kernels)
        direct = {name: functools.partial(self._attend, library[name]) for name in ATTENTIONS}
        noting: dict[str, Any] = {"extern_kernels": types.SimpleNamespace(**library | direct)}
        noting |= {name: types.SimpleNamespace(run=functools.partial(self._launch, x)) for name, x in kernels.items()}
        noting["empty_strided_cuda"] = lambda *layout: self._allocated(new_strided[True](*layout))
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

    def _launch(self, kernel: Any, *arguments: Any, stream: int) -> None:
        kernel.run(*arguments, stream=stream)
        slots = [slot for slot, x in enumerate(arguments) if isinstance(x, Tensor)]
        template = [None if slot in slots else x for slot, x in enumerate(arguments)]
        bind = functools.partial(_bind_generated, launcher_of(kernel), template, slots)
        self._note(bind, [arguments[slot] for slot in slots], ())

    def _attend(self, attend: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
        """The graphs of one step share a mask's summary, so a record asks for that, and takes it as an input."""
        mask, summary = rest[:2]
        if mask is None or summary is not None:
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

    def _finish(self, results: Sequence[Any]) -> _Record | None:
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
        if not self.is_whole or _is_too_much(size, [*tensors.values()] * self.is_backward):
            return None
        buffers.append(((size,), (1,), torch.uint8))
        constants = {id(x): x for x in results if id(x) not in tensors}
        places |= {key: place for place, key in enumerate([*viewing, *constants], len(self.given) + len(buffers))}
        cuts = itertools.pairwise(sorted({*range(0, len(self.steps), GROUP), *self.masks, len(self.steps)}))
        groups = [(*_group(self.steps[first:end]), self.masks.get(first)) for first, end in cuts]
        order, gap = [places[id(x)] for x in results], [0, 0] * len(self.masks)
        return _Record(buffers, gap, groups, [*viewing.values()], [*constants.values()], order, self.device)


def _is_too_much(size: int, tensors: list[Tensor]) -> bool:
    size += sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())
    return size > MEMORY_SHARE * torch.cuda.get_device_properties(current_device()).total_memory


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


def _bind_generated(launch: Any, template: list[Any], slots: list[int], stream: int, *addresses: int) -> list[Start]:
    arguments = template.copy()
    for slot, address in zip(slots, addresses, strict=True):
        arguments[slot] = address
    return [functools.partial(launch, *arguments, stream=stream)]
