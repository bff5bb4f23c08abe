"""The decode steps of one `generate` over a static cache, as replays of one CUDA graph."""

import re
import time
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from bi_compile.kernels.runtime.private import eager
from bi_compile.kernels.runtime.private.core import tree_leaves, tree_map_only
from bi_compile.wrapping.budget import Budget
from bi_compile.wrapping.capture import Graph, HostWatch, captured
from bi_compile.wrapping.hugging_face.caches import cache_layers, given_cache
from bi_compile.wrapping.other_libraries import home, innermost

# A replay runs no Python. Their layers keep nothing there from one step to the next.
_STATELESS = re.compile(r"(torch|transformers|peft|trl\.trainer|bi_compile|bitsandbytes|compressed_tensors)\.")


def can_be_replayed(model: nn.Module, kwargs: dict[str, Any]) -> bool:
    """Other layers of a cache count their tokens in Python."""
    cache, devices = given_cache(kwargs), {x.device for x in model.parameters()}
    if len(devices) != 1 or devices.pop().type != "cuda" or torch.is_grad_enabled() or eager.has_global_hooks():
        return False
    if type(cache).__name__ != "StaticCache" or getattr(cache, "offloading", False):
        return False
    if any(type(layer).__name__ != "StaticLayer" for layer in cache_layers(cache)):
        return False
    return are_known([*model.modules()])


def are_known(layers: list[nn.Module]) -> bool:
    examples = {type(each): each for each in layers}
    code = [innermost(kind.forward, layer) for kind, layer in examples.items()]
    code += [each for layer in layers for each in (_own_forward(layer), *eager.call_hooks(layer)) if each is not None]
    return all(map(_STATELESS.match, {*(kind.__module__ for kind in examples), *map(home, code)}))


def _own_forward(module: nn.Module) -> Any:
    """One that hides the class's, or None."""
    own = innermost(vars(module).get("forward"), module)
    while hasattr(own, "hidden"):  # an entry of ours
        own = innermost(own.hidden, module)
    return own


def state_of(model: nn.Module) -> Hashable:
    """What else decides whether a step needs the host."""
    config = getattr(model, "config", None)
    switches = [getattr(config, name, None) for name in ("_attn_implementation", "_experts_implementation")]
    return hash((*switches, *((type(part), part.training) for part in model.modules())))


class Replays:
    """A step is run as it is, and recorded if the next one has the same layout. `step` takes keywords.

    `verdicts` is the model's own record of the shapes whose steps can be captured, and `otherwise` serves the rest.
    """

    def __init__(
        self, step: Callable[..., Any], otherwise: Callable[..., Any], verdicts: dict[Any, bool], budget: Budget
    ) -> None:
        self.step, self.otherwise, self.verdicts, self.budget = step, otherwise, verdicts, budget
        self.layout: list[Any] = []
        self.inputs: dict[str, Any] = {}
        self.record: tuple[Graph, Any] | None = None
        self.paid_until: float | None = None  # if the record holds eager work

    def __call__(self, **kwargs: Any) -> Any:
        given = [x for x in tree_leaves(kwargs) if isinstance(x, Tensor)]
        shapes = *kwargs, *(x.shape[:2] for x in given)
        if shapes not in self.verdicts:
            with HostWatch() as watch:
                output = self.step(**kwargs)
            self.verdicts[shapes] = not watch.needs_host and isinstance(output, dict)
            return output
        if not self.verdicts[shapes]:
            return self.otherwise(**kwargs)
        if (layout := _layout(kwargs)) != self.layout:
            return self._warm_up(layout, kwargs)
        for fixed, x in zip((x for x in tree_leaves(self.inputs) if isinstance(x, Tensor)), given, strict=True):
            fixed.copy_(x)
        self.record = self.record or captured(lambda: self.step(**self.inputs), given[0].device)
        graph, output = self.record
        graph.replay()
        if self.paid_until is not None:
            self.budget.seconds += (now := time.perf_counter()) - self.paid_until
            self.paid_until = now
        return tree_map_only(Tensor, torch.clone, output)

    def _warm_up(self, layout: list[Any], kwargs: dict[str, Any]) -> Any:
        with torch.inference_mode(False), torch.no_grad():  # so that the blocks can share a mask's summary
            self.inputs = tree_map_only(Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), kwargs)
        self.layout, self.record, before = layout, None, self.budget.seconds
        output = self.step(**self.inputs)
        self.paid_until = time.perf_counter() if self.budget.seconds > before else None
        return output


def _layout(kwargs: dict[str, Any]) -> list[Any]:
    """All that a record depends on, except for the model."""
    held = [each for layer in cache_layers(given_cache(kwargs)) for each in vars(layer).values()]
    layout = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in tree_leaves(kwargs)]
    return [*kwargs, *layout, *((x.data_ptr(), x.shape) if isinstance(x, Tensor) else x for x in held)]
