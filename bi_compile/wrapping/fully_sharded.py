"""FSDP2's hooks cannot be traced. So each unit is a graph, and the code around units is compiled a call at a time."""

import itertools
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from bi_compile.diagnostics.graph_breaks import described
from bi_compile.errors import UncoveredOpError, warn_once
from bi_compile.kernels.runtime.private import dynamo, eager
from bi_compile.kernels.runtime.private.core import tree_leaves
from bi_compile.passes.audit.classify import Kind, classify_function
from bi_compile.wrapping.rerouting import Rerouting, has_floats

# These hand a tensor to code that no graph holds.
_ESCAPES = dict.fromkeys(("data_ptr", "untyped_storage", "numpy", "__dlpack__"), "Code that reads a tensor's memory")
_ESCAPES["register_hook"] = "A tensor's hook"


def is_unit(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def units_inside(module: nn.Module) -> list[nn.Module]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    return [each for each in module.modules() if each is not module and is_unit(each)]


def has_other_hooks(unit: nn.Module) -> bool:
    homes = (getattr(hook, "__module__", "") for hook in eager.hooks_around_forward(unit))
    return not all(home.startswith("torch.distributed.fsdp") for home in homes)


class CallByCall(Rerouting):
    def run(self, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        first_node, self.has_backward = eager.next_node_number(), torch.is_grad_enabled()
        with self:
            result = method(*args, **kwargs)
        for function in eager.autograd_functions([x for x in tree_leaves(result) if isinstance(x, Tensor)], first_node):
            if not function.__module__.startswith("torch."):  # PyTorch's own are graphs or hooks; this one runs eagerly
                self._report(f"The backward pass of {function.__module__}.{function.__qualname__}", "")
        return result

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        slices = name == "__getitem__" and len(tensors) == 1
        is_exact = slices or classify_function(func) is Kind.EXACT
        if is_exact or (torch.compiler.is_dynamo_compiling() and dynamo.is_tracing_for_us()):
            return func(*args, **kwargs)
        return self._compiled_or_refused(func, name, tensors, args, kwargs)

    @torch.compiler.disable(reason="between FSDP units, another backend would take away the batch invariance")
    def _compiled_or_refused(
        self, func: Callable[..., Any], name: str, tensors: list[Tensor], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        callers = _callers()
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in callers]
        inside = itertools.takewhile(lambda module: module == __name__ or module.startswith("torch."), modules)
        if any(module.startswith("torch.distributed.fsdp") for module in inside):
            return func(*args, **kwargs)
        if not has_floats(tensors) and not has_floats(result := func(*args, **kwargs)):
            return result
        if name in _ESCAPES or (self.has_backward and "torch.utils.checkpoint" in modules):
            what = _ESCAPES.get(name, "What a checkpoint computes again")
            self._report(what, described(what, traceback.StackSummary.extract(iter(callers[::-1])))[1])
            return func(*args, **kwargs)
        if name in ("matmul", "__matmul__", "bmm", "einsum") and all(x.is_cuda and x.ndim > 2 for x in tensors):
            warn_once(
                "A batched product runs between FSDP units. If it is attention written by hand, left padding changes "
                "its bits. Apply fully_shard to whole layers, and not to their parts.",
                self.compiler.owner,
            )
        return self.compiler.run(func, args, kwargs)

    def _report(self, what: str, line: str) -> None:
        message = f"{what} cannot be compiled between FSDP units.\n" + (line and f"  {line}\n")
        if self.compiler.options.get("uncovered") != "warn":
            raise UncoveredOpError(message + "Move it into a submodule that holds no unit, or into a unit.")
        warn_once(message + "It runs without the guarantee.", self.compiler.owner)


def _callers() -> list[tuple[FrameType, int]]:
    """From the innermost frame to the method that is run call by call."""
    frames = traceback.walk_stack(sys._getframe(2))
    return list(itertools.takewhile(lambda each: each[0].f_code is not CallByCall.run.__code__, frames))
