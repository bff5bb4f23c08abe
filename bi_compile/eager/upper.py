"""What the dispatcher calls above autograd: the intercepts, and the refusal of sparse and nested tensors."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bi_compile.eager import evaluation, forms, fusion, state
from bi_compile.eager.keys import (
    ABOVE_KERNELS,
    BELOW_UPPER,
    GPU_AUTOCAST,
    LAYOUT_KEYS,
    LAYOUTS,
    META,
    PLAIN,
    SUBCLASS,
    Kernel,
    has_other_layouts,
)
from bi_compile.eager.reporting import report_batch_statistics, report_uncovered, report_unportable
from bi_compile.kernels.matmul.op import matmul
from bi_compile.kernels.runtime.library import KERNELS, PORTABLE
from bi_compile.kernels.runtime.private import dispatcher
from bi_compile.kernels.runtime.private.core import OpOverload, schema
from bi_compile.kernels.runtime.private.dispatcher import LOWER, bits_of, excluding
from bi_compile.kernels.runtime.replay import replaying
from bi_compile.passes.audit.classify import Kind, name_of
from bi_compile.passes.audit.portability import AUTOCAST, LIBRARY, UNKNOWN
from bi_compile.passes.registry import INTERCEPTS, Rule, rule_for
from bi_compile.passes.rules.engines import ENGINES, tracing_for
from bi_compile.passes.rules.precision import rules_for, uses_tf32

aten = torch.ops.aten

# AOTAutograd traces other formulas for these than eager PyTorch has.
_TRACED_OTHERWISE = re.compile(r"batch_norm|upsample|shrink|margin_loss")
# Autograd has one formula for their gradients while it is traced, and another that first looks at the values.
_GRADIENTS_TRACED_OTHERWISE = re.compile(r"aten::(max|min|median|nanmedian|cumprod_?|prod|prod\.dim_int)")
# The lower key comes too late for these. A convolution has had its autocast, and these factories have run.
_CONVOLUTIONS = re.compile(r"aten::conv(_transpose)?[123]d")
_UNPORTABLE_FACTORIES = {"aten.kaiser_window": LIBRARY, "aten.range": UNKNOWN}


def upper_kernel(operator: OpOverload) -> Kernel | None:
    rule = rule_for(operator, INTERCEPTS)
    if rule is None and _TRACED_OTHERWISE.search(operator.name()) and not schema(operator).is_mutable:
        rule = dispatcher.traced_as(operator)
    if rule is not None and operator in (aten.native_batch_norm.default, aten.cudnn_batch_norm.default):
        rule = functools.partial(_batch_norm, rule)
    if rule is not None and operator is aten.scaled_dot_product_attention.default:
        rule = functools.partial(_attention, rule)
    if rule is None and schema(operator).is_mutable and rule_for(forms.functional_form(operator), INTERCEPTS):
        rule = functools.partial(_into_out, forms.evaluator(operator))
    if operator is aten._nested_tensor_from_mask_left_aligned.default:
        rule = _never
    if rule is not None:
        return _intercepting(operator, rule)
    if _CONVOLUTIONS.match(operator.name()) or name_of(operator) in _UNPORTABLE_FACTORIES:
        return _checking_portability(operator)
    if _GRADIENTS_TRACED_OTHERWISE.fullmatch(operator.name()):
        return _with_traced_gradient(_refusing_layouts(operator))
    has_layouts = dispatcher.has_kernel_for(operator, *LAYOUT_KEYS) and not dispatcher.is_composite(operator)
    computes = not fusion.is_pointwise(forms.functional_form(operator)) and not forms.is_exact(operator)
    return _refusing_layouts(operator) if has_layouts and computes else None


def _batch_norm(rule: Rule, x: Tensor, *args: Any) -> Any:
    if args[4] and x.shape[0] > 1:  # in training. An instance norm arrives as a batch of one
        report_batch_statistics()
    return rule(x, *args)


def _attention(rule: Rule, q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The result lies as the query does and is no view to autograd, as PyTorch's, whose callers count on that."""
    if dispatcher.is_transforming() and torch.is_grad_enabled():  # no autograd.Function can be applied from here
        tensors = [x for x in (q, *args) if isinstance(x, Tensor)]
        if any(x.requires_grad or torch.func.debug_unwrap(x).requires_grad for x in tensors):
            report_uncovered("aten.scaled_dot_product_attention", " with a gradient under torch.func")
            with state.suspended():
                return aten.scaled_dot_product_attention.default(q, *args, **kwargs)
    out = rule(q, *args, **kwargs)
    return _laid_out_like(q, out if out.requires_grad else out.detach())


def _laid_out_like(q: Tensor, out: Tensor) -> Tensor:
    return out.contiguous() if q.is_contiguous() else out


def _into_out(evaluate: evaluation.Evaluator, *args: Any, **kwargs: Any) -> Any:
    return evaluate(args, kwargs)


