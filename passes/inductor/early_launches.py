"""Lets the generated kernels of a paged step start early, as ours do. In decode, most are as short as a launch.

Inductor's own option waits only for the node before a kernel. Here each kernel waits before it touches any memory.
Other graphs are left alone, since such a launch costs the host more, and they may run without a CUDA graph.
"""

import contextlib
import re
from typing import Any

from torch.fx import Graph

from bi_compile.kernels.attention.paged_op import paged_attention
from bi_compile.kernels.runtime.private.core import patched
from bi_compile.kernels.runtime.private.inductor import triton
from bi_compile.passes.nodes import calls, value

_HEAD = re.compile(r"('launch_pdl': )False(.*?\ndef [\w.]+\([^\n]*\):\n)", re.DOTALL)
_WAIT = "    tl.extra.cuda.gdc_launch_dependents()\n    tl.extra.cuda.gdc_wait()\n"


def launching_early(graph: Graph) -> contextlib.AbstractContextManager[None]:
    devices = {value(node).device for node in calls(graph, paged_attention) if value(node).is_cuda}
    if not devices:
        return contextlib.nullcontext()
    from bi_compile.kernels.runtime.chip import chip_of  # which imports Triton

    stock = triton.TritonKernel.codegen_kernel

    def codegen_kernel(kernel: Any, *args: Any, **kwargs: Any) -> str:
        code = stock(kernel, *args, **kwargs)
        return code if kernel.cooperative_reduction else _with_early_launch(code)

    is_able = all(chip_of(device).overlaps_launches for device in devices)
    return patched([(triton.TritonKernel, "codegen_kernel", codegen_kernel)] * is_able)


def _with_early_launch(code: str) -> str:
    """One substitution, so that a kernel gets both the option and the wait, or neither."""
    return _HEAD.sub(rf"\1True\2{_WAIT}", code, count=1)
