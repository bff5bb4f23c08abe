"""Inputs and the float64 reference for the tests of the attention kernels."""

import torch
from support import mixed

from bi_compile.kernels.attention.call import DRAWS, Call, Operands
from bi_compile.kernels.attention.mask_summary import additive_mask, summarize_mask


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


def reference(q, k, v, mask=None, keep=1):
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return torch.ops.aten._safe_softmax(scores, -1) * keep @ v


def triton_call(q, k, v, mask=None, is_causal=False, seeds=None, dropout=0.0):
    """As on a GPU, on any device."""
    if mask is not None and mask.dtype == torch.bool:
        mask = additive_mask(mask, q.dtype)
    return Call.of(
        Operands(q, k, v, mask, None if mask is None else summarize_mask(mask), is_causal, None, seeds, dropout)
    )


def triton_forward(call, schedule=None, processors=None):
    from bi_compile.kernels.attention import gpu
    from bi_compile.kernels.runtime.chip import HOPPER, chip_of

    batch, count, length, _ = call.q.shape
    out = call.q.new_full((batch, length, count, call.v.shape[3]), torch.nan)
    lse = out[..., 0].to(torch.promote_types(out.dtype, torch.float32), copy=True).contiguous()
    if schedule is None and out.is_cuda:
        gpu.attention_into(out, lse, call)
    else:
        chip = chip_of(out.device) if out.is_cuda else HOPPER._replace(processors=1)
        chip = chip._replace(processors=processors or chip.processors)
        for launch in gpu.plan(out, lse, call, schedule or gpu.scheduling.Schedule(128, 4, 1, split=length == 1), chip):
            launch.run(out.device)
    return out, lse


def kept(seeds, keys, dropout):
    """Dropout's choices [B, H, L, S] for the seeds [B, L, H]."""
    bits = (seeds.long().transpose(1, 2)[..., None] + torch.arange(keys, device=seeds.device) * 0x9E3779B9) % 2**32
    bits = (bits ^ bits >> 16) * 0x85EBCA6B % 2**32
    return (bits ^ bits >> 13) * 0xC2B2AE35 % 2**32 >> 8 >= round(dropout * DRAWS)
