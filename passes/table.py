"""The rule tables. A rule is plain PyTorch with the signature of the ATen operator that it stands for."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._ops import OpOverload

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

REWRITES: dict[OpOverload, Rule] = {}
INTERCEPTS: dict[OpOverload, Rule] = {}


def rewrites(*operators: OpOverload) -> Callable[[R], R]:
    """Replace operators below autograd, in forward and backward graphs. A rule declines with NotImplemented."""
    return _entering(REWRITES, operators)


def intercepts(*operators: OpOverload) -> Callable[[R], R]:
    """Replace composite operators above autograd, before their shapes can pick a decomposition."""
    return _entering(INTERCEPTS, operators)


def _entering(table: dict[OpOverload, Rule], operators: tuple[OpOverload, ...]) -> Callable[[R], R]:
    def enter(rule: R) -> R:
        for operator in operators:
            if table.setdefault(operator, rule) is not rule:
                raise ValueError(f"{operator} has two rules")
        return rule

    return enter
