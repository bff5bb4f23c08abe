"""Runs a pointwise operator, a norm, a softmax or a sum as one kernel. Each kind of call is traced once."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bi_compile.eager import state
from bi_compile.eager.reporting import report_uncovered
from bi_compile.kernels.pointwise import call
from bi_compile.kernels.pointwise.program import STORED_TYPES
from bi_compile.kernels.reduce.op import exact_sum
from bi_compile.kernels.runtime.private.core import OpOverload
from bi_compile.kernels.runtime.replay import replaying
from bi_compile.passes.audit.classify import name_of
from bi_compile.passes.audit.portability import in_functions
from bi_compile.passes.programs import Trace, Unfusable, trace
from bi_compile.passes.rules.precision import rules_for
from bi_compile.passes.rules.reductions import chosen_dims

aten = torch.ops.aten
STOCK = object()  # PyTorch's kernel has the program's bits
MOST_SIGNATURES = 1024  # of one operator. A learning rate makes a new one in each step
LONGEST_ROW = 2**18  # one thread or one block of a GPU takes a whole row

_UNTAGGED = (
    aten.elu_backward, aten.hardsigmoid_backward, aten.hardswish, aten.hardswish_backward, aten.hardtanh_backward,
    aten.leaky_relu_backward, aten.mish_backward, aten.softplus_backward, aten.rsub, aten.floor_divide,
)  # fmt: skip
_AS_STOCK = aten.add, aten.sub, aten.mul, aten.abs, aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge


def _named(place: int) -> Callable[..., Any]:
    """The dimensions are an argument."""
    return lambda *args, **_: (
        [args[place]] if isinstance((*args, None, None)[place], int) else (*args, None, None)[place]
    )


def _last(x: Tensor, shape: Sequence[int], *_: object) -> range:
    return range(-len(shape), 0)


# What makes up a row, and whether the formula or its checks read the row's sizes.
_ROWS: dict[OpOverload, tuple[Callable[..., Any], bool]] = {
    **dict.fromkeys((aten._softmax.default, aten._log_softmax.default, exact_sum), (_named(1), False)),
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim), (_named(1), False)),
    **dict.fromkeys((aten._softmax_backward_data.default, aten._log_softmax_backward_data.default), (_named(2), False)),
    aten.linalg_vector_norm.default: (_named(2), False),
    **dict.fromkeys((aten.var.correction, aten.std.correction, aten.var_mean.correction), (_named(1), True)),
    **dict.fromkeys((aten.native_layer_norm.default, aten._fused_rms_norm.default), (_last, True)),
}


class _Plan(NamedTuple):
    form: call.Form
    constants: bytes
    converts: bool  # whether the kernel cannot read some input as it is
    squeezed: list[bool]
    is_single: bool
    obstacle: str | None  # to portable bits


def fuser(operator: OpOverload) -> Callable[[Any, dict[str, Any]], Any] | None:
    """A function of the arguments, which gives the results, STOCK or NotImplemented."""
    if operator in _ROWS:
        return _fusing(operator, *_ROWS[operator])
    return _fusing(operator) if is_pointwise(operator) and operator.namespace == "aten" else None


def is_pointwise(operator: OpOverload) -> bool:
    return torch.Tag.pointwise in operator.tags or operator.overloadpacket in _UNTAGGED


def fused_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """For pointwise code in the mode."""
    fused = _fusing(function)

    def run(*args: Any, **kwargs: Any) -> Any:
        result = fused(args, kwargs)
        return function(*args, **kwargs) if result is NotImplemented or result is STOCK else result

    return run


def _fusing(function: Callable[..., Any], rows: Callable[..., Any] | None = None, sized: bool = False) -> Any:
    plans: dict[tuple[Any, ...], Any] = {}

    @replaying
    def run(args: Any, kwargs: dict[str, Any], default_dtype: torch.dtype, portability: str | None) -> Any:
        given = (*args, *kwargs.values()) if kwargs else args
        tensors = [x for x in given if isinstance(x, Tensor)]
        key: Any = *[(x.dtype, x.ndim, x.get_device()) if isinstance(x, Tensor) else repr(x) for x in given], *kwargs
        key += default_dtype, portability
        dims: tuple[int, ...] = ()
        if rows is not None:
            shape = args[0].shape
            if 0 not in shape and shape and (dims := tuple(chosen_dims(args[0], rows(*args)))):
                key += tuple(x.shape[dims[0] - len(shape) :] for x in tensors) if sized else ()
            if not dims or math.prod(shape[dim] for dim in dims) > LONGEST_ROW:
                return NotImplemented
        if (plan := plans.get(key)) is None:
            if len(plans) >= MOST_SIGNATURES:
                plans.clear()
            with rules_for(bool(portability)):
                plan = plans[key] = _plan(function, args, kwargs, tensors, dims, sized)
        if type(plan) is not _Plan:
            return plan
        if portability and plan.obstacle:
            report_uncovered(name_of(function), obstacle=plan.obstacle)
        results = call.run(plan.form, _readable(tensors, plan.form) if plan.converts else tensors, plan.constants)
        if dims:
            results = [x.squeeze(dims) if squeezed else x for x, squeezed in zip(results, plan.squeezed, strict=True)]
        return results[0] if plan.is_single else results

    return lambda args, kwargs: run(args, kwargs, torch.get_default_dtype(), state.portability())


def _plan(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], tensors: list[Tensor], dims: Any, sized: bool
) -> Any:
    stand_ins: list[Tensor] = []
    kept = dims[0] - args[0].ndim if sized else 0

    def small(x: Any) -> Any:
        if isinstance(x, Tensor):
            sizes = x.shape[kept:] if kept else ()
            stand_ins.append(x := x.new_ones((*[2] * (x.ndim - len(sizes)), *sizes)))
        return x

    if not tensors or any(x.is_complex() or x.is_quantized for x in tensors):
        return NotImplemented
    args, kwargs = [*map(small, args)], {name: small(x) for name, x in kwargs.items()}
    try:
        found = trace(lambda: function(*args, **kwargs), stand_ins)
    except Unfusable:
        return NotImplemented
    results = [found.results] if isinstance(found.results, Tensor) else found.results
    if _is_stock_enough(function, found, args):
        return STOCK
    number = ctypes.c_double if found.program.dtype == torch.float64 else ctypes.c_float
    constants = bytes((number * len(found.constants))(*found.constants))
    form = call.Form(found.program, tuple(x.dtype for x in results), dims)
    converts = any(a is not b for a, b in zip(_readable(stand_ins, form), stand_ins, strict=True))
    squeezed = [bool(dims) and x.ndim < args[0].ndim for x in results]
    obstacle = in_functions((step.operation for step in form.program.steps), form.program.dtype == torch.float64)
    return _Plan(form, constants, converts, squeezed, isinstance(found.results, Tensor), obstacle)


def _is_stock_enough(function: Any, found: Trace, args: Any) -> bool:
    """For one correctly rounded step on tensors of one dtype. PyTorch's kernel is there, and ours has to be built."""
    dtypes = {x.dtype for x in args if isinstance(x, Tensor)}
    if found.primitives != [function] or function.overloadpacket not in _AS_STOCK or len(dtypes) > 1:
        return False
    return all(isinstance(x, Tensor) for x in args) or dtypes <= {torch.float32, torch.float64}


def _readable(tensors: Sequence[Tensor], form: call.Form) -> list[Tensor]:
    """A tensor without dimensions may be on the CPU beside a GPU's. It is read here, as PyTorch reads it."""
    dtype, device = form.program.dtype, max(tensors, key=Tensor.get_device).device
    unread = (torch.float64,) if dtype == torch.float32 else (torch.bfloat16, torch.float16)
    tensors = [x.to(dtype) if x.dtype in unread or x.dtype not in STORED_TYPES else x for x in tensors]
    for x in tensors:
        if x.device != device and (x.ndim or not x.is_cpu):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {device} and {x.device}")
    return [x if x.device == device else torch.full((), x.item(), dtype=x.dtype, device=device) for x in tensors]
