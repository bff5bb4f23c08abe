"""One call of a functional operator, in the backend's steps: a rule, the audit, and what the numerics passes add."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bi_compile.eager import experts, fusion, state
from bi_compile.eager.optimizers import IN_PLACE
from bi_compile.eager.reporting import report_draw, report_uncovered, report_unportable
from bi_compile.kernels.attention.op import attention_backward
from bi_compile.kernels.pointwise.printing import ARITIES
from bi_compile.kernels.quantized.op import quantized_matmul, replaying_product
from bi_compile.kernels.runtime.library import KERNELS, PORTABLE
from bi_compile.kernels.runtime.private import dispatcher
from bi_compile.kernels.runtime.private.core import OpOverload, schema, tree_leaves
from bi_compile.passes.audit.classify import Kind, classify, draws, is_exact_for_any_operands, name_of
from bi_compile.passes.numerics.duplicate_writes import LAST_WRITES
from bi_compile.passes.numerics.rounding import CLAMPS, MAXIMA
from bi_compile.passes.programs import decomposition_of
from bi_compile.passes.registry import REWRITES, rule_for
from bi_compile.passes.rules.precision import rules_for

aten = torch.ops.aten
Evaluator = Callable[[Any, dict[str, Any]], Any]


class Stock(NamedTuple):
    """An evaluator's answer where PyTorch's own kernel gives the right bits from these arguments."""

    args: Any


def is_always_exact(operator: OpOverload) -> bool:
    is_watched = operator in LAST_WRITES or operator is aten.index.Tensor or rule_for(operator, REWRITES) is not None
    return not is_watched and operator.overloadpacket not in MAXIMA and is_exact_for_any_operands(operator)


def has_one_rounding(a: Any, b: Any, alpha: Any = 1) -> bool:
    """Whether PyTorch adds or multiplies these as IEEE 754 does. Beside 16 bits it may round a number first."""
    if alpha != 1 or not isinstance(a, Tensor) or (dtype := a.dtype).is_complex:
        return False
    if isinstance(b, Tensor):
        return b.dtype is dtype
    return dtype is torch.float32 and not isinstance(b, complex) if dtype.is_floating_point else isinstance(b, int)


def evaluator(operator: OpOverload) -> Evaluator:
    if operator in IN_PLACE:
        return lambda args, kwargs: IN_PLACE[operator](*args, **kwargs)
    if is_always_exact(operator):
        return lambda args, _: Stock(args)
    if draws(operator):
        return _drawing
    if operator in (aten.index_copy.default, aten.scatter.src):
        return lambda args, _: _last_write(operator, args)
    if operator is aten.index.Tensor:
        return lambda args, _: experts.picked(*args)
    general = _ours(operator) if operator in KERNELS else functools.partial(_by_the_rules, operator)
    if (fused := fusion.fuser(operator)) is None:
        return general

    def evaluate(args: Any, kwargs: dict[str, Any]) -> Any:
        result = fused(args, kwargs)
        return general(args, kwargs) if result is NotImplemented else Stock(args) if result is fusion.STOCK else result

    return evaluate


def _drawing(args: Any, kwargs: dict[str, Any]) -> Stock:
    report_draw(args, kwargs)
    return Stock(args)


def _ours(operator: OpOverload) -> Evaluator:
    """Attention's backward pass follows its forward pass and not the mode, since the two bases of logarithms differ."""
    usual = _kernel_of(operator)
    portable = usual if operator is attention_backward else _kernel_of(PORTABLE.get(operator, operator))

    def evaluate(args: Any, _: object) -> Any:
        if is_portable := state.portability():
            report_unportable(Kind.OURS, operator, args, {})
        with state.suspended():
            return (portable if is_portable else usual)(*args)

    return evaluate


def _kernel_of(operator: OpOverload) -> Callable[..., Any]:
    kernel: Any = experts.REPLACED.get(operator, KERNELS[operator])
    return replaying_product(kernel) if operator in (quantized_matmul, PORTABLE[quantized_matmul]) else kernel


def _by_the_rules(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if not any(isinstance(x, Tensor) for x in args):  # as in torch.div(7, 2)
        args = dispatcher.with_tensors(operator, args)
    only_selects = operator in LAST_WRITES or operator.overloadpacket in MAXIMA
    rule = rule_for(operator, REWRITES) if only_selects else decomposition_of(operator)
    is_portable = bool(state.portability())
    if rule is not None:
        with rules_for(is_portable):
            result = rule(*args, **kwargs)
        if result is not NotImplemented:
            return _with_own_memory(result, args) if not schema(operator).is_mutable else result
    kind = classify(operator, args, kwargs)
    is_real = not any(isinstance(x, complex) or (isinstance(x, Tensor) and x.is_complex()) for x in args)
    if kind is Kind.POINTWISE and operator.overloadpacket.__name__ in ARITIES and is_real:
        kind = Kind.UNCOVERED  # it could not be fused, and PyTorch's kernel has another formula
    if is_portable:
        report_unportable(kind, operator, args, kwargs)
    if kind is Kind.UNCOVERED and not (operator.namespace == "c10d" and dispatcher.in_backward_pass()):
        report_uncovered(name_of(operator))  # the sum of gradients over ranks belongs to no sample
    elif kind is Kind.EXTREME or operator.overloadpacket in (*CLAMPS, *MAXIMA):
        with state.suspended():
            results = operator(*args, **kwargs)
            for result in tree_leaves(results):
                if isinstance(result, Tensor) and result.is_floating_point():
                    result.add_(0.0)  # which makes a maximum of -0 into 0
        return results
    elif operator in LAST_WRITES:
        return _last_write(operator, args)
    return Stock(args)


def _last_write(operator: OpOverload, args: Any) -> Stock:
    with state.suspended():
        return Stock(LAST_WRITES[operator](*args))


def _with_own_memory(results: Any, args: Any) -> Any:
    """A rule may return its operand, which functionalization would copy."""
    if isinstance(results, tuple | list):
        return [_with_own_memory(each, args) for each in results]
    is_alias = isinstance(results, Tensor) and any(
        isinstance(x, Tensor) and dispatcher.aliases(results, x) for x in args
    )
    return results.clone() if is_alias else results
