"""Makes the calls of a transformers model's layers look alike to Dynamo, so that one graph serves them all."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from bi_compile.kernels.runtime.private.eager import forward_hooks
from bi_compile.wrapping.hugging_face.paged import PagedMask

LAYER_NUMBERS = "layer_idx", "layer_count"  # attributes that are traced as symbols
_CAPTURING = "transformers.utils.output_capturing"


def number_of(block: nn.Module) -> int | None:
    """Its place in a cache."""
    numbers = (vars(part).get("layer_idx") for part in block.modules())
    return next((each for each in numbers if type(each) is int), None)


def caches_among(values: Iterable[Any]) -> list[Any]:
    kind = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    caches = [each for each in values if isinstance(each, (kind, PagedMask))]
    halves = [vars(each).get(name) for each in caches for name in ("self_attention_cache", "cross_attention_cache")]
    return [each for each in (*caches, *halves) if each is not None]


def must_grow(caches: list[Any], number: int | None) -> bool:
    """A cache that was made without a configuration gains a layer at each block's first call."""
    growing = (each for each in caches if vars(each).get("layer_class_to_replicate"))
    return number is not None and any(len(each.layers) <= number for each in growing)


def held_for(caches: list[Any], number: Any) -> list[Any]:
    """The attributes of their layers at this place."""
    lists = (vars(each).get("layers") for each in caches)
    layers = (each[number] for each in lists if type(each) is list and number < len(each))
    return [value for layer in layers for value in getattr(layer, "__dict__", {}).values()]


def has_recording_hooks(block: nn.Module) -> bool:
    """The block has one for its hidden states if any part of it has one."""
    return any(getattr(hook, "__module__", None) == _CAPTURING for hook in forward_hooks(block).values())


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
def showing_own_layer(caches: list[Any], number: int) -> Iterator[None]:
    replaced = []
    for attributes in [each.__dict__ for each in caches]:
        for name in ("layers", "is_updated"):
            whole: Any = attributes.get(name)
            if (type(whole) is list and number < len(whole)) or (type(whole) is dict and number in whole):
                attributes[name] = stand_in = _Layers(whole, number)
                replaced.append((attributes, name, stand_in))
    try:
        yield
    finally:
        for attributes, name, stand_in in replaced:
            stand_in.whole[number] = stand_in.own
            if attributes[name] is stand_in:
                attributes[name] = stand_in.whole


@contextlib.contextmanager
def recording_outputs(call: Any) -> Iterator[Any]:
    """The hooks that collect attentions or router logits find their lists in a context variable.

    Dynamo cannot read that, and would guard on the length of each list. So the block is given new ones.
    """
    collector = sys.modules[_CAPTURING]._active_collector
    collected = collector.get() or {}
    fresh: dict[str, Any] = {name: [] if isinstance(each, list) else each for name, each in collected.items()}
    if "hidden_states" in fresh:  # whose hook counts them
        fresh["hidden_states"] = [None] * len(collected["hidden_states"])
    before = {name: len(each) for name, each in fresh.items() if isinstance(each, list)}
    yield _with_collector, (collector, fresh, *call), {}
    for name, length in before.items():
        collected[name] += fresh[name][length:]


def _with_collector(collector: Any, lists: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    token = collector.set(lists)
    result = function(*args, **kwargs)
    collector.reset(token)
    return result
