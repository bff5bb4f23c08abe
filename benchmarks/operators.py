"""Single operators on a CPU whose order is costly to fix, under both executors and over stock eager PyTorch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import bi_compile
from benchmarks.timing import Row, wall_microseconds

Function = Callable[..., Any]
VOCABULARY = 128_256


def _calls() -> dict[str, tuple[Function, Function, tuple[Tensor, ...]]]:
    """Our function, the stock one, and their operands."""
    torch.manual_seed(0)
    logits, table = torch.randn(8, VOCABULARY), torch.randn(50_000, 1024)
    alike: dict[str, tuple[Function, tuple[Tensor, ...]]] = {
        "index_add of 4,096 rows into 50,000 x 1,024": (
            lambda x, rows, terms: x.index_add(0, rows, terms),
            (table, torch.randint(50_000, (4096,)), torch.randn(4096, 1024)),
        ),
        "top 50 of 8 x 128,256 logits": (lambda x: x.topk(50), (logits,)),
        "sums of 10 million rows of 4": (lambda x: x.sum(1), (torch.randn(10**7, 4),)),
        "cdist of 1,000 x 384 and 2,000 x 384": (torch.cdist, (torch.randn(1000, 384), torch.randn(2000, 384))),
    }
    greedy = lambda x: bi_compile.sample(x, seed=0, position=0, temperature=0.0), lambda x: x.argmax(1), (logits,)
    calls = {name: (function, function, operands) for name, (function, operands) in alike.items()}
    return calls | {"greedy sample of 8 x 128,256 logits, over argmax": greedy}


def _row(name: str, ours: Function, stock: Function, operands: tuple[Tensor, ...]) -> Row:
    ways = (
        torch.compile(ours, backend="batch_invariant", fullgraph=True),
        bi_compile.set_batch_invariant_mode()(ours),
        stock,
    )
    compiled, eager, other = wall_microseconds([functools.partial(way, *operands) for way in ways], rounds=5)
    return {
        "workload": name,
        "compiled, ratio": compiled / other,
        "eager mode, ratio": eager / other,
        "stock, µs": other,
    }


def on_cpu() -> list[Row]:
    return [_row(name, *call) for name, call in _calls().items()]
