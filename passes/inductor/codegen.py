"""Changes to Inductor's code generation, made only while it compiles one of our graphs."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from bi_compile.kernels.pointwise.printing import ARITIES, cpp_source, triton_call
from bi_compile.kernels.runtime.private import inductor
from bi_compile.kernels.runtime.private.core import Hook, patched
from bi_compile.kernels.runtime.private.inductor import V, cpp, ir, lowering, printed, select_algorithm, simd, triton
from bi_compile.passes.inductor.lowerings import UNKNOWN_ZERO
from bi_compile.passes.inductor.math_library import kernel_options

_C_TYPES = {torch.float32: "float", torch.float64: "double"}
_WITH_SUBNORMALS = {"disable_ftz": True}  # in the math library, from which even `floor` comes
_PREFIX = "#include <torch/csrc/inductor/cpp_prefix.h>"
_WIDE_INTEGERS = torch.int32, torch.int64, torch.uint32, torch.uint64
_SLOW_IN_ATEN = {
    "at::vec::convert<double,2,float,1>": "bi_compile::widened<at::vec::VectorizedN<double,2>>",
    "at::vec::convert<double,4,float,2>": "bi_compile::widened<at::vec::VectorizedN<double,4>>",
    r"at::vec::vec_reduce_all<(double|int32_t|int64_t), (\d)>": r"bi_compile::reduced<at::vec::Vectorized<\1>, \2>",
}
_STORES_OUTSIDE_LOOPS = re.compile(r"(?:^    tl\.store\(.*\n){2,}", re.MULTILINE)


def one_formula_everywhere() -> contextlib.AbstractContextManager[None]:
    return patched(_replacements())


def _replacements() -> Iterator[Hook]:
    # A division by a static size would become a multiplication, and one by a symbolic size would not.
    yield lowering, "get_constant_value", lambda _: None
    # This cancels a rounding to 16 bits against the widening that follows it.
    yield cpp.CppKernel, "cache_dtype_convert", lambda *_: None
    yield cpp.CppOverrides, "inline_asm_elementwise", staticmethod(_assembly_in_cpp)
    yield cpp.CppVecOverrides, "to_dtype_bitcast", _casting_whole_vectors()
    yield ir.DeviceCopy, "create", _leaving_work_on_its_gpu()
    yield triton.TritonKernel, "triton_meta_common", _with_our_math_library()
    yield select_algorithm.TritonTemplateKernel, "jit_lines", _without_fused_multiply_adds()
    yield inductor.flex_attention_template, "template", _WithFixedRowSums(inductor.flex_attention_template.template)
    yield ir, "get_stride_order", _ordering_symbolic_strides()
    if counter := getattr(ir, "OpCounterCSE", None):
        yield counter, "getvalue", _without_assembly(counter.getvalue)
    if torch.__version__ < "2.14" and (analysis := getattr(simd, "analyze_memory_coalescing", None)):
        yield simd, "analyze_memory_coalescing", _or_no_analysis(analysis)
    yield triton.TritonOverrides, "truediv", _rounded_division()
    yield triton.TritonOverrides, "to_dtype", _rounding_integers()
    yield triton.TritonKernel, "codegen_kernel", _storing_the_last_result_first()
    # Triton's `-x` is `0 - x`, which leaves 0 without a sign.
    yield triton.TritonOverrides, "neg", _for_floats("neg", triton.TritonOverrides, lambda _, __, x: f"{x} * -1.0")
    yield from _numbers_in_float64()
    yield cpp.KernelGroup, "codegen_group", _with_our_definitions()
    for name in ARITIES:
        yield triton.TritonOverrides, name, _for_floats(name, triton.TritonOverrides, _in_triton)
        yield from ((each, name, _for_floats(name, each, _in_cpp)) for each in (cpp.CppOverrides, cpp.CppVecOverrides))


def _assembly_in_cpp(*_: Any, asm: str, **__: Any) -> str:
    if asm != UNKNOWN_ZERO:
        raise NotImplementedError(f"Inductor has moved a GPU's instruction to the CPU: {asm}")
    return "0.0f"


def _casting_whole_vectors() -> Any:
    """Inductor would copy a lane at a time."""
    stock = cpp.CppVecOverrides.to_dtype_bitcast

    def to_dtype_bitcast(x: Any, dtype: torch.dtype, src_dtype: torch.dtype) -> Any:
        if x.dtype != src_dtype or dtype.itemsize < 4:
            return stock(x, dtype, src_dtype)
        return f"bi_compile::bits_as<{inductor.vector_type(dtype)}>({x})"

    return staticmethod(to_dtype_bitcast)


def _leaving_work_on_its_gpu() -> Any:
    """Before a copy, Inductor would move a loop that reads no tensor to the target, which has other instructions."""
    stock = ir.DeviceCopy.create

    def create(x: Any, *args: Any, **kwargs: Any) -> Any:
        stays = {"aot_inductor.use_runtime_constant_folding": True} if x.get_device().type == "cuda" else {}
        with inductor.config.patch(stays):
            return stock(x, *args, **kwargs)

    return staticmethod(create)


def _rounded_division() -> Any:
    """Triton's `/` is approximate in float32. Inductor uses it if an operand is an integer, as in its `reciprocal`."""
    stock = triton.TritonOverrides.truediv

    def truediv(x: Any, y: Any) -> str:
        if torch.float64 in (getattr(each, "dtype", None) for each in (x, y)):
            return stock(x, y)
        return f"tl.div_rn(tl.cast({x}, tl.float32), tl.cast({y}, tl.float32))"

    return staticmethod(truediv)


