"""Inputs and the float64 reference for the tests of the attention kernels."""

import torch
from support import mixed


def heads(length, dtype, device, batch=1, dim=32, value_dim=None):
    """Four query heads on two key heads."""
    sizes = [(4, dim), (2, dim), (2, value_dim or dim)]
    return [mixed(batch, count, length, size, dtype=dtype, device=device) for count, size in sizes]


def causal(length, device, window=None):
    mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=device).tril()
    return mask if window is None else mask.triu(1 - window)


def padded(tensors, mask, left, right, filler):
    """The sample as the second of two rows, between masked positions that hold `filler`."""
    pad = torch.nn.functional.pad
    rows = [pad(x, (0, 0, left, right), value=filler) for x in tensors]
    rows = [torch.cat([torch.randn_like(x), x]) for x in rows]
    mask = pad(mask, (left, right, left, right))
    return *rows, torch.cat([torch.ones_like(mask), mask])


def reference(q, k, v, mask=None):
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1).nan_to_num(0) @ v
