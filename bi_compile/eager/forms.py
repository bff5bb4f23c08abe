"""The in-place and `out=` forms of an operator get their values from its functional form."""

import functools
from typing import Any

import torch
from torch import Tensor

from bi_compile.eager import evaluation
from bi_compile.eager.evaluation import Evaluator, Stock
from bi_compile.kernels.runtime.private import dispatcher
from bi_compile.kernels.runtime.private.core import OpOverload, schema

_FACTORY_OPTIONS = {"dtype", "layout", "device", "pin_memory"}


def _parameters(operator: OpOverload, without: Any = ()) -> list[tuple[str, bool]]:
    arguments = schema(operator).arguments
    return [(str(each.type), each.kwarg_only) for each in arguments if not each.is_out and each.name not in without]


@functools.cache
def functional_form(operator: OpOverload) -> OpOverload:
    """The operator itself if it has no other."""
    if not schema(operator).is_mutable or operator in evaluation.IN_PLACE:
        return operator
    name = schema(operator).name.partition("::")[2]
    name = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
    packet: Any = getattr(getattr(torch.ops, operator.namespace), name, None)
    forms = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    forms = [each for each in forms if not schema(each).is_mutable and dispatcher.is_dispatched(each)]
    for without in ((), _FACTORY_OPTIONS):
        for form in forms:
            if _parameters(form, without) == _parameters(operator, without):
                return form
    return operator


def is_exact(operator: OpOverload) -> bool:
    return evaluation.is_always_exact(functional_form(operator))


def evaluator(operator: OpOverload) -> Evaluator:
    if operator is torch.ops.aten.polygamma_.default:  # whose functional form has its arguments in the other order
        return lambda args, _: _written(args[0], torch.polygamma(args[1], args[0]))
    if (form := functional_form(operator)) is operator:
        return evaluation.evaluator(operator)
    evaluate = (lambda args, kwargs: form(*args, **kwargs)) if dispatcher.is_composite(form) else None
    evaluate = evaluate or evaluation.evaluator(form)
    outs = [each.name for each in schema(operator).arguments if each.is_out]
    names = {each.name for each in schema(form).arguments if each.kwarg_only}

    def in_place(args: Any, kwargs: dict[str, Any]) -> Any:
        result = evaluate(args, kwargs)
        if type(result) is Stock:
            return result
        if result.shape != args[0].shape:
            raise RuntimeError(
                f"output with shape {[*args[0].shape]} doesn't match the broadcast shape {[*result.shape]}"
            )
        return _written(args[0], result)

    def into_outs(args: Any, kwargs: dict[str, Any]) -> Any:
        targets = [kwargs[name] for name in outs]
        if form.overloadpacket is torch.ops.aten.arange and not targets[0].is_floating_point():
            return Stock(args)  # in which its decomposition ends
        given = {name: value for name, value in kwargs.items() if name not in outs}
        if "dtype" in names and given.get("dtype") is None:  # as for a sum or a factory
            given["dtype"] = targets[0].dtype
        if "device" in names:
            given["device"] = targets[0].device
        results = evaluate(args, given)
        if type(results) is Stock:
            return results
        for target, result in zip(targets, [results] if len(outs) == 1 else results, strict=True):
            if result is not None:
                _written(target if target.shape == result.shape else target.resize_(result.shape), result)
        return targets[0] if len(outs) == 1 else tuple(targets)

    return into_outs if outs else in_place


def _written(target: Tensor, result: Tensor) -> Tensor:
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {target.dtype}")
    if target.device != result.device:
        raise RuntimeError(f"Expected the output on {result.device}, but it is on {target.device}")
    return target.copy_(result)
