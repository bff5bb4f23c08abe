"""The eager executor: the backend's rules and audit, operator by operator, with the compiled bits."""

import contextlib
from collections.abc import Iterator

import torch

from bi_compile.eager import first_call, registration, state
from bi_compile.eager.reporting import report_uncovered
from bi_compile.options import Options
from bi_compile.passes.audit.portability import AUTOCAST


@contextlib.contextmanager
def set_batch_invariant_mode(
    enabled: bool = True, *, uncovered: str = "error", portable: bool = False
) -> Iterator[None]:
    """Run this thread's PyTorch operators with the bits that the backend compiles, and compile nothing.

    A backward pass that starts inside is covered too. `uncovered` and `portable` are the backend's options.
    """
    settings = _settings(uncovered, portable)
    with running(settings) if enabled else state.chosen(None):
        yield


def enable_batch_invariant_mode(*, uncovered: str = "error", portable: bool = False) -> None:
    """Switch the mode on for every thread, except inside a `set_batch_invariant_mode` of that thread's own."""
    state.everywhere = _settings(uncovered, portable)
    registration.reach_every_thread()
    state.follow_the_process()


def disable_batch_invariant_mode() -> None:
    """Undo `enable_batch_invariant_mode`, and switch the mode off for this thread."""
    state.everywhere = None
    registration.leave_other_threads()
    state.follow_the_process()


def is_batch_invariant_mode_enabled() -> bool:
    """For this thread."""
    return state.current() is not None


def running(settings: state.Settings) -> contextlib.AbstractContextManager[None]:
    first_call.prepare_for(settings.owner)
    if settings.portable and torch.is_autocast_enabled("cuda"):
        with state.chosen(settings):
            report_uncovered("Autocast", obstacle=AUTOCAST)
    return state.chosen(settings)


def _settings(uncovered: str, portable: bool) -> state.Settings:
    options = Options.parse(None, {"uncovered": uncovered, "portable": portable})
    return state.Settings(options.uncovered, options.attention, options.portable)
