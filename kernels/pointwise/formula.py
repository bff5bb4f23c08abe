"""The form in which a function is written once, to be printed for each device.

Every operation is exact or correctly rounded, so no compiler can move a bit of the result, however it folds or
vectorizes. Words are unsigned 32-bit integers that wrap around.
"""

import dataclasses
import functools
import inspect
import struct
from collections.abc import Callable, Iterator
from typing import Any, Literal

Type = Literal["float", "double", "word", "bool"]
Operand = Any  # a term, or a number that takes the type of the terms beside it


def _operator(operation: str, reflected: bool = False, result: Type | None = None) -> Callable[..., "Term"]:
    return lambda a, b: _term(operation, *((b, a) if reflected else (a, b)), result=result)


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    operation: str
    type: Type
    operands: tuple["Term", ...] = ()
    number: float = 0  # a constant's value, or an argument's place

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt", result="bool"), _operator("lt", True, "bool")
    equals = _operator("eq", result="bool")

    def __neg__(self) -> "Term":
        return _term("neg", self)

    def __abs__(self) -> "Term":
        return _term("abs", self)

    def __invert__(self) -> "Term":
        return _term("not", self)

    def bits(self) -> int:
        """Of a constant."""
        if self.type == "word":
            return int(self.number) % 2**32
        return int.from_bytes(struct.pack(">f" if self.type == "float" else ">d", self.number))


def _typed(operands: tuple[Operand, ...]) -> tuple[Term, ...]:
    kind: Type = next((each.type for each in operands if isinstance(each, Term)), "float")
    return tuple(each if isinstance(each, Term) else Term("constant", kind, number=each) for each in operands)


def _term(operation: str, *operands: Operand, result: Type | None = None) -> Term:
    terms = _typed(operands)
    if len({each.type for each in terms}) > 1:
        raise TypeError(f"{operation} has operands of the types {[each.type for each in terms]}")
    return Term(operation, result or terms[0].type, terms)


fma = functools.partial(_term, "fma")  # of floats
sqrt = functools.partial(_term, "sqrt")
copysign = functools.partial(_term, "copysign")
at_least, at_most = functools.partial(_term, "max"), functools.partial(_term, "min")  # a NaN on the left stays
to_bits, from_bits = functools.partial(_term, "bits", result="word"), functools.partial(_term, "bits", result="float")
to_double = functools.partial(_term, "convert", result="double")
to_float = functools.partial(_term, "convert", result="float")


def where(condition: Term, chosen: Operand, otherwise: Operand) -> Term:
    terms = _typed((chosen, otherwise))
    return Term("where", terms[0].type, (condition, *terms))


def rarely(condition: Term, chosen: tuple[Term, ...], otherwise: tuple[Term, ...]) -> list[Term]:
    """`where` for several values, as a branch: what only `chosen` needs is skipped unless an element takes it."""
    branch = Term("branch", "bool", (condition, *otherwise, *chosen))
    return [Term("result", each.type, (branch,), place) for place, each in enumerate(chosen)]


def horner(x: Term, coefficients: tuple[float, ...]) -> Term:
    """The polynomial whose lowest coefficient comes first."""
    total: Operand = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient) if x.type == "float" else total * x + coefficient
    return total


def arity(function: Callable[..., Term]) -> int:
    return len(inspect.signature(function).parameters)


class Printer:
    """Walks a function's terms in order. A subclass spells them in its language."""

    def __init__(self, function: Callable[..., Term]) -> None:
        self.lines: list[str] = []
        self.names: dict[Term, str] = {}
        self.result = self.name(function(*(Term("argument", "float", number=i) for i in range(arity(function)))))

    def name(self, term: Term) -> str:
        if term.operation in ("constant", "argument"):
            return self.leaf(term)
        if term.operation == "result":
            return f"{self.name(term.operands[0])}_{term.number}"
        if term not in self.names:
            operands = [] if term.operation == "branch" else [self.name(each) for each in term.operands]
            self.names[term] = name = f"t{len(self.lines)}"
            if operands:
                self.lines.append(self.statement(term, name, *operands))
            else:
                self._branch(name, *term.operands)
        return self.names[term]

    def _branch(self, name: str, condition: Term, *terms: Term) -> None:
        self.lines.append("")  # so that no other term takes this name
        taken, count = self.name(condition), len(terms) // 2
        for place, term in enumerate(terms[:count]):
            self.lines.append(self.variable(term.type, f"{name}_{place}", self.name(term)))
        outside = dict(self.names)
        self.lines.append(self.opening(name, taken))
        for place, term in enumerate(terms[count:]):
            self.lines.append(self.assignment(term.type, f"{name}_{place}", taken, self.name(term)))
        self.lines.append(self.closing(name))
        self.names = outside

    def __iter__(self) -> Iterator[str]:
        return filter(None, self.lines)

    leaf: Callable[..., str]
    statement: Callable[..., str]
    variable: Callable[..., str]
    opening: Callable[..., str]
    assignment: Callable[..., str]
    closing: Callable[..., str]
