"""Leads a transformers model's attention to a paged cache. It travels in the place of the attention mask."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.attention.paged_op import NO_WINDOW, Requests, paged_attention, write_pages


class LayerPages:
    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = keys, values


class PagedMask:
    """For one row that holds the tokens of many requests. A model that computes with its mask fails on it."""

    ndim = 4

    def __init__(self, layers: list[Any], slots: Tensor, requests: Requests) -> None:
        self.layers, self.slots, self.window = layers, slots[None], NO_WINDOW
        self.table, self.starts, self.lengths = requests

    @property
    def shape(self) -> torch.Size:
        return self.slots.shape

    def of_kind(self, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> "PagedMask":
        """For the arguments of transformers' mask functions."""
        mask = copy.copy(self)
        mask.window = min(local_size or NO_WINDOW, NO_WINDOW)
        return mask

    def pages_for(self, number: int, k: Tensor, v: Tensor) -> LayerPages:
        return self.layers[number]

    def attend(self, module: Any, *heads: Tensor, dropout: float = 0.0, scaling: Any = None, **rest: Any) -> Any:
        """For the arguments of transformers' SDPA function."""
        if dropout or rest.get("position_bias") is not None:
            raise NotImplementedError("paged attention has no dropout and no position bias")
        q, k, v = (x[0].transpose(0, 1) for x in as_autocast_gives_them(*heads))
        pages = self.pages_for(module.layer_idx, k, v)
        write_pages(pages.keys, pages.values, k, v, self.slots[0])
        out = paged_attention(q, pages.keys, pages.values, self.table, self.starts, self.lengths, self.window, scaling)
        return out[None], None


class DecodeMask(PagedMask):
    """Its class gives decode a graph of its own. On a CPU, a prefill's loops start threads, which takes too long."""


def as_autocast_gives_them(*heads: Tensor) -> list[Tensor]:
    """To PyTorch's attention."""
    device = heads[0].device.type
    is_cast = torch.is_autocast_enabled(device) and heads[0].dtype != torch.float64
    return [x.to(torch.get_autocast_dtype(device)) if is_cast else x for x in heads]
