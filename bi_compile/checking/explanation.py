"""Tells what the backend would do with a function, from its graphs alone."""

import collections
import contextlib
import copy
import dataclasses
import inspect
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, map_arg

from bi_compile import declarations
from bi_compile.checking.verification import check_call, summary
from bi_compile.diagnostics import chunked_scans
from bi_compile.diagnostics.graph_breaks import described, recording_breaks
from bi_compile.errors import InvarianceWarning, said_to
from bi_compile.kernels.runtime.private import dynamo, eager, fallbacks
from bi_compile.kernels.runtime.private.core import tree_leaves, tree_map_only
from bi_compile.options import Options
from bi_compile.passes.audit.advice import advice_for
from bi_compile.passes.audit.findings import audit, batch_statistics, dtensor_findings
from bi_compile.passes.audit.origins import NO_LINE, rewritten_calls
from bi_compile.wrapping import compiler_of
from bi_compile.wrapping.compiler import Compiler


class Rewrite(NamedTuple):
    source: str
    target: str
    calls: int


class Uncovered(NamedTuple):
    operator: str
    line: str


class Remark(NamedTuple):
    reason: str
    line: str


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """`outside_graphs` are the calls that breaks leave to stock kernels.

    `warnings` are about random operators, batch statistics and chunked scans. `error` is what stopped the trace.
    `runs_eagerly` is for a wrapped model that is not one graph, and so runs in the eager executor.
    """

    rewrites: list[Rewrite]
    uncovered: list[Uncovered]
    graph_breaks: list[Remark]
    outside_graphs: list[Uncovered]
    warnings: list[Remark]
    error: str | None
    runs_eagerly: bool = False

    @property
    def ok(self) -> bool:
        """The guarantee holds for all of it."""
        return not self.problems()

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        fields = {
            name: [each._asdict() for each in value] if isinstance(value, list) else value
            for name, value in vars(self).items()
        }
        return {"ok": self.ok, **fields}

    def __repr__(self) -> str:
        if self.runs_eagerly:
            breaks = [f"Graph break: {reason}\n  {line}" for reason, line in self.graph_breaks]
            return "\n".join(["It runs in the eager executor.", *breaks, *(self.problems() or ["All covered."])])
        rewrites = [f"{calls:>4} x {source} -> {target}" for source, target, calls in self.rewrites]
        return "\n".join(
            ["Rewritten:", *(rewrites or ["  nothing"]), *(self.problems() or ["One graph, all covered."])]
        )

    def problems(self) -> list[str]:
        lists = {
            "Uncovered operator": self.uncovered,
            "Graph break": [] if self.runs_eagerly else self.graph_breaks,
            "Outside any graph": self.outside_graphs,
            "Warning": self.warnings,
        }
        lines = [f"{title}: {what}\n  {line}" for title, found in lists.items() for what, line in found]  # type: ignore[attr-defined]
        lines += dict.fromkeys(advice.strip() for each in self.uncovered if (advice := advice_for(each.operator)))
        return lines + [f"The {'call' if self.runs_eagerly else 'trace'} stopped at {self.error}"] * bool(self.error)


def explain(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None) -> Explanation:
    """List what would be rewritten, what would be refused and where the graph breaks. No graph is compiled or run.

    To get past a graph break, the code between graphs does run, on zeros, and Dynamo's graphs are then forgotten.
    A wrapped model that is not one graph is called once instead, in the eager executor.
    """
    check_call("explain", fn, args, kwargs)
    tracer, breaks = _Tracer(whole=True), []
    tracer.trace(fn, args, kwargs or {})
    if tracer.error and (compiler := compiler_of(fn)) is not None:
        args, kwargs = tree_map_only(Tensor, torch.clone, (args, dict(kwargs or {})))
        return _from_an_eager_call(fn, args, kwargs, compiler, [Remark(*each) for each in tracer.breaks[-1:]])
    if tracer.breaks and tracer.error:
        first, tracer = tracer.breaks[-1], _Tracer(whole=False)
        copies = tree_map_only(Tensor, torch.clone, (args, dict(kwargs or {})))
        try:
            with _attributes_restored(fn), _EagerCalls(tracer.outside):
                tracer.trace(fn, *copies)
        finally:  # a function that Dynamo gave up on is marked, and would later run eagerly even under fullgraph=True
            dynamo.reset_code_caches()
        breaks = [first, *(each for each in tracer.breaks if each[1] != NO_LINE)]
    rewrites = [Rewrite(*pair, calls) for pair, calls in tracer.rewrites.most_common()]
    remarks: dict[str, Remark] = {}
    for reason, line in breaks:
        remarks.setdefault(line, Remark(reason, line))
    outside, cautions = [*tracer.outside], [*tracer.warnings]
    return Explanation(rewrites, [*tracer.uncovered], [*remarks.values()], outside, cautions, tracer.error)


def _from_an_eager_call(fn: Any, args: Any, kwargs: Any, compiler: Compiler, breaks: list[Remark]) -> Explanation:
    """The executor's warnings name what it finds, and then the line. The model will still be given them."""
    said, error = said_to(compiler.owner), None
    before = said.copy()
    said.clear()
    with warnings.catch_warnings(record=True) as caught, _attributes_restored(fn):
        warnings.simplefilter("always")
        try:
            compiler.run_without_graphs(fn, args, kwargs, uncovered="warn")
        except Exception as failure:
            error = summary(failure)
        finally:
            said.intersection_update(before)
            said.update(before)
    found = Explanation([], [], breaks, [], [], error, runs_eagerly=True)
    for message in (str(each.message) for each in caught if each.category is InvarianceWarning):
        what, line, *_ = *map(str.strip, message.splitlines()), NO_LINE
        if (operator := what.removesuffix(" has no batch-invariant form.")) != what:
            found.uncovered.append(Uncovered(operator, line))
        else:
            found.warnings.append(Remark(what.removesuffix("."), line))
    return found


