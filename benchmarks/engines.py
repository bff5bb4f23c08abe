"""One attention call in each engine and in stock PyTorch: 32 heads of size 128 on 8 key heads, bfloat16."""

import functools
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.timing import Row, Step, captured, microseconds
from benchmarks.turns import Job, Measure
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


def _engines() -> list[str]:
    return ["triton"] + ["flashinfer"] * bool(importlib.util.find_spec("flashinfer"))


def _compiled(engine: str) -> Callable[..., Tensor]:
    options = {"attention": engine}
    return torch.compile(attend, backend="batch_invariant", fullgraph=True, dynamic=False, options=options)


def _heads(batch: int, queries: int, keys: int) -> list[Tensor]:
    sizes = (32, queries), (8, keys), (8, keys)
    return [torch.randn(batch, *size, 128, device="cuda", dtype=torch.bfloat16) for size in sizes]


def _row(everyone: list[str], times: list[float]) -> Row:
    ratio: Row = {"ratio": times[1] / times[0]} if everyone[0] == "stock" else {}
    return ratio | {f"{who}, µs": time for who, time in zip(everyone, times, strict=True)}


def _forward(batch: int, queries: int, keys: int, masked: bool) -> Measure:
    operands = *_heads(batch, queries, keys), left_padded(batch, queries, keys) if masked else None
    steps = [captured(functools.partial(way, *operands)) for way in (attend, *map(_compiled, _engines()))]
    return lambda: [_row(["stock", *_engines()], microseconds(steps, rounds=30))]


def passes(way: Callable[..., Tensor], heads: list[Tensor]) -> list[Step]:
    """The forward pass of training, and both passes. A backward pass cannot be captured without its forward pass."""
    gradient = torch.randn_like(heads[0])

    @torch.enable_grad()
    def step(backward: bool) -> object:
        leaves = [each.detach().requires_grad_() for each in heads]
        out = way(*leaves, None)
        return torch.autograd.grad(out, leaves, gradient) if backward else out

    return [functools.partial(step, backward) for backward in (False, True)]


def _backward(batch: int, length: int) -> Measure:
    heads = _heads(batch, length, length)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        steps = [captured(step) for step in passes(attend, heads)]
    steps += [captured(step) for step in passes(_compiled("triton"), heads)]

    def measure() -> list[Row]:
        times = microseconds(steps, rounds=30)
        backward = [both - forward for forward, both in zip(times[::2], times[1::2], strict=True)]
        return [_row(["stock", "triton"], backward)]

    return measure


def _paged_decode(batch: int) -> Measure:
    """As in `generate`, with the pages in a random order."""
    table = torch.randperm(batch * PAGED_KEYS // PAGE, device="cuda").view(batch, -1)
    shapes = (batch, 32, 128), *[(table.numel(), PAGE, 8, 128)] * 2
    heads = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]
    requests = table, torch.arange(batch + 1, device="cuda"), table.new_full((batch,), PAGED_KEYS)
    steps = [captured(functools.partial(PAGED[each], *heads, *requests, NO_WINDOW, None)) for each in _engines()]
    return lambda: [_row(_engines(), microseconds(steps, rounds=30))]


JOBS: dict[str, Job] = {
    **{name: functools.partial(_forward, *call) for name, call in CALLS.items()},
    "causal backward, 4 x 2048": functools.partial(_backward, 4, 2048),
    **{f"paged decode, batch {batch}, KV {PAGED_KEYS}": functools.partial(_paged_decode, batch) for batch in (1, 32)},
}
