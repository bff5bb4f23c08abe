"""Writes the Triton kernel of a program. Sizes, strides and constants are its arguments."""

import struct
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from bi_compile.kernels.pointwise.printing import ARITIES, TO_BFLOAT16, triton_call
from bi_compile.kernels.pointwise.program import REDUCTIONS, Program

_FORMS = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "neg": "{0} * -1.0", "abs": "tl.abs({0})",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)", "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "eq": "({0} == {1}).to({type})", "lt": "({0} < {1}).to({type})", "le": "({0} <= {1}).to({type})",
    "where": "tl.where({0} != 0, {1}, {2})", "floor": "libdevice.floor({0})", "ceil": "libdevice.ceil({0})",
    "trunc": "libdevice.trunc({0})", "round": "libdevice.nearbyint({0})",
    "to_bfloat16": "{0}.to(tl.bfloat16).to({type})", "to_float16": "{0}.to(tl.float16).to({type})",
}  # fmt: skip
_ROUNDED = f"tl.inline_asm_elementwise({TO_BFLOAT16!r}, '=r,f', [{{0}}], tl.float32, True, 1)"
_FORMS_OF = {
    torch.float32: _FORMS | {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})", "to_bfloat16": _ROUNDED},
    torch.float64: _FORMS | {"div": "{0} / {1}", "sqrt": "libdevice.sqrt({0})"},
}
_HEAD = """import triton
import triton.language as tl
from triton.language.extra import libdevice

from bi_compile.kernels.reduce.triton_steps import larger, max_or_nan, on_grid, special_terms, sum_from_grid
from bi_compile.kernels.runtime.launch import wait_for_operands

"""
UNIT = 8  # elements


class Variant(NamedTuple):
    """What a kernel fixes beside its program."""

    rank: int
    paces: tuple[Literal[0, 1, None], ...]  # each tensor's stride along a row, or None if it is an argument
    booleans: tuple[bool, ...]  # which tensors are
    aligned: bool  # if so, a row's length and the dense tensors' other strides are given in units
    wide: bool  # whether offsets need 64 bits
    tile: tuple[int, int]  # rows and columns. Without a reduction, a tile is a run of elements that may cross rows
    loops: bool  # whether a row may be longer than the tile


def _type(dtype: torch.dtype) -> str:
    return "tl.float64" if dtype == torch.float64 else "tl.float32"


def _step(operation: str, dtype: torch.dtype, *operands: str) -> str:
    if operation in ARITIES:
        return triton_call(operation, dtype == torch.float64, *operands)
    return _FORMS_OF[dtype][operation].format(*operands, type=_type(dtype))


