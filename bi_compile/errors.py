"""What bi_compile raises and warns about."""

import warnings


class UncoveredOpError(RuntimeError):
    """A compiled function uses an operator that is not known to be batch-invariant."""


class InvarianceWarning(UserWarning):
    """Part of the program runs without the guarantee."""


_said: set[str] = set()


def warn_once(message: str, topic: str | None = None) -> None:
    """Python's own record of warnings does not serve: each compilation changes the filters, which clears it."""
    if (topic or message) not in _said:
        warnings.warn(message, InvarianceWarning, stacklevel=2)
        _said.add(topic or message)


def has_warned(beginning: str) -> bool:
    return any(topic.startswith(beginning) for topic in _said)


def forget_warnings() -> None:
    _said.clear()
