"""Our entries in transformers' tables of functions. Outside a wrapped model, each only calls the one before it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bi_compile.eager import state

_LOSSES = "ForCausalLM", "ForConditionalGeneration", "ForMaskedLM"  # which read the logits of a whole vocabulary


def register() -> None:
    """Again if another library has replaced one."""
    masks = getattr(sys.modules.get("transformers.masking_utils"), "ALL_MASK_ATTENTION_FUNCTIONS", {})
    for name in ("sdpa", "eager") if masks else ():
        if not _is_ours(masks[name]):
            masks.register(name, _keeping_masks(masks[name]))  # type: ignore[union-attr]
    losses = getattr(sys.modules.get("transformers.loss.loss_utils"), "LOSS_MAPPING", {})
    for name in _LOSSES:
        if name in losses and not _is_ours(losses[name]):
            losses[name] = _as_a_graph(losses[name])


def _is_ours(function: object) -> bool:
    return getattr(function, "__globals__", None) is globals()


def _keeping_masks(make: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    """transformers drops the mask of a batch without padding, for which the blocks would need other graphs."""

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


def _may_reach_a_graph(settings: state.Settings | None) -> bool:
    """Also in `generate` itself, which makes the masks for a static cache."""
    return settings is not None and settings.owner is not state.PROCESS and (settings.compiles or bool(settings.step))


def _as_a_graph(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Step by step, it would write the logits out several times in float32."""

    @functools.wraps(loss)
    def compute_loss(*args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling() or (step := getattr(state.current(), "step", None)) is None:
            return loss(*args, **kwargs)
        return step.run_loss(loss, args, kwargs)

    return compute_loss
