"""What the GPU attention kernel needs to know about each row of a mask, found once and on the device."""

import math

import torch
from torch import Tensor

from bi_compile.kernels.runtime.library import define_in_aten

# Models hide a key with -inf, finfo.min, -1e9 or -10000, and bfloat16 stores the last as -9984.
MASKED = -9984.0


@define_in_aten("(Tensor mask, ScalarType dtype) -> Tensor")
def additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask as 0 and -inf. An 8-bit load that feeds a tensor core would change its order of addition."""
    return torch.where(mask, 0.0, -math.inf).to(dtype).contiguous()


@define_in_aten("(Tensor mask) -> Tensor")
def summarize_mask(mask: Tensor) -> Tensor:
    """For an additive mask [B, H, L, S], an int32 [B, H, L, 4] of each row's

    first:  its first visible key, or S if it sees none;
    end:    one past its last visible key, or 0;
    plain:  1 if every entry from `first` to `end` is 0, so that the kernel need not read them;
    anchor: the key from which its tiles are counted.
    """
    keys = torch.arange(mask.shape[-1], device=mask.device)
    visible = ~(mask <= MASKED)
    first = torch.where(visible, keys, mask.shape[-1]).amin(-1)
    end = torch.where(visible, keys + 1, 0).amax(-1)
    span = (end - first).clamp(min=0)
    plain = (mask == 0).sum(-1) == span
    anchor = first if mask.shape[-2] == 1 else _anchors(first, end, solid=visible.sum(-1) == span)
    fields = torch.arange(4, device=mask.device)
    first, end, plain, anchor = (field.unsqueeze(-1) for field in (first, end, plain, anchor))
    summary = torch.where(fields < 2, torch.where(fields == 0, first, end), torch.where(fields == 2, plain, anchor))
    return summary.int().contiguous()


def _anchors(first: Tensor, end: Tensor, solid: Tensor) -> Tensor:
    """A row's anchor is its first key, unless its window has slid on from the two rows before: then it has theirs.

    Without that, each row of a sliding window would need a pass of its own. Two rows are asked, and not one, so that
    the first row of a sample cannot be taken to follow a padding row or the end of another document.
    """
    rows = torch.arange(first.shape[-1], device=first.device)

    def back(values: Tensor, steps: int) -> Tensor:
        return values[..., (rows - steps).clamp(min=0)]

    follows = (first == back(first, 1) + 1) & (first < back(end, 1)) & (end >= back(end, 1))
    continues = (back(first, 2) <= back(first, 1)) & (back(first, 1) < back(end, 2))
    slides = follows & continues & solid & back(solid, 1) & back(solid, 2) & (rows >= 2)
    return first.gather(-1, torch.where(slides, 0, rows).cummax(-1).values)
