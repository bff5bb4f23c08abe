"""PyTorch's dispatcher: two keys that PyTorch leaves unused, the thread's state, and what an operator has registered.

A thread's keys and settings travel with it into autograd's threads.
"""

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
_STASH = "bi_compile"


def key_set(*names: str) -> Any:
    return functools.reduce(lambda a, b: a | b, (DispatchKeySet(torch._C._dispatch_key_parse(each)) for each in names))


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
    key = keys.highestPriorityTypeId()
    if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
        return operator._op_dk(key, *args, **kwargs)
    return operator._handle.redispatch_boxed(keys, *args, **kwargs)


def caller(operator: OpOverload) -> Callable[..., Any]:
    return operator._op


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


def is_dispatched(operator: OpOverload) -> bool:
    """Some operators are only TorchScript's."""
    return torch._C._dispatch_has_kernel(operator.name())


def has_kernel_for(operator: OpOverload, *keys: str) -> bool:
    name = operator.name()
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys)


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


class _PassingOn(RecordingMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return operator(*args, **(kwargs or {}))


def pretend_to_trace(*_: object) -> None:
    """For an autograd node's prehook. Formulas take any mode for a trace, and autograd removes it after the node."""
    torch._C._push_on_torch_dispatch_stack(_PassingOn())
