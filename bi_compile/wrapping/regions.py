"""The graphs of one class of modules, which all its instances share."""

import contextlib
import contextvars
import dataclasses
import functools
import re
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from bi_compile.kernels.runtime.private import dynamo, size_one
from bi_compile.wrapping import single_rows
from bi_compile.wrapping.hugging_face.blocks import LAYER_NUMBERS
from bi_compile.wrapping.hugging_face.windows import traced_engine
from bi_compile.wrapping.resuming import setting
from bi_compile.wrapping.traced_code import traced_code

MISS = object()  # in the place of a result, where no graph serves the call
_ASKS_FOR_THE_EXECUTOR = {"is_compiling", "is_dynamo_compiling", "is_torchdynamo_compiling"}
# Where their code asks, it computes the same under both executors. That is not so for all of transformers' models.
_AGREEING = re.compile(r"torch\.|bi_compile\.|peft\.|accelerate\.|bitsandbytes\.|kernels\.|transformers\.(?!models\.)")
_regions: "weakref.WeakKeyDictionary[type, dict[Hashable, Region]]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class Trace:
    """What is asked of one compilation, and what it finds."""

    must_agree: bool  # with the eager call, which has run before
    only_asks: bool = False  # whether it would agree. If so, no graph is made
    for_size_one: bool = False
    batch_of: size_one.BatchOf | None = None  # for a single row
    has_run: bool = False
    is_needless: bool = False
    allows_one_row: Callable[[], bool] | None = None
    fixed_sizes: dict[str, int] = dataclasses.field(default_factory=dict)


class Region:
    """Dynamo keeps graphs and their guards with a code object, so each region has a copy of `_frame`."""

    disagreement: str | None = None  # the traced function, if any, that may compute something else in a graph
    compilations = 0
    leaves_out_one_row = False  # whether the guards of a graph do, as for `squeeze`

    def __init__(self, name: str, options: dict[str, Any], dynamic: bool | None, is_block: bool) -> None:
        self.name, self.options, self.dynamic, self.is_block = name, options, dynamic, is_block
        self.code = _frame.__code__.replace(co_name=f"call_{name}", co_qualname=f"call_{name}")
        self.existing: Callable[..., Any] | None = None
        self.compiling: Callable[..., Any] | None = None

    def has_graphs(self) -> bool:
        return self.existing is not None and dynamo.count_graphs(self.code) > 0

    def run_existing(self, *call: Any) -> Any:
        """MISS unless a graph serves this call. Nothing is traced."""
        return MISS if self.existing is None else dynamo.call_beside_other_threads(self.existing, *call)

    def compile_and_run(self, trace: Trace, *call: Any) -> Any:
        if self.compiling is None or not self.has_graphs():  # `torch.compiler.reset` forgets the backend too
            frame = types.FunctionType(self.code, globals())
            settings: Any = {"backend": _backend(), "dynamic": self.dynamic, "options": self.options}
            self.compiling = torch.compile(frame, fullgraph=True, **settings)
            self.existing = dynamo.without_compiling(frame)
        engine = setting(traced_engine, self.options["attention"])
        with setting(_tracing, (self, trace)), engine, dynamo.without_marks_for_the_profiler():
            result = dynamo.call_beside_other_threads(self.compiling, *call)
        if trace.allows_one_row is not None and single_rows.pages_in(call) is None:
            self.leaves_out_one_row |= not trace.allows_one_row()
        return result

    def reason_to_recompile(self) -> str:
        """Why the graph before the last did not serve the last one's call."""
        return dynamo.last_guard_failure(self.code) or "TORCH_LOGS=recompiles tells why."


_tracing: contextvars.ContextVar[tuple[Region, Trace]] = contextvars.ContextVar("tracing")


def region_of(kind: type, options: dict[str, Any], dynamic: bool | None, is_block: bool) -> Region:
    regions, key = _regions.setdefault(kind, {}), (repr(sorted(options.items())), dynamic, is_block)
    return regions.get(key) or regions.setdefault(key, Region(kind.__name__, options, dynamic, is_block))


@functools.cache
def _backend() -> Callable[..., Any]:
    from bi_compile.backend import batch_invariant  # which imports Inductor

    @functools.wraps(batch_invariant)
    def backend(*args: Any, **kwargs: Any) -> Any:
        sizes = single_rows.served(by_dynamo=False) if _tracing.get()[1].for_size_one else contextlib.nullcontext()
        with dynamo.compiling_backward_at_once(), sizes:
            return batch_invariant(*args, **kwargs)

    return backend


def _frame(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The one frame that Dynamo compiles. It skips the frames of torch.nn, but not what this one calls."""
    if not torch.compiler.is_dynamo_compiling():
        return MISS
    _begin_trace()
    result = function(*args, **kwargs)
    _end_trace()
    return result


@torch.compiler.assume_constant_result
def _begin_trace() -> None:
    region, trace = _tracing.get()
    region.disagreement = region.disagreement if region.has_graphs() else None
    trace.has_run, region.compilations = True, region.compilations + 1
    dynamo.trace_for_any_shape()
    dynamo.note_fixed_sizes(trace.fixed_sizes)
    trace.allows_one_row = size_one.asking_for_one_row()
    if trace.for_size_one:
        size_one.let_symbols_be_one(trace.batch_of)
        dynamo.for_this_trace(single_rows.served(by_dynamo=True))
    if region.is_block:
        dynamo.trace_as_symbols(LAYER_NUMBERS)


@torch.compiler.assume_constant_result
def _end_trace() -> None:
    region, trace = _tracing.get()
    for code, home in traced_code():
        names = set(code.co_names)
        asks = names & _ASKS_FOR_THE_EXECUTOR or ("is_tracing" in names and "jit" not in names)
        if (asks or "numpy" in names) and not _AGREEING.match(home or ""):  # Dynamo has a NumPy of its own
            what = "asks whether it is being compiled" if asks else "uses NumPy"
            region.disagreement = f"{code.co_qualname} ({code.co_filename}:{code.co_firstlineno}) {what}"
    trace.is_needless = trace.only_asks and not region.disagreement
    if trace.is_needless or (region.disagreement and trace.must_agree):
        raise RuntimeError(region.disagreement or "no graph is needed")
