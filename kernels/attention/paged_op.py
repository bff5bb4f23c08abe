"""Causal attention for many requests at once, whose keys lie in pages. It has the bits of the dense operator."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bi_compile.kernels.attention.call import Call, Operands
from bi_compile.kernels.attention.op import is_in_chains, on_cpu
from bi_compile.kernels.runtime.checks import floats, require, same_device, shaped, typed
from bi_compile.kernels.runtime.library import define, on_gpu

NO_WINDOW = 2**30  # more keys than any request has


class Requests(NamedTuple):
    """All in int64. Their values are data, so one CUDA graph serves any lengths."""

    table: Tensor  # [R, pages]: the pages of each request, in the order of its keys
    starts: Tensor  # [R + 1]: where each request's queries begin. They rise from 0 to the number of queries
    lengths: Tensor  # [R]: the keys of each request. The last of them are those of its queries


def _check_pages(x: Tensor, key_pages: Tensor, value_pages: Tensor, *indices: Tensor) -> None:
    floats(x, key_pages, value_pages)
    same_device(x, *indices)
    for each in indices:
        typed("each index", each, [torch.long])
    require(x.ndim == 3 and key_pages.ndim == value_pages.ndim == 4, "tokens of 3 dimensions and pages of 4")
    require(all(key_pages.shape) and all(value_pages.shape), "pages that are not empty")
    shaped("key_pages", key_pages, *value_pages.shape[:3], x.shape[2])


def require_dense(*pages: Tensor) -> None:
    if not all(each.is_contiguous() for each in pages):
        raise RuntimeError("bi_compile's paged attention expected contiguous pages")


def _check_write(key_pages: Tensor, value_pages: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
    _check_pages(k, key_pages, value_pages, slots)
    floats(k, v)
    shaped("slots", slots, k.shape[0])
    shaped("k", k, k.shape[0], *key_pages.shape[2:])
    shaped("v", v, k.shape[0], *value_pages.shape[2:])


@define(
    "(Tensor(a!) key_pages, Tensor(b!) value_pages, Tensor k, Tensor v, Tensor slots) -> ()",
    lambda *_: None,
    _check_write,
)
def write_pages(key_pages: Tensor, value_pages: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
    """Copies k and v [T, Hkv, size] into pages [P, page, Hkv, size]. Slots count tokens from the first page's start.

    A slot that is named twice holds either token, or a mix. Padding should be given one that nothing reads.
    """
    require_dense(key_pages, value_pages)
    if not on_gpu(k):
        for pages, x in ((key_pages, k), (value_pages, v)):
            pages.flatten(0, 1).index_copy_(0, slots, x)
    elif len(slots):
        from bi_compile.kernels.attention import paged_gpu

        paged_gpu.write((key_pages, value_pages, k, v, slots.contiguous()))


def check_attention(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, starts: Tensor, lengths: Tensor, *rest: Any
) -> None:
    _check_pages(q, k, v, table, starts, lengths)
    require(q.shape[1] % k.shape[2] == 0, "the number of heads in the pages to divide that in q")
    require(table.ndim == 2 and all(table.shape), "a table of shape [requests, pages] that is not empty")
    shaped("starts", starts, table.shape[0] + 1)
    shaped("lengths", lengths, table.shape[0])
    require(0 < rest[0] <= NO_WINDOW, "a window of 1 to 2**30 keys")


def empty_result(q: Tensor, key_pages: Tensor, value_pages: Tensor, *_: object) -> Tensor:
    return q.new_empty(*q.shape[:2], value_pages.shape[3])


OPERANDS = f"Tensor q, Tensor key_pages, Tensor value_pages, Tensor {', Tensor '.join(Requests._fields)}, SymInt window"
SCHEMA = f"({OPERANDS}, float? scale) -> Tensor"


@define(SCHEMA, empty_result, check_attention)
def paged_attention(
    q: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    table: Tensor,
    starts: Tensor,
    lengths: Tensor,
    window: int,
    scale: float | None,
    *,
    portable: bool = False,
) -> Tensor:
    """For q [T, H, D], a result [T, H, Dv]. A query sees its own key and the `window` - 1 before it.

    A request of length 0 is padding, and its queries give zeros.
    Order: that of `attention` over the whole request, whatever the page size, the pages and the other requests.
    """
    require_dense(key_pages, value_pages)
    out, requests = empty_result(q, key_pages, value_pages), [x.contiguous() for x in (table, starts, lengths)]
    q, k, v = (x.transpose(1, 2) for x in (q[None], key_pages, value_pages))
    call = Call.of(Operands(q, k, v, None, None, True, scale))
    if out.numel() and on_gpu(q):
        from bi_compile.kernels.attention import paged_gpu, portable_gpu

        attend = portable_gpu.attend_pages if is_in_chains(q, portable) else paged_gpu.attend
        attend((out, *call[:3], *requests), window, call.scale)
    elif out.numel():
        on_cpu("attention/cpu_forward", call, out, None, *requests, window=window)
    return out
