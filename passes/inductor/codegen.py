"""Changes to Inductor's code generation, made only while it compiles one of our graphs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from bi_compile.kernels.runtime.private import inductor
from bi_compile.kernels.runtime.private.core import Hook, patched
from bi_compile.kernels.runtime.private.inductor import V, cpp, ir, lowering, printed, select_algorithm, simd, triton
from bi_compile.passes.inductor.math_library import kernel_options

_C_TYPES = {torch.float32: "float", torch.float64: "double"}

# Inductor takes these from libm in a scalar loop and from a vector library otherwise, and shapes decide which.
VECTOR_FORMULAS = {
    name: f"{{0}}.{name}()"
    for name in (
        *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "erf", "erfc", "erfinv", "exp", "exp2", "expm1"),
        *("log", "log10", "log1p", "log2", "rsqrt", "sinh", "tanh"),
    )
} | {
    "atan2": "{0}.atan2({1})",
    "hypot": "{0}.hypot({1})",
    "pow": "{0}.pow({1})",
    "sigmoid": "(decltype({0})(1) + {0}.neg().exp()).reciprocal()",
}
# The vector library reduces the arguments of these in a way that follows the other lanes.
LANE_BY_LANE = ("sin", "cos", "tan", "lgamma")


def one_formula_everywhere() -> contextlib.AbstractContextManager[None]:
    return patched(_replacements())


def _replacements() -> Iterator[Hook]:
    # A division by a static size would become a multiplication, and one by a symbolic size would not.
    yield lowering, "get_constant_value", lambda _: None
    # This cancels a rounding to 16 bits against the widening that follows it.
    yield cpp.CppKernel, "cache_dtype_convert", lambda *_: None
    yield cpp.CppOverrides, "inline_asm_elementwise", staticmethod(lambda *_, **__: "0.0f")  # for `no_constant_fold`
    yield triton.TritonKernel, "triton_meta_common", _with_our_math_library()
    yield select_algorithm.TritonTemplateKernel, "jit_lines", _without_fused_multiply_adds()
    yield inductor.flex_attention_template, "template", _WithFixedRowSums(inductor.flex_attention_template.template)
    yield ir, "get_stride_order", _ordering_symbolic_strides()
    if torch.__version__ < "2.14" and (analysis := getattr(simd, "analyze_memory_coalescing", None)):
        yield simd, "analyze_memory_coalescing", _or_no_analysis(analysis)
    yield from _numbers_in_float64()
    for name in LANE_BY_LANE:
        scalar = _for_floats(name, cpp.CppOverrides, _from_libm(name))
        yield cpp.CppOverrides, name, staticmethod(scalar)
        yield cpp.CppVecOverrides, name, staticmethod(_named(name, inductor.lane_by_lane(scalar)))
    for name, formula in VECTOR_FORMULAS.items():
        yield cpp.CppOverrides, name, staticmethod(_for_floats(name, cpp.CppOverrides, _in_lane_zero(name, formula)))
        yield cpp.CppVecOverrides, name, staticmethod(_for_floats(name, cpp.CppVecOverrides, formula.format))


def _numbers_in_float64() -> Iterator[Hook]:
    """Python works out `1 / length` for a static size. For a symbolic one Triton would, roughly and in float32."""

    def quotient(printer: Any, expression: Any) -> str:
        return "({} / {})".format(*(f"tl.cast({printed(printer, each)}, tl.float64)" for each in expression.args))

    def root(printer: Any, expression: Any) -> str:
        return f"libdevice.sqrt(tl.cast({printed(printer, expression)}, tl.float64))"

    def widened(stock: Callable[..., str]) -> Callable[..., str]:
        return lambda *arguments: stock(*arguments).replace("tl.float32", "tl.float64")

    def every_digit(_: Any, number: Any) -> str:
        return f"tl.full([], {float(number)!r}, tl.float64)" if number else "0"

    yield triton.TritonPrinter, "_print_Float", every_digit
    yield triton.TritonPrinter, "_print_IntTrueDiv", quotient
    yield triton.TritonPrinter, "_helper_sqrt", root
    prefix = "_print_OpaqueUnaryFn_"  # `cos` is named, so that a new prefix is an error
    for name in {prefix + "cos", *(name for name in vars(triton.TritonPrinter) if name.startswith(prefix))}:
        yield triton.TritonPrinter, name, widened(getattr(triton.TritonPrinter, name, str))


def _ordering_symbolic_strides() -> Callable[..., Any]:
    """torch 2.11 lowers `inductor_force_stride_order` without the shapes that it needs to compare them."""
    stock = ir.get_stride_order

    def get_stride_order(strides: Any, shape_env: Any = None) -> Any:
        try:
            return stock(strides, shape_env)
        except TypeError:
            return stock(strides, V.graph.sizevars.shape_env)

    return get_stride_order


def _or_no_analysis(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """It only picks a tiling, and in torch 2.11 it fails on equal sizes that are spelled apart, as in Mamba-2."""

    def analyze(node: Any) -> Any:
        with contextlib.suppress(AssertionError):
            return stock(node)

    return analyze


def _with_our_math_library() -> Any:
    stock = vars(triton.TritonKernel)["triton_meta_common"].__func__
    return classmethod(lambda kernel: stock(kernel) | kernel_options())


def _without_fused_multiply_adds() -> Callable[[Any], str]:
    """Inductor leaves them on in a template, whatever `emulate_precision_casts` says."""
    stock = select_algorithm.TritonTemplateKernel.jit_lines

    def jit_lines(kernel: Any) -> str:
        kernel.triton_meta = (kernel.triton_meta or {}) | {"enable_fp_fusion": False} | kernel_options()
        return stock(kernel)

    return jit_lines


class _WithFixedRowSums:
    """The order of tl.sum follows the register layout, which follows the strides of what `score_mod` reads."""

    STOCK = "tl.sum(p, 1)"
    ONES = "tl.full([BLOCK_N, 16], 1, MATMUL_PRECISION)"
    OURS = f"tl.max(tl.dot(p.to(MATMUL_PRECISION), {ONES}, input_precision=FLOAT32_PRECISION), 1)"

    def __init__(self, template: Any) -> None:
        self.template = template

    def render(self, *args: Any, **kwargs: Any) -> str:
        code = self.template.render(*args, **kwargs).replace(self.STOCK, self.OURS)
        if self.OURS not in code or "tl.sum(" in code:
            raise NotImplementedError(f"bi_compile does not know the flex_attention of torch {torch.__version__}")
        return code


def _for_floats(name: str, owner: type, formula: Callable[..., str | None]) -> Callable[..., Any]:
    stock = getattr(owner, name)

    def choose(*operands: Any) -> Any:
        floating = getattr(operands[0], "dtype", None) in _C_TYPES
        return (formula(*operands) if floating else None) or stock(*operands)

    return _named(name, choose)


def _named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor finds a vector operator's scalar twin by this name."""
    function.__name__ = name
    return function


def _in_lane_zero(name: str, formula: str) -> Callable[..., str | None]:
    def scalar(*operands: Any) -> str | None:
        if not inductor.cpu_vec_isa.pick_vec_isa():
            return None
        c_type, names = _C_TYPES[operands[0].dtype], ["x", "y"][: len(operands)]
        vector = f"at::vec::Vectorized<{c_type}>"
        body = f"{c_type} lanes[{vector}::size()]; ({formula.format(*names)}).store(lanes); return lanes[0];"
        parameters = ", ".join(f"{vector} {each}" for each in names)
        return f"[]({parameters}) {{ {body} }}({', '.join(f'{vector}({c_type}({each}))' for each in operands)})"

    return scalar


def _from_libm(name: str) -> Callable[..., str]:
    """`volatile` stops the compiler from working out a constant's result itself, with other last bits."""
    return lambda x: f"[](auto x) {{ volatile auto opaque = x; return std::{name}(opaque); }}({x})"
