"""Single operators whose order is costly to fix, under both executors and over stock eager PyTorch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import bi_compile
from benchmarks import peer
from benchmarks.timing import Row, Step, captured, microseconds, wall_microseconds
from benchmarks.turns import Job, Measure

Function = Callable[..., Any]
VOCABULARY = 128_256
REPEATS = 10  # of a call in one CUDA graph, whose launch takes longer than a small kernel


class Call(NamedTuple):
    function: Function
    shapes: list[tuple[int, ...]]
    dtype: torch.dtype = torch.float32
    peers: str | None = None  # the name of their function


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)


GPU = {
    **{f"top 50 of {n} x 128,256 logits": Call(lambda x: x.topk(50), [(n, VOCABULARY)]) for n in (1, 64)},
    "cumsum of 4 x 128,256": Call(lambda x: x.cumsum(1), [(4, VOCABULARY)]),
    **{
        f"RMSNorm of {n:,} x 4,096, bfloat16": Call(
            _rms_norm, [(n, 4096), (4096,)], torch.bfloat16, "rms_norm_batch_invariant"
        )
        for n in (1, 64, 16384)
    },
    **{
        f"log-softmax of {n:,} x 128,256": Call(lambda x: x.log_softmax(1), [(n, VOCABULARY)], peers="log_softmax")
        for n in (1, 64, 1024)
    },
}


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


def _ways(ours: Function, stock: Function) -> dict[str, Function]:
    compiled = torch.compile(ours, backend="batch_invariant", fullgraph=True)
    return {"compiled": compiled, "eager mode": bi_compile.set_batch_invariant_mode()(ours), "stock": stock}


def _row(times: dict[str, float]) -> Row:
    ratios = {f"{who}, ratio": time / times["stock"] for who, time in times.items() if who != "stock"}
    return ratios | {"stock, µs": times["stock"]}


def _on_cpu(name: str, ours: Function, stock: Function, operands: tuple[Tensor, ...]) -> Row:
    steps = {who: functools.partial(way, *operands) for who, way in _ways(ours, stock).items()}
    return {"workload": name} | _row(dict(zip(steps, wall_microseconds([*steps.values()], rounds=5), strict=True)))


def _on_gpu(name: str) -> Measure:
    torch.manual_seed(0)
    call = GPU[name]
    operands = [torch.randn(shape, device="cuda", dtype=call.dtype) for shape in call.shapes]
    ways = _ways(call.function, call.function) | {"stock compiled": torch.compile(call.function, fullgraph=True)}
    ways |= peer.kernels(call.peers) if call.peers else {}

    def repeated(way: Function) -> Step:
        return lambda: [way(*operands) is None for _ in range(REPEATS)]

    def measure() -> list[Row]:
        return [_row({who: time / REPEATS for who, time in zip(ways, microseconds(steps), strict=True)})]

    steps = [captured(repeated(way)) for way in ways.values()]
    return measure


def on_cpu() -> list[Row]:
    return [_on_cpu(name, *call) for name, call in _calls().items()]


JOBS: dict[str, Job] = {name: functools.partial(_on_gpu, name) for name in GPU}
