"""Puts the executor's kernels into PyTorch's dispatcher.

They sit under two keys that only a thread in the mode has, and an exact operator falls through both without leaving
C++. No thread can give another a key, so to reach them all, the same kernels also go under keys that every thread has.
"""

import threading
from collections.abc import Callable
from typing import Any

from torch.library import Library, fallthrough_kernel

from bi_compile.eager import escapes, state
from bi_compile.eager.keys import Kernel
from bi_compile.eager.lower import lower_kernel
from bi_compile.eager.upper import upper_kernel
from bi_compile.kernels.runtime.private import dispatcher
from bi_compile.kernels.runtime.private.core import OpOverload
from bi_compile.kernels.runtime.private.dispatcher import LOWER, LOWER_NAME, UPPER_NAME, hidden_from_dynamo

_EVERY_THREAD = "BackendSelect"  # just above the lower key. Only factories have a kernel there
_AUTOGRAD = "AutogradCPU", "AutogradCUDA"

_lock = threading.RLock()
_libraries: dict[str, Library] = {}
_gates: dict[str, Library] = {}
_kernels: dict[OpOverload, tuple[Kernel | None, Kernel | None]] = {}


def install() -> None:
    """All at once, since a thread may not call an operator while another gives it a kernel under one of its keys."""
    with _lock, state.suspended():
        if "_" in _libraries:
            return
        for operator in dispatcher.all_operators():
            _register(operator)
        dispatcher.let_higher_order_operators_pass()
        escapes.watch()
        _library(_libraries, "_").fallback(_first_call, UPPER_NAME, with_keyset=True)


def reach_every_thread() -> None:
    install()
    with _lock, state.suspended():
        for operator in dispatcher.all_operators():
            _register(operator)
        for operator in [] if _gates else _kernels:
            _open_gate(operator)


def leave_other_threads() -> None:
    with _lock:
        _gates.clear()  # a library that is collected takes its kernels with it


def _library(libraries: dict[str, Library], namespace: str) -> Library:
    if namespace not in libraries:
        libraries[namespace] = Library(namespace, "IMPL")
    return libraries[namespace]


def _register(operator: OpOverload) -> None:
    if operator in _kernels or not dispatcher.is_dispatched(operator):
        return
    _kernels[operator] = kernels = upper_kernel(operator), lower_kernel(operator)
    library = _library(_libraries, operator.namespace)
    for key, kernel in zip((LOWER_NAME, UPPER_NAME), kernels[::-1], strict=True):
        if kernel is fallthrough_kernel or (kernel is None and key == UPPER_NAME):
            library.impl(operator, fallthrough_kernel, key, allow_override=True)
        elif kernel is not None:
            library.impl(operator, hidden_from_dynamo(kernel), key, with_keyset=True, allow_override=True)
    if _gates:
        _open_gate(operator)


@hidden_from_dynamo
def _first_call(keys: Any, operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Of an operator that was defined after `install`."""
    with _lock, state.suspended():
        _kernels.pop(operator, None)
        _register(operator)
    return operator(*args, **kwargs)


def _open_gate(operator: OpOverload) -> None:
    upper, lower = _kernels[operator]
    library, is_composite = _library(_gates, operator.namespace), dispatcher.is_composite(operator)
    gates = {}
    if upper is not None and is_composite:
        gates = dict.fromkeys((*_AUTOGRAD, _EVERY_THREAD), _gate(upper, dispatcher.composite_kernel(operator)))
    elif not is_composite:
        for key in _AUTOGRAD if upper is not None else ():
            gates[key] = _gate(upper, dispatcher.kernel_under(operator, key))  # type: ignore[arg-type]
        # A factory has a kernel there already, and reaches the gate of its `out` form.
        if (upper or lower is not fallthrough_kernel) and not dispatcher.has_kernel_for(operator, _EVERY_THREAD):
            gates[_EVERY_THREAD] = _lower_gate(operator, upper, lower)
    for key, gate in gates.items():
        library.impl(operator, gate, key, with_keyset=True, allow_override=True)


def _gate(ours: Kernel, stock: Callable[..., Any]) -> Kernel:
    @hidden_from_dynamo
    def gate(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if dispatcher.is_excluded(LOWER) or dispatcher.is_included(LOWER) or state.everywhere is None:
            return stock(keys, *args, **kwargs)
        with state.chosen(state.everywhere):
            return ours(keys.add(LOWER), *args, **kwargs)

    return gate


def _lower_gate(operator: OpOverload, upper: Kernel | None, lower: Kernel | None) -> Kernel:
    rest = dispatcher.below(dispatcher.DispatchKey.BackendSelect)

    def stock(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return dispatcher.call_below(operator, keys & rest, *args, **kwargs)

    return _gate(upper or lower or stock, stock)
