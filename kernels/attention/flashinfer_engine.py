"""Calls FlashInfer's paged FA2 kernel, whose names move between releases."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bi_compile.kernels.attention.flashinfer_op import EngineError, page_table
from bi_compile.kernels.attention.flashinfer_package import package
from bi_compile.kernels.attention.flashinfer_plan import SPLIT, TILE, Plan, Sizes, plan
from bi_compile.kernels.attention.op import attention
from bi_compile.kernels.attention.paged_op import Requests
from bi_compile.kernels.runtime.launch import ceil_div

WORKSPACE = 2**28  # bytes, for the parts of one pass's rows. A call that needs more takes several passes
_UNMASKED, _CAUSAL, _MASKED = range(3)
_UNUSED = "lse", "alibi_slopes", "prefix_len_ptr", "token_pos_in_items_ptr", "max_item_len_ptr"
_SETTINGS: dict[str, Any] = dict.fromkeys([*(f"maybe_{name}" for name in _UNUSED), "scale_q", "scale_k", "scale_v"])
_SETTINGS |= {"layout": 0, "window_left": -1, "enable_pdl": False, "logits_soft_cap": 0.0}  # 0 is [page, heads, size]
_SETTINGS |= {"rope_scale": 1.0, "rope_theta": 1e4, "token_pos_in_items_len": 0, "workspace_size": 0}


class Heads(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    of_queries: int
    of_keys: int
    size: int


class Call(NamedTuple):
    """As for `paged_attention`. With `bits`, a request's mask, all requests have the same number of queries."""

    q: Tensor
    key_pages: Tensor
    value_pages: Tensor
    requests: Requests
    bits: Tensor | None
    causal: bool
    scale: float | None


_checked: set[Heads] = set()


def dense_call(q: Tensor, k: Tensor, v: Tensor, table: list[Tensor], causal: bool, scale: float | None) -> Call:
    """Each key is a page. `table` is from `page_table`."""
    (batch, heads, keys, size), bits = k.shape, table[3] if len(table) > 3 else None
    pages = (batch * heads * keys - (heads - 1) * keys, 1, heads, size), (size, size, keys * size, 1)
    k, v = (_dense(x).as_strided(*pages) for x in (k, v))
    return Call(q.transpose(1, 2).flatten(0, 1), k, v, Requests(*table[:3]), bits, causal and bits is None, scale)


def attention_into(out: Tensor, call: Call) -> None:
    """`out` is contiguous, and has the shape of the queries."""
    if call.scale is not None and call.scale <= 0:  # it masks a score before it scales it
        raise EngineError(f"FlashInfer takes only a positive scale, not {call.scale}.")
    (pages, page, key_heads, _), bits = call.key_pages.shape, 0 if call.bits is None else call.bits.numel()
    if max(pages, call.requests.table.numel() * page, len(out), bits) >= 2**31:
        raise EngineError("FlashInfer's 32-bit tables cannot hold this many keys or queries, or this large a mask.")
    with torch.cuda.device(out.device) if out.is_cuda else contextlib.nullcontext():
        if (heads := Heads(out.device, out.dtype, out.shape[1], key_heads, out.shape[2])) not in _checked:
            _check_once(heads)
        _run(out, call)


def _check_once(heads: Heads) -> None:
    package()
    if heads.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise EngineError("FlashInfer cannot be checked inside a CUDA graph. Call the model once before the capture.")
    try:
        _self_check(heads)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
        raise EngineError(f"FlashInfer {package().__version__} failed its self-check. {failure}") from None
    _checked.add(heads)


