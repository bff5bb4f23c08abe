"""A module with the part of FlashInfer's interface that we use. It follows a plan program by program, on any device."""

import collections
import tempfile
import types
from pathlib import Path

import torch

from bi_compile.kernels.attention.op import attention

_CACHE = tempfile.TemporaryDirectory()
calls = []


def paged_run(*, int_workspace_buffer, plan_info_vec, q, paged_k_cache, paged_v_cache, o, mask_mode, **rest):
    """It checks that each part is written once, in the place from which its row is merged."""
    calls.append(len(q))
    programs, rows, total_at, tile, *at, values_at, sums_at, valid_at, is_captured, is_split = plan_info_vec
    requests, tiles, splits, merged, first_parts, (split, *_) = (int_workspace_buffer[x // 4 :].tolist() for x in at)
    valid = int_workspace_buffer.view(torch.uint8)[valid_at:].tolist()
    assert is_captured and is_split and rows == len(q) == int_workspace_buffer[total_at // 4] and not rest["layout"]
    assert merged[rows] * q[0].nbytes <= sums_at - values_at
    assert sums_at + 4 * merged[rows] * q.shape[1] <= rest["float_workspace_buffer"].nbytes
    starts, first_pages = rest["qo_indptr"].tolist(), rest["paged_kv_indptr"].tolist()
    (_, page, key_heads, _), last_pages = paged_k_cache.shape, rest["paged_kv_last_page_len"].tolist()
    lengths = [(first_pages[r + 1] - first_pages[r] - 1) * page + last for r, last in enumerate(last_pages)]
    group, written = q.shape[1] // key_heads, collections.Counter()
    for request, top, part, _ in filter(lambda x: x[3], zip(requests[:programs], tiles, splits, valid, strict=False)):
        for place in range(top * tile, min((top + 1) * tile, (starts[request + 1] - starts[request]) * group)):
            own = first_parts[request] + place // group * -(-lengths[request] // split) + part
            assert own - part == merged[starts[request] + place // group]
            written[own] += 1
    assert written == dict.fromkeys(range(merged[rows]), group)

    o.zero_()
    for request, (own, length) in enumerate(zip(map(slice, starts, starts[1:]), lengths, strict=True)):
        if length and len(q[own]):
            pages = rest["paged_kv_indices"][first_pages[request] : first_pages[request + 1]].long()
            k, v = (x[pages].flatten(0, 1)[None, :length].transpose(1, 2) for x in (paged_k_cache, paged_v_cache))
            mask = torch.ones(len(q[own]), length, dtype=torch.bool, device=q.device)
            if mask_mode == 2:
                packed = rest["maybe_custom_mask"][rest["maybe_mask_indptr"][request] :, None]
                mask = (packed >> torch.arange(8, device=q.device) & 1).flatten()[: mask.numel()].view_as(mask).bool()
            elif mask_mode == 1:
                mask = mask.tril(length - len(mask))
            o[own] = attention(q[own].transpose(0, 1)[None], k, v, mask[None, None], None, False, rest["sm_scale"])[0]


def module(version="0.7.8", run=paged_run, cache=None):
    cache = cache or Path(_CACHE.name)
    jit = types.SimpleNamespace(env=types.SimpleNamespace(FLASHINFER_JIT_DIR=cache, FLASHINFER_GEN_SRC_DIR=cache))
    prefill = types.SimpleNamespace(get_batch_prefill_module=lambda *_: types.SimpleNamespace(paged_run=run))
    return types.SimpleNamespace(__version__=version, prefill=prefill, jit=jit)
