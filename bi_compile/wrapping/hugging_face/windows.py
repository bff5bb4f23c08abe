"""Gives attention the positions that transformers' sliding cache has lost. A GPU counts its tiles from position 0."""

import contextvars
from typing import Any

import torch
from torch import Tensor

from bi_compile.eager import state
from bi_compile.kernels.attention.window_op import attention_in_window
from bi_compile.options import CHOICES
from bi_compile.wrapping.hugging_face.paged import as_autocast_gives_them

DEVICES = {"cuda"}
traced_engine: contextvars.ContextVar[str | None] = contextvars.ContextVar("traced_engine", default=None)


def may_have_slid(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, named: dict[str, Any]) -> bool:
    """For the arguments of transformers' SDPA function. Without a cache, the mask's rows tell the kernel enough."""
    window, positions = named.get("sliding_window"), named.get("position_ids")
    if not isinstance(window, int) or q.device.type not in DEVICES or not _has_our_attention():
        return False
    if not isinstance(positions, Tensor) or positions.ndim != 2 or named.get("position_bias") is not None:
        return False
    if named.get("dropout") or q.requires_grad or k.requires_grad or v.requires_grad:
        return False
    return k.shape[2] >= window and k.shape[2] > q.shape[2] and (mask is not None or q.shape[2] == 1)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, named: dict[str, Any]) -> tuple[Tensor, None]:
    q, k, v = as_autocast_gives_them(q, k, v)
    mask = q.new_zeros(1, 1, 1, k.shape[2]) if mask is None else mask
    mask = mask.to(q.dtype) if mask.is_floating_point() and torch.is_autocast_enabled(q.device.type) else mask
    positions = named["position_ids"].to(q.device)
    return attention_in_window(q, k, v, mask, positions, named["sliding_window"], named.get("scaling")), None


@torch.compiler.assume_constant_result
def _has_our_attention() -> bool:
    """Whether this is a wrapped model's call, in the eager executor or while it is traced, with the default engine."""
    settings = state.current()
    is_eager = settings is not None and settings.owner is not state.PROCESS
    return (settings.attention if settings and is_eager else traced_engine.get()) == CHOICES["attention"][0]
