"""Plans a call once for each layout of its tensors, and from then on launches the compiled kernels directly.

Planning and Triton's own launcher take longer on the host than a decode step's kernel takes on the GPU.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bi_compile.kernels.runtime import binding
from bi_compile.kernels.runtime.binding import Bind, Start, Tensors
from bi_compile.kernels.runtime.chip import chip_of
from bi_compile.kernels.runtime.launch import Launch, collected
from bi_compile.kernels.runtime.private.core import current_device, current_stream
from bi_compile.kernels.runtime.private.triton_launch import start_of

MOST_LAYOUTS = 4096  # a growing cache has a new one in each step


def scratch(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Working memory for a plan. It is the only kind of tensor that a plan may launch with but was not given."""
    memory = like.new_empty(shape, dtype=dtype)
    memory.is_scratch = True  # type: ignore[attr-defined]
    return memory


class _Prepared(NamedTuple):
    kernel: Any  # as compiled
    grid: tuple[int, ...]
    arguments: list[Any]  # constants too, and None for what the next two fill in
    pointers: list[tuple[int, int]]  # places among the arguments and among the tensors
    descriptors: list[tuple[int, int, Any]]
    tuples: list[int]  # the places of the arguments that hold a `_Place`, at any depth


class _Place(int):
    """Of a tensor."""


class _Plan(NamedTuple):
    launches: list[_Prepared]
    bind: Bind
    scratches: list[tuple[torch.Size, torch.dtype]]


class _Address(NamedTuple):
    """All that Triton reads of a descriptor's tensor when it launches."""

    address: int

    def data_ptr(self) -> int:
        return self.address


class Launcher:
    """For a `plan(chip, *tensors, *settings)` that looks at no values, and returns what `first_to_fit` gave it.

    The first tensor is not None.
    """

    def __init__(self, plan: Callable[..., list[Launch]]) -> None:
        self.plan = plan
        self.known: dict[Hashable, _Plan] = {}

    def __call__(self, tensors: Any, *settings: Hashable) -> None:
        if tensors[0].is_meta:
            return collected.get().extend(self.plan(chip_of(tensors[0].device), *tensors, *settings))
        device = tensors[0].get_device()
        if device != current_device():
            with torch.cuda.device(device):
                return self(tensors, *settings)
        layouts = [x is None or (x.shape, x.stride(), x.dtype, x.data_ptr() % 16, x.get_device()) for x in tensors]
        known = self.known.get(key := (*layouts, *settings))
        if known is None:
            if len(self.known) >= MOST_LAYOUTS:
                self.known.clear()
            known = self.known[key] = self._prepare(tensors, settings)
        if known.scratches:
            tensors = [*tensors, *(tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in known.scratches)]
        binding.launch(known.bind, current_stream(device), tensors)

    def _prepare(self, tensors: Tensors, settings: Sequence[Hashable]) -> _Plan:
        given: list[Any] = [None if x is None else x.detach() for x in tensors]  # one tensor in two places is two
        places = {id(x): place for place, x in enumerate(given)}
        prepared: list[_Prepared] = []
        scratches: list[tuple[torch.Size, torch.dtype]] = []
        launches = self.plan(chip_of(given[0].device), *given, *settings)
        for launch in launches:
            constants = launch.kernel.arg_names[len(launch.arguments) :]
            arguments = [*launch.arguments, *(launch.options[name] for name in constants)]
            step = _Prepared(launch.compiled, (*launch.grid, 1, 1)[:3], arguments, [], [], [])
            for slot, argument in enumerate(launch.arguments):
                if getattr(argument, "is_scratch", False) and id(argument) not in places:
                    places[id(argument)] = len(given) + len(scratches)
                    scratches.append((argument.shape, argument.dtype))
                if isinstance(argument, Tensor):
                    step.pointers.append((slot, places[id(argument)]))
                    arguments[slot] = None
                elif hasattr(argument, "block_shape"):  # a descriptor, of Triton or of Gluon
                    step.descriptors.append((slot, places[id(argument.base)], _with_base(argument, None)))
                    arguments[slot] = None
                elif isinstance(argument, tuple):
                    step.tuples.append(slot)
                    arguments[slot] = _mapped(argument, Tensor, lambda x: _Place(places[id(x)]))
            prepared.append(step)
        return _Plan(prepared, functools.partial(binding.remembered, functools.partial(_bind, prepared)), scratches)


def _bind(prepared: list[_Prepared], stream: int, *addresses: int) -> list[Start]:
    starts = []
    for kernel, grid, template, pointers, descriptors, tuples in prepared:
        arguments = template.copy()
        for slot, place in pointers:
            arguments[slot] = addresses[place]
        for slot, place, descriptor in descriptors:
            arguments[slot] = _with_base(descriptor, _Address(addresses[place]))
        for slot in tuples:
            arguments[slot] = _mapped(template[slot], _Place, addresses.__getitem__)
        starts.append(start_of(kernel, grid, stream, arguments))
    return starts


def _mapped(values: tuple[Any, ...], kind: type, change: Callable[[Any], Any]) -> tuple[Any, ...]:
    return tuple(
        [change(x) if isinstance(x, kind) else _mapped(x, kind, change) if isinstance(x, tuple) else x for x in values]
    )


def _with_base(descriptor: Any, base: _Address | None) -> Any:
    """Its constructor would check it all again."""
    other = object.__new__(type(descriptor))
    vars(other).update(vars(descriptor), base=base)
    return other
