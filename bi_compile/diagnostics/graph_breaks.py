"""The reason for a graph break, and the user's line."""

import contextlib
import re
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

from torch.fx import GraphModule

from bi_compile.kernels.runtime.private.core import patched
from bi_compile.kernels.runtime.private.dynamo import GraphCompileReason, InstructionTranslator, Unsupported
from bi_compile.passes.audit.origins import user_line


def break_after(module: GraphModule) -> tuple[str, str] | None:
    """None unless this graph ends in a break."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break or reason.reason.startswith("DDPOptimizer"):  # it runs nothing eagerly
        return None
    return described(reason.reason, reason.user_stack)


def break_before(module: GraphModule) -> tuple[str, str] | None:
    """None unless this graph follows a break. One that had no operator before it is seen in no other way."""
    if not hasattr(module, "compile_subgraph_reason"):
        return None
    code = InstructionTranslator.current_tx().f_code
    if not (resumed := re.fullmatch(r"torch_dynamo_resume_in_(.+)_at_(\d+)", code.co_name)):
        return None
    frame = traceback.FrameSummary(code.co_filename, int(resumed[2]), resumed[1])
    return described("Dynamo cannot trace this line", [frame])


def described(reason: str, frames: Iterable[traceback.FrameSummary]) -> tuple[str, str]:
    trace = "".join(f'File "{f.filename}", line {f.lineno}, in {f.name}\n    {f.line}\n' for f in frames)
    return reason.strip().partition("\n")[0], user_line(trace)


@contextlib.contextmanager
def recording_breaks() -> Iterator[list[tuple[str, str]]]:
    """All breaks. A backend sees none that makes Dynamo skip a whole function."""
    breaks: list[tuple[str, str]] = []
    raise_stock, compile_stock = Unsupported.__init__, GraphCompileReason.__post_init__

    def unsupported(error: Any, *args: Any, **kwargs: Any) -> None:
        raise_stock(error, *args, **kwargs)
        breaks.append(described(error.msg, error.real_stack))

    def compiled_so_far(reason: Any) -> None:
        compile_stock(reason)
        if reason.graph_break:
            breaks.append(described(reason.reason, reason.user_stack))

    with patched([(Unsupported, "__init__", unsupported), (GraphCompileReason, "__post_init__", compiled_so_far)]):
        yield breaks