def _run(out: Tensor, call: Call) -> None:
    (_, heads, size), (pages, page, key_heads, _) = out.shape, call.key_pages.shape
    q, requests = _dense(call.q), Requests._make(map(_dense, call.requests))
    bits = None if call.bits is None else _dense(call.bits)
    kinds = *[q.dtype] * 3, torch.int32, size, size, 0, *[False] * 4  # no positions, window, soft cap or scales
    kernels = package().prefill.get_batch_prefill_module("fa2", *kinds)
    sizes = Sizes(heads // key_heads, pages, page, 0 if bits is None else bits.shape[1])
    parts = ceil_div(requests.table.shape[1] * page, SPLIT) * heads  # of one row, each with a float32 beside it
    most = min(max(WORKSPACE // (parts * size * q.itemsize) // 8, 1) * 8, len(q))
    values = most * parts * size * q.itemsize
    workspace = q.new_empty(values + 4 * most * parts, dtype=torch.uint8)
    for rows in _passes(len(q), most, 1 if bits is None else len(q) // len(bits)):
        integers, planned, planning = plan(requests, rows, sizes, call.causal)
        planning.run(q.device)
        kernels.paged_run(
            float_workspace_buffer=workspace,
            int_workspace_buffer=integers,
            plan_info_vec=_plan_info(planned, len(rows), values),
            q=q[rows.start : rows.stop],
            paged_k_cache=call.key_pages,
            paged_v_cache=call.value_pages,
            qo_indptr=planned.qo_indptr,
            paged_kv_indptr=planned.paged_kv_indptr,
            paged_kv_indices=planned.paged_kv_indices,
            paged_kv_last_page_len=planned.paged_kv_last_page_len,
            o=out[rows.start : rows.stop],
            mask_mode=_CAUSAL if call.causal else _UNMASKED if bits is None else _MASKED,
            maybe_custom_mask=None if bits is None else bits.flatten(),
            maybe_mask_indptr=None if bits is None else planned.mask_indptr,
            sm_scale=size**-0.5 if call.scale is None else call.scale,
            **_SETTINGS,
        )
    out.add_(0.0)  # a single part is copied with its -0, which a merge turns into 0


def _passes(count: int, most: int, unit: int) -> Iterator[range]:
    """Each begins a multiple of `most` rows after one of `unit`, where a request's mask has a whole byte."""
    step = max(most // unit, 1) * unit
    for start in range(0, count, step):
        stop = min(start + step, count)
        yield from (range(low, min(low + most, stop)) for low in range(start, stop, most))


def _plan_info(planned: Plan, rows: int, values: int) -> list[int]:
    """FlashInfer's `PrefillPlanInfo`, for a CUDA graph and with splits. Its workspace begins with `values` bytes."""
    at = Plan._make(4 * each.storage_offset() for each in planned)
    head = len(planned.request_indices), rows, at.total_num_rows, TILE
    indices = at.request_indices, at.qo_tile_indices, at.kv_tile_indices, at.merge_indptr, at.o_indptr
    return [*head, *indices, at.kv_chunk_size, 0, values, at.block_valid_mask, 1, 1]


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def _self_check(heads: Heads) -> None:
    """The layout of a plan is not documented, so it is tried on each kind of heads."""

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
        out = q.new_empty(q.transpose(1, 2).shape)
        _run(out.flatten(0, 1), dense_call(q, k, v, page_table(q, k, mask, causal), causal, None))
        return out.cpu()

    generator, length, pads = torch.Generator().manual_seed(0), 2 * SPLIT + 50, 37
    q, k, v = (
        torch.randn(2, count, length, heads.size, generator=generator, device="cpu").to(heads.device, heads.dtype)
        for count in (heads.of_queries, heads.of_keys, heads.of_keys)
    )
    mask = torch.ones(2, 1, length, length, dtype=torch.bool, device=heads.device).tril()
    mask[1, ..., :pads] = False
    padded, steps = run(q, k, v, mask), [slice(at, at + 1) for at in (pads + 1, SPLIT + pads + 1, length - 1)]
    alone = run(q[1:, :, pads:], k[1:, :, pads:], v[1:, :, pads:], causal=True)
    decoded = (torch.equal(run(q[:, :, at], k, v, mask[:, :, at]), padded[:, at]) for at in steps)
    if not torch.allclose(padded, attention(q, k, v, mask, None, False, None).cpu(), rtol=0.03, atol=0.03):
        raise ArithmeticError("its results are wrong.")
    if not (torch.equal(alone[0], padded[1, pads:]) and all(decoded)):
        raise ArithmeticError("its bits follow the batch, the padding or the phase.")
