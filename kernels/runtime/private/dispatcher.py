"""PyTorch's dispatcher: two keys that PyTorch leaves unused, the thread's state, and what an operator has registered.

A thread's keys and settings travel with it into autograd's threads.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._C import _ExcludeDispatchKeyGuard as excluding
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._ops import OpOverload, resolve_key
from torch.utils._python_dispatch import TorchDispatchMode

# One above autocast and autograd. One below tensor subclasses, where a composite kernel serves unless it is replaced.
UPPER_NAME, LOWER_NAME = "TESTING_ONLY_GenericMode", "CustomRNGKeyId"
UPPER, LOWER = map(torch._C._dispatch_key_parse, (UPPER_NAME, LOWER_NAME))

is_included, is_excluded = (
    torch._C._dispatch_tls_is_dispatch_key_included,
    torch._C._dispatch_tls_is_dispatch_key_excluded,
)
set_included = torch._C._dispatch_tls_set_dispatch_key_included
set_excluded = torch._C._dispatch_tls_set_dispatch_key_excluded
aliases = torch._C._is_alias_of  # type: ignore[attr-defined]
is_transforming = torch._C._are_functorch_transforms_active
_parsed = functools.cache(torch._C._dispatch_key_parse)
_STASH = "bi_compile"
# Their kernels wrap a number in a tensor on the GPU, which PyTorch cannot hand to a kernel in Python.
TENSOR_FORMS = {
    getattr(packet, f"{number}{out}"): getattr(packet, f"{tensor}{out}")
    for packet, number, tensor in (
        (torch.ops.aten.pow, "Scalar", "Tensor_Tensor"),
        (torch.ops.aten.isin, "Scalar_Tensor", "Tensor_Tensor"),
        (torch.ops.aten.searchsorted, "Scalar", "Tensor"),
        (torch.ops.aten.bucketize, "Scalar", "Tensor"),
    )
    for out in ("", "_out")
}


def key_set(*names: str) -> Any:
    return functools.reduce(lambda a, b: a | b, (DispatchKeySet(torch._C._dispatch_key_parse(each)) for each in names))


OUR_KEYS = key_set(UPPER_NAME, LOWER_NAME)


def bits_of(*names: str) -> int:
    """To test `raw_repr()` against. A key that is one for each device sets the bits of its kind and of its device."""
    return key_set(*names).raw_repr()


def below(key: DispatchKey) -> Any:
    return torch._C._dispatch_keyset_full_after(key)


def redispatcher(operator: OpOverload) -> Callable[..., Any]:
    """It takes a key set, and then the arguments."""
    return operator._handle.redispatch_boxed


def call_below(operator: OpOverload, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """A redispatch takes no number in the place of a tensor, and a call by key takes only a kernel of that very key."""
    if operator in TENSOR_FORMS:
        operator, device = TENSOR_FORMS[operator], next(x.device for x in args if isinstance(x, torch.Tensor))
        args = *(x.to(device) for x in with_tensors(operator, args)[:2]), *args[2:]
    key = keys.highestPriorityTypeId()
    if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
        return operator._op_dk(key, *(args if _takes_numbers(operator) else with_tensors(operator, args)), **kwargs)
    return operator._handle.redispatch_boxed(keys, *with_tensors(operator, args), **kwargs)


def caller(operator: OpOverload) -> Callable[..., Any]:
    if _takes_numbers(operator):
        return operator._op
    return lambda *args, **kwargs: operator._op(*with_tensors(operator, args), **kwargs)


@functools.cache
def _takes_numbers(operator: OpOverload) -> bool:
    name = operator._schema.name.partition("::")[2]
    return operator.namespace == "prims" or torch._C._should_allow_numbers_as_tensors(name)


@functools.cache
def _places_of_tensors(operator: OpOverload) -> list[int]:
    return [place for place, each in enumerate(operator._schema.arguments) if isinstance(each.type, torch.TensorType)]


def with_tensors(operator: OpOverload, args: Any) -> Any:
    """C++ wraps a number in a tensor that Python gets as a number again. This one promotes as the number does."""
    for place in _places_of_tensors(operator):
        if place < len(args) and isinstance(number := args[place], int | float | complex):
            other = next((x for x in args if isinstance(x, torch.Tensor)), number)
            widest = {float: torch.float64, complex: torch.complex128}.get(type(number))
            x = torch.tensor(number, dtype=widest, device="cpu")
            if torch.result_type(other, x) != (dtype := torch.result_type(other, number)):
                x = x.to(dtype)
            args = *args[:place], x, *args[place + 1 :]
    return args


def kernel_under(operator: OpOverload, key: str) -> Callable[..., Any]:
    """The one that serves `key` now, also after it is replaced. It takes a key set, and then the arguments."""
    kernel = torch.library.get_kernel(operator, key)
    return lambda keys, *args, **kwargs: kernel.call_boxed(keys, *with_tensors(operator, args), **kwargs)


def stashed() -> Any:
    return torch._C._get_obj_in_tls(_STASH) if torch._C._is_key_in_tls(_STASH) else None


def stash(value: object) -> None:
    if value is None and hasattr(torch._C, "_remove_obj_from_tls"):
        torch._C._remove_obj_from_tls(_STASH)
        return
    if _stash_takes_our_reference():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    torch._C._stash_obj_in_tls(_STASH, value)


@functools.cache
def _stash_takes_our_reference() -> bool:
    """torch 2.11 gives up a reference to a stashed object without having taken one."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(probe := object()))
    before = sys.getrefcount(probe)
    torch._C._stash_obj_in_tls(f"{_STASH}_probe", probe)
    return sys.getrefcount(probe) == before


