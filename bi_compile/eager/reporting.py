"""What the audit says in eager, where the user's line is on the stack."""

import contextvars
import traceback
from typing import Any

from torch import Tensor

from bi_compile import declarations
from bi_compile.diagnostics.graph_breaks import described
from bi_compile.eager import state
from bi_compile.errors import UncoveredOpError, said_to, warn_once
from bi_compile.kernels.runtime.private.core import OpOverload
from bi_compile.passes.audit import portability
from bi_compile.passes.audit.advice import VOUCHING, refusal
from bi_compile.passes.audit.classify import Kind

# In the call of a pipeline: the number of draws from the generators that each serve one sample. They go by their seeds,
# since the dispatcher hands on another Python object.
own_draws: contextvars.ContextVar[dict[int, int] | None] = contextvars.ContextVar("own_draws", default=None)


def user_line() -> str:
    return described("", traceback.extract_stack())[1]


def report_uncovered(name: str, circumstance: str = "", obstacle: str = "") -> None:
    settings = state.current()
    if settings is None or (name in declarations.declared and not obstacle):
        return
    if settings.uncovered == "error":
        raise UncoveredOpError(
            f"{refusal(name, user_line(), obstacle, circumstance)}"
            "Call it under set_batch_invariant_mode(False), or pass "
            f"""{'uncovered="warn"' if settings.owner is state.PROCESS else 'options={"uncovered": "warn"}'} """
            f"to run it without the guarantee.{'' if obstacle else VOUCHING}"
        )
    if name not in said_to(settings.owner):
        message = f"{refusal(name, user_line(), obstacle, circumstance)}It runs without the guarantee."
        warn_once(message, settings.owner, topic=name)


def report_unportable(kind: Kind, operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
    if found := portability.obstacle(kind, operator, args, kwargs):
        report_uncovered(found[0], obstacle=found[1])


def report_draw(args: Any, kwargs: dict[str, Any]) -> None:
    if (settings := state.current()) is None or not settings.warns_of_draws:
        return
    own, advice = own_draws.get(), "If it is dropout, call model.eval()."
    if own is not None and not settings.portable:  # the numbers of a generator follow the machine
        generator = kwargs.get("generator")
        if generator is not None and (seed := generator.initial_seed()) in own and _is_one_row(args[0]):
            own[seed] += 1
            return
        advice += " To a diffusers pipeline, pass a list with one generator for each image."
    warn("random", "A random operator's draws depend on a sample's place in the batch.", advice)


def _is_one_row(drawn: Any) -> bool:
    """`drawn` is a random operator's first argument: the tensor that it fills, or a size."""
    size = drawn.shape if isinstance(drawn, Tensor) else drawn
    return isinstance(size, list | tuple) and [*size[:1]] == [1]


def report_batch_statistics() -> None:
    what = "BatchNorm in training mode, or without running statistics, mixes the samples of a batch."
    warn("BatchNorm", what, "Call model.eval().")


def warn(topic: str, what: str, advice: str) -> None:
    if (settings := state.current()) is not None and topic not in said_to(settings.owner):
        warn_once(f"{what}\n  {user_line()}\n{advice}", settings.owner, topic=topic)
