"""What the template of FlexAttention must be given: its options, and its key blocks in one order and layout."""

import torch
from torch import Tensor

from bi_compile.kernels.runtime.library import define

# The decoding template splits the keys by the batch size, and the others here choose between two codes by shape.
PINNED = {
    "BACKEND": "TRITON",
    "IS_DIVISIBLE": False,
    "PRESCALE_QK": False,
    "ROWS_GUARANTEED_SAFE": False,
    "BLOCKS_ARE_CONTIGUOUS": False,
    "USE_TMA": False,
    "num_warps": 4,
}


def in_use(counts: Tensor, indices: Tensor) -> Tensor:
    return torch.arange(indices.shape[-1], device=indices.device) < counts.unsqueeze(-1)


def _empty_lists(counts: list[Tensor], indices: list[Tensor]) -> tuple[Tensor, Tensor]:
    width = sum(each.shape[-1] for each in indices)
    return counts[0].new_empty(counts[0].shape), indices[0].new_empty(*counts[0].shape, width)


@define("(Tensor[] counts, Tensor[] indices) -> (Tensor, Tensor)", _empty_lists)
def merge_block_lists(counts: list[Tensor], indices: list[Tensor]) -> tuple[Tensor, Tensor]:
    """One ascending list. The template would take full blocks last, and which are full follows the other queries.

    This is not left to Inductor, because the template reads the strides of dimensions of size 1.
    """
    never, (merged_counts, listed) = torch.iinfo(torch.int32).max, _empty_lists(counts, indices)
    lists = [torch.where(in_use(count, each), each, never) for count, each in zip(counts, indices, strict=True)]
    ordered = torch.cat(lists, -1).sort().values
    return merged_counts.copy_(sum(counts[1:], counts[0])), listed.copy_(ordered.masked_fill_(ordered == never, 0))
