"""A module with the part of FlashInfer's interface that we use, computed request by request on any device."""

import tempfile
import types
from pathlib import Path

import torch

from bi_compile.kernels.attention.op import attention

_CACHE = tempfile.TemporaryDirectory()


class Wrapper:
    runs = 0

    def __init__(self, *, backend, use_cuda_graph, max_total_num_rows, qo_indptr_buf, **buffers):
        assert (backend, use_cuda_graph) == ("fa2", True) and max_total_num_rows >= len(qo_indptr_buf) + 63
        vars(self).update({f"_{name}": buffer for name, buffer in buffers.items()}, _custom_mask_buf=None)

    def workspace_size(self, **_):
        return 0, 4096

    def reset_workspace_buffer(self, *, float_workspace_buffer, int_workspace_buffer):
        assert float_workspace_buffer.numel() <= 16 and int_workspace_buffer.numel() == 4096

    def plan(self, *, qo_indptr, causal, sm_scale, disable_split_kv, page_size, **_):
        assert disable_split_kv and page_size == 1
        self.rows, self.causal, self.scale = qo_indptr.tolist(), causal, sm_scale

    def run(self, *, q, paged_kv_cache, out, enable_pdl):
        Wrapper.runs += 1
        out.zero_()
        for request, rows in enumerate(map(slice, self.rows, self.rows[1:])):
            pages = self._paged_kv_indices_buf[slice(*self._paged_kv_indptr_buf[request : request + 2])]
            k, v = (cache[pages.long()].permute(2, 1, 0, 3) for cache in paged_kv_cache)
            mask = torch.ones(len(q[rows]), len(pages), dtype=torch.bool, device=q.device)
            if self._custom_mask_buf is not None:
                packed = self._custom_mask_buf[self._mask_indptr_buf[request] :, None]
                mask = (packed >> torch.arange(8, device=q.device) & 1).flatten()[: mask.numel()].view_as(mask).bool()
            elif self.causal:
                mask = mask.tril(mask.shape[1] - mask.shape[0])
            if len(pages):
                out[rows] = attention(q[rows].transpose(0, 1)[None], k, v, mask[None, None], None, False, self.scale)[0]


def module(version="0.7.8", wrapper=Wrapper, cache=None):
    cache = cache or Path(_CACHE.name)
    jit = types.SimpleNamespace(env=types.SimpleNamespace(FLASHINFER_JIT_DIR=cache, FLASHINFER_GEN_SRC_DIR=cache))
    return types.SimpleNamespace(__version__=version, BatchPrefillWithPagedKVCacheWrapper=wrapper, jit=jit)
