"""Shortens the generated kernels of inference on a GPU. In decode, most take only as long as their waits.

They start early, as ours do. Inductor's own option waits only for the node before a kernel, and here each kernel waits
before it touches any memory. A norm holds its row in registers, where it would read it in three loops. Short rows
get small programs, where Inductor would time larger ones on the first call, which may be a prompt's.
"""

import contextlib
import re
from typing import Any

from torch.fx import Graph

from bi_compile.kernels.pointwise.op import fence
from bi_compile.kernels.quantized.op import quantized_matmul
from bi_compile.kernels.runtime.private.core import patched
from bi_compile.kernels.runtime.private.inductor import V, config, hints, next_power_of_2, triton
from bi_compile.passes.nodes import calls, named, tensors
from bi_compile.passes.optimize.decode_steps import is_decode_step

LONGEST_HELD_ROW = 8192
SHORT_ROWS = 512  # the elements of a program that reduces such rows in a decode step
LONGEST_HEAD, HEADS = 256, 1024  # in any other step, the longest row that gets a fixed program, and that one's elements
MOST_PROGRAMS = 1024  # of a kernel that lets the next one start. That slows each program, and so a large launch
_START = re.compile(r"('launch_pdl': )False(.*?\ndef [\w.]+\([^\n]*\):\n)", re.DOTALL)
_WAIT = f"""\
    if tl.num_programs(0) * tl.num_programs(1) <= {MOST_PROGRAMS}:
        tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
"""


def tuned_for_inference(graph: Graph, is_inference: bool) -> contextlib.AbstractContextManager[None]:
    devices = {x.device for x in tensors(*graph.nodes) if x.is_cuda} if is_inference else ()
    if not devices:
        return contextlib.nullcontext()
    from bi_compile.kernels.runtime.chip import chip_of  # which imports Triton

    is_decode = is_decode_step(graph)  # it may be traced with so many rows that Inductor does not ask how they lie
    quantizes_rows = any(named(node).x_scales is not None for node in calls(graph, quantized_matmul))
    stock, is_persistent = triton.TritonKernel.codegen_kernel, triton.TritonKernel.should_use_persistent_reduction

    def codegen_kernel(kernel: Any, *args: Any, **kwargs: Any) -> str:
        if block := _fixed_block(kernel, is_decode, quantizes_rows):
            kernel.fixed_config = triton.FixedTritonConfig(block)
        code = stock(kernel, *args, **kwargs)
        return code if kernel.cooperative_reduction or _is_fence(kernel) else _with_early_launch(code)

    def holds_its_row(kernel: Any) -> bool:
        features = kernel.features
        is_row = kernel.inside_reduction and (is_decode or features.get_reduction_hint() == hints.ReductionHint.INNER)
        is_short = V.graph.sizevars.statically_known_leq(features.reduction_numel, LONGEST_HELD_ROW)
        return is_persistent(kernel) or (is_row and is_short and config.triton.persistent_reductions)

    is_able = all(chip_of(device).overlaps_launches for device in devices)
    changes = {"codegen_kernel": codegen_kernel, "should_use_persistent_reduction": holds_its_row}
    return patched([(triton.TritonKernel, *each) for each in changes.items()] * is_able)


def _is_fence(kernel: Any) -> bool:
    return any(origin.target is fence for each in kernel.features.scheduler_nodes() for origin in each.node.origins)


def _fixed_block(kernel: Any, is_decode: bool, quantizes_rows: bool) -> dict[str, int] | None:
    """To quantize a row takes a division for each element, and a thread's divisions do not overlap."""
    length = kernel.features.reduction_numel
    is_plain = kernel.persistent_reduction and [*kernel.numels] == ["x", "r0_"] and not kernel.cooperative_reduction
    if not (is_plain and length.is_Integer and length >= 32):
        return None
    size = next_power_of_2(int(length))
    if not is_decode:
        is_head = size <= LONGEST_HEAD and kernel.features.get_reduction_hint() == hints.ReductionHint.INNER
        return {"XBLOCK": HEADS // size, "num_warps": 4} if is_head else None
    if size <= SHORT_ROWS:
        return {"XBLOCK": SHORT_ROWS // size, "num_warps": 4}
    return {"XBLOCK": 1, "num_warps": min(size // 128, 32)} if quantizes_rows else None


def _with_early_launch(code: str) -> str:
    """One substitution, so that a kernel gets both the option and the wait, or neither."""
    return _START.sub(rf"\1True\2{_WAIT}", code, count=1)
