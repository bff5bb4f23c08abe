"""Repeats a frequent call of a whole graph from a record of its launches.

Inductor's code spends more time on allocations, views and checks than on launching. A record allocates the results and
one piece of working memory, and starts the same kernels with the same numbers. Unlike a CUDA graph it takes any
addresses, so all blocks of a model share it.
"""

import contextlib
import math
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.attention.call import with_summary
from bi_compile.kernels.runtime.binding import remembered
from bi_compile.kernels.runtime.library import NAMESPACE
from bi_compile.kernels.runtime.private.core import current_device, current_stream, new_strided, patched, reinterpret
from bi_compile.kernels.runtime.private.inductor import V, select_algorithm, wrapper
from bi_compile.passes.inductor.direct_calls import NAMES
from bi_compile.passes.inductor.graph_recorder import CPU_MEMORY, Record, Recorder, is_too_much

RECORDED_CALL = 16  # the blocks of one small model do not repay the record of a shape that comes once
MOST_RECORDS = 256

# Generated code that has any other name may do something that a record would miss.
_KNOWN_NAMES = {
    *("clear", "reinterpret_tensor", "empty_strided_cpu", "empty_strided_cuda", "run"),
    *("extern_kernels", *NAMES.values()),
    *("torch", "cuda", "_DeviceGuard", "set_device", "get_raw_stream", "copy_if_misaligned"),
    *("assert_size_stride", "assert_size_stride_grouped", "assert_alignment", "assert_tensor_metadata"),
    *("math", "floor", "ceil", "trunc", "sqrt", "min", "max", "float"),
    *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype)),
}
# `unk` are those with fixed blocks. A template or a user's kernel may ask for memory as it starts.
_LOOP = re.compile(r"triton_(poi|red|per|unk)_|cpp_fused")
_idle: list[Tensor] = []  # a CPU's pieces of working memory. They are kept, since `malloc` would move them about

Call = Callable[[list[Any]], Any]


def recording_graphs() -> contextlib.AbstractContextManager[None]:
    """The generated code names `repeating` itself, so that it still does when it comes from a cache."""
    stock = wrapper.PythonWrapperCodegen.generate_after_suffix

    def generate_after_suffix(generator: Any, code: Any) -> None:
        stock(generator, code)
        graph = V.graph
        is_plain = all(isinstance(x, Tensor | int | torch.SymInt) for x in graph.example_inputs or ())
        if is_plain and (devices := set(graph.device_types)) in ({"cpu"}, {"cuda"}):
            facts = graph.is_backward, "cpu" in devices
            code.writeline(f"call = extern_kernels.{NAMESPACE}_repeating(call, *{facts})")

    return patched([(wrapper.PythonWrapperCodegen, "generate_after_suffix", generate_after_suffix)])


def repeating(call: Any, is_backward: bool, on_cpu: bool) -> Call:
    """For the function that Inductor has generated."""
    names = set(call.__code__.co_names)
    kernels = {name: call.__globals__[name] for name in names if _LOOP.match(name) and name in call.__globals__}
    has_inner_code = any(isinstance(each, types.CodeType) for each in call.__code__.co_consts)
    is_interpreted = not on_cpu and any(each.triton_interpret for each in kernels.values())
    if has_inner_code or is_interpreted or names - kernels.keys() - _KNOWN_NAMES:
        return call
    known: dict[tuple[Any, ...], Any] = {}  # how often a call has come, and then its record, or None

    def run(args: list[Any]) -> Any:
        """The code reads no size or stride, so Dynamo's guards make all layouts follow from the numbers.

        A backward graph has no guards, and a hook may have given a saved tensor another layout.
        """
        tensors = [x for x in args if type(x) is not int]
        addresses = [*map(Tensor.data_ptr, tensors)]
        if on_cpu or math.gcd(16, *addresses) == 16:  # another input may be copied, or get other kernels
            layouts = [*map(Tensor.size, tensors), *map(Tensor.stride, tensors)] if is_backward else []
            record = known.get(key := (*[x for x in args if type(x) is int], *layouts), 1)
            device = -1 if on_cpu else current_device()
            if type(record) is Record and record.device == device:
                args.clear()
                return _repeat(record, tensors, addresses)
            if record == RECORDED_CALL and not (is_backward and is_too_much(device, 0, tensors)):  # which it would keep
                results, known[key] = Recorder(args, is_backward, device).record(call, kernels)
                return results
            if type(record) is int:
                if len(known) >= MOST_RECORDS:
                    known.clear()
                known[key] = record + 1
        del tensors  # the code frees each input after its last use
        return call(args)

    return run


setattr(select_algorithm.extern_kernels, f"{NAMESPACE}_repeating", repeating)


def _repeat(record: Record, values: list[Any], addresses: list[int]) -> tuple[Any, ...]:
    """`values` begins with the tensors among the inputs."""
    buffers, gap, groups, views, constants, results, device = record
    if device < 0:
        queue, borrowed = torch.get_num_threads(), [_borrow()]
    else:
        torch.cuda.set_device(device)  # a new thread has no context yet
        queue, borrowed = current_stream(device), []
    made = [new_strided[device >= 0](*each) for each in buffers]
    values += *gap, *made
    addresses += *gap, *map(Tensor.data_ptr, made + borrowed)
    for bind, pick, mask in groups:
        if mask:
            values[mask.results] = with_summary(mask.q, values[mask.place], None)
            addresses[mask.results] = map(Tensor.data_ptr, values[mask.results])
        for start in remembered(bind, queue, *pick(addresses)):
            start()
    _idle.extend(borrowed)
    values += [reinterpret(values[place], *view) for place, *view in views]
    values += constants
    return tuple([values[place] for place in results])


def _borrow() -> Tensor:
    try:
        return _idle.pop()
    except IndexError:
        return new_strided[False]((CPU_MEMORY,), (1,), torch.uint8)
