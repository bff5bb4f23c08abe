"""The host's part in the choice of one call's tokens, for rows that are at different steps."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bi_compile.eager import state
from bi_compile.sampling import for_each_row
from bi_compile.wrapping.generation.choice import Choice
from bi_compile.wrapping.generation.inputs import uploaded
from bi_compile.wrapping.generation.transcript import Transcript
from bi_compile.wrapping.hugging_face import seeding


class Places(NamedTuple):
    """Of the logits of one step."""

    rows: np.ndarray
    positions: np.ndarray
    steps: np.ndarray


class Chooser:
    """`processors` are those that `config` has made. Without a seed, each row takes one from PyTorch's generator."""

    def __init__(self, processors: list[Any], config: Any, transcript: Transcript, device: torch.device) -> None:
        if config.do_sample and (request := seeding.current_request.get()) is None:
            processors = seeding.with_our_filters(processors, config, None)
        self.choice, self.transcript = Choice(processors, config, device), transcript
        self.keeps: dict[str, list[Tensor]] = {name: [] for name in self.choice.kept}
        rows, each = len(transcript.pads), config.num_return_sequences or 1
        self.seeds, self.offsets = np.zeros(rows, np.int64), np.arange(rows) % each * seeding.SEQUENCE_STEP + 1
        if config.do_sample:
            seeds = request.seed if request else torch.randint(2**63 - 1, (rows // each,), device="cpu")
            self.seeds = np.repeat(for_each_row("seed", seeds, rows // each, torch.device("cpu")).tolist(), each)
        pads = transcript.pads * (config.min_new_tokens is None)
        self.first_ends = (config.min_length or 0) + pads - transcript.width  # the first step that may end each row

    def numbers_for(self, places: Places) -> list[np.ndarray]:
        """The first fields of `Rows`."""
        rows, positions, steps = places
        return [self.seeds[rows], self.offsets[rows] + positions, steps < self.first_ends[rows]]

    def keep(self, places: Places, results: list[Tensor]) -> None:
        """Each step's tensor has all rows."""
        with state.suspended():
            for kept, values in zip(self.keeps.values(), results, strict=True):
                rows, start = uploaded(places.rows, values.device), 0
                for step, run in itertools.groupby(places.steps.tolist()):
                    while len(kept) <= step:
                        kept.append(values.new_empty(len(self.transcript.pads), values.shape[1]))
                    part = slice(start, start := start + len([*run]))
                    kept[step].index_copy_(0, rows[part], values[part])
