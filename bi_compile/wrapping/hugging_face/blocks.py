"""Makes the calls of a transformers model's layers look alike to Dynamo, so that one graph serves them all."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bi_compile.eager import state
from bi_compile.kernels.runtime.private.eager import forward_hooks

LAYER_NUMBERS = "layer_idx", "layer_count"  # attributes that are traced as symbols
Call = tuple[Callable[..., Any], Any, dict[str, Any]]


def number_of(block: nn.Module) -> int | None:
    """Its place in a cache."""
    numbers = (vars(part).get("layer_idx") for part in block.modules())
    return next((each for each in numbers if type(each) is int), None)


class _Layers:
    """Stands for a cache's list or dictionary of all layers. Dynamo then guards that a block asks for its own.

    It would otherwise guard on which one that is. A block that asks for another one gets it, and a graph of its own.
    """

    def __init__(self, whole: Any, number: int) -> None:
        self.whole, self.own, self.layer_idx, self.layer_count = whole, whole[number], number, len(whole)

    def __len__(self) -> int:
        return self.layer_count

    def __iter__(self) -> Iterator[Any]:
        return iter(self.whole)

    def __getitem__(self, number: Any) -> Any:
        return self.own if number == self.layer_idx else self.whole[number]

    def __setitem__(self, number: Any, value: Any) -> None:
        if number == self.layer_idx:
            self.own = value
        else:
            self.whole[number] = value

    def get(self, number: Any, default: Any = None) -> Any:
        return self.own if number == self.layer_idx else self.whole.get(number, default)


@contextlib.contextmanager
def showing_own_layer(values: Any, number: int | None) -> Iterator[None]:
    """In the caches among `values`."""
    kind = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    caches = [] if number is None else [each for each in values if isinstance(each, kind)]
    halves = [vars(each).get(name) for each in caches for name in ("self_attention_cache", "cross_attention_cache")]
    replaced = []
    for attributes in map(vars, [*caches, *(each for each in halves if each is not None)]):
        while (grow := attributes.get("layer_class_to_replicate")) and len(attributes["layers"]) <= number:
            attributes["layers"].append(grow())
        for name in ("layers", "is_updated"):
            whole = attributes.get(name)
            if (type(whole) is list and number < len(whole)) or (type(whole) is dict and number in whole):  # type: ignore[operator]
                attributes[name] = stand_in = _Layers(whole, number)  # type: ignore[arg-type]
                replaced.append((attributes, name, stand_in))
    try:
        yield
    finally:
        for attributes, name, stand_in in replaced:
            stand_in.whole[number] = stand_in.own
            if attributes[name] is stand_in:
                attributes[name] = stand_in.whole


@contextlib.contextmanager
def recording_outputs(block: nn.Module, call: Call) -> Iterator[Call]:
    """The hooks that collect attentions or router logits find their lists in a context variable.

    Dynamo cannot read that, and would guard on the length of each list. So the block is given new ones.
    """
    capturing = sys.modules.get("transformers.utils.output_capturing")
    # The block has a hook for its hidden states if any part of it has one.
    if capturing is None or not any(_home(hook) == capturing.__name__ for hook in forward_hooks(block).values()):
        yield call
        return
    collector = capturing._active_collector
    collected = collector.get() or {}
    fresh = {name: [] if isinstance(each, list) else each for name, each in collected.items()}
    if "hidden_states" in fresh:  # whose hook counts them
        fresh["hidden_states"] = [None] * len(collected["hidden_states"])
    before = {name: len(each) for name, each in fresh.items() if isinstance(each, list)}
    yield _with_collector, (collector, fresh, *call), {}
    for name, length in before.items():
        collected[name] += fresh[name][length:]


def _home(hook: object) -> str | None:
    return getattr(hook, "__module__", None)


def _with_collector(collector: Any, lists: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    token = collector.set(lists)
    result = function(*args, **kwargs)
    collector.reset(token)
    return result


def keep_masks() -> None:
    """transformers drops the mask of a batch without padding, for which the blocks would need other graphs."""
    makers = getattr(sys.modules.get("transformers.masking_utils"), "ALL_MASK_ATTENTION_FUNCTIONS", None)
    for name in () if makers is None else ("sdpa", "eager"):
        if getattr(makers[name], "__globals__", None) is not globals():
            makers.register(name, _keeping(makers[name]))


def _may_reach_a_graph(settings: state.Settings | None) -> bool:
    """Also in `generate` itself, which makes the masks for a static cache."""
    return settings is not None and settings.owner is not state.PROCESS and (settings.compiles or bool(settings.step))


def _keeping(make: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    @functools.wraps(make)
    def make_mask(*args: Any, **kwargs: Any) -> Tensor | None:
        if torch.compiler.is_compiling() or not _may_reach_a_graph(state.current()):
            return make(*args, **kwargs)
        if kwargs.get("attention_mask") is not None:
            kwargs |= {name: False for name in kwargs if name.startswith("allow_is_") and name.endswith("_skip")}
        if (mask := make(*args, **kwargs)) is None or not mask.is_inference() or not mask.is_cuda:
            return mask
        with torch.inference_mode(False):  # so that it counts the writes to it, and its summary can be shared
            return mask.clone()

    return make_mask
