"""Our additions to Inductor's lowerings."""

from typing import Any

import torch

from bi_compile.kernels.pointwise.op import fence, no_constant_fold, realize, round_to_dtype
from bi_compile.kernels.pointwise.printing import TO_BFLOAT16
from bi_compile.kernels.reduce.op import exact_sum
from bi_compile.kernels.runtime.private.core import OpOverload
from bi_compile.kernels.runtime.private.inductor import lowering, ops
from bi_compile.passes.inductor.sums import lower_exact_sum

# No GPU has 2^20 bytes of shared memory, so this is 0, which neither Triton nor the assembler can tell.
UNKNOWN_ZERO = "mov.u32 $0, %dynamic_smem_size; shr.u32 $0, $0, 20;"

lowering.register_lowering(exact_sum, type_promotion_kind=None)(lower_exact_sum)


@lowering.register_lowering(round_to_dtype, type_promotion_kind=None)
def _lower_round_to_dtype(x: Any) -> Any:
    """Down to the tensor's own type, and up again to the float32 in which a fused kernel holds it."""
    dtype, is_on_gpu = x.get_dtype(), x.get_device().type == "cuda"

    def rounded(v: Any) -> Any:
        if is_on_gpu and dtype == torch.bfloat16:
            wide = ops.to_dtype(v, torch.float32, src_dtype=dtype)
            return ops.inline_asm_elementwise(wide, asm=TO_BFLOAT16, constraints="=r,f", dtype=torch.float32)
        # With a `src_dtype`, the C++ generator would take one of the two for redundant.
        return ops.to_dtype(ops.to_dtype(v, dtype, use_compute_types=False), dtype)

    return lowering.make_pointwise(rounded)(x)


@lowering.register_lowering(fence, type_promotion_kind=None)
@lowering.register_lowering(realize, type_promotion_kind=None)
def _lower_realize(x: Any) -> Any:
    """Into a buffer, so that its readers do not compute it again."""
    copy = lowering.make_pointwise(lambda v: v)(x)
    copy.realize()
    return copy


@lowering.register_lowering(no_constant_fold, type_promotion_kind=None)
def _lower_no_constant_fold(x: Any) -> Any:
    """The same value, but on a GPU never a constant."""
    dtype = x.get_dtype()

    def less_zero(v: Any) -> Any:
        zero = ops.inline_asm_elementwise(ops.constant(0, torch.int32), asm=UNKNOWN_ZERO, dtype=torch.float32)
        return (ops.logical_xor if dtype == torch.bool else ops.sub)(v, ops.to_dtype(zero, dtype))

    return lowering.make_pointwise(less_zero)(x)


def is_generated(operator: OpOverload) -> bool:
    """Whether Inductor writes the operator's code, and does not call its eager kernel."""
    return operator in lowering.lowerings and operator not in lowering.fallbacks
