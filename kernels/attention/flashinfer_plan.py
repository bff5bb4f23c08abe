"""Writes FlashInfer's plan on the device. Its own planner reads the lengths on the host, and lets them pick the tile.

A program of FlashInfer's takes one tile of a request's rows and one split of its keys. A second kernel merges each
row's parts. A split that a row cannot see is an exact no-op there, so decode has the bits of prefill.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from bi_compile.kernels.attention.paged_op import Requests
from bi_compile.kernels.runtime.launch import Launch, ceil_div

TILE, SPLIT = 64, 512  # rows and keys. Both reach the bits
_SEARCHED, _WRITTEN = 32, 128  # requests and places at a time


class Plan(NamedTuple):
    """Parts of one int32 tensor, under FlashInfer's names."""

    request_indices: Any
    qo_tile_indices: Any
    kv_tile_indices: Any
    block_valid_mask: Any  # one byte for each program
    merge_indptr: Any
    o_indptr: Any
    kv_chunk_size: Any
    total_num_rows: Any
    qo_indptr: Any
    paged_kv_indptr: Any
    paged_kv_indices: Any
    paged_kv_last_page_len: Any
    mask_indptr: Any


class Sizes(NamedTuple):
    group: int  # the query heads of a key head
    pages: int
    page: int
    mask_bytes: int  # of a request


def plan(requests: Requests, rows: range, sizes: Sizes, causal: bool) -> tuple[Tensor, Plan, Launch]:
    """For these of the packed queries. Returns the whole tensor, its parts, and the launch that fills them."""
    count, width = requests.table.shape
    splits = ceil_div(width * sizes.page, SPLIT)
    programs, ends = (len(rows) * sizes.group // TILE + count) * splits, count + 1
    lengths = Plan._make([*[programs] * 4, len(rows) + 1, ends, 1, 1, ends, ends, count * width, count, ends])
    rooms = [ceil_div(each, 4) * 4 for each in lengths]
    whole = requests.table.new_empty(sum(rooms), dtype=torch.int32)
    parts = Plan._make(part[:length] for part, length in zip(whole.split(rooms), lengths, strict=True))
    outputs = parts._replace(block_valid_mask=parts.block_valid_mask.view(torch.uint8))
    numbers = rows.start, rows.stop, count, width, programs, splits, *sizes, int(causal)
    options = {"TILE": TILE, "SPLIT": SPLIT, "SEARCHED": _SEARCHED, "WRITTEN": _WRITTEN}
    grid = (ceil_div(max(lengths), _WRITTEN),)
    return whole, parts, Launch(write_plan, grid, (*outputs, *requests, *numbers), options)


@triton.jit
def _requests(which, starts, lengths, low, high, count, most_keys, causal):  # type: ignore[no-untyped-def]
    """Their first rows, their numbers of rows, their keys, and the rows that an earlier pass has had."""
    start = tl.load(starts + tl.minimum(which, count)).to(tl.int32)
    stop = tl.load(starts + tl.minimum(which + 1, count)).to(tl.int32)
    first, end = tl.minimum(tl.maximum(start, low), high), tl.minimum(tl.maximum(stop, low), high)
    keys = tl.minimum(tl.load(lengths + which, which < count, 0), most_keys).to(tl.int32)
    keys = tl.where(end > first, tl.maximum(keys - causal * (stop - end), 0), 0)  # the diagonal ends at the last key
    return first - low, end - first, keys, first - start


_NUMBERS = "low high count width programs splits group pages page mask_bytes causal"


@triton.jit(do_not_specialize=_NUMBERS.split())
def write_plan(  # type: ignore[no-untyped-def]
    request_indices, qo_tile_indices, kv_tile_indices, block_valid_mask, merge_indptr, o_indptr, kv_chunk_size,
    total_num_rows, qo_indptr, kv_indptr, kv_indices, last_page_len, mask_indptr, table, starts, lengths,
    low, high, count, width, programs, splits, group, pages, page, mask_bytes, causal,
    TILE: tl.constexpr, SPLIT: tl.constexpr, SEARCHED: tl.constexpr, WRITTEN: tl.constexpr,
):  # fmt: skip
    """A place stands for a request, a row, a program and an entry of the table at once.

    Request r has the tiles from its first row * group // TILE + r on, which leaves room for its last, partial one.
    """
    top = tl.program_id(0) * WRITTEN
    place = top + tl.arange(0, WRITTEN)
    found = tl.load(table + place, place < count * width, 0)
    tl.store(kv_indices + place, tl.minimum(tl.maximum(found, 0), pages - 1).to(tl.int32), place < count * width)
    if (top <= high - low) | (top <= programs):
        first, own_rows, keys, done = _requests(place, starts, lengths, low, high, count, width * page, causal)
        tl.store(kv_chunk_size + place, SPLIT, place == 0)
        tl.store(total_num_rows + place, high - low, place == 0)
        tl.store(qo_indptr + place, first, place <= count)
        tl.store(kv_indptr + place, place * width, place <= count)
        tl.store(last_page_len + place, keys - (width - 1) * page, place < count)  # negative for unused pages
        tl.store(mask_indptr + place, place * mask_bytes + done // 8 * keys, place <= count)

        before_row, before_request, request = place * 0, place * 0, place * 0
        for block in range(0, count, SEARCHED):
            others = (block + tl.arange(0, SEARCHED))[None, :]
            facts = _requests(others, starts, lengths, low, high, count, width * page, causal)
            firsts, rows, parts = facts[0], facts[1], tl.cdiv(facts[2], SPLIT)
            before_row += tl.sum(tl.minimum(tl.maximum(place[:, None] - firsts, 0), rows) * parts, 1)
            before_request += tl.sum(tl.where(others < place[:, None], rows * parts, 0), 1)
            has_begun = firsts * group // TILE + others <= (place // splits)[:, None]
            request += tl.sum((has_begun & (others > 0) & (others < count)).to(tl.int32), 1)
        tl.store(merge_indptr + place, before_row, place <= high - low)
        tl.store(o_indptr + place, before_request, place <= count)

        first, own_rows, keys, done = _requests(request, starts, lengths, low, high, count, width * page, causal)
        tile, split = place // splits - first * group // TILE - request, place % splits
        is_valid = (tile >= 0) & (tile * TILE < own_rows * group) & (split * SPLIT < keys)
        tl.store(request_indices + place, request, place < programs)
        tl.store(qo_tile_indices + place, tile, place < programs)
        tl.store(kv_tile_indices + place, split, place < programs)
        tl.store(block_valid_mask + place, is_valid.to(tl.uint8), place < programs)