class _Writer:
    def __init__(self, program: Program, variant: Variant) -> None:
        self.program, self.variant = program, variant
        self.type = _type(program.dtype)
        self.lines: list[str] = []
        self.known: set[int] = set()
        self.indent = ""

    def line(self, *lines: str) -> None:
        self.lines += [self.indent + each for each in lines]

    def positions(self) -> None:
        rank, paces, _, aligned, wide, (rows, columns), loops = self.variant
        unit, start = f" * {UNIT}" * aligned, "tl.program_id(0)" + ".to(tl.int64)" * wide
        self.line(f"length = size{rank - 1}{unit}")
        if self.program.reduces:
            self.line(f"row = {start} * {rows} + tl.arange(0, {rows})[:, None]", "exists = row < count")
            self.line(f"lanes = tl.arange(0, {columns})[None, :]" + ".to(tl.int64)" * wide)
            self.line(*([] if loops else ["column = lanes", "inside = exists & (column < length)"]))
        else:
            self.line(f"column = {start} * {columns} + tl.arange(0, {columns})", f"inside = column < count{unit}")
            self.line(*(["row = column // length", "column = column % length"] if rank > 1 else []))
        for dim in reversed(range(rank - 1)):
            self.line(*([f"index{dim} = row % size{dim}", f"row = row // size{dim}"] if dim else ["index0 = row"]))
            for place, pace in enumerate(paces):
                self.line(f"tensor{place} += index{dim} * (stride{place}_{dim}{unit * (pace == 1)})")
        self.line("wait_for_operands(EARLY)")

    def address(self, place: int) -> str:
        pace = self.variant.paces[place]
        return f"tensor{place} + column * {f'stride{place}_{self.variant.rank - 1}' if pace is None else pace}"

    def value(self, place: int) -> str:
        name, (operation, operands) = f"v{place}", self.program.steps[place]
        if place in self.known:
            return name
        if operation == "input":
            text = f"tl.load({self.address(len(self.program.results) + operands[0])}, inside, 0).to({self.type})"
        elif operation == "constant":
            text = f"constant{operands[0]}.to({self.type}, bitcast=True)"
        elif operation in REDUCTIONS:
            text = self.reduction(name, operation, operands[0])
        else:
            text = _step(operation, self.program.dtype, *map(self.value, operands))
        self.line(f"{name} = {text}")
        self.known.add(place)
        return name

    def across(self, places: Sequence[int], *lines: str) -> None:
        """Runs `lines` over the row, with the values of `places`. A loop computes them again in each pass."""
        known = set(self.known)
        if self.variant.loops:
            self.line(f"for start in range(0, length, {self.variant.tile[1]}):")
            self.indent = "    "
            self.line("column = start + lanes", "inside = exists & (column < length)")
        for place in places:
            self.value(place)
        self.line(*lines)
        if self.variant.loops:
            self.known, self.indent = known, ""

    def reduction(self, name: str, operation: str, operand: int) -> str:
        tile, terms = list(self.variant.tile), f"tl.where(inside, v{operand}, 0.0)"
        if operation == "amax":
            self.line(f"{name}_top = tl.full({tile}, float('-inf'), tl.float32)")
            self.across([operand], f"{name}_top = tl.where(inside, max_or_nan({name}_top, v{operand}), {name}_top)")
            return f"tl.reduce({name}_top, 1, max_or_nan, keep_dims=True)"
        top, odd, points = f"{name}_top", f"{name}_odd", f"{name}_points"
        self.line(f"{top} = tl.zeros({tile}, tl.int32)", f"{odd} = tl.zeros({tile}, tl.float32)")
        self.across([operand], f"{top} = larger({top}, {terms})", f"{odd} += special_terms({terms})")
        self.line(f"{top}_bits = tl.max({top}, 1, keep_dims=True)", f"{points} = tl.zeros({tile}, tl.int64)")
        self.across([operand], f"{points} += on_grid({terms}, {top}_bits)")
        return f"sum_from_grid({points}, {top}_bits, {odd}, {'length' if operation == 'mean' else None})"

    def body(self) -> list[str]:
        self.positions()
        for place, varies in enumerate(self.program.varies):  # so that no loop holds another
            if not varies:
                self.value(place)
        stores = {}
        for place, result in enumerate(self.program.results):
            stored = f"v{result} != 0" if self.variant.booleans[place] else f"v{result}"
            if self.program.reduces and not self.program.varies[result]:
                self.line(f"tl.store(tensor{place}, {stored}, exists)")
            else:
                stores[f"tl.store({self.address(place)}, {stored}, inside)"] = result
        if stores:
            self.across([*stores.values()], *stores)
        return self.lines


def source(program: Program, variant: Variant) -> str:
    """A module with the function `kernel`. gpu.py gives it its arguments in this order."""
    tensors, dims = [f"tensor{place}" for place in range(len(variant.paces))], range(variant.rank)
    numbers = ["count", *(f"size{dim}" for dim in dims)]
    numbers += [f"stride{place}_{dim}" for place in range(len(tensors)) for dim in dims]
    constants = [f"constant{step.operands[0]}" for step in program.steps if step.operation == "constant"]
    parameters = [*tensors, *(f"{name}: tl.int{64 if variant.wide else 32}" for name in numbers)]
    parameters += [f"{name}: tl.int{program.dtype.itemsize * 8}" for name in constants]
    loose = [name for name, pace in zip(tensors, variant.paces, strict=True) if not (variant.aligned and pace == 1)]
    decorator = f"@triton.jit(do_not_specialize={numbers + constants}, do_not_specialize_on_alignment={loose})"
    body = "".join(f"    {line}\n" for line in _Writer(program, variant).body())
    return f"{_HEAD}\n{decorator}\ndef kernel({', '.join(parameters)}, EARLY: tl.constexpr):\n{body}"


def function_source(program: Program, constants: bytes) -> str:
    """A module whose `kernel` is for other kernels to call. The program takes float32 tiles, and reduces nothing."""
    words, lines = [word for (word,) in struct.iter_unpack("i", constants)], []
    for place, (operation, operands) in enumerate(program.steps):
        if operation == "constant":
            text = f"tl.cast({words[operands[0]]}, tl.int32).to(tl.float32, bitcast=True)"
        else:
            names = [f"{'x' if operation == 'input' else 'v'}{each}" for each in operands]
            text = names[0] if operation == "input" else _step(operation, program.dtype, *names)
        lines.append(f"    v{place} = {text}\n")
    inputs = ", ".join(f"x{place}" for place in range(program.arity))
    return f"{_HEAD}\n@triton.jit\ndef kernel({inputs}):\n{''.join(lines)}    return v{program.results[0]}\n"
