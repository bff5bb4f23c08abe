"""Inductor's decompositions, with our rules in their place."""

from typing import Any

from bi_compile.kernels.runtime.private.core import OpOverload
from bi_compile.kernels.runtime.private.tables import select_decomp_table
from bi_compile.passes.registry import REWRITES, Rule, present


def decompositions() -> dict[OpOverload, Rule]:
    stock = select_decomp_table()
    return stock | {operator: _or_else(rule, stock.get(operator)) for operator, rule in present(REWRITES).items()}


def _or_else(rule: Rule, stock: Rule | None) -> Rule:
    def apply(*args: Any, **kwargs: Any) -> Any:
        result = rule(*args, **kwargs)
        return stock(*args, **kwargs) if result is NotImplemented and stock is not None else result

    return apply
