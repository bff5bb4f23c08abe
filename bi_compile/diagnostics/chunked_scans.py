"""Finds the recurrences that work in chunks and count them from the first pad, such as lightning attention."""

import contextlib
import inspect
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import GraphModule, Node

from bi_compile.adapters import scans
from bi_compile.errors import said_to, warn_once
from bi_compile.kernels.runtime.library import is_capturing
from bi_compile.kernels.runtime.private.core import tree_leaves
from bi_compile.passes.audit.origins import user_line
from bi_compile.passes.nodes import all_nodes

REASON = "A chunked scan counts its chunks from the first pad, so left padding changes a row's bits"
ADVICE = "Pad on the right, or batch prompts of one length."
TOPIC = "chunked scan"

# Its operators are ordinary products and sums. What tells it apart are the names of its functions and variables.
_NAMES = re.compile(r"chunk\w*(scan|delta|decay)(?![\w/]*\.py)|(decay|lstm)_chunk(?![\w/]*\.py)|block_decay")
# With this parameter, a pad is no longer 0 when it reaches a scan that we serve.
_BIAS = re.compile(r"in_proj[\w.]*bias")


class Scan(NamedTuple):
    line: str
    masks: list[int] | None  # the places of the inputs that may mark padding; None if it cannot be told

    def may_see_left_padding(self, inputs: Sequence[Any]) -> bool:
        if self.masks is None or is_capturing():
            return True
        return not all(inputs[place][:, :1].all() for place in self.masks)


def find(module: GraphModule, inputs: Sequence[Any]) -> Scan | None:
    """In a Dynamo graph. None also if it is given no padding."""
    traces: dict[str, Node] = {}
    for node in all_nodes(module):
        traces.setdefault(node.meta.get("stack_trace") or "", node)
    served = _served(node.name for node in module.graph.find_nodes(op="placeholder"))
    for trace in filter(_NAMES.search, traces):
        if any(file in trace for file in served):
            continue
        masks = _masks(module, inputs) if _takes_a_mask(traces[trace]) else None
        return None if masks == [] else Scan(user_line(trace), masks)
    return None


def _served(parameters: Iterable[str]) -> set[str]:
    return set() if any(map(_BIAS.search, parameters)) else scans.files


def find_in_layers(model: object) -> str | None:
    """Where there is no graph: the first line of a method, or of a function that it calls, with one of the names."""
    if not isinstance(model, nn.Module):
        return None
    waiting: list[Any] = [*dict.fromkeys(map(type, model.modules()))]
    seen, served = set(), _served(name for name, _ in model.named_parameters())
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, type) and each.__module__.partition(".")[0] not in ("torch", "builtins"):
            waiting += [*each.__bases__, *filter(inspect.isfunction, vars(each).values())]
        elif inspect.isfunction(each) and each.__code__.co_filename not in served:
            code = each.__code__
            if any(map(_NAMES.search, code.co_names + code.co_varnames)):
                return f"{code.co_filename}:{code.co_firstlineno} in {code.co_qualname}"
            waiting += _callees(each)
    return None


def _callees(function: Any) -> list[Any]:
    """The functions that it holds or names. transformers makes global layers of some."""
    found = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            found.append(cell.cell_contents)
    found = [each.forward if isinstance(each, nn.Module) else each for each in found]
    return [getattr(each, "__func__", each) for each in found if inspect.isfunction(each) or inspect.ismethod(each)]


def warn_of_left_padding(line: str, args: Any, kwargs: dict[str, Any], model: object) -> None:
    """For the arguments of a call that runs eagerly."""
    if TOPIC not in said_to(model):
        given = tree_leaves((args, [value for name, value in kwargs.items() if not re.search("_ids|labels", name)]))
        named = [value for name, value in kwargs.items() if "mask" in name and isinstance(value, Tensor)]
        masks = named or [x for x in given if isinstance(x, Tensor) and x.ndim == 2 and not x.is_floating_point()]
        if Scan(line, [*range(len(masks))]).may_see_left_padding(masks):
            warn_once(f"{REASON}.\n  {line}\n{ADVICE}", model, topic=TOPIC)


def warn_of_gaps(kwargs: dict[str, Any], model: object) -> None:
    """For a model whose scans are served. A later turn of a conversation that is padded on the left leaves a gap."""
    mask, tokens = kwargs.get("attention_mask"), kwargs.get("input_ids")
    if not (isinstance(mask, Tensor) and mask.ndim == 2 and tokens is not None and tokens.shape[1] > 1):
        return
    caches = [each for each in kwargs.values() if hasattr(each, "has_previous_state")]
    is_new_part = mask.shape == tokens.shape and any(each.has_previous_state() for each in caches)
    is_real = nn.functional.pad(mask != 0, (1, 0), value=is_new_part)
    if not is_capturing() and ((is_real[:, 1:] & ~is_real[:, :-1]).sum(1) + is_new_part > 1).any():
        message = "A recurrent layer does not skip the pads between a row's tokens, so the row depends on its batch."
        warn_once(f"{message} Give it the whole text anew, padded on the left.", model, topic=TOPIC)


def _takes_a_mask(node: Node) -> bool:
    """Whether the innermost layer does. xLSTM's do not, so its graphs never hold the caller's mask."""
    stack = node.meta.get("nn_module_stack", {}).values()  # transformers makes global layers of its functions
    layers = [kind for path, kind in stack if hasattr(kind, "forward") and not path.startswith("G['__import_")]
    return any("mask" in name for layer in layers[-1:] for name in inspect.signature(layer.forward).parameters)


def _masks(module: GraphModule, inputs: Sequence[Any]) -> list[int] | None:
    """By their names, or as tables of integers that are not known to be something else."""
    places = []
    for place, (node, x) in enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)):
        if not isinstance(x, Tensor) or isinstance(x, nn.Parameter) or re.search("_ids|labels|_buffers_", node.name):
            continue
        if "mask" in node.name or (x.ndim == 2 and not x.is_floating_point()):
            places.append(place)
    flat = [place for place in places if inputs[place].ndim == 2]
    return None if places and not flat else flat
