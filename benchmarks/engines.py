"""One attention call in each engine and in stock PyTorch: 32 heads of size 128 on 8 key heads, bfloat16."""

import functools
import importlib.util

import torch
from torch import Tensor

from benchmarks.timing import Row, captured, microseconds
from bi_compile.kernels.attention.flashinfer_op import flashinfer_paged_attention
from bi_compile.kernels.attention.paged_op import NO_WINDOW, paged_attention

# batch, queries, keys, and whether there is a mask
CALLS = {
    "decode, batch 1, KV 4096": (1, 1, 4096, True),
    "decode, batch 32, KV 4096": (32, 1, 4096, True),
    "causal prefill, 4 x 2048": (4, 2048, 2048, False),
    "padded prefill, 4 x 2048": (4, 2048, 2048, True),
}
PAGED = {"triton": paged_attention, "flashinfer": flashinfer_paged_attention}
PAGE, PAGED_KEYS = 16, 4096


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)


def left_padded(batch: int, queries: int, keys: int) -> Tensor:
    """Row i has 32 i pads."""
    real = torch.arange(keys, device="cuda") >= 32 * torch.arange(batch, device="cuda").view(-1, 1, 1, 1)
    return real.expand(-1, -1, queries, -1).tril(keys - queries)


def paged_decode(batch: int, engines: list[str]) -> Row:
    """As in `generate`, with the pages in a random order."""
    table = torch.randperm(batch * PAGED_KEYS // PAGE, device="cuda").view(batch, -1)
    shapes = (batch, 32, 128), *[(table.numel(), PAGE, 8, 128)] * 2
    heads = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]
    requests = table, torch.arange(batch + 1, device="cuda"), table.new_full((batch,), PAGED_KEYS)
    steps = [captured(functools.partial(PAGED[each], *heads, *requests, NO_WINDOW, None)) for each in engines]
    times = zip(engines, microseconds(steps, rounds=30), strict=True)
    return {"call": f"paged decode, batch {batch}, KV {PAGED_KEYS}"} | {f"{who}, µs": time for who, time in times}


@torch.no_grad()
def measure() -> list[Row]:
    engines = ["triton"] + ["flashinfer"] * bool(importlib.util.find_spec("flashinfer"))
    build = functools.partial(torch.compile, attend, fullgraph=True, dynamic=False)
    ways = [attend, *(build(backend="batch_invariant", options={"attention": engine}) for engine in engines)]
    rows: list[Row] = []
    for name, (batch, queries, keys, masked) in CALLS.items():
        sizes = (32, queries), (8, keys), (8, keys)
        heads = [torch.randn(batch, *size, 128, device="cuda", dtype=torch.bfloat16) for size in sizes]
        mask = left_padded(batch, queries, keys) if masked else None
        steps = [captured(functools.partial(way, *heads, mask)) for way in ways]
        times = microseconds(steps, rounds=30)
        columns = (f"{who}, µs" for who in ("stock", *engines))
        rows.append({"call": name, "ratio": times[1] / times[0]} | dict(zip(columns, times, strict=True)))
    return rows + [paged_decode(batch, engines) for batch in (1, 32)]
