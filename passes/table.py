"""The rule tables. A rule is plain PyTorch with the signature of the ATen operator that it stands for."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

REWRITES: dict[OpOverload, Rule] = {}
FOREIGN_REWRITES: dict[str, Rule] = {}
INTERCEPTS: dict[OpOverload, Rule] = {}


def rewrites(*operators: OpOverload) -> Callable[[R], R]:
    """Replace operators below autograd, in forward and backward graphs. A rule declines with NotImplemented."""
    return _entering(REWRITES, operators)


def intercepts(*operators: OpOverload) -> Callable[[R], R]:
    """Replace composite operators above autograd, before their shapes can pick a decomposition."""
    return _entering(INTERCEPTS, operators)


def rewrites_foreign(name: str) -> Callable[[R], R]:
    """As `rewrites`, for `namespace::name` of a library that may not have been imported."""
    return _entering(FOREIGN_REWRITES, (name,))


def all_rewrites() -> dict[OpOverload, Rule]:
    found = {
        name: getattr(getattr(torch.ops, name.split("::")[0]), name.split("::")[1], None) for name in FOREIGN_REWRITES
    }
    return REWRITES | {packet.default: FOREIGN_REWRITES[name] for name, packet in found.items() if packet is not None}


def _entering(table: dict[Any, Rule], operators: tuple[Any, ...]) -> Callable[[R], R]:
    def enter(rule: R) -> R:
        for operator in operators:
            if table.setdefault(operator, rule) is not rule:
                raise ValueError(f"{operator} has two rules")
        return rule

    return enter
