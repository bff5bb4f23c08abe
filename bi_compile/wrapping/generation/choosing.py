"""From logits to tokens, as transformers' processors would have it, for rows that are at different steps."""

import functools
import itertools
import sys
from collections.abc import Callable, Hashable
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
    """Of the logits of one step."""

    rows: np.ndarray
    positions: np.ndarray
    steps: np.ndarray


class Step(NamedTuple):
    """What a stage knows. All but the places is on the device."""

    places: Places
    drawn: Tensor  # the last step's tokens, which the host may not have read
    seeds: Tensor
    positions: Tensor  # of the draws
    is_early: Tensor  # for a token that ends the row


# A bound method would make a cycle, and keep the returned scores until the next garbage collection.
Stage = Callable[["Chooser", Step, Tensor], Tensor]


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
        self.before, self.after = ([*dict.fromkeys(map(self._stage, part))] for part in (before, after))
        self.settings: dict[int, Settings] = {}  # for each number of rows
        rows, each = len(transcript.pads), config.num_return_sequences or 1
        self.seeds, self.offsets = np.zeros(rows, np.int64), np.arange(rows) % each * seeding.SEQUENCE_STEP + 1
        if config.do_sample:
            seeds = request.seed if request else torch.randint(2**63 - 1, (rows // each,), device="cpu")
            self.seeds = np.repeat(for_each_row("seed", seeds, rows // each, torch.device("cpu")).tolist(), each)
        pads = transcript.pads * (config.min_new_tokens is None)
        self.first_ends = (config.min_length or 0) + pads - transcript.width  # the first step that may end each row
        self.ends = torch.as_tensor(config.eos_token_id).view(-1).tolist() if any(map(_is_minimum, before)) else []
        self.key: Hashable = None  # equal for equal choices, if they read nothing but their logits and their numbers
        if not self.keeps and all(map(_is_minimum, before)):
            self.key = bool(config.do_sample), *((name, float(x)) for name, x in self.last_filter.items()), *self.ends

    def numbers_for(self, places: Places) -> list[np.ndarray]:
        """The last fields of `Step`."""
        rows, positions, steps = places
        return [self.seeds[rows], self.offsets[rows] + positions, steps < self.first_ends[rows]]

    def choose(self, logits: Tensor, numbers: list[Tensor], drawn: Tensor, places: Places, keeps: bool) -> Tensor:
        step = Step(places, drawn, *numbers)
        scores = logits = logits.float() if self.key is None else logits
        for stage in self.before:
            scores = stage(self, step, scores)
        tokens = self._draw(step, scores) if self.config.do_sample else scores.argmax(1)
        for name, kept in self.keeps.items() if keeps else ():
            for stage in self.after if name == "scores" else ():
                scores = stage(self, step, scores)
            self._keep(kept, places, scores if name == "scores" else logits)
        return tokens

    def _draw(self, step: Step, scores: Tensor) -> Tensor:
        if len(scores) not in self.settings:
            self.settings[len(scores)] = settings_for(scores, **self.last_filter)
        return draw(scores, step.seeds, step.positions, *self.settings[len(scores)][2:])[0]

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
        name, config = _name_of(processor), self.config
        if name in _OF_SCORES:
            return lambda _, __, scores: processor(None, scores)
        if _is_minimum(processor):
            return Chooser._without_end
        setting = {"RepetitionPenalty": config.repetition_penalty, "NoRepeatNGram": config.no_repeat_ngram_size}
        if (value := setting.get(name.removesuffix("LogitsProcessor"))) is not None:
            return functools.partial(Chooser._with_history, processor=getattr(sys.modules["transformers"], name)(value))
        raise Unserved(f"the call has a {name}")

    def _without_end(self, step: Step, scores: Tensor) -> Tensor:
        return scores.masked_fill(step.is_early[:, None].bool() & self._is_end(scores.shape[1]), -torch.inf)

    @functools.cached_property
    def _is_end(self) -> Callable[[int], Tensor]:
        ends, device = self.ends, self.device
        return functools.cache(lambda size: uploaded(np.isin(np.arange(size), ends), device))

    def _with_history(self, step: Step, scores: Tensor, processor: Any) -> Tensor:
        places = step.places
        ends, longest = self.transcript.width + places.steps, int(places.positions.max()) + 1
        with state.suspended():
            tokens = uploaded(self.transcript.tokens[places.rows, : ends.max()], self.device)
            bounds = uploaded(np.stack([ends - longest, self.transcript.pads[places.rows]]), self.device)[:, :, None]
            columns = bounds[0] + torch.arange(longest, device=self.device)
            tokens = filled(tokens.gather(1, columns.clamp(min=0)), step.drawn)
        return padded_prompts.with_spare_token(processor, tokens, columns < bounds[1], scores)


def _name_of(processor: Any) -> str:
    return type(getattr(processor, "processor", processor)).__name__


def _is_minimum(processor: Any) -> bool:
    """The second comes with the first, and does the same."""
    return _name_of(processor) in ("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor")


def _is_returned(config: Any, name: str) -> bool:
    return bool(config.return_dict_in_generate and getattr(config, f"output_{name}"))
