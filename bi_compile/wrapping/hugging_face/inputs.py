"""Spells the arguments of a model's `forward` in one way, and adds a decoder's positions."""

import inspect
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.runtime.private.eager import is_view
from bi_compile.wrapping.forms import plain_alias
from bi_compile.wrapping.hugging_face.caches import cache_layers, given_cache
from bi_compile.wrapping.hugging_face.paged import PagedMask
from bi_compile.wrapping.hugging_face.support import refuse_continuous_batching

Arguments = tuple[Any, dict[str, Any]]


class Inputs:
    """Prepares the arguments of one model's `forward`."""

    first_position = 0

    def __init__(self, model: Any) -> None:
        parameters = inspect.signature(type(model).forward).parameters
        self.names = tuple(name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD)[1:]
        self.counts_positions = "position_ids" in parameters and _is_plain_decoder(model)
        self.first_position = int(any(type(part).__name__ == "PaliGemmaModel" for part in model.modules()))

    @property
    def takes_all_tokens(self) -> bool:
        """XLM and its kin are given the cached tokens again, and without a mask they make one from `lengths`."""
        return "lengths" in self.names

    def in_one_form(self, args: Any, kwargs: dict[str, Any]) -> Arguments:
        """Equivalent calls are spelled alike, so that they share a graph."""
        args, kwargs = self._by_name(args, kwargs)
        tokens, cache = _tokens(kwargs), given_cache(kwargs)
        if ".continuous_batching." in type(cache).__module__:  # from a manager that `wrap` did not see made
            refuse_continuous_batching()
        if cache is not None and not getattr(cache, "is_compileable", True):
            for layer in cache_layers(cache):  # prefill leaves them in another layout than decode does
                if isinstance(getattr(layer, "keys", None), Tensor):
                    layer.keys, layer.values = map(_usual, (layer.keys, layer.values))
        if self.counts_positions and tokens is not None and cache is not None and not self.takes_all_tokens:
            if kwargs.get("attention_mask") is None and not cache.is_compileable:  # `generate` drops a mask of ones
                size = (len(tokens), cache.get_seq_length() + tokens.shape[1])
                kwargs["attention_mask"] = torch.ones(size, dtype=torch.long, device=tokens.device)
            if isinstance(positions := kwargs.get("position_ids"), Tensor) and positions.ndim == 2:
                kwargs["position_ids"] = positions.expand(len(tokens), -1)
        args, kwargs = self.with_positions(args, kwargs)
        return args, {name: _dense(kwargs[name]) for name in sorted(kwargs)}

    def with_positions(self, args: Any, kwargs: dict[str, Any]) -> Arguments:
        """A decoder's positions count its real tokens, as in `generate`. Dynamo traces this for a nested model."""
        if not self.counts_positions:
            return args, kwargs
        args, kwargs = self._by_name(args, kwargs)
        mask, tokens, cache = kwargs.get("attention_mask"), _tokens(kwargs), given_cache(kwargs)
        if kwargs.get("position_ids") is not None or tokens is None or not isinstance(mask, Tensor) or mask.ndim != 2:
            return args, kwargs
        seen = 0 if cache is None or self.takes_all_tokens else cache.get_seq_length()
        places = torch.arange(tokens.shape[1], device=mask.device) + seen
        positions = ((mask != 0).cumsum(1) - 1).clamp(min=0)[:, places] + self.first_position
        return args, {**kwargs, "position_ids": positions.to(tokens.device)}

    def _by_name(self, args: Any, kwargs: dict[str, Any]) -> Arguments:
        names = self.names[: len(args)]
        if len(names) < len(args) or any(name in kwargs for name in names):  # the model has its own answer to these
            return args, {**kwargs}
        return (), {**dict(zip(names, args, strict=True)), **kwargs}


def starts_with_one_token(kwargs: dict[str, Any]) -> bool:
    """Or is the step after such a call. A graph for either would serve no other."""
    tokens = kwargs.get("decoder_input_ids", _tokens(kwargs))
    is_paged = isinstance(kwargs.get("attention_mask"), PagedMask)
    if not isinstance(tokens, Tensor) or tokens.shape[1:2] != (1,) or is_paged:
        return False
    first = next(iter(cache_layers(given_cache(kwargs))), None)
    if isinstance(keys := getattr(first, "keys", None), Tensor):
        return keys.ndim < 2 or keys.shape[-2] <= 1
    return first is None or not getattr(first, "is_initialized", True)


def _usual(state: Tensor) -> Tensor:
    return state.contiguous() if state.requires_grad else plain_alias(state.contiguous())


def _is_plain_decoder(model: Any) -> bool:
    """Whether it is causal, with positions that are by default 0, 1, 2 and so on."""
    parts = list(model.modules())
    own_scheme = ("get_rope_index", "create_position_ids_from_input_ids")
    if model.config.is_encoder_decoder or any(hasattr(part, name) for part in parts for name in own_scheme):
        return False
    return model.can_generate() or any(getattr(part, "is_causal", False) is True for part in parts)


def _tokens(kwargs: dict[str, Any]) -> Tensor | None:
    return kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]


def _dense(value: Any) -> Any:
    """Token tensors are small, and a slice of one would need a graph for its strides."""
    if isinstance(value, Tensor) and value.ndim == 2 and not value.is_floating_point() and is_view(value):
        return value.clone(memory_format=torch.contiguous_format)
    return value
