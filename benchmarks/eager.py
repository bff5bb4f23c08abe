"""The eager executor beside stock eager PyTorch, in wall time."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

import bi_compile
from benchmarks import models, peer
from benchmarks.timing import Row, Step, wall_microseconds
from benchmarks.workloads import CPU, GPU, Workload

ON_GPU = "Llama padded prefill, 8 x 512", "BERT-base, 64 x 128, bfloat16", "Llama decode, batch 1, no CUDA graphs"


def _under(mode: Callable[[], Any], step: Step) -> Step:
    def run() -> object:
        with mode():
            return step()

    return run


@torch.no_grad()
def _row(name: str, work: Workload, device: str) -> Row:
    model = models.build(work.model, work.dtype, device)
    step = work.step(model, model, work.batch, work.length)
    ours, stock = wall_microseconds([_under(bi_compile.set_batch_invariant_mode, step), step])
    row: Row = {"workload": name, "ratio": ours / stock, "ours, µs": ours, "stock, µs": stock}
    if device == "cuda" and peer.installed():
        with importlib.import_module(peer.NAME).set_batch_invariant_mode():
            (row[f"{peer.NAME}, µs"],) = wall_microseconds([step])
    return row


def on_gpu() -> list[Row]:
    return [_row(name, GPU[name], "cuda") for name in ON_GPU]


def on_cpu() -> list[Row]:
    return [_row(name, work, "cpu") for name, work in CPU.items()]