def all_operators() -> Iterator[OpOverload]:
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        packet = getattr(getattr(torch.ops, namespace), name, None)
        if isinstance(found := getattr(packet, overload or "default", None), OpOverload):
            yield found


def let_higher_order_operators_pass() -> None:
    """They have a dispatcher of their own, in Python, which knows no kernel for our keys. Their bodies come to ours."""
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.extend((UPPER, LOWER))
    for operator in torch._ops._higher_order_ops.values():
        operator.fallthrough(UPPER)
        operator.fallthrough(LOWER)


def is_dispatched(operator: OpOverload) -> bool:
    """Some operators are only TorchScript's."""
    return torch._C._dispatch_has_kernel(operator.name())


def has_kernel_for(operator: OpOverload, *keys: str) -> bool:
    name = operator.name()
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(name, _parsed(key)) for key in keys)


@functools.cache
def is_composite(operator: OpOverload) -> bool:
    """Whether it only ever runs as calls of other operators, which autograd differentiates."""
    if not is_dispatched(operator) or not has_kernel_for(operator, "CompositeImplicitAutograd"):
        return False
    return not has_kernel_for(operator, "CPU", "CUDA", "CompositeExplicitAutograd")


def composite_kernel(
    operator: OpOverload, key: DispatchKey = DispatchKey.CompositeImplicitAutograd
) -> Callable[..., Any]:
    """It takes a key set, and then the arguments."""
    return lambda _, *args, **kwargs: operator._op_dk(key, *args, **kwargs)


def traced_as(operator: OpOverload) -> Callable[..., Any] | None:
    """The Python kernel, if any, that stands in for the operator above autograd while AOTAutograd traces."""
    keys = DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd
    if not any(key in operator.py_kernels for key in keys):
        return None
    return operator.py_kernels.get(resolve_key(operator, DispatchKey.AutogradCPU))  # type: ignore[return-value]


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_forward_differentiation() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def hidden_from_dynamo(function: Any) -> Any:
    """Between two graphs, Dynamo would compile a Python kernel that the dispatcher calls, and all that it calls."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


class RecordingMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # its callers are hidden from Dynamo already

    def __enter__(self) -> Any:
        """PyTorch's also saves and restores flags of the whole process, which two threads would leave set."""
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @contextlib.contextmanager
    def seeing_all(self) -> Iterator[None]:
        """Also where the caller has switched modes off, as a subclass does to reach its own storage."""
        guard = torch._C._SetExcludeDispatchKeyGuard  # type: ignore[attr-defined]
        with guard(DispatchKey.Python, False), guard(DispatchKey.PythonTLSSnapshot, False), self:
            yield


def are_modes_off() -> bool:
    return is_excluded(DispatchKey.Python)


class _PassingOn(RecordingMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return operator(*args, **(kwargs or {}))


def pretend_to_trace(*_: object) -> None:
    """For an autograd node's prehook. Formulas take any mode for a trace, and autograd removes it after the node."""
    torch._C._push_on_torch_dispatch_stack(_PassingOn())
