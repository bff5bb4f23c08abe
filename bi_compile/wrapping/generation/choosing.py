"""From logits to tokens, as transformers' processors would have it, for rows that are at different steps."""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bi_compile.eager import state
from bi_compile.kernels.sampling.op import Settings, draw
from bi_compile.sampling import for_each_row, settings_for
from bi_compile.wrapping.generation.inputs import filled, uploaded
from bi_compile.wrapping.generation.transcript import Transcript
from bi_compile.wrapping.generation.trial import Unserved
from bi_compile.wrapping.hugging_face import padded_prompts, seeding

# Each reads a row's scores, and nothing else.
_OF_SCORES = {"Filter", "InfNanRemoveLogitsProcessor", "SuppressTokensLogitsProcessor", "LogitNormalization"}
_OF_SCORES |= {f"{name}LogitsWarper" for name in ("Typical", "Epsilon", "Eta")}


class Places(NamedTuple):
    """Of the logits of one step. `drawn` is the last step's tokens, if the host has not read them."""

    rows: np.ndarray
    positions: np.ndarray
    steps: np.ndarray
    drawn: Tensor | None


Stage = Callable[[Places, Tensor], Tensor]


class Chooser:
    """`processors` are those that `config` has made. Without a seed, each row takes one from PyTorch's generator."""

    def __init__(self, processors: list[Any], config: Any, transcript: Transcript, device: torch.device) -> None:
        self.config, self.transcript, self.device = config, transcript, device
        self.keeps: dict[str, list[Tensor]] = {name: [] for name in ("logits", "scores") if _is_returned(config, name)}
        if config.do_sample and (request := seeding.current_request.get()) is None:
            processors = seeding.with_our_filters(processors, config, None)
        is_draw = [each is None or isinstance(each, seeding.Draw) for each in processors]
        place = [*is_draw, True].index(True)
        before, after, self.last_filter = processors[:place], processors[place + 1 :], {}
        if config.do_sample and before and isinstance(before[-1], seeding.Filter) and "scores" not in self.keeps:
            self.last_filter = before.pop().settings  # which the draw applies by itself
        self.before, self.after = ([self._stage(each) for each in part] for part in (before, after))
        self.settings: Settings | None = None
        if config.do_sample:
            rows, each = len(transcript.pads), config.num_return_sequences or 1
            seeds = request.seed if request else torch.randint(2**63 - 1, (rows // each,), device="cpu")
            self.seeds = np.repeat(for_each_row("seed", seeds, rows // each, torch.device("cpu")).tolist(), each)
            self.offsets = np.arange(rows) % each * seeding.SEQUENCE_STEP + 1

    def choose(self, logits: Tensor, places: Places, keeps: bool) -> Tensor:
        scores = logits = logits.float() if self.before or self.keeps else logits
        for stage in self.before:
            scores = stage(places, scores)
        tokens = self._draw(places, scores) if self.config.do_sample else scores.argmax(1)
        for name, kept in self.keeps.items() if keeps else ():
            for stage in self.after if name == "scores" else ():
                scores = stage(places, scores)
            self._keep(kept, places, scores if name == "scores" else logits)
        return tokens

    def _draw(self, places: Places, scores: Tensor) -> Tensor:
        if self.settings is None or len(self.settings.seed) != len(scores):
            self.settings = settings_for(scores, **self.last_filter)
        keys = np.zeros((2, len(scores) + len(scores) % 2), np.int64)  # an aligned tensor needs no kernel of its own
        keys[:, : len(scores)] = self.seeds[places.rows], self.offsets[places.rows] + places.positions
        return draw(scores, *uploaded(keys, self.device)[:, : len(scores)], *self.settings[2:])[0]

    def _keep(self, kept: list[Tensor], places: Places, values: Tensor) -> None:
        """Each step's tensor has all rows, on the device of the prompts."""
        with state.suspended():
            rows, start = uploaded(places.rows, self.device), 0
            for step, run in itertools.groupby(places.steps.tolist()):
                while len(kept) <= step:
                    kept.append(values.new_empty(len(self.transcript.pads), values.shape[1]))
                part = slice(start, start := start + len([*run]))
                kept[step].index_copy_(0, rows[part], values[part])

    def _stage(self, processor: Any) -> Stage:
        name, config = type(getattr(processor, "processor", processor)).__name__, self.config
        if name in _OF_SCORES:
            return lambda _, scores: processor(None, scores)
        if name in ("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor"):  # the second comes with the first
            pads = self.transcript.pads * (config.min_new_tokens is None)
            return functools.partial(self._without_end, config.min_length + pads - self.transcript.width)
        setting = {"RepetitionPenalty": config.repetition_penalty, "NoRepeatNGram": config.no_repeat_ngram_size}
        if (value := setting.get(name.removesuffix("LogitsProcessor"))) is not None:
            return functools.partial(self._with_history, getattr(sys.modules["transformers"], name)(value))
        raise Unserved(f"the call has a {name}")

    def _without_end(self, first_steps: np.ndarray, places: Places, scores: Tensor) -> Tensor:
        if not (is_early := places.steps < first_steps[places.rows]).any():
            return scores
        return scores.masked_fill(uploaded(is_early, self.device)[:, None] & self._ends(scores.shape[1]), -torch.inf)

    @functools.cached_property
    def _ends(self) -> Callable[[int], Tensor]:
        ends, device = torch.as_tensor(self.config.eos_token_id).tolist(), self.device
        return functools.cache(lambda size: uploaded(np.isin(np.arange(size), ends), device))

    def _with_history(self, processor: Any, places: Places, scores: Tensor) -> Tensor:
        ends, longest = self.transcript.width + places.steps, int(places.positions.max()) + 1
        with state.suspended():
            tokens = uploaded(self.transcript.tokens[places.rows, : ends.max()], self.device)
            bounds = uploaded(np.stack([ends - longest, self.transcript.pads[places.rows]]), self.device)[:, :, None]
            columns = bounds[0] + torch.arange(longest, device=self.device)
            tokens = tokens.gather(1, columns.clamp(min=0))
            tokens = tokens if places.drawn is None else filled(tokens, places.drawn)
        return padded_prompts.with_spare_token(processor, tokens, columns < bounds[1], scores)


def _is_returned(config: Any, name: str) -> bool:
    return bool(config.return_dict_in_generate and getattr(config, f"output_{name}"))
