"""Shortens the generated kernels of a paged step. In decode, most take only as long as their waits.

They start early, as ours do. Inductor's own option waits only for the node before a kernel, and here each kernel waits
before it touches any memory. A norm holds its row in registers, where it would read it in three loops.
Other graphs are left alone, since such a launch costs the host more, and they may run without a CUDA graph.
"""

import contextlib
import re
from typing import Any

from torch.fx import Graph

from bi_compile.kernels.attention.paged_op import paged_attention
from bi_compile.kernels.attention.written_out_op import paged_written_out_attention
from bi_compile.kernels.runtime.private.core import patched
from bi_compile.kernels.runtime.private.inductor import V, config, triton
from bi_compile.passes.nodes import calls, value

LONGEST_HELD_ROW = 8192
_HEAD = re.compile(r"('launch_pdl': )False(.*?\ndef [\w.]+\([^\n]*\):\n)", re.DOTALL)
_WAIT = "    tl.extra.cuda.gdc_launch_dependents()\n    tl.extra.cuda.gdc_wait()\n"


def tuned_for_decode(graph: Graph) -> contextlib.AbstractContextManager[None]:
    devices = {
        value(node).device for node in calls(graph, paged_attention, paged_written_out_attention) if value(node).is_cuda
    }
    if not devices:
        return contextlib.nullcontext()
    from bi_compile.kernels.runtime.chip import chip_of  # which imports Triton

    stock, is_persistent = triton.TritonKernel.codegen_kernel, triton.TritonKernel.should_use_persistent_reduction

    def codegen_kernel(kernel: Any, *args: Any, **kwargs: Any) -> str:
        code = stock(kernel, *args, **kwargs)
        return code if kernel.cooperative_reduction else _with_early_launch(code)

    def holds_its_row(kernel: Any) -> bool:
        is_short = V.graph.sizevars.statically_known_leq(kernel.features.reduction_numel, LONGEST_HELD_ROW)
        return is_persistent(kernel) or (kernel.inside_reduction and is_short and config.triton.persistent_reductions)

    is_able = all(chip_of(device).overlaps_launches for device in devices)
    changes = {"codegen_kernel": codegen_kernel, "should_use_persistent_reduction": holds_its_row}
    return patched([(triton.TritonKernel, *each) for each in changes.items()] * is_able)


def _with_early_launch(code: str) -> str:
    """One substitution, so that a kernel gets both the option and the wait, or neither."""
    return _HEAD.sub(rf"\1True\2{_WAIT}", code, count=1)
