"""The CPU's vectors, which Inductor's cache of graphs does not ask about.

A loop that was written for 16 lanes and is built for 8 leaves half of its elements out, with no error.
"""

import platform
from collections.abc import Sequence
from typing import Any

import torch

from bi_compile.kernels.runtime.private.inductor import cpu_vec_isa


def vector_instructions(inputs: Sequence[Any]) -> tuple[str, str]:
    """Inductor's own choice takes seconds of trial builds, which a GPU's graph seldom needs."""
    is_for_a_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in inputs)
    chosen = torch.backends.cpu.get_cpu_capability() if is_for_a_gpu else str(cpu_vec_isa.pick_vec_isa())
    return platform.machine(), chosen
