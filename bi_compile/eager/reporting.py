"""What the audit says in eager, where the user's line is on the stack."""

import traceback

from bi_compile import declarations
from bi_compile.diagnostics.graph_breaks import described
from bi_compile.eager import state
from bi_compile.errors import UncoveredOpError, said_to, warn_once
from bi_compile.passes.audit.advice import advice_for


def user_line() -> str:
    return described("", traceback.extract_stack())[1]


def report_uncovered(name: str, circumstance: str = "") -> None:
    settings = state.current()
    if settings is None or name in declarations.declared:
        return
    if settings.uncovered == "error":
        raise UncoveredOpError(
            f"{name}{circumstance} has no batch-invariant form.\n  {user_line()}\n{advice_for(name)}"
            "Call it under set_batch_invariant_mode(False), or pass "
            f"""{'uncovered="warn"' if settings.owner is state.PROCESS else 'options={"uncovered": "warn"}'} """
            "to run it without the guarantee. To vouch for an operator of your own, call "
            "bi_compile.declare_invariant(op)."
        )
    warn(name, f"{name}{circumstance} has no batch-invariant form.", "It runs without the guarantee.")


def report_draw() -> None:
    if (settings := state.current()) is not None and settings.warns_of_draws:
        advice = "If it is dropout, call model.eval()."
        warn("random", "A random operator's draws depend on a sample's place in the batch.", advice)


def report_batch_statistics() -> None:
    what = "BatchNorm in training mode, or without running statistics, mixes the samples of a batch."
    warn("BatchNorm", what, "Call model.eval().")


def warn(topic: str, what: str, advice: str) -> None:
    if (settings := state.current()) is not None and topic not in said_to(settings.owner):
        warn_once(f"{what}\n  {user_line()}\n{advice}", settings.owner, topic=topic)
