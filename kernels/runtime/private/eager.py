"""The private names of eager PyTorch: those of modules, function modes, autograd and custom operators."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import _get_current_function_mode_stack as function_modes
from torch.overrides import _pop_mode as pop_function_mode
from torch.overrides import _push_mode as push_function_mode

COMPILED_CALL = "_compiled_call_impl"  # if a module has this, a call of the module calls it and not `call_module`
REPLICATE, IS_REPLICA = "_replicate_for_data_parallel", "_is_replica"
call_module = nn.Module._call_impl
is_view = Tensor._is_view
is_all_true = torch._is_all_true
next_node_number = torch.autograd._get_sequence_nr
running_node = torch._C._current_autograd_node
without_subclasses = torch._C.DisableTorchFunctionSubclass


def version_of(x: Tensor) -> int:
    return x._version


def weights_of(module: nn.Module) -> list[Tensor]:
    """Its own. A replica of nn.DataParallel has them too, although it has no parameters."""
    own = *module._parameters.values(), *vars(module).get("_former_parameters", {}).values()
    return [each for each in own if each is not None]


def buffers_of(module: nn.Module) -> list[Tensor]:
    return [each for each in module._buffers.values() if each is not None]


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def call_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_hooks(module: nn.Module) -> bool:
    """Its own, or those of all modules, for the forward or the backward pass."""
    own = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return any(own) or has_global_hooks()


def has_global_hooks() -> bool:
    home = nn.modules.module
    forward = home._global_forward_pre_hooks or home._global_forward_hooks
    return bool(forward or home._global_backward_pre_hooks or home._global_backward_hooks)


def saved_tensors_hooks() -> Any:
    """The innermost pair, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_in_checkpoint() -> bool:
    """In the first or the second pass of one that is not reentrant."""
    hooks = saved_tensors_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


@contextlib.contextmanager
def without_function_modes(kinds: type | tuple[type, ...]) -> Iterator[None]:
    """Wherever they are in the stack."""

    def replace_all(modes: list[Any]) -> None:
        for _ in function_modes():
            pop_function_mode()
        for mode in modes:
            push_function_mode(mode)

    before = function_modes()
    if len(kept := [each for each in before if not isinstance(each, kinds)]) == len(before):
        yield
        return
    replace_all(kept)
    try:
        yield
    finally:
        replace_all(before)


def after_backward(callback: Callable[[], None]) -> None:
    """At the end of the backward pass that this thread is running, if any."""
    if torch._C._current_graph_task_id() != -1:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_new_node(node: Any, first_node: int) -> bool:
    """Whether it was made since `next_node_number` was `first_node`. A leaf's node outlives the call, and is not."""
    return node is not None and node._sequence_nr() >= first_node and bool(node.next_functions)


def an_overload(op: object) -> OpOverload | None:
    if isinstance(op, OpOverloadPacket):
        return getattr(op, op.overloads()[0])
    return op._opoverload if isinstance(op, CustomOpDef) else op if isinstance(op, OpOverload) else None
