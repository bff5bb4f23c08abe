"""Finds the first submodule whose output differs between two calls while its inputs agree."""

import collections
import contextlib
import functools
from typing import Any

from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode

from bi_compile.checking.batches import Batch
from bi_compile.checking.results import Comparison, snapshot
from bi_compile.checking.trials import Trial
from bi_compile.kernels.runtime.private.core import pytree
from bi_compile.kernels.runtime.private.dynamo import ORIGINAL_MODULE, OptimizedModule

Calls = dict[tuple[str, int], tuple[Any, Any]]  # by name and number, in the order in which they returned


def culprit(fn: Any, trial: Trial) -> str | None:
    """None if `fn` is no module or method of one, or if the difference goes away while it is watched."""
    root = getattr(fn, "__self__", getattr(fn, "__wrapped__", None)) if not isinstance(fn, nn.Module) else fn
    root = getattr(root, "__self__", root)
    if not isinstance(root, nn.Module):
        return None
    modules = {
        ".".join(part for part in name.split(".") if part != ORIGINAL_MODULE): module
        for name, module in root.named_modules()
        if not isinstance(module, OptimizedModule)
    }
    first, second, guide = _watched(fn, modules, [trial.first, trial.second, trial.guide])
    for key in filter(second.__contains__, first):
        inputs, outputs = (
            Comparison(trial.selection, guide[key][side] if key in guide else None)(first[key][side], second[key][side])
            for side in (0, 1)
        )
        if outputs.changed and not inputs.changed and (inputs.compared or not inputs.unmatched):
            return f"{key[0] or 'the module itself'} ({type(modules[key[0]]).__name__})"
    return None


def _watched(fn: Any, modules: dict[str, nn.Module], batches: list[Batch | None]) -> list[Calls]:
    events: list[tuple[str, bool, Any]] = []
    with contextlib.ExitStack() as stack:
        for name, module in modules.items():
            before, after = (functools.partial(hook, events, name) for hook in (_before, _after))
            stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(after))
        # Dynamo does not notice new hooks, but it traces again under a new function mode, and keeps its old graphs.
        stack.enter_context(BaseTorchFunctionMode())
        recordings = []
        for batch in batches:
            if batch is not None:
                batch.call(fn)
            recordings.append(_paired(events))
            events.clear()
    return recordings


def _before(events: list[Any], name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
    events.append((name, False, _tensors((args, kwargs))))


def _after(events: list[Any], name: str, _: nn.Module, __: Any, output: Any) -> None:
    events.append((name, True, _tensors(output)))


def _tensors(values: Any) -> Any:
    """Dynamo traces this."""
    return pytree.tree_map(lambda value: value.detach().clone() if isinstance(value, Tensor) else None, values)


def _paired(events: list[tuple[str, bool, Any]]) -> Calls:
    calls: Calls = {}
    entered: dict[str, list[Any]] = collections.defaultdict(list)
    counts: collections.Counter[str] = collections.Counter()
    for name, returned, values in events:
        if returned:
            calls[name, counts[name]] = entered[name].pop(), snapshot(values)
            counts[name] += 1
        else:
            entered[name].append(snapshot(values))
    return calls
