"""Has a compiled graph repeat its most frequent calls from their records, and not pass them through the dispatcher.

The way to a kernel takes longer than many kernels do, so the host would bound a model whose blocks are graphs.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from bi_compile.kernels.attention.call import with_summary
from bi_compile.kernels.attention.op import DENSE_ATTENTIONS
from bi_compile.kernels.matmul.activated_op import activated_matmul
from bi_compile.kernels.matmul.anchored_op import anchored_matmul
from bi_compile.kernels.matmul.op import matmul, sibling_matmul
from bi_compile.kernels.quantized.op import quantized_matmul, replaying_product
from bi_compile.kernels.runtime.library import KERNELS, NAMESPACE, PORTABLE
from bi_compile.kernels.runtime.private.core import patched
from bi_compile.kernels.runtime.private.inductor import ir, select_algorithm
from bi_compile.kernels.runtime.replay import replaying

Function = Callable[..., Any]


def _product(kernel: Function) -> Function:
    replay = replaying(lambda args, _: kernel(*args))
    return lambda *args: replay(args, {})


def _siblings(kernel: Function) -> Function:
    replay = replaying(lambda args, _, count, *rest: kernel(args[0], args[1 : 1 + count], args[1 + count :], *rest))
    return lambda a, matrices, biases, *rest: replay([a, *matrices, *biases], {}, len(matrices), *rest)


def _attention(kernel: Function) -> Function:
    """A record would summarize the mask at each call, where the graphs of one step can share its summary."""
    replay = replaying(lambda args, _: kernel(*args))

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, summary: Tensor | None, *rest: Any) -> Any:
        return replay((q, k, v, *with_summary(q, mask, summary), *rest), {})

    return attend


_DIRECT = {matmul: _product, anchored_matmul: _product, sibling_matmul: _siblings, activated_matmul: _siblings}
_DIRECT |= dict.fromkeys(DENSE_ATTENTIONS, _attention) | {quantized_matmul: replaying_product}
_DIRECT |= {PORTABLE[operator]: direct for operator, direct in _DIRECT.items()}
NAMES = {operator: f"{NAMESPACE}_{operator.overloadpacket.__name__}" for operator in _DIRECT}
ATTENTIONS = [NAMES[operator] for operator, direct in _DIRECT.items() if direct is _attention]

for _operator, _direct in _DIRECT.items():  # where generated code, also from a cache, finds a library's kernels
    setattr(select_algorithm.extern_kernels, NAMES[_operator], _direct(KERNELS[_operator]))


def calling_directly() -> contextlib.AbstractContextManager[None]:
    stock = ir.FallbackKernel.get_kernel_name

    def get_kernel_name(call: Any) -> str:
        is_direct = call.op_overload in NAMES and call.get_device().type in ("cpu", "cuda")
        return f"extern_kernels.{NAMES[call.op_overload]}" if is_direct else stock(call)

    return patched([(ir.FallbackKernel, "get_kernel_name", get_kernel_name)])
