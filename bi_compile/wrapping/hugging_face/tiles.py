"""Runs a model's written-out attention, with its sinks and soft caps, on keys that are gathered from pages.

A tile is some queries of one request, which follow each other. The tiles are the batch of the model's own function.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Tiles(NamedTuple):
    queries: Tensor  # [N, height]: places among the step's tokens. A short tile repeats its last
    owners: Tensor  # [N]: rows of the block table
    places: Tensor  # [T]: where each token's result lies among those of the tiles
    positions: Tensor  # [T]
    keys: int  # at least those of the longest request
    page: int


class Gathering:
    """For the layers that have one window."""

    def __init__(self, tiles: Tiles, table: Tensor, window: int, dtype: torch.dtype) -> None:
        self.queries, self.places, page = tiles.queries, tiles.places, tiles.page
        at, count = tiles.positions[tiles.queries], min(tiles.keys, window + tiles.queries.shape[1] - 1)
        keys = (at[:, :1] - (window - 1)).clamp(min=0) + torch.arange(count, device=at.device)
        read = keys.minimum(at[:, -1:])  # an unwritten slot may hold a NaN, which a weight of 0 lets through
        self.slots = table[tiles.owners[:, None], read // page] * page + read % page
        distances = at[:, None, :, None] - keys[:, None, None]
        is_hidden = (distances < 0) | (distances >= window)
        self.mask = torch.zeros_like(is_hidden, dtype=dtype).masked_fill(is_hidden, torch.finfo(dtype).min)

    def attend(self, function: Callable[..., Any], q: Tensor, key_pages: Tensor, value_pages: Tensor) -> Tensor:
        """Like `paged_attention`. `function` takes q, k, v and a mask as transformers' attention functions do."""
        k, v = (pages.flatten(0, 1)[self.slots].transpose(1, 2) for pages in (key_pages, value_pages))
        return function(q[self.queries].transpose(1, 2), k, v, self.mask)[0].flatten(0, 1)[self.places]
