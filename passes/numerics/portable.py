"""Gives each of our kernels the CPU's arithmetic."""

from torch.fx import Graph

from bi_compile.kernels.runtime.library import PORTABLE
from bi_compile.passes.nodes import calls


def take_portable_kernels(graph: Graph) -> None:
    """matmul(a, b, ...)  ->  portable_matmul(a, b, ...)"""
    for node in calls(graph, *PORTABLE):
        node.target = PORTABLE[node.target]
