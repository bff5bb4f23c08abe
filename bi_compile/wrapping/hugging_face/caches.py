"""A model's cache and the other results that outlast a step, which compiled code needs in certain places."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.runtime.private import dynamo
from bi_compile.kernels.runtime.private.core import tree_map_only
from bi_compile.wrapping.hugging_face.support import is_model


def cache_parameter(model: Any) -> str:
    """Its name has changed between releases. Empty if there is none."""
    takes = inspect.signature(type(model).forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in takes), "")


def given_cache(kwargs: dict[str, Any]) -> Any:
    return kwargs.get("cache") if kwargs.get("past_key_values") is None else kwargs["past_key_values"]


def cache_layers(cache: Any) -> list[Any]:
    parts = (cache, getattr(cache, "self_attention_cache", None), getattr(cache, "cross_attention_cache", None))
    return [layer for part in parts for layer in getattr(part, "layers", ())]


def with_cache(model: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """An encoder-decoder that makes its own cache copies its configuration, which Dynamo cannot always trace."""
    if not (is_model(model) and model.config.is_encoder_decoder and given_cache(kwargs) is None):
        return kwargs
    wanted = getattr(model.config, "use_cache", False) if kwargs.get("use_cache") is None else kwargs["use_cache"]
    name, has_decoder = cache_parameter(model), "decoder_input_ids" in inspect.signature(model.forward).parameters
    if not (wanted and name and has_decoder) or (model.training and model.is_gradient_checkpointing):
        return kwargs
    caches = sys.modules["transformers.cache_utils"]
    halves = (caches.DynamicCache(config=model.config) for _ in range(2))
    return kwargs | {name: caches.EncoderDecoderCache(*halves)}


def pin_cache(kwargs: dict[str, Any]) -> None:
    """CUDA graphs may only change inputs that stay in place. A cache that was filled inside a graph does not say so."""
    for layer in cache_layers(given_cache(kwargs)):
        for state in vars(layer).values():
            for tensor in state.values() if isinstance(state, dict) else [state]:
                if isinstance(tensor, Tensor) and tensor.is_cuda:
                    dynamo.mark_static_address(tensor)


def with_own_memory(output: Any, kwargs: dict[str, Any]) -> Any:
    """The next replay of a CUDA graph overwrites its results. `generate` copies a step's logits, and keeps the rest.

    Only its plain loop does: assisted decoding, which passes no `return_dict`, keeps the logits too.
    """
    is_step = kwargs.get("return_dict") and (given_cache(kwargs) is not None or kwargs.get("cache_params") is not None)
    for name, value in list(output.items()) if isinstance(output, dict) else ():
        was_given = name.startswith("encoder_") and kwargs.get("encoder_outputs") is not None
        if not was_given and isinstance(value, tuple | list if is_step else tuple | list | Tensor):
            output[name] = tree_map_only(Tensor, torch.clone, value)
    return output
