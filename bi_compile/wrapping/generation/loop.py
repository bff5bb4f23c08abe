"""Brings all rows of a call to their ends."""

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bi_compile.wrapping.generation.choosing import Chooser
from bi_compile.wrapping.generation.drafting import Drafter
from bi_compile.wrapping.generation.scheduler import Request
from bi_compile.wrapping.generation.served import Engine
from bi_compile.wrapping.generation.stepping import Draws, stepping
from bi_compile.wrapping.generation.stopping import Stops

FIRST_ROUND, GROWTH = 2048, 4  # tokens of each answer. The limit of a call says little about the room that it needs
LEAST_SHARE = 2**-9  # of the usual memory
RUNS_AHEAD = {"cuda"}  # the devices on which a step is launched before the tokens of the last one are read

on_finish: contextvars.ContextVar[Callable[[], object]] = contextvars.ContextVar("on_finish", default=lambda: None)


class Loop:
    """Works in rounds, each with a cache of its own. A round starts from the transcript alone, so none is lost."""

    def __init__(self, engine: Engine, chooser: Chooser, stops: Stops, streamer: Any, drafter: Drafter | None) -> None:
        self.engine, self.transcript, self.chooser, self.stops = engine, chooser.transcript, chooser, stops
        self.streamer, self.shown, self.drafter, self.share = streamer, 0, drafter, 1.0
        self.requests: dict[int, Request] = {}  # of this round, by their rows

    def run(self) -> None:
        transcript, steps = self.transcript, max(FIRST_ROUND, self.transcript.width)
        while not transcript.is_over.all():
            transcript.make_room(steps := min(steps, self.stops.most))
            self._until_it_fits(self._answers, steps, self._settle_and_stop)
            steps *= GROWTH
        if transcript.pad is None:
            self._until_it_fits(self._continuations, transcript.steps, self._settle)
        elif self.chooser.keeps:
            self._until_it_fits(self._paddings, transcript.steps, lambda _: None)

    def _answers(self, steps: int) -> list[Request]:
        return [each for each in self._continuations(steps) if not self.transcript.is_over[each.row]]

    def _continuations(self, steps: int) -> list[Request]:
        return [self.transcript.request(row, steps) for row in np.nonzero(self.transcript.counts < steps)[0].tolist()]

    def _paddings(self, steps: int) -> list[Request]:
        """transformers feeds a finished row its padding, and returns the logits for that too."""
        self.transcript.sequences()
        for request in (requests := self._continuations(steps)):
            request.known = request.end + 1  # so that no token is drawn into it
        return requests

    def _until_it_fits(self, make: Callable[[int], list[Request]], steps: int, settle: Callable[[Draws], Any]) -> None:
        while requests := make(steps):
            try:
                return self._round(requests, settle)
            except torch.OutOfMemoryError:
                if self.share <= LEAST_SHARE:
                    raise
                self.share /= 2

    def _round(self, requests: list[Request], settle: Callable[[Draws], Any]) -> None:
        self.requests = {each.row: each for each in requests}
        # The caller's criteria see whole steps, and may be all that keeps a row within the model's positions.
        in_step = bool(self.stops.others) and not self.transcript.is_over.all()
        with contextlib.ExitStack() as stack:
            stepper = stack.enter_context(stepping(self.engine, requests, self.chooser, self.share, in_step=in_step))
            draft = self.drafter and stack.enter_context(self.drafter(first := requests[0], self.chooser, self.share))
            runs_ahead, unread = self.engine.model.device.type in RUNS_AHEAD and not (draft or in_step), None
            while (draws := stepper.launch()) or unread:
                ready, unread = (unread, draws) if runs_ahead else (draws, None)
                if ready:
                    settle(ready)
                    self._show()
                if draft and not first.is_stopped and first.computed + 1 == first.known < first.end:
                    draft()

    def _settle_and_stop(self, draws: Draws) -> None:
        settled = self._settle(draws)
        rows, steps = draws.places.rows[settled], draws.places.steps[settled]
        for place in np.nonzero(self.stops.at_tokens(self.transcript, rows, steps))[0].tolist():
            self._stop(rows[place], steps[place])

    def _stop(self, row: int, step: int) -> None:
        """The row may have run on since that step, or have stopped before it."""
        self.transcript.counts[row] = min(self.transcript.counts[row], step + 1)
        if row in self.requests:
            self.requests[row].is_stopped = True
        if not self.transcript.is_over[row]:
            self.transcript.is_over[row] = True
            on_finish.get()()

    def _settle(self, draws: Draws) -> list[int]:
        """Writes down the tokens that count, and returns their places. Those after a stop or a wrong guess do not."""
        settled, results = [], zip(draws.requests, draws.places.positions.tolist(), draws.read(), strict=True)
        for place, (request, position, token) in enumerate(results):
            if not request.is_stopped and position + 1 < request.known:
                if 0 <= request.tokens[position + 1] != token:
                    request.rewind(position + 2)
                request.tokens[position + 1] = token
                self.transcript.counts[request.row] = position + 2 - request.prompt
                settled.append(place)
        return settled

    def _show(self) -> None:
        """Gives the caller's code each step that all rows have reached."""
        while (self.streamer is not None or self.stops.others) and self.transcript.has_column(self.shown):
            column = self.transcript.column(self.shown)
            for row in self.stops.at_column(column) if self.stops.others else ():
                self._stop(row, self.shown)
            self.shown += 1
            if self.streamer is not None:
                self.streamer.put(torch.from_numpy(column))
