"""Makes one graph serve a size of 1 and larger ones. PyTorch would specialize it on 1.

Only questions that PyTorch's own code allows to be left open are answered without a guard, and those of the functions
that the caller vouches for. Any other program that branches on a size still gets a graph for each branch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import TensorProperty
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import SymNodeVariable, TensorVariable
from torch._subclasses import fake_impls, fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental import _config, symbolic_shapes
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from bi_compile.kernels.runtime.private.core import Hook, patched

_SOME_ROWS = 13  # which few other sizes equal
_TRIED = 1, 2, 3, 1009
config: Any = _config
BatchOf = Callable[[str, Sequence[int]], int | None]  # from an input's name in Dynamo and its sizes, a dimension


def asking_for_one_row() -> Callable[[], bool]:
    """Once the running trace is compiled: whether its guards let the first dimension of its inputs be 1."""
    shapes: Any = InstructionTranslator.current_tx().output.shape_env

    def is_allowed() -> bool:
        rows = [each for each, sources in shapes.var_to_sources.items() if sources and _is_first_size(sources[0])]
        sizes = shapes.backed_var_to_val | dict.fromkeys(rows, sympy.Integer(1))
        with contextlib.suppress(ZeroDivisionError):
            holds = all(guard.expr.xreplace(sizes) is not sympy.false for guard in shapes.guards)
            return holds and all(shapes.var_to_range[each].lower <= 1 for each in rows)
        return False

    return is_allowed


def _is_first_size(source: Any) -> bool:
    return getattr(source, "prop", None) is TensorProperty.SIZE and source.idx == 0


def name_of(key: str | int) -> str:
    """What the name of an input holds that has this keyword or this place."""
    return f"[{key!r}]" if isinstance(key, str) else f"L['args'][{key}]"


def let_symbols_be_one(batch_of: BatchOf | None) -> None:
    """In the trace that is running. A size that is 1 now stays fixed, unless it is the batch.

    `batch_of` is given for a single row. That is traced as if there were several, or Inductor would take B * L for L.
    The guards are checked on the real call.
    """
    shapes: Any = InstructionTranslator.current_tx().output.shape_env
    create, describe = shapes.create_symbol, shapes._create_symbolic_sizes_strides_storage_offset

    def create_symbol(size: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        if "do_not_specialize_zero_one" in kwargs and getattr(source, "idx", None) is not None:
            kwargs["do_not_specialize_zero_one"] = size > 1
        return create(size, source, *args, **kwargs)

    def describe_tensor(sizes: Any, *args: Any, **kwargs: Any) -> Any:
        kinds: Any = getattr(kwargs.get("symbolic_context"), "dynamic_sizes", ())
        batch = batch_of(args[3].name, sizes) if batch_of and len(kinds) > 1 else None
        if batch is not None and kinds[batch] is not symbolic_shapes.DimDynamic.STATIC:
            kwargs["hint_overrides"] = {batch: _SOME_ROWS * sizes[batch]} | (kwargs.get("hint_overrides") or {})
        return describe(sizes, *args, **kwargs)

    def default_range(do_not_specialize_zero_one: bool = False) -> Any:
        return ValueRanges(1 if do_not_specialize_zero_one else 2, int_oo)  # sympy is told that a size is positive

    shapes.create_symbol, shapes._default_value_range = create_symbol, default_range  # the backend asks them again
    shapes._create_symbolic_sizes_strides_storage_offset = describe_tensor


@contextlib.contextmanager
def without_guards() -> Iterator[None]:
    """PyTorch's code takes its general path for a symbol that may be 1."""
    stock_strides: Any = fake_impls._compute_stride
    stock_overlap, stock_copying = (
        torch._debug_has_internal_overlap,
        fake_impls.run_and_return_new_tensor_of_input_device,
    )

    def strides_of_view(*layouts: Any, size_oblivious: bool = False) -> Any:
        """Inductor asks without regard to the setting."""
        found = stock_strides(*layouts, size_oblivious=True)
        return stock_strides(*layouts, size_oblivious=size_oblivious) if found is None else found

    def guard_or(question: Any, default: bool) -> bool:
        if not isinstance(question, torch.SymBool):
            return question
        shapes = question.node.shape_env
        return bool(question) if shapes is None else _answer(shapes, question.node.expr, default)

    def overlaps_itself(x: Any) -> int:
        """A copy asks only so that it can raise an error."""
        shapes = next((each.node.shape_env for each in x.shape if isinstance(each, torch.SymInt)), None)
        with shapes.suppress_guards() if shapes else contextlib.nullcontext():
            return stock_overlap(x)

    def copying(mode: Any, operator: Any, args: Any, kwargs: Any) -> Any:
        """C++ asks the same of its target, which remembers the answer."""
        if operator is torch.ops.aten.copy.default:
            overlaps_itself(args[0])
        return stock_copying(mode, operator, args, kwargs)

    def contiguous(x: torch.Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> torch.Tensor:
        """Python's method asks C++, before any operator is called."""
        if memory_format is not torch.contiguous_format or not has_symbols(x):
            return torch.Tensor.contiguous(x, memory_format=memory_format)
        return x if torch._prims_common.is_contiguous_or_false(x) else x.clone(memory_format=memory_format)

    hooks: list[Hook] = [(fake_impls, "_compute_stride", strides_of_view), (symbolic_shapes, "_guard_or", guard_or)]
    hooks += [(torch, "_debug_has_internal_overlap", overlaps_itself), *_for_inductor()]
    hooks += [(fake_impls, "run_and_return_new_tensor_of_input_device", copying)]
    hooks += [(each, "contiguous", contiguous) for each in (fake_tensor.FakeTensor, FunctionalTensor)]
    with config.patch(backed_size_oblivious=True), patched(hooks):
        yield


def _for_inductor() -> Iterator[Hook]:
    from torch._inductor import ir
    from torch._inductor.sizevars import SizeVarAllocator

    stock_check, stock_order = SizeVarAllocator.check_equals, ir.argsort
    stock_view = ir.ExternKernel.convert_to_reinterpret_view

    def check_equals(sizes: Any, left: Any, right: Any) -> Any:
        """A reshape first tries to pair its sizes off. If that fails, it takes a path that is right for all sizes."""
        if sympy.Eq(left, right).xreplace(sizes.shape_env.backed_var_to_val) is sympy.false:
            raise AssertionError(f"{left} differs from {right}")
        return stock_check(sizes, left, right)

    def argsort(strides: Any, **settings: Any) -> list[int]:
        """A dimension of size 1 may lie anywhere in their order."""
        return stock_order([*map(functools.cmp_to_key(_compared_for_several), strides)], **settings)

    def has_format(x: torch.Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        return torch._prims_common.is_contiguous_for_memory_format_or_false(x, memory_format=memory_format)

    def as_view(x: Any) -> Any:
        """It asks only to choose a layout, and torch 2.11 guards on the answer."""
        with patched([(fake_tensor.FakeTensor, "is_contiguous", has_format)]):
            return stock_view(x)

    yield SizeVarAllocator, "guard_or_false", lambda sizes, question: _answer(sizes.shape_env, question, False)
    yield SizeVarAllocator, "guard_or_true", lambda sizes, question: _answer(sizes.shape_env, question, True)
    yield SizeVarAllocator, "check_equals", check_equals
    yield ir, "argsort", argsort
    if torch.__version__ >= "2.15":  # which takes the same order through this function
        yield ir, "argsort_sym", functools.partial(_sorting_for_several, ir.argsort_sym)
    yield ir.ExternKernel, "convert_to_reinterpret_view", staticmethod(as_view)


def without_logging_errors() -> contextlib.AbstractContextManager[None]:
    """A trace that fails is repeated in the usual way, which logs an error that is the program's own."""
    return patched([(fake_tensor.log, "exception", lambda *_, **__: None)])


def laying_out_convolutions(memory_format: Callable[[Any, Any], Any]) -> contextlib.AbstractContextManager[None]:
    """By their input and weight. PyTorch would guard on the batch, to choose a kernel of its own and ask that."""
    choice: Hook = torch._C, "_select_conv_backend", lambda *_, **__: None
    return patched([choice, (torch._C, "_conv_determine_backend_memory_format", lambda x, w, _: memory_format(x, w))])


def has_symbols(x: torch.Tensor) -> bool:
    return x.layout is torch.strided and not x.is_nested and any(isinstance(each, torch.SymInt) for each in x.shape)


def reshape(x: torch.Tensor, shape: Sequence[Any]) -> torch.Tensor:
    """With the steps that PyTorch's takes for sizes above 1."""
    if torch._prims_common.is_contiguous_or_false(x):
        return x.view(shape)
    shape = torch._prims_common.infer_size(tuple(shape), x.numel())
    if fake_impls._compute_stride(x.shape, x.stride(), shape, size_oblivious=True) is not None:
        return x.view(shape)
    return torch.ops.aten._unsafe_view.default(x.clone(memory_format=torch.contiguous_format), shape)


def branching_as_for_several(functions: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
    """Each function's branch for a larger size is right for 1 too, if the local that is named with it is a tensor."""
    stock = SymNodeVariable.evaluate_expr

    def evaluate_expr(variable: Any, graph: Any = None) -> Any:
        question, frame, answer = variable.sym_num, getattr(graph, "current_tx", None), None
        if frame is not None and isinstance(question, torch.SymBool):
            name = functions.get(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}")
            if name in frame.symbolic_locals and isinstance(frame.symbolic_locals[name].realize(), TensorVariable):
                answer = _answer_from_two(question.node.shape_env, question.node.expr)
        return stock(variable, graph) if answer is None else bool(answer)

    return patched([(SymNodeVariable, "evaluate_expr", evaluate_expr)])


def _sorting_for_several(stock: Callable[..., Any], shapes: Any, *args: Any, **kwargs: Any) -> Any:
    evaluate = shapes.evaluate_expr

    def evaluate_expr(question: Any, *args: Any, **kwargs: Any) -> Any:
        answer = _answer_from_two(shapes, question)
        return evaluate(question, *args, **kwargs) if answer is None else answer

    with patched([(shapes, "evaluate_expr", evaluate_expr)]):
        return stock(shapes, *args, **kwargs)


def _compared_for_several(a: Any, b: Any) -> int:
    """-1 if a < b, which is all that a sort asks. That gets a guard, unless only a size of 1 leaves it open."""
    less = a < b
    answer = _answer_from_two(less.node.shape_env, less.node.expr) if isinstance(less, torch.SymBool) else None
    return -bool(less if answer is None else answer)


def _answer(shapes: Any, question: Any, default: bool) -> bool:
    """`default` if only a size of 1 leaves it open. Else it gets its guard, or a slice's length would be unknown."""
    question = sympy.sympify(question)
    if (known := shapes._maybe_evaluate_static(question)) is not None:
        return bool(known)
    if _answer_from_two(shapes, question) is not None or _seems_to_single_out_one(shapes, question):
        return default
    return bool(shapes.evaluate_expr(question, fallback_value=default))


def _answer_from_two(shapes: Any, question: Any) -> Any:
    """If no symbol were 1. None if that does not decide it."""
    ranges = [(each, shapes.var_to_range[each]) for each in question.free_symbols if each in shapes.var_to_range]
    from_two = tuple((each, ValueRanges(2, r.upper) if r.lower == 1 and r.upper > 1 else r) for each, r in ranges)
    return shapes._maybe_evaluate_static(question, var_to_range=from_two)


def _seems_to_single_out_one(shapes: Any, question: Any) -> bool:
    """By some values of each symbol, where ranges prove nothing, as for n < B * n. A wrong guess costs only speed."""
    sizes = {each: shapes.backed_var_to_val.get(each) for each in question.free_symbols}
    if None in sizes.values():
        return False
    for symbol in (each for each in sizes if shapes.var_to_range[each].lower == 1):
        with contextlib.suppress(ZeroDivisionError):
            for_one, *others = (question.xreplace(sizes | {symbol: sympy.Integer(size)}) for size in _TRIED)
            if {*others, question.xreplace(sizes)} == {sympy.Not(for_one)}:
                return True
    return False


def is_served() -> bool:
    """By the graph that is being compiled."""
    return config.backed_size_oblivious