def _never(*_: object) -> bool:
    """Asked by nn.TransformerEncoder, which then keeps its padded tensors, as it does under torch.compile."""
    return False


def _intercepting(operator: OpOverload, rule: Rule) -> Kernel:
    redispatch, shortcut = dispatcher.redispatcher(operator), _shortcut(operator)
    casts = [bits_of(key) for key in ("AutocastCPU", "AutocastCUDA") if dispatcher.has_kernel_for(operator, key)]
    later = META | sum(casts)  # autocast calls the operator again

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not dispatcher.is_included(LOWER):
            if state.current() is None:
                return redispatch(keys & BELOW_UPPER, *args, **kwargs)
            with state.chosen(state.everywhere):
                return kernel(keys.add(LOWER), *args, **kwargs)
        bits, settings = keys.raw_repr(), dispatcher.stashed()
        if settings.portable and bits & GPU_AUTOCAST:
            report_uncovered("Autocast", obstacle=AUTOCAST)
        if shortcut and not bits & ~PLAIN and _needs_no_gradient(args):
            if shortcut is _layer or (settings.attention == ENGINES[0] and not settings.portable):
                return shortcut(args, kwargs, uses_tf32(args[0]), settings.portable and settings.uncovered)
        elif bits & LAYOUTS and state.current() is not None:
            return _uncovered_layout(operator, args, kwargs)
        if bits & later or (bits & SUBCLASS and dispatcher.is_faking()):
            return redispatch(keys & BELOW_UPPER, *args, **kwargs)
        if settings.attention == ENGINES[0] and not settings.portable:
            return rule(*args, **kwargs)
        with tracing_for(settings.attention), rules_for(settings.portable):
            return rule(*args, **kwargs)

    return kernel


def _shortcut(operator: OpOverload) -> Callable[..., Any] | None:
    """For the calls that a model makes most, where each step on the way to the kernel costs as much as its launch."""
    if operator is aten.scaled_dot_product_attention.default:
        rule: Any = rule_for(operator, INTERCEPTS)
        attend = replaying(lambda args, kwargs, *_: rule(*args, **kwargs).detach())  # a record cannot hold a copy
        return lambda args, *rest: _laid_out_like(args[0], attend(args, *rest))
    return _layer if operator is aten.linear.default else None


def _needs_no_gradient(args: Any) -> bool:
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args):
        return False
    return not dispatcher.in_forward_differentiation()


@replaying
def _layer(args: Any, _: object, tf32: bool, portability: object) -> Tensor:
    """For the usual call, where the rule of `linear` ends."""
    x, weight, bias = args[0], args[1], args[2] if len(args) == 3 else None
    dtype, shape = x.dtype, x.shape
    is_usual = weight.ndim == 2 and x.ndim and x.numel() and dtype is weight.dtype and dtype.is_floating_point
    if not is_usual or (bias is not None and (bias.ndim != 1 or bias.dtype is not dtype)):
        return rule_for(aten.linear.default, INTERCEPTS)(*args)  # type: ignore[misc]
    if portability:
        report_unportable(Kind.OURS, matmul, (x, weight, bias, dtype, tf32), {})
    multiply = KERNELS[PORTABLE[matmul] if portability else matmul]
    with excluding(ABOVE_KERNELS):
        out = multiply(x.reshape(-1, shape[-1]), weight.t(), bias, dtype, tf32)
        return out.view(*shape[:-1], out.shape[1])


def _with_traced_gradient(inner: Kernel) -> Kernel:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        before, result = args[0].grad_fn, inner(keys, *args, **kwargs)
        if result.grad_fn not in (None, before) and state.current() is not None and not keys.raw_repr() & SUBCLASS:
            result.grad_fn.register_prehook(dispatcher.pretend_to_trace)
        return result

    return kernel


def _refusing_layouts(operator: OpOverload) -> Kernel:
    """The kernels of sparse and nested tensors come before the lower key."""
    redispatch = dispatcher.redispatcher(operator)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if has_other_layouts(keys) and state.current() is not None:
            return _uncovered_layout(operator, args, kwargs)
        return redispatch(keys & BELOW_UPPER, *args, **kwargs)

    return kernel


def _checking_portability(operator: OpOverload) -> Kernel:
    redispatch, obstacle = dispatcher.redispatcher(operator), _UNPORTABLE_FACTORIES.get(name_of(operator))

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if (obstacle or keys.raw_repr() & GPU_AUTOCAST) and state.portability():
            report_uncovered(name_of(operator) if obstacle else "Autocast", obstacle=obstacle or AUTOCAST)
        return redispatch(keys & BELOW_UPPER, *args, **kwargs)

    return kernel


def _uncovered_layout(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    report_uncovered(name_of(operator), " of a sparse or nested tensor")
    with state.suspended():
        return operator(*args, **kwargs)
