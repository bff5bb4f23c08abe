"""What bi_compile raises and warns about."""

import sys
import threading
import warnings

from torch.utils.weak import WeakIdKeyDictionary


class UncoveredOpError(RuntimeError):
    """A compiled function uses an operator that is not known to be batch-invariant."""


class InvarianceWarning(UserWarning):
    """Part of the program runs without the guarantee."""


_said = WeakIdKeyDictionary()
_saying = threading.RLock()


def warn_once(message: str, *owners: object, topic: str | None = None) -> None:
    """Unless all `owners`, which stand for one model, were told of this topic. A warning that raises does not count."""
    with _saying:
        if all((topic or message) in said_to(owner) for owner in owners):
            return
        caller = sys._getframe(1)
        # With no registry, since Python's would swallow the same words about a second model.
        place = caller.f_code.co_filename, caller.f_lineno, caller.f_globals["__name__"]
        warnings.warn_explicit(message, InvarianceWarning, *place, registry=None)
        for owner in owners:
            said_to(owner).add(topic or message)


def said_to(owner: object) -> set[str]:
    """The topics so far."""
    return _said.setdefault(owner, set())


def forget_warnings() -> None:
    _said.clear()
