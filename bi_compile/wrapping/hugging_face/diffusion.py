"""What would void the guarantee in a model or a pipeline of diffusers. Nothing here imports that library."""

import functools
import inspect
import re
import sys
from typing import Any

import torch
from torch import Tensor, nn

from bi_compile.errors import said_to, warn_once
from bi_compile.kernels.runtime.private.core import tree_leaves

_BACKENDS = "native", "_native_cudnn", "_native_efficient", "_native_flash", "_native_math", "flex"  # PyTorch's
_BATCH_CACHES = {"FBCHeadBlockHook": "FirstBlockCache", "SeaCacheRootHook": "SeaCache"}


def is_model(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", ()))


def check_supported(module: nn.Module, model: nn.Module) -> None:
    """For a part of `model`."""
    if hasattr(processor := vars(module).get("processor"), "_attention_backend"):
        registry = getattr(sys.modules.get("diffusers.models.attention_dispatch"), "_AttentionBackendRegistry", None)
        chosen = getattr(processor, "_attention_backend", None) or getattr(registry, "_active_backend", "native")
        if chosen not in _BACKENDS:
            raise ValueError(
                f"bi_compile cannot see into the attention backend {getattr(chosen, 'value', chosen)!r}. "
                'Call model.set_attention_backend("native").'
            )
    if module is model and type(module).__name__ == "StableDiffusionSafetyChecker":
        said_to(model).add("foreign code")  # its NumPy compares one image's scores with thresholds, one by one
    for hook in getattr(vars(module).get("_diffusers_hook"), "hooks", {}).values():
        if name := _BATCH_CACHES.get(type(hook).__name__):
            warn_once(
                f"diffusers' {name} skips blocks by a mean over the batch, so an image depends on the others. "
                "Call model.disable_cache().",
                model,
            )


def seeds_among(args: Any, kwargs: dict[str, Any]) -> list[int]:
    """Those of a call's generators. There are none if it is given one generator twice."""
    found = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Generator)]
    return [each.initial_seed() for each in found] if len(set(found)) == len(found) else []


def check_draws(draws: dict[int, int], seeds: list[int], pipe: object) -> None:
    """`draws` has their number for each seed."""
    if any(draws[seed] != seeds.count(seed) * (sum(draws.values()) // len(seeds)) for seed in seeds):
        warn_once(
            "The pipeline drew more from one generator than from another, so images share a draw and depend on their "
            "batch. If it takes an input image, pass one for each generator.",
            pipe,
        )


def check_padding(prompts: Any, encoded: Any, pipe: Any) -> None:
    """For the argument and the result of `encode_prompt`. If a row of a mask is full, that row has set the length."""
    tensors = (each for each in tree_leaves(encoded) if isinstance(each, Tensor))
    full_rows = (each.all(1) for each in tensors if each.ndim == 2 and not each.is_floating_point())
    differ = isinstance(prompts, list) and any(each != prompts[0] for each in prompts)
    if (differ and _pads_to_the_longest(pipe.__class__)) or any(each.any() and not each.all() for each in full_rows):
        warn_once(
            "The pipeline seems to pad its prompts to the longest one. Where text and image share one attention, an "
            "image then depends on its batch. Pass prompt_embeds and their mask, padded to a fixed length.",
            pipe,
        )


@functools.cache
def _pads_to_the_longest(kind: type) -> bool:
    """Some give no mask. Those that pad to a fixed length ask for the longest too, to tell what they have cut off."""
    try:
        source = "".join(inspect.getsource(each) for each in kind.__mro__ if "encode_prompt" in vars(each))
    except (OSError, TypeError):
        return False
    return bool(re.search(r'padding=(True|"longest")', source)) and 'padding="max_length"' not in source
