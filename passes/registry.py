"""The rule tables. A rule is plain PyTorch with the signature of the ATen operator that it stands for."""

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from bi_compile.kernels.runtime.checks import Unmet, naming_operands
from bi_compile.kernels.runtime.private.core import OpOverload, schema

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)
Operator = OpOverload | str  # `namespace::name` stands for one that only a library or some builds of PyTorch have

REWRITES: dict[Operator, Rule] = {}
INTERCEPTS: dict[Operator, Rule] = {}
are_rules_traced = contextvars.ContextVar("are_rules_traced", default=False)  # while AOTAutograd applies them


def rewrites(*operators: Operator) -> Callable[[R], R]:
    """Replace operators below autograd, in forward and backward graphs. A rule declines with NotImplemented."""
    return _entering(REWRITES, operators)


def intercepts(*operators: Operator) -> Callable[[R], R]:
    """Replace composite operators above autograd, before their shapes can pick a decomposition."""
    return _entering(INTERCEPTS, operators)


def present(table: dict[Operator, Rule]) -> dict[OpOverload, Rule]:
    """The rules for the operators that exist by now."""
    found = {_overload(operator): rule for operator, rule in table.items()}
    return {operator: _in_the_name_of(operator, rule) for operator, rule in found.items() if operator is not None}


def rule_for(operator: OpOverload, table: dict[Operator, Rule]) -> Rule | None:
    rule = table.get(operator) or table.get(operator.name())
    return rule and _in_the_name_of(operator, rule)


def _in_the_name_of(operator: OpOverload, rule: Rule) -> Rule:
    def apply(*args: Any, **kwargs: Any) -> Any:
        try:
            return rule(*args, **kwargs)
        except Unmet as unmet:
            raise naming_operands(schema(operator), unmet, args) from None

    return apply


def _overload(operator: Operator) -> OpOverload | None:
    if not isinstance(operator, str):
        return operator
    namespace, name = operator.split("::")
    return getattr(getattr(getattr(torch.ops, namespace), name, None), "default", None)


def _entering(table: dict[Operator, Rule], operators: tuple[Operator, ...]) -> Callable[[R], R]:
    def enter(rule: R) -> R:
        for operator in operators:
            if table.setdefault(operator, rule) is not rule:
                raise ValueError(f"{operator} has two rules")
        return rule

    return enter
