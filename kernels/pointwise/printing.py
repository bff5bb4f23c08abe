"""Prints a function for Triton and for C++. Inductor's kernels and the eager executor's hold the same text."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

from bi_compile.kernels.pointwise.formula import Printer, Term, Type, arity
from bi_compile.kernels.pointwise.functions import FROM_LIBRARY, FUNCTIONS

ARITIES = {name: arity(function) for name, function in FUNCTIONS.items()} | FROM_LIBRARY
# The upper half of this pair is the rounded float32. One value alone would go through a unit that is four times slower.
TO_BFLOAT16 = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"


def _from_library(name: str, prefix: str, *operands: str) -> str:
    if name == "sigmoid":
        return f"(1 / (1 + {prefix}exp(-{operands[0]})))"
    return f"(1 / {prefix}sqrt({operands[0]}))" if name == "rsqrt" else f"{prefix}{name}({', '.join(operands)})"


def triton_call(name: str, in_float64: bool, *operands: str) -> str:
    """Ours are in PTX, in which no compiler flushes a subnormal or fuses a rounded multiplication."""
    operands = tuple(f"tl.cast({each}, tl.float{64 if in_float64 else 32})" for each in operands)
    if in_float64 or name in FROM_LIBRARY:
        return _from_library(name, "libdevice.", *operands)
    registers = ",".join(["=f", *"f" * len(operands)])
    return f"tl.inline_asm_elementwise({ptx(name)!r}, {registers!r}, [{', '.join(operands)}], tl.float32, True, 1)"


@functools.cache
def ptx(name: str) -> str:
    printed = _Ptx(FUNCTIONS[name])
    return f"{{ {' '.join(printed)} mov.f32 $0, {printed.result}; }}"


def cpp_source(names: Iterable[str]) -> str:
    """The definitions, after the headers that they need. Inductor quotes it, so it has no comment."""
    headers = "runtime/simd.h", "pointwise/lanes.h", "pointwise/aten_vectors.h"
    text = "".join((Path(__file__).parents[1] / name).read_text(encoding="utf-8") for name in headers)
    return re.sub(r"//.*|#pragma once", "", text) + "".join(map(cpp_definition, names))


@functools.cache
def cpp_definition(name: str) -> str:
    """`bi_compile::our_<name>`, on vectors of floats or doubles of any width. It needs lanes.h."""
    scalars = [f"x{place}" for place in range(ARITIES[name])]
    lanes = "".join(f"volatile auto lane{x} = {x}[i]; " for x in scalars)  # or a constant's result would be folded
    call = _from_library(name, "std::", *(f"lane{x}" for x in scalars))
    body = f"for (int i = 0; i < N; i++) {{ {lanes}x0[i] = {call}; }}\nreturn x0;"
    if name in FUNCTIONS:
        printed = _Cpp(FUNCTIONS[name])
        ours = "\n".join((*printed, f"return {printed.result};"))
        body = f"if constexpr (sizeof x0[0] == 4) {{\n{ours}\n}} else {{\n{body}\n}}"
    head = f"template <class V> INLINE V our_{name}({', '.join(f'V {x}' for x in scalars)})"
    return f"namespace bi_compile {{\n{head} {{\nconstexpr int N = sizeof x0 / sizeof x0[0];\n{body}\n}}\n}}\n"


class _Ptx(Printer):
    TYPES = {"float": "f32", "double": "f64", "word": "b32", "bool": "pred"}  # noqa: RUF012

    def leaf(self, term: Term) -> str:
        if term.operation == "argument":
            return f"${term.number + 1}"
        return {"float": "0f{:08X}", "double": "0d{:016X}", "word": "{}"}[term.type].format(term.bits())

    def statement(self, term: Term, name: str, *operands: str) -> str:
        result, given = self.TYPES[term.type], self.TYPES[term.operands[0].type]
        operation = term.operation
        if operation == "where":
            instruction, operands = f"selp.{result}", (*operands[1:], operands[0])
        elif operation == "copysign":
            instruction, operands = "copysign.f32", operands[::-1]
        elif operation in ("lt", "eq"):
            instruction = f"setp.{operation}.{given.replace('b', 'u')}"
        elif operation in ("max", "min"):
            instruction = f"{operation}.NaN.f32"
        elif operation == "bits":
            instruction = "mov.b32"
        elif operation == "convert":
            instruction = "cvt.rn.f32.f64" if term.type == "float" else "cvt.f64.f32"
        elif operation in ("add", "sub", "mul", "div", "fma", "sqrt"):
            instruction = f"{operation}.u32" if term.type == "word" else f"{operation}.rn.{result}"
        else:
            instruction = f"{operation}.{result}"
        return f".reg .{result} {name}; {instruction} {name}, {', '.join(operands)};"

    def variable(self, kind: Type, name: str, value: str) -> str:
        return f".reg .{self.TYPES[kind]} {name}; mov.{self.TYPES[kind]} {name}, {value};"

    def opening(self, name: str, taken: str) -> str:
        return f"@!{taken} bra after_{name};"

    def assignment(self, kind: Type, name: str, taken: str, value: str) -> str:
        return f"mov.{self.TYPES[kind]} {name}, {value};"

    def closing(self, name: str) -> str:
        return f"after_{name}:"


class _Cpp(Printer):
    """A boolean is a vector of 32-bit masks."""

    TYPES = {"float": "float", "double": "double", "word": "uint32_t"}  # noqa: RUF012
    FORMS = {  # noqa: RUF012
        "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}", "neg": "-{0}", "not": "~{0}",
        "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "shl": "{0} << {1}", "shr": "{0} >> {1}",
        "lt": "as_mask<N>({0} < {1})", "eq": "as_mask<N>({0} == {1})", "where": "choose({0}, {1}, {2})",
        "max": "{0} < {1} ? {1} : {0}", "min": "{1} < {0} ? {1} : {0}", "abs": "magnitude({0})",
        "fma": "fused({0}, {1}, {2})", "sqrt": "root({0})", "copysign": "with_sign({0}, {1})",
        "bits": "bits_as<{type}>({0})", "convert": "__builtin_convertvector({0}, {type})",
    }  # fmt: skip

    def leaf(self, term: Term) -> str:
        if term.operation == "argument":
            return f"x{term.number}"
        word = f"uint{64 if term.type == 'double' else 32}_t({term.bits():#x})"
        return f"constant<{self.TYPES[term.type]}, N>({word})"

    def statement(self, term: Term, name: str, *operands: str) -> str:
        vector = f"Vector<{self.TYPES.get(term.type)}, N>"
        return f"auto {name} = {self.FORMS[term.operation].format(*operands, type=vector)};"

    def variable(self, kind: Type, name: str, value: str) -> str:
        return f"auto {name} = {value};"

    def opening(self, name: str, taken: str) -> str:
        return f"if (any({taken})) {{"

    def assignment(self, kind: Type, name: str, taken: str, value: str) -> str:
        return f"{name} = choose({taken}, {value}, {name});"

    def closing(self, name: str) -> str:
        return "}"
