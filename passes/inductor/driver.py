"""Runs AOTAutograd and Inductor with our rules in place of theirs."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.fx import Graph, GraphModule

from bi_compile.kernels.runtime.private import inductor
from bi_compile.kernels.runtime.private.core import DispatchKey, OpOverload, boxed, patched, set_python_kernels
from bi_compile.kernels.runtime.private.inductor import compile_fx, compile_fx_inner, config, counters
from bi_compile.passes.decompositions import decompositions
from bi_compile.passes.inductor import (
    lowerings,  # noqa: F401  # it registers them
    shortcuts,
)
from bi_compile.passes.inductor.codegen import one_formula_everywhere
from bi_compile.passes.inductor.direct_calls import calling_directly
from bi_compile.passes.inductor.graph_records import recording_graphs
from bi_compile.passes.inductor.math_library import leaving_the_process_its_library
from bi_compile.passes.inductor.small_kernels import tuned_for_inference
from bi_compile.passes.inductor.sums import partitioning_as_for_sums, splitting_without_remainders
from bi_compile.passes.optimize.precompile import builders
from bi_compile.passes.registry import INTERCEPTS, Rule, are_rules_traced, present

_calls: collections.Counter[str] = collections.Counter()
_COMPOSITE_KEYS = (DispatchKey.CompositeImplicitAutograd, DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA)


def compile_with_rules(
    module: GraphModule,
    inputs: Sequence[Any],
    settings: Mapping[str, Any],
    is_clean: Callable[[GraphModule], bool],
    finish: Callable[[Graph], None],
) -> Any:
    """`is_clean` sees each rewritten graph before Inductor does, and may raise. `finish` sees it after all passes."""
    with config.patch(dict(settings)), intercepting(), leaving_the_process_its_library(), shortcuts.while_tracing():
        inner = functools.partial(_compile_rewritten, is_clean, finish)
        with partitioning_as_for_sums(), _requiring("audit", unless=("aot_autograd", "autograd_cache_hit")):
            return compile_fx(module, inputs, inner, config_patches=dict(settings), decompositions=decompositions())


def note_passes() -> None:
    _calls["passes"] += 1


@contextlib.contextmanager
def _requiring(hook: str, unless: tuple[str, str]) -> Iterator[None]:
    """Our hooks into PyTorch are private. Only a cache hit, which `unless` counts, may pass one by."""
    before = _calls[hook], counters[unless[0]][unless[1]]
    yield
    if before == (_calls[hook], counters[unless[0]][unless[1]]):
        raise RuntimeError(f"torch {torch.__version__} compiled a graph without calling bi_compile's {hook}.")


def rewrite_only(module: GraphModule, inputs: Sequence[Any], show: Callable[[GraphModule], object]) -> Any:
    """The rules without Inductor. `show` sees each rewritten graph, and the result runs them node by node."""

    def as_it_is(rewritten: GraphModule, _: object) -> Any:
        show(rewritten)
        return boxed(lambda inputs: rewritten.forward(*inputs))

    with intercepting():
        return inductor.aot_autograd(fw_compiler=as_it_is, decompositions=decompositions())(module, inputs)


@contextlib.contextmanager
def intercepting(rules: Mapping[OpOverload, Rule] | None = None) -> Iterator[None]:
    """Only tracing reads these kernels: eager code, on any thread, goes straight to the C++ dispatcher."""
    rules = rules or present(INTERCEPTS)
    saved = {operator: dict(operator.py_kernels) for operator in rules}
    token = are_rules_traced.set(True)
    try:
        for operator, rule in rules.items():
            set_python_kernels(operator, saved[operator] | dict.fromkeys(_COMPOSITE_KEYS, rule))
        yield
    finally:
        are_rules_traced.reset(token)
        for operator, kernels in saved.items():
            set_python_kernels(operator, kernels)


def _compile_rewritten(
    is_clean: Callable[[GraphModule], bool],
    finish: Callable[[Graph], None],
    module: GraphModule,
    inputs: Sequence[Any],
    **kwargs: Any,
) -> Any:
    kwargs.pop("get_decomp_fn", None)  # torch 2.14 cannot hash it, and would turn its caches off
    _calls["audit"] += 1
    try:
        clean = is_clean(module)
    except Exception as refusal:
        if not kwargs.get("is_backward"):
            raise
        # A backward graph may be compiled ahead of time, for a caller that never runs it.
        return boxed(functools.partial(_raise, refusal))
    # A cache hit would skip the audit, and with it the warning.
    caches = {} if clean else {"fx_graph_cache": False, "fx_graph_remote_cache": False}
    with (
        config.patch(caches),
        one_formula_everywhere(),
        splitting_without_remainders(),
        calling_directly(),
        recording_graphs(),
        tuned_for_inference(module.graph, kwargs.get("is_inference", False)),
        leaving_the_process_its_library(),
        builders(),
        shortcuts.while_generating(),
        _finishing(module, finish),
    ):
        compiled = compile_fx_inner(module, inputs, **kwargs)
    return compiled if clean else boxed(compiled)  # AOTAutograd stores only what carries Inductor's cache key


@contextlib.contextmanager
def _finishing(module: GraphModule, finish: Callable[[Graph], None]) -> Iterator[None]:
    """Inductor's passes call ours, and would then run each node that `finish` adds on fake tensors, several times."""
    stock = inductor.graph_compiler.post_grad_passes

    def post_grad_passes(part: GraphModule, *args: Any, **kwargs: Any) -> None:
        before = _calls["passes"]
        stock(part, *args, **kwargs)
        if _calls["passes"] > before:
            finish(part.graph)
            _calls["last pass"] += 1

    with _requiring("last pass", unless=("inductor", "fxgraph_cache_hit")):
        if inductor.count_calls(module.graph) == 0:  # Inductor returns such a graph as it is
            _calls["last pass"] += 1
        with patched([(inductor.graph_compiler, "post_grad_passes", post_grad_passes)]):
            yield


def _raise(error: Exception, _: list[Any]) -> NoReturn:
    raise error.with_traceback(None)
