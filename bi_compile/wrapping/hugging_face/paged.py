"""Leads a transformers model's attention to a paged cache. It travels in the place of the attention mask."""

import copy
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.attention import flashinfer_op
from bi_compile.kernels.attention.paged_op import NO_WINDOW, paged_attention, write_pages
from bi_compile.kernels.attention.written_out_op import paged_written_out_attention
from bi_compile.wrapping.hugging_face import written_out
from bi_compile.wrapping.hugging_face.tiles import Gathering, Tiles


class LayerPages:
    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = keys, values


class PagedMask:
    """For one row that holds the tokens of many requests. A model that computes with its mask fails on it.

    `pools` has the slots [1, T] and the block table of each. Layers with a window use the last, and others the first.
    """

    ndim = 4
    gathering: Gathering  # of a mask of one kind, if there are tiles

    def __init__(
        self, layers: list[Any], pools: list[Any], starts: Tensor, lengths: Tensor, tiles: Tiles | None, engine: str
    ) -> None:
        self.layers, self.pools, self.starts, self.lengths, self.tiles = layers, pools, starts, lengths, tiles
        (self.slots, self.table), self.window, self.engine = pools[0], NO_WINDOW, engine

    @property
    def shape(self) -> torch.Size:
        return self.slots.shape

    def of_kind(self, dtype: torch.dtype, local_size: int | None = None, **_: Any) -> "PagedMask":
        """For the arguments of transformers' mask functions."""
        mask = copy.copy(self)
        mask.window = min(local_size or NO_WINDOW, NO_WINDOW)
        mask.slots, mask.table = self.pools[pool_of(mask.window)]
        if self.tiles is not None:
            mask.gathering = Gathering(self.tiles, mask.table, mask.window, dtype)
        return mask

    def pages_for(self, number: int, k: Tensor, v: Tensor) -> LayerPages:
        return self.layers[number]

    def attend(self, module: Any, *heads: Tensor, dropout: float = 0.0, scaling: Any = None, **rest: Any) -> Any:
        """For the arguments of transformers' SDPA function."""
        q, *pages = self._written(module, as_autocast_gives_them(*heads), dropout, rest)
        is_foreign = self.engine == "flashinfer" and not flashinfer_op.obstacle(q, pages[1])
        attend = flashinfer_op.flashinfer_paged_attention if is_foreign else paged_attention
        return attend(q, *pages, self.table, self.starts, self.lengths, self.window, scaling)[None], None

    def attend_by(self, function: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **named: Any) -> Any:
        """For a model's own attention function. Under autocast, k and v may come in two dtypes."""
        if self.tiles is None:  # so the trial has found that it is the operator's
            operands = self._written(module, [q, k, v], named.get("dropout"), named)
            requests, settings = (self.table, self.starts, self.lengths), written_out.settings_of(module, q, named)
            return paged_written_out_attention(*operands, *requests, self.window, *settings)[None], None
        dtype = torch.promote_types(k.dtype, v.dtype)
        operands = self._written(module, [q, k.to(dtype), v.to(dtype)], named.get("dropout"), named)
        return self.gathering.attend(lambda *tiles: function(module, *tiles, *rest, **named), *operands)[None], None

    def _written(self, module: Any, heads: list[Tensor], dropout: float | None, named: dict[str, Any]) -> list[Tensor]:
        """The queries, and the layer's pages with the new keys and values in them."""
        if dropout or named.get("position_bias") is not None:
            raise NotImplementedError("paged attention has no dropout and no position bias")
        q, k, v = (x[0].transpose(0, 1) for x in heads)
        pages = self.pages_for(module.layer_idx, k, v)
        write_pages(pages.keys, pages.values, k, v, self.slots[0])
        return [q, pages.keys, pages.values]


class DecodeMask(PagedMask):
    """Its class gives decode a graph of its own. On a CPU, a prefill's loops start threads, which takes too long."""


def pool_of(window: int) -> int:
    return 0 if window == NO_WINDOW else -1


def as_autocast_gives_them(*heads: Tensor) -> list[Tensor]:
    """To PyTorch's attention."""
    device = heads[0].device.type
    is_cast = torch.is_autocast_enabled(device) and heads[0].dtype != torch.float64
    return [x.to(torch.get_autocast_dtype(device)) if is_cast else x for x in heads]
