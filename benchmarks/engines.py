"""One attention call in each engine and in stock PyTorch: 32 heads of size 128 on 8 key heads, bfloat16."""

import functools
import importlib.util

import torch
from torch import Tensor

from benchmarks.timing import Row, captured, microseconds

# batch, queries, keys, and whether there is a mask
CALLS = {
    "decode, batch 1, KV 4096": (1, 1, 4096, True),
    "decode, batch 32, KV 4096": (32, 1, 4096, True),
    "causal prefill, 4 x 2048": (4, 2048, 2048, False),
    "padded prefill, 4 x 2048": (4, 2048, 2048, True),
}


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)


def left_padded(batch: int, queries: int, keys: int) -> Tensor:
    """Row i has 32 i pads."""
    real = torch.arange(keys, device="cuda") >= 32 * torch.arange(batch, device="cuda").view(-1, 1, 1, 1)
    return real.expand(-1, -1, queries, -1).tril(keys - queries)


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
    return rows
