"""What the dispatcher calls below autograd, for each operator that is not exact."""

import functools
import re
from typing import Any

import torch
from torch import Tensor
from torch.library import fallthrough_kernel

from bi_compile.eager import evaluation, forms
from bi_compile.eager.keys import (
    ABOVE_KERNELS,
    ABOVE_RULES,
    META,
    OTHER_DEVICES,
    Kernel,
)
from bi_compile.eager.reporting import report_uncovered
from bi_compile.kernels.runtime.private import dispatcher
from bi_compile.kernels.runtime.private.core import OpOverload
from bi_compile.kernels.runtime.private.dispatcher import excluding
from bi_compile.passes.audit.classify import name_of

aten = torch.ops.aten

# Their composite kernels compute nothing themselves. Those of `_foreach_` take one tensor at a time.
_ONLY_CALL_OTHERS = re.compile(r"prims::|aten::(_foreach_|allclose$|_pack_padded_sequence$)")
_FREQUENT = {
    getattr(aten, name).Tensor: getattr(Tensor, name) for name in ("add", "sub", "mul", "add_", "sub_", "mul_")
}  # the methods are quicker than the operators


def lower_kernel(operator: OpOverload) -> Kernel | None:
    """None leaves the operator to its composite kernel, whose calls come back here."""
    if dispatcher.is_composite(operator):
        return None
    if forms.is_exact(operator) and operator not in dispatcher.TENSOR_FORMS:
        if not dispatcher.has_kernel_for(operator, "BackendSelect"):  # whose kernel would call a fallthrough
            return fallthrough_kernel
        if dispatcher.has_kernel_for(operator, "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"):
            return _in_its_steps(operator) if operator is aten._to_copy.default else None
    if _ONLY_CALL_OTHERS.match(operator.name()) and dispatcher.has_kernel_for(operator, "CompositeExplicitAutograd"):
        return _in_its_steps(operator) if operator.namespace == "prims" else None
    call, method = dispatcher.caller(operator), _FREQUENT.get(operator)
    evaluator = functools.cache(lambda: forms.evaluator(operator))

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if method and not kwargs and evaluation.has_one_rounding(*args):
            with excluding(ABOVE_KERNELS):
                return method(*args)
        if not (elsewhere := keys.raw_repr() & OTHER_DEVICES):
            with excluding(ABOVE_RULES):
                result = evaluator()(args, kwargs)
            if type(result) is not evaluation.Stock:
                return result
            args = result.args
        elif not elsewhere & META:
            report_uncovered(name_of(operator), " on a device other than a CPU or a CUDA GPU")
        with excluding(ABOVE_KERNELS):
            return call(*args, **kwargs)

    return kernel


def _in_its_steps(operator: OpOverload) -> Kernel:
    """For one whose composite kernel, given meta tensors, reaches a meta kernel that calls the operator again."""
    steps = dispatcher.composite_kernel(operator, dispatcher.DispatchKey.CompositeExplicitAutograd)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not keys.raw_repr() & META:
            return steps(keys, *args, **kwargs)
        with excluding(ABOVE_KERNELS):
            return operator(*args, **kwargs)

    return kernel
