"""Attention over a table of the keys that some query sees. This is the form in which FlashInfer is called."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bi_compile.kernels.attention import paged_op
from bi_compile.kernels.attention.op import QKV, check_attention, empty_result
from bi_compile.kernels.runtime.checks import require, same_device, shaped, typed
from bi_compile.kernels.runtime.library import define, define_in_aten

HEAD_SIZES = (64, 128, 256)


class EngineError(RuntimeError):
    """The FlashInfer engine cannot be used."""

    def __init__(self, reason: str) -> None:
        super().__init__(f'{reason}\nThe default engine is not affected: pass options={{"attention": "triton"}}.')


def obstacle(q: Tensor, v: Tensor) -> str | None:
    """Why FlashInfer cannot serve these heads. No size of the batch or the sequence, and no mask, is asked."""
    if not q.is_cuda:
        return f"it is on the {q.device.type}"
    if q.dtype not in (torch.bfloat16, torch.float16):
        return f"it is in {q.dtype}"
    if int(q.shape[-1]) not in HEAD_SIZES or v.shape[-1] != q.shape[-1]:
        return f"its head sizes are {q.shape[-1]} and {v.shape[-1]}"
    return None


@define_in_aten("(Tensor q, Tensor k, Tensor? mask, bool causal) -> Tensor[]")
def page_table(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> list[Tensor]:
    """The fields of `Requests` for the batch's rows, and if needed each row's mask over its pages, as bits.

    A page is one key of a contiguous `k`. Keys that no query of the row sees get none, which takes out the padding.
    """
    (batch, _, queries, _), (_, heads, keys, _) = q.shape, k.shape
    if causal and not statically_known_true(queries == keys):  # FlashInfer's own diagonal ends at the last key
        mask = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=q.device).tril()
    elif mask is None:
        mask = torch.ones(1, 1, 1, keys, dtype=torch.bool, device=q.device)
    mask = mask[:, 0].expand(batch, -1, -1)
    seen = mask.any(1)
    counts, places = seen.sum(1), torch.arange(keys, device=q.device).expand(batch, -1)
    chosen = places.new_zeros(batch, keys + 1).scatter(1, torch.where(seen, seen.cumsum(1), 0), places)[:, 1:]
    rows = torch.arange(batch + 1, device=q.device)
    table = [chosen + rows[:-1, None] * (heads * keys), rows * queries, counts]
    if statically_known_true(mask.shape[1] == 1):
        return table

    bits, width = torch.arange((queries * keys + 7) // 8 * 8, device=q.device), counts[:, None].clamp(min=1)
    key = chosen[rows[:-1, None], bits % width]
    visible = mask[rows[:-1, None], (bits // width).clamp(max=queries - 1), key].view(batch, -1, 8)
    return [*table, (visible.int() << torch.arange(8, device=q.device)).sum(-1).to(torch.uint8)]


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, table: list[Tensor], causal: bool, _: object) -> None:
    """FlashInfer builds a kernel for each dtype and head size, and the engine tries it before its first use."""
    check_attention(q, k, v, mask, None, causal)
    shaped("v", v, *k.shape)
    require(mask is None or (mask.dtype == torch.bool and mask.shape[1] == 1), "one mask of dtype bool for all heads")
    require(len(table) in (0, 3, 4), "a table of 0, 3 or 4 parts")
    same_device(q, *table)
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    shapes = (batch, keys), (batch + 1,), (batch,), (batch, (queries * keys + 7) // 8)
    for place, part in enumerate(table):
        typed(f"table[{place}]", part, [torch.uint8 if place == 3 else torch.long])
        shaped(f"table[{place}]", part, *shapes[place])


@define(f"({QKV}, Tensor? mask, Tensor[] table, bool causal, float? scale) -> Tensor", empty_result, _check)
def flashinfer_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, table: list[Tensor], causal: bool, scale: float | None
) -> Tensor:
    """As `attention`, for a boolean mask that all heads share. `table` is its `page_table`, or empty.

    Order: FlashInfer's FA2 kernel with one query tile for every size, and splits of one size from the first key seen.
    """
    from bi_compile.kernels.attention import flashinfer_engine

    out = empty_result(q, k, v)
    if not k.numel():
        return out.zero_()
    if out.numel():
        call = flashinfer_engine.dense_call(q, k, v, table or page_table(q, k, mask, causal), causal, scale)
        flashinfer_engine.attention_into(out.flatten(0, 1), call)
    return out


def _check_pages(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
    paged_op.check_attention(q, k, v, *rest)
    shaped("value_pages", v, *k.shape)
    require(rest[3] == paged_op.NO_WINDOW, "no window, since FlashInfer would count its splits from the window's start")


@define(paged_op.SCHEMA, paged_op.empty_result, _check_pages)
def flashinfer_paged_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    """As `paged_attention`, with the bits of `flashinfer_attention`."""
    from bi_compile.kernels.attention import flashinfer_engine

    paged_op.require_dense(k, v)
    out, (table, starts, lengths, _, scale) = paged_op.empty_result(q, k, v), rest
    if out.numel():
        requests = paged_op.Requests(table, starts, lengths)
        flashinfer_engine.attention_into(out, flashinfer_engine.Call(q, k, v, requests, None, True, scale))
    return out


@define("(Tensor gradient) -> Tensor", lambda x: x.new_empty(()))
def refused_gradient(*_: Tensor) -> NoReturn:
    raise EngineError("The FlashInfer engine has no backward pass.")