def _rounding_integers() -> Any:
    """Triton merges an integer's conversion with a narrowing that follows it in the same kernel, and so rounds once."""
    stock = triton.TritonOverrides.to_dtype

    def to_dtype(x: Any, dtype: torch.dtype, src_dtype: Any = None, use_compute_types: bool = True) -> str:
        text = stock(x, dtype, src_dtype, use_compute_types)
        if not text.endswith((".to(tl.float32)", ".to(tl.float64)")) or src_dtype not in (None, *_WIDE_INTEGERS):
            return text
        return f"({text} + 0.0)" if src_dtype else f"({text} + 0.0 if {x}.dtype.is_int() else {text})"

    return staticmethod(to_dtype)


def _storing_the_last_result_first() -> Callable[..., str]:
    """Triton 3.6 can fail on a reduction that stores a value and then one that follows from it, as a mean loss does."""
    stock = triton.TritonKernel.codegen_kernel

    def reverse(stores: re.Match[str]) -> str:
        lines = stores[0].splitlines(keepends=True)
        return "".join(lines[::-1] if len({line.split()[0] for line in lines}) == len(lines) else lines)

    def codegen_kernel(kernel: Any, *args: Any, **kwargs: Any) -> str:
        code = stock(kernel, *args, **kwargs)
        return _STORES_OUTSIDE_LOOPS.sub(reverse, code) if kernel.features.is_reduction() else code

    return codegen_kernel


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


def _without_assembly(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """torch 2.14 stores each value that has two readers and any assembly, and so each such one in bfloat16."""

    def getvalue(counter: Any) -> Any:
        (count := stock(counter)).used_ops.discard("inline_asm_elementwise")
        return count

    return getvalue


def _or_no_analysis(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """It only picks a tiling, and in torch 2.11 it fails on equal sizes that are spelled apart, as in Mamba-2."""

    def analyze(node: Any) -> Any:
        with contextlib.suppress(AssertionError):
            return stock(node)

    return analyze


def _with_our_math_library() -> Any:
    stock = vars(triton.TritonKernel)["triton_meta_common"].__func__
    return classmethod(lambda kernel: stock(kernel) | kernel_options() | _WITH_SUBNORMALS)


def _without_fused_multiply_adds() -> Callable[[Any], str]:
    """Inductor leaves them on in a template, whatever `emulate_precision_casts` says."""
    stock = select_algorithm.TritonTemplateKernel.jit_lines

    def jit_lines(kernel: Any) -> str:
        kernel.triton_meta = (
            (kernel.triton_meta or {}) | {"enable_fp_fusion": False} | kernel_options() | _WITH_SUBNORMALS
        )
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


def _for_floats(name: str, owner: type, spell: Callable[..., str]) -> Any:
    """Inductor's method for a function, which now prints the text that the eager executor's kernels hold."""
    stock = getattr(owner, name)

    def method(*operands: Any) -> Any:
        dtypes = [getattr(each, "dtype", None) for each in operands]
        if not any(dtype is not None and dtype.is_floating_point for dtype in dtypes):
            return stock(*operands)
        return spell(name, torch.float64 if torch.float64 in dtypes else torch.float32, *map(str, operands))

    method.__name__ = name  # by which Inductor finds a vector operator's scalar twin
    return staticmethod(method)


def _in_triton(name: str, dtype: torch.dtype, *operands: str) -> str:
    return triton_call(name, dtype == torch.float64, *operands)


def _in_cpp(name: str, dtype: torch.dtype, *operands: str) -> str:
    function = f"[](auto... x) __attribute__((always_inline)) {{ return bi_compile::our_{name}(x...); }}"
    return f"bi_compile::apply<{_C_TYPES[dtype]}>({function}, {', '.join(operands)})"


def _with_our_definitions() -> Callable[..., str]:
    """They are written into the kernel, so that a cached graph needs no file of ours."""
    stock = cpp.KernelGroup.codegen_group

    def codegen_group(*args: Any, **kwargs: Any) -> str:
        code = stock(*args, **kwargs)
        for slow, ours in _SLOW_IN_ATEN.items():
            code = re.sub(slow, ours, code)
        names = [name for name in ARITIES if f"bi_compile::our_{name}(" in code]
        return code.replace(_PREFIX, f"{_PREFIX}\n{cpp_source(names)}", 1) if "bi_compile::" in code else code

    return codegen_group
