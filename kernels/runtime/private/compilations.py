"""When torch.compile is at work, for whom, and how far it is. Only what a user is shown depends on this."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo import callback_handler, convert_frame
from torch._dynamo.utils import get_chromium_event_logger

from bi_compile.kernels.runtime.private.dynamo import _is_ours

# Each with the names under which PyTorch times it. A later one runs inside the earlier ones.
_STAGES = {
    "tracing": {"dynamo"},
    "rewriting": {"backend_compile", "OutputGraph.call_user_compiler"},
    "generating": {"inductor_compile", "compile_fx_inner"},
    "building": {"PyCodeCache.load_by_key_path", "async_compile.wait", "async_compile.precompile"},
}


def stage_reader() -> Callable[[], str | None]:
    """For another thread, which it tells the stage of this thread's compilation."""
    events = get_chromium_event_logger().get_stack()

    def stage() -> str | None:
        reached = [(number, name) for number, name in enumerate(_STAGES, 1) if _STAGES[name].intersection(events)]
        return f"step {reached[-1][0]}/{len(_STAGES)}: {reached[-1][1]}" if reached else None

    return stage


def surround(context: Callable[[str], contextlib.AbstractContextManager[None]]) -> None:
    """Enters `context("DYNAMO")` around each frame's compilation, and "LAZY_BACKWARD" around a late backward graph's.

    Dynamo's own callbacks would not do: a reset drops them, and they skip a compilation that overlaps another.
    """
    stock = callback_handler.install_callbacks

    @contextlib.contextmanager
    def install_callbacks(trigger: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        with context(trigger.name), stock(trigger, *args, **kwargs):
            yield

    vars(callback_handler)["install_callbacks"] = install_callbacks


def is_frame_ours() -> bool:
    """Whether the frame that Dynamo is about to trace goes to our backend."""
    frame: Any = sys._getframe()
    while frame and not (frame.f_globals is vars(convert_frame) and "compiler_fn" in frame.f_locals):
        frame = frame.f_back
    return frame is not None and _is_ours(frame.f_locals["compiler_fn"])
