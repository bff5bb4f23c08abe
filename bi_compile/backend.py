"""The `batch_invariant` backend. The package's entry point registers it with torch.compile."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule

from bi_compile import declarations
from bi_compile.diagnostics import chunked_scans, compile_waits, executors, graph_breaks
from bi_compile.diagnostics.remarks import Remarks
from bi_compile.eager import state
from bi_compile.errors import UncoveredOpError, forget_warnings, said_to
from bi_compile.kernels.attention.flashinfer_op import EngineError
from bi_compile.kernels.runtime.private import dynamo, fallbacks, headers
from bi_compile.options import Options
from bi_compile.passes.audit.advice import VOUCHING, refusal
from bi_compile.passes.audit.findings import Finding, batch_statistics

TESTED_RELEASES = ("2.11", "2.14", "2.16")
_BREAK = "The graph breaks here"

fallbacks.lift_recompile_limits()  # stock graphs count too: a function at its limit would never reach this backend
compile_waits.watch()
dynamo.tell_compiling_from_exporting()


def batch_invariant(
    module: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """An error that Dynamo would wrap, or answer with eager kernels, is raised when the result is called."""
    fallbacks.lift_recompile_limits()
    dynamo.guard_every_weight()
    try:
        chosen = Options.parse(mode, options)
        if fallbacks.has_own_recompile_limit():
            raise ValueError("batch_invariant takes no recompile_limit: past it, the function would run stock kernels.")
        if any(isinstance(x, torch.Tensor) and x.is_neg() for x in inputs):  # Inductor would lose the sign
            raise ValueError("A graph cannot read a lazily negated tensor, such as z.conj().imag. Call resolve_neg().")
    except ValueError as error:
        return _raising(error)
    remarks = Remarks(inputs)
    try:
        _warn_about_release(torch.__version__)
        _remark_on_eager_code(module, remarks, chosen.portable)
        _remark_on_the_model(module, inputs, remarks)
        report, declared = functools.partial(_report, chosen, remarks), frozenset(declarations.declared)
        with state.suspended(), headers.precompiling_only_for_builds():
            compiled = compile_graph(
                module, inputs, chosen.inductor, chosen.attention, declared, report, chosen.portable
            )
    except Exception as error:
        if not (isinstance(error, UncoveredOpError | EngineError | Warning) or fallbacks.would_swallow(error)):
            raise
        compiled = _raising(error)
    run = remarks.attached_to(executors.on_either(compiled, module, chosen))
    vars(run)["__code__"] = executors.run_graph.__code__  # depyf takes it for a function, and it is a partial
    return run


def compile_graph(*arguments: Any) -> Callable[..., Any]:
    """Inductor takes over a second to load, and the eager executor runs without it."""
    from bi_compile.passes import pipeline

    return pipeline.compile_graph(*arguments)


def _reset() -> None:
    """Called by `torch.compiler.reset()`."""
    forget_warnings()
    dynamo.reset_cuda_graphs()


batch_invariant.reset = _reset  # type: ignore[attr-defined]


def _raising(error: Exception) -> Callable[..., NoReturn]:
    trace = None if isinstance(error, UncoveredOpError | EngineError | ValueError) else error.__traceback__

    def refuse(*_: Any) -> NoReturn:
        raise error.with_traceback(trace)

    return refuse


@functools.cache
def _warn_about_release(version: str) -> None:
    if ".".join(version.split(".")[:2]) not in TESTED_RELEASES:
        warnings.warn(
            f"bi_compile was tested with torch {', '.join(TESTED_RELEASES)}, and this is {version}. "
            "Check your model with bi_compile.verify or `bi-compile check`.",
            stacklevel=2,
        )


def _remark_on_eager_code(module: GraphModule, remarks: Remarks, portable: bool) -> None:
    def is_uncovered(*_: object) -> bool:
        return not state.portability() if portable else state.current() is None

    ending = graph_breaks.break_after(module)
    if found := ending or graph_breaks.break_before(module):
        message = (
            f"{_BREAK}, and what runs between graphs is not batch-invariant: {found[0]}\n  {found[1]}\n"
            f"Call it under bi_compile.set_batch_invariant_mode({'portable=True' * portable}), or pass fullgraph=True "
            "to make every break an error."
        )

        def is_news(_: Sequence[Any]) -> bool:
            """The graph before this one may have given the break's true reason."""
            others = set() if ending else said_to(dynamo.running_function()) - {message}
            return is_uncovered() and not any(topic.startswith(_BREAK) for topic in others)

        remarks.add(message, applies=is_news)
    if dynamo.config.suppress_errors:
        remarks.add(
            "torch._dynamo.config.suppress_errors is set, so a function that Dynamo fails to trace runs eagerly, "
            "without the guarantee. Unset it, or pass fullgraph=True.",
            applies=is_uncovered,
        )


def _remark_on_the_model(module: GraphModule, inputs: Sequence[Any], remarks: Remarks) -> None:
    for line in batch_statistics(module):
        remarks.add(
            f"BatchNorm in training mode, or without running statistics, mixes the samples of a batch.\n  {line}\n"
            "Call model.eval().",
            topic="BatchNorm",
        )
    if scan := chunked_scans.find(module, inputs):
        remarks.add(
            f"{chunked_scans.REASON}.\n  {scan.line}\n{chunked_scans.ADVICE}",
            topic=chunked_scans.TOPIC,
            applies=scan.may_see_left_padding,
        )


def _report(options: Options, remarks: Remarks, findings: list[Finding]) -> None:
    compile_waits.claim_backward_graph()
    firsts: dict[str, Finding] = {}
    for finding in findings:
        if not finding.random:
            firsts.setdefault(finding.operator, finding)
    messages = {name: refusal(name, each.line, each.obstacle) for name, each in firsts.items()}
    if messages and options.uncovered == "error":
        declarations.refused.update(uncovered := [name for name, each in firsts.items() if not each.obstacle])
        raise UncoveredOpError(
            "".join(messages.values()) + 'Move it out of the compiled function, or pass options={"uncovered": "warn"} '
            f"to run it without the guarantee.{VOUCHING if uncovered else ''}"
        )
    for operator, message in messages.items():
        remarks.add(message + "It runs without the guarantee.", topic=operator)
    if draws := [finding for finding in findings if finding.random]:
        line = next((draw.line for draw in draws if ":" in draw.line), draws[0].line)
        remarks.add(
            f"A random operator's draws depend on a sample's place in the batch.\n  {line}\n"
            "If it is dropout, call model.eval().",
            topic="random",
        )