class _Traced(Exception):
    """Ends a call in the place of its one graph, and so before the side effects that follow the graph."""


class _Tracer:
    """A backend that only looks. Wrapped models know it by its name."""

    __name__ = "batch_invariant"

    def __init__(self, whole: bool) -> None:
        self.whole = whole
        self.rewrites: collections.Counter[tuple[str, str]] = collections.Counter()
        self.uncovered: dict[Uncovered, None] = {}
        self.warnings: dict[Remark, None] = {}
        self.outside: dict[Uncovered, None] = {}
        self.breaks: list[tuple[str, str]] = []
        self.error: str | None = None

    def trace(self, fn: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> None:
        compiler = compiler_of(fn)
        options: Any = {"portable": bool(compiler and compiler.options.get("portable"))}
        try:
            if switch := fallbacks.eager_switch():
                raise RuntimeError(f"With {switch} nothing is traced. Switch that off.")
            with recording_breaks() as self.breaks, contextlib.suppress(_Traced):
                traced = torch.compile(_call, backend=self, fullgraph=self.whole, dynamic=False, options=options)
                traced(fn, args, dict(kwargs), compiler is not None)
        except Exception as failure:
            self.error = summary(failure)

    def __call__(self, module: GraphModule, inputs: Sequence[Any], options: dict[str, bool]) -> Callable[..., Any]:
        from bi_compile.passes.pipeline import rewritten_graph  # it loads Inductor

        examples: Any = map_arg(module.graph.output_node().args[0], lambda node: node.meta.get("example_value"))
        self.warnings |= {
            Remark("BatchNorm mixes the samples of a batch", line): None for line in batch_statistics(module)
        }
        if (scan := chunked_scans.find(module, inputs)) and scan.may_see_left_padding(inputs):
            self.warnings[Remark(chunked_scans.REASON, scan.line)] = None
        findings = dtensor_findings(module)
        rewritten = rewritten_graph(module, inputs, Options.parse(None, None).attention)
        calls = rewritten_calls(rewritten)
        for operator, line, random, _ in findings + audit(rewritten, declarations.declared, options["portable"]):
            if random:
                self.warnings[Remark("random draws depend on a sample's place in the batch", line)] = None
            else:
                self.uncovered[Uncovered(operator, line)] = None

        def stand_in(*_: Any) -> Any:
            self.rewrites.update(calls)
            if self.whole:
                raise _Traced
            with eager.DisableTorchFunction():
                return [_stand_in_for(example) for example in examples]

        return stand_in


class _EagerCalls(torch.overrides.TorchFunctionMode):
    """Enters the name and the user's line of each call that gives floats outside a graph into `found`."""

    def __init__(self, found: dict[Uncovered, None]) -> None:
        super().__init__()
        dynamo.skip_code(self.__torch_function__.__code__)  # or Dynamo would make a graph of each such call
        self.found = found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        return self._note(func, args, kwargs or {})

    @torch.compiler.disable
    def _note(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and _has_floats(result):
            self.found[Uncovered(*described(getattr(func, "__name__", "call"), traceback.extract_stack()))] = None
        return result


def _call(fn: Callable[..., Any], args: Any, kwargs: dict[str, Any], as_wrap_does: bool) -> Any:
    """Dynamo skips the frames of torch.nn, but not what this one calls."""
    if as_wrap_does:
        dynamo.trace_for_any_shape()
    return fn(*args, **kwargs)


def _stand_in_for(example: Any) -> Any:
    """A symbol becomes the number that it stood for in the trace, or 0 if it follows the data."""
    if isinstance(example, Tensor):
        return torch.zeros([*map(_stand_in_for, example.shape)], dtype=example.dtype, device=example.device)
    is_symbol = isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool)
    return example.node.pytype(example.node.hint or 0) if is_symbol else example


@contextlib.contextmanager
def _attributes_restored(fn: Any) -> Iterator[None]:
    """A module that keeps a result for its next call would otherwise keep our zeros."""
    roots = [fn, getattr(fn, "__self__", None)]
    if inspect.isfunction(fn):
        reached = inspect.getclosurevars(fn)
        roots += [*reached.nonlocals.values(), *reached.globals.values()]
    modules = [module for root in roots if isinstance(root, nn.Module) for module in root.modules()]
    containers = {id(each): each for module in modules for each in _containers(vars(module), depth=3)}
    saved = [(each, copy.copy(each)) for each in containers.values()]
    buffers = [(each, each.detach().clone()) for module in modules for each in module.buffers(recurse=False)]
    try:
        yield
    finally:
        for container, before in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)
        for buffer, values in buffers:
            buffer.data.copy_(values)


def _containers(value: Any, depth: int) -> Iterator[Any]:
    if depth and type(value) in (dict, collections.OrderedDict, collections.defaultdict, list, set):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from _containers(item, depth - 1)


def _has_floats(args: Any) -> bool:
    return any(isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()) for x in tree_leaves(args))
