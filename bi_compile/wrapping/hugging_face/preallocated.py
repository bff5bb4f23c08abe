"""Gives a block its layer of a cache with the room for the new keys already made.

An empty, a growing and a static layer then look alike, so one graph serves prefill and decode with either cache.
"""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bi_compile.kernels.runtime.private import dynamo, size_one
from bi_compile.wrapping.forms import plain_alias
from bi_compile.wrapping.traced_code import traced_code

DEVICES = {"cuda"}  # on a CPU, a prefill's loops start threads, and so are too slow for a decode step
# It asks whether there are several queries, and ignores the answer if it has a mask.
_ALIKE_FOR_ONE = {"transformers.integrations.sdpa_attention.sdpa_attention_forward": "attention_mask"}
_CACHES = "transformers.cache_utils"
_PLAIN = {"DynamicCache": "DynamicLayer", "StaticCache": "StaticLayer"}


class Heads(NamedTuple):
    """Of a block's keys and values. It is a guess from the configuration, which the trace checks."""

    number: int
    size: int


def heads_of(block: nn.Module) -> Heads | None:
    parts = map(vars, block.modules()) if type(block).__module__.startswith("transformers.") else ()
    attention = next((part for part in parts if {"layer_idx", "head_dim", "config"} <= part.keys()), {})
    config, size = attention.get("config"), attention.get("head_dim")
    number = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", None)
    return Heads(number, size) if isinstance(number, int) and isinstance(size, int) else None


def _is_plain(cache: Any, number: int) -> bool:
    """Whether its `update` for this layer only appends, as transformers wrote it."""
    layers = vars(cache).get("layers")
    if type(layers) is not list or number >= len(layers) or vars(cache).get("offloading", True):
        return False
    if _PLAIN.get(type(cache).__name__) != type(layer := layers[number]).__name__:
        return False
    updates = [getattr(each.update, "__globals__", None) for each in (cache, layer)]
    modules = type(cache).__module__, type(layer).__module__
    return modules == (_CACHES, _CACHES) and updates[0] is updates[1] is vars(sys.modules[_CACHES])


def suits(cache: Any, number: Any, hidden: Any) -> bool:
    """`hidden` is the block's first argument."""
    if type(hidden) is not Tensor or hidden.ndim != 3 or not hidden.numel() or torch.is_grad_enabled():
        return False
    if hidden.device.type not in DEVICES or not _is_plain(cache, number):
        return False
    if not (layer := cache.layers[number]).is_initialized:
        return not torch.is_autocast_enabled(hidden.device.type)
    return all(type(x) is Tensor and x.ndim == 4 and not x.requires_grad for x in (layer.keys, layer.values))


class PreallocatedLayer:
    """Stands for the whole cache while a block is traced. A block that does more than `update` it breaks the graph."""

    def __init__(self, keys: Tensor, values: Tensor, start: Tensor, hidden: Tensor, number: int) -> None:
        self.own_keys, self.own_values, self.start, self.hidden = plain_alias(keys), plain_alias(values), start, hidden
        self.layer_idx, self.is_written = number, False

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        fits = self._has_room(self.own_keys, keys) and self._has_room(self.own_values, values)
        if self.is_written or layer_idx != self.layer_idx or not fits:
            dynamo.graph_break(msg="the keys do not fit the room that was made for them")
        places = torch.arange(keys.shape[2], device=keys.device) + self.start
        self.is_written = True
        return self.own_keys.index_copy_(2, places, keys), self.own_values.index_copy_(2, places, values)

    def _has_room(self, room: Tensor, x: Tensor) -> bool:
        shape = room.shape[0], room.shape[1], self.hidden.shape[1], room.shape[3]
        return x.dtype == room.dtype and x.device == room.device and x.shape == shape

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # which Dynamo asks about
            raise AttributeError(name)
        dynamo.graph_break(msg=f"it reads the cache's {name}")


@contextlib.contextmanager
def preallocating(call: Any, cache: Any, number: int, heads: Heads) -> Iterator[Any]:
    """The cache changes only after a graph has written to the room."""
    function, (hidden, *_), _ = call
    own, is_static = cache.layers[number], type(cache).__name__ == "StaticCache"
    layer, (batch, count, _width) = own if own.is_initialized else copy.copy(own), hidden.shape
    if not own.is_initialized:
        nothing = hidden.new_empty(batch, heads.number, 0, heads.size)
        layer.lazy_initialization(nothing, nothing)
        if not is_static:
            layer.keys = layer.values = nothing
    if is_static:
        keys, values, start = (x.detach() for x in (layer.keys, layer.values, layer.cumulative_length))
    else:
        keys, values = _lengthened(layer.keys, count), _lengthened(layer.values, count)
        start = keys.new_full((), layer.keys.shape[2], dtype=torch.long)
    stand_in = PreallocatedLayer(keys, values, start, hidden, number)
    args = tuple(stand_in if each is cache else each for each in call[1])
    kwargs = {name: stand_in if each is cache else each for name, each in call[2].items()}
    yield _unless_it_shows, (function, args, kwargs), {}
    if stand_in.is_written:
        if is_static:
            layer.cumulative_length.add_(count)
        else:
            layer.keys, layer.values = keys, values
        vars(own).update(vars(layer))


def _lengthened(x: Tensor, count: int) -> Tensor:
    room = x.new_empty(x.shape[0], x.shape[1], count, x.shape[3])
    return torch.cat([x, room], 2) if x.shape[2] else room


def _unless_it_shows(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    _trace_for_decode_too()
    result = function(*args, **kwargs)
    if isinstance(result, tuple) and any(isinstance(each, PreallocatedLayer) for each in result):
        dynamo.graph_break(msg="it returns the cache")
    if name := _code_that_could_tell():
        dynamo.graph_break(msg=f"{name} may need the cache itself")
    return result


@torch.compiler.assume_constant_result
def _trace_for_decode_too() -> None:
    dynamo.for_this_trace(size_one.branching_as_for_several(_ALIKE_FOR_ONE))


@torch.compiler.assume_constant_result
def _code_that_could_tell() -> str:
    """A user's hook may keep the cache, and any code may ask for its class."""
    for code, home in traced_code():
        if home is None or not {"Cache", *_PLAIN}.isdisjoint(code.co_names):
            return code.co_qualname
    return ""
