"""The private names of eager PyTorch: those of modules, function modes, autograd and custom operators."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import _get_current_function_mode as function_mode
from torch.overrides import _pop_mode as pop_function_mode
from torch.overrides import _pop_mode_temporarily as without_function_mode
from torch.overrides import _push_mode as push_function_mode

COMPILED_CALL = "_compiled_call_impl"  # if a module has this, a call of the module calls it and not `call_module`
REPLICATE, IS_REPLICA = "_replicate_for_data_parallel", "_is_replica"
call_module = nn.Module._call_impl
is_view = Tensor._is_view
next_node_number = torch.autograd._get_sequence_nr


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def hooks_around_forward(module: nn.Module) -> list[Any]:
    everywhere = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
    return [hook for each in (module._forward_pre_hooks, module._forward_hooks, *everywhere) for hook in each.values()]


def after_backward(callback: Callable[[], None]) -> None:
    """At the end of the backward pass that this thread is running, if any."""
    if torch._C._current_graph_task_id() != -1:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def autograd_nodes(results: Iterable[Tensor], first_node: int) -> set[Any]:
    """Those behind `results`, back to where `next_node_number` was `first_node`. A leaf's node outlives the call."""
    nodes, found = [each.grad_fn for each in results], set()
    while nodes:
        node: Any = nodes.pop()
        if node is not None and node not in found and node._sequence_nr() >= first_node and node.next_functions:
            found.add(node)
            nodes += [before for before, _ in node.next_functions]
    return found


def an_overload(op: object) -> OpOverload | None:
    if isinstance(op, OpOverloadPacket):
        return getattr(op, op.overloads()[0])
    return op._opoverload if isinstance(op, CustomOpDef) else op if isinstance(op, OpOverload) else None
