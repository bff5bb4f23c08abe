"""Launches one model's steps for some requests, without waiting for their tokens."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bi_compile.wrapping.generation.choosing import Chooser, Places
from bi_compile.wrapping.generation.runner import Runner
from bi_compile.wrapping.generation.scheduler import Limits, Request, Scheduler
from bi_compile.wrapping.generation.served import Engine

MEMORY_SHARE = 0.7  # of what is free, for the pages
ROUNDED_BYTES = 2**30  # a smaller cache has one of a few sizes, so that a later call can use the same CUDA graphs


class Draws(NamedTuple):
    """The tokens that follow some positions."""

    requests: list[Request]
    places: Places
    tokens: Tensor | None
    copy: Tensor | None = None  # on its way to the host
    arrival: torch.cuda.Event | None = None

    def read(self) -> list[int]:
        if self.arrival is not None:
            self.arrival.synchronize()
        return [] if self.copy is None else self.copy.tolist()


class Stepper:
    def __init__(self, runner: Runner, scheduler: Scheduler, chooser: Chooser, keeps: bool) -> None:
        self.runner, self.scheduler, self.chooser, self.keeps = runner, scheduler, chooser, keeps

    def launch(self, unread: Draws | None = None) -> Draws | None:
        """None if no request has work left. A request's new token is negative until it is read."""
        if not (chunks := self.scheduler.next_step()):
            return None
        drawn = None if unread is None else unread.tokens
        logits = self.runner.logits(chunks, drawn)
        requests = [each.request for each in chunks for _ in range(each.wanted, each.stop)]
        positions = [position for each in chunks for position in range(each.wanted, each.stop)]
        rows, at = np.array([[each.row for each in requests], positions], np.int64)
        places = Places(rows, at, self.chooser.transcript.steps_of(rows, at), drawn)
        if not requests:
            return Draws(requests, places, None)
        tokens = self.chooser.choose(logits[: len(requests)], places, self.keeps)
        for index, (request, position) in enumerate(zip(requests, positions, strict=True), -len(requests)):
            if position + 1 == request.known:
                request.tokens[request.known] = index
                request.known += 1
        if not tokens.is_cuda:
            return Draws(requests, places, tokens, tokens)
        copy = tokens.to("cpu", non_blocking=True)
        return Draws(requests, places, tokens, copy, torch.cuda.current_stream(tokens.device).record_event())


@contextlib.contextmanager
def stepping(engine: Engine, requests: list[Request], chooser: Chooser, share: float, keeps: bool) -> Iterator[Stepper]:
    """`share` is the part of its usual memory that it may take. `keeps` is whether the logits are the call's own."""
    pages, width = _sizes(engine, requests, share)
    with engine.running(pages, width) as runner:
        tokens, rows, page = engine.limits
        scheduler = Scheduler(Limits(math.ceil(tokens * share), math.ceil(rows * share), page), pages)
        scheduler.waiting.extend(requests)
        yield Stepper(runner, scheduler, chooser, keeps)


def _sizes(engine: Engine, requests: list[Request], share: float) -> tuple[int, int]:
    """The pages of the cache, which holds a full step of average requests, and those of the longest request."""
    page, device = engine.limits.page, engine.model.device
    needs, page_bytes = [-(-each.end // page) for each in requests], engine.findings.token_bytes * page
    shared = {each.tokens[: each.prompt].tobytes(): (each.prompt - 1) // page for each in requests}
    total = sum(needs) - sum((each.prompt - 1) // page for each in requests) + sum(shared.values())
    running = min(len(requests), engine.limits.rows)
    pages, width = total * running // len(requests) + running + 1, max(*needs, 2)  # a graph would keep a size of 1
    if device.type == "cuda":
        width = _rounded(width)
        pages = _rounded(pages) if _rounded(pages) * page_bytes <= ROUNDED_BYTES else pages
    if pages * page_bytes > ROUNDED_BYTES or share < 1:
        pages = int(min(pages, free_bytes(device) * MEMORY_SHARE / page_bytes) * share)
    return max(pages, max(needs) + 1), width


def _rounded(count: int) -> int:
    return max(1 << (count - 1).bit_length(), 16)


def free_bytes(device: torch.device) -> int:
    """A CPU's memory is taken only when it is written, and its file cache gives way."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
