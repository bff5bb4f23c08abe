"""Guesses a request's next tokens. A guess stands only if it is the token that is then drawn, so it changes none."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np

from bi_compile.wrapping.generation.choosing import Chooser
from bi_compile.wrapping.generation.scheduler import Request
from bi_compile.wrapping.generation.served import Engine
from bi_compile.wrapping.generation.stepping import stepping

Draft = Callable[[], None]  # it adds its guesses to the known tokens
Drafter = Callable[[Request, Chooser, float], contextlib.AbstractContextManager[Draft]]
FIRST_GUESSES = 5


def looking_up(count: int, longest_match: int) -> Drafter:
    """Guesses what followed the last time that the request's last tokens came."""

    def draft(request: Request) -> None:
        tokens = request.tokens[: request.known]
        for size in range(min(longest_match, len(tokens) - 1), 0, -1):
            (found,) = np.nonzero(
                (np.lib.stride_tricks.sliding_window_view(tokens[:-1], size) == tokens[-size:]).all(1)
            )
            if len(found):
                guesses = np.resize(tokens[found[-1] + size :], min(count, request.end - request.known))
                request.tokens[request.known : request.known + len(guesses)] = guesses
                request.known += len(guesses)
                return

    return lambda request, *_: contextlib.nullcontext(functools.partial(draft, request))


def assisted_by(assistant: Engine, most: int) -> Drafter:
    """The assistant draws with the request's seed, so a model that is like the target often draws the same token."""

    @contextlib.contextmanager
    def drafting(request: Request, chooser: Chooser, share: float) -> Iterator[Draft]:
        own, count = dataclasses.replace(request, pages=[]), min(FIRST_GUESSES, most)

        def draft() -> None:
            nonlocal count
            if own.computed:
                count = min(count + 2, most) if request.known > own.known else max(count - 1, 1)
            own.rewind(request.known)
            goal = min(request.known + count, request.end)
            while own.known < goal and (draws := stepper.launch()):
                own.tokens[own.known - len(draws.requests) : own.known] = draws.read()
            request.known = own.known

        with stepping(assistant, [own], chooser, share, guesses=most) as stepper:
            yield draft

    return drafting
