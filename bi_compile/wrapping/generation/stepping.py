"""Launches one model's steps for some requests, without waiting for their tokens."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bi_compile.wrapping.generation import memory
from bi_compile.wrapping.generation.choosing import Chooser, Places
from bi_compile.wrapping.generation.runner import Runner
from bi_compile.wrapping.generation.scheduler import Limits, Request, Scheduler
from bi_compile.wrapping.generation.served import Engine


class Draws(NamedTuple):
    """The tokens that follow some positions."""

    requests: list[Request]
    places: Places
    tokens: Tensor  # on their way to the host
    arrival: torch.cuda.Event | None

    def read(self) -> list[int]:
        if self.arrival is not None:
            self.arrival.synchronize()
        return self.tokens.tolist()


class Stepper:
    """`keeps` is whether its logits are those that the call may return."""

    def __init__(self, runner: Runner, scheduler: Scheduler, chooser: Chooser, keeps: bool) -> None:
        self.runner, self.scheduler, self.chooser, self.keeps = runner, scheduler, chooser, keeps

    def launch(self) -> Draws | None:
        """None if no request has work left. A new token is negative until it is read, before the step after next."""
        if not (chunks := self.scheduler.next_step()):
            return None
        requests = [each.request for each in chunks for _ in range(each.wanted, each.stop)]
        positions = [position for each in chunks for position in range(each.wanted, each.stop)]
        rows, at = np.array([[each.row for each in requests], positions], np.int64)
        places = Places(rows, at, self.chooser.transcript.steps_of(rows, at))
        tokens, *kept = self.runner.results(chunks, self.chooser.numbers_for(places), self.chooser.choice)
        if self.keeps and kept and requests:
            self.chooser.keep(places, kept)
        for place, (request, position) in enumerate(zip(requests, positions, strict=True)):
            if position + 1 == request.known:
                request.tokens[request.known] = ~place
                request.known += 1
        copy = tokens.to("cpu", non_blocking=True, copy=True)
        arrival = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None
        return Draws(requests, places, copy, arrival)


@contextlib.contextmanager
def stepping(
    engine: Engine,
    requests: list[Request],
    chooser: Chooser,
    share: float,
    guesses: int | None = None,
    in_step: bool = False,
) -> Iterator[Stepper]:
    """`share` is the part of its usual memory that it may take. Only an assistant has `guesses`, its most in a row."""
    tokens, rows, page = engine.limits
    limits = Limits(math.ceil(tokens * share), math.ceil(rows * share), page)
    pools = memory.pools_for(engine, requests, limits, share, guesses or 0)
    with engine.running(pools, memory.width_for(engine, requests)) as runner:
        scheduler = Scheduler(limits, pools, in_step, engine.findings.has_tiles)
        # Prompts that begin alike follow each other, or their pages might be gone before they are shared.
        scheduler.waiting.extend(sorted(requests, key=lambda each: each.tokens[: each.prompt].tobytes()))
        yield Stepper(runner, scheduler, chooser, keeps=guesses is None)
