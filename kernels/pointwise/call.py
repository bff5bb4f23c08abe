"""Runs a program on tensors of either device. Each layout of the operands is planned once."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bi_compile.kernels.pointwise import cpu
from bi_compile.kernels.pointwise.layout import broadcast_strides, collapsed, of_rows
from bi_compile.kernels.pointwise.program import Program
from bi_compile.kernels.runtime import binding
from bi_compile.kernels.runtime.private.core import current_device, current_stream, new_strided

MOST_LAYOUTS = 4096


class Form(NamedTuple):
    """How a program's steps meet the dimensions of its tensors."""

    program: Program
    dtypes: tuple[torch.dtype, ...]  # of the results
    dims: tuple[int, ...] = ()  # those that make up a row, if it reduces. A result that does not vary keeps them as 1


class _Plan(NamedTuple):
    results: list[tuple[Any, ...]]  # the shape, strides and dtype of each
    bind: binding.Bind | None


_plans: dict[tuple[Any, ...], _Plan] = {}


def run(form: Form, inputs: Sequence[Tensor], constants: bytes) -> list[Tensor]:
    """The inputs are on one device and broadcast together. The constants are packed in the program's dtype."""
    device = inputs[0].get_device()
    if device >= 0 and device != current_device():
        with torch.cuda.device(device):
            return run(form, inputs, constants)
    key = form, device, *[(x.shape, x.stride(), x.dtype, x.data_ptr() % 16) for x in inputs]
    if (plan := _plans.get(key)) is None:
        if (plan := _plan(form, inputs)) is None:
            return run(form, _with_dense_rows(inputs, form.dims), constants)
        if len(_plans) >= MOST_LAYOUTS:
            _plans.clear()
        _plans[key] = plan
    allocate = new_strided[device >= 0]
    results = [allocate(*each) for each in plan.results]
    if plan.bind is not None:
        queue = torch.get_num_threads() if device < 0 else current_stream(device)
        binding.launch(functools.partial(plan.bind, constants), queue, [*results, *inputs])
    return results


def _plan(form: Form, inputs: Sequence[Tensor]) -> _Plan | None:
    """None if no one stride leads along a row."""
    program, dtypes, dims = form
    shape = [*torch.broadcast_tensors(*inputs)[0].shape]
    strides = [broadcast_strides(x, len(shape)) for x in inputs]
    order = [*range(len(shape))] if dims else _memory_order(shape, strides)
    results = []
    for result, dtype in zip(program.results, dtypes, strict=True):
        own = [1 if dim in dims and not program.varies[result] else size for dim, size in enumerate(shape)]
        steps = [math.prod(max(own[inner], 1) for inner in order[order.index(dim) + 1 :]) for dim in range(len(own))]
        results.append((tuple(own), tuple(steps), dtype))
    if math.prod(shape) == 0:
        return _Plan(results, None)
    strides = [[step * (size != 1) for size, step in zip(*each[:2], strict=True)] for each in results] + strides
    layout = collapsed(shape, strides, [dim for dim in order if dim not in dims])
    if dims:
        if len((row := collapsed(shape, strides, dims)).sizes) > 1:
            return None
        layout = of_rows(layout, row)
    tensors = [*(inputs[0].new_empty(1, dtype=dtype) for dtype in dtypes), *inputs]
    if inputs[0].is_cuda:
        from bi_compile.kernels.pointwise import gpu

        return _Plan(results, gpu.prepare(program, layout, tensors))
    return _Plan(results, cpu.prepare(program, layout, tensors))


def _memory_order(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[int]:
    """As in eager PyTorch, a result lies as the first operand does that has a stride in both of two dimensions."""

    def lies_outside(dim: int, other: int) -> bool | None:
        return next((s[dim] > s[other] for s in strides if s[dim] and s[other] and s[dim] != s[other]), None)

    order: list[int] = []
    for dim in range(len(shape)):
        place = len(order)
        for earlier in reversed(range(len(order))):
            if (verdict := lies_outside(dim, order[earlier])) is False:
                break
            place = earlier if verdict else place
        order.insert(place, dim)
    return order


def _with_dense_rows(inputs: Sequence[Tensor], dims: Sequence[int]) -> list[Tensor]:
    """Copies in which the elements of a row lie side by side."""
    last = [*range(-len(dims), 0)]
    return [x.movedim(dims, last).contiguous().movedim(last, dims) for x in torch.broadcast_tensors(*inputs)]
