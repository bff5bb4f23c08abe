"""Writes a function's graph before and after the rewrite into a folder: `python inspect_graphs.py FOLDER`."""

import sys

import depyf
import torch


@torch.compile(backend="batch_invariant", fullgraph=True)
def scores(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(x, weight).softmax(-1)


# A graph that comes from the cache is not rewritten again, and so not shown.
with depyf.prepare_debug(sys.argv[1]), torch.compiler.config.patch(force_disable_caches=True):
    scores(torch.randn(4, 8), torch.randn(3, 8))
