"""Gives attention the positions that transformers' sliding cache has lost. A GPU counts its tiles from position 0."""

import contextvars
from typing import Any

import torch
from torch import Tensor

from bi_compile.eager import state
from bi_compile.errors import warn_once
from bi_compile.kernels.attention.window_op import attention_in_window
from bi_compile.options import CHOICES
from bi_compile.wrapping.hugging_face.paged import as_autocast_gives_them

DEVICES = {"cuda"}
traced_engine: contextvars.ContextVar[str | None] = contextvars.ContextVar("traced_engine", default=None)


def slid_window(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, named: dict[str, Any]) -> int | None:
    """The window, if the cache may have slid. Without a cache, the mask's rows tell the kernel enough.

    It takes the arguments of transformers' SDPA function. Some models name their window only in their configuration.
    That does no harm to their other layers, where a query sees so many keys only if none was dropped.
    """
    config = getattr(module, "config", None) if getattr(module, "is_causal", True) else None
    window, positions = named.get("sliding_window", getattr(config, "sliding_window", None)), named.get("position_ids")
    if not isinstance(window, int) or window < 1 or q.device.type not in DEVICES or not _has_our_attention():
        return None
    if named.get("dropout") or q.requires_grad or k.requires_grad or v.requires_grad:
        return None
    if not (k.shape[2] >= window and k.shape[2] > q.shape[2] and (mask is not None or q.shape[2] == 1)):
        return None
    if isinstance(positions, Tensor) and positions.ndim == 2 and named.get("position_bias") is None:
        return window
    _warn(type(module).__name__)
    return None


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, window: int, named: dict[str, Any]) -> Any:
    q, k, v = as_autocast_gives_them(q, k, v)
    mask = q.new_zeros(1, 1, 1, k.shape[2]) if mask is None else mask
    mask = mask.to(q.dtype) if mask.is_floating_point() and torch.is_autocast_enabled(q.device.type) else mask
    positions = named["position_ids"].to(q.device)
    return attention_in_window(q, k, v, mask, positions, window, named.get("scaling")), None


@torch.compiler.assume_constant_result
def _has_our_attention() -> bool:
    """Whether this is a wrapped model's call, in the eager executor or while it is traced, with the default engine."""
    settings = state.current()
    is_eager = settings is not None and settings.owner is not state.PROCESS
    return (settings.attention if settings and is_eager else traced_engine.get()) == CHOICES["attention"][0]


@torch.compiler.disable(reason="each model is warned, and so this call is no graph that models share")
def _warn(attention: str) -> None:
    warn_once(
        f"{attention} has passed its sliding window, and gives its attention function a bias or no positions. "
        "From here on, decode does not have the bits of prefill on a GPU.",
        getattr(state.current(), "owner", state.PROCESS),
    )
