"""Watches the fast loop."""

import logging

import pytest
import torch
from support import DEVICE

from bi_compile.wrapping.generation import loop, trial
from bi_compile.wrapping.generation.runner import Runner


@pytest.fixture
def steps(monkeypatch):
    """The number of tokens in each step of the fast loop. Its pages hold NaN until they are written."""
    found, results = [], Runner.results

    def counting(self, chunks, *rest):
        found.append(sum(each.stop - each.start for each in chunks))
        return results(self, chunks, *rest)

    def poisoned(*arguments, allocate=trial._pages_like):
        pages = allocate(*arguments)
        for each in (pages.keys, pages.values):
            each.fill_(torch.nan)
        return pages

    monkeypatch.setattr(trial, "_pages_like", poisoned)
    monkeypatch.setattr(Runner, "results", counting)
    monkeypatch.setattr(loop, "RUNS_AHEAD", {DEVICE})
    return found


@pytest.fixture
def reasons(caplog):
    caplog.set_level(logging.INFO, "bi_compile")
    return lambda: "".join(each for each in caplog.messages if "own loop" in each)
