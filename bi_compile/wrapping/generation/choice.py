"""From logits to tokens, as transformers' processors would have it. A CUDA graph can hold all of it."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bi_compile.kernels.runtime.private import eager
from bi_compile.kernels.sampling.op import Settings, draw
from bi_compile.sampling import settings_for
from bi_compile.wrapping.generation.inputs import NO_TOKEN, uploaded
from bi_compile.wrapping.generation.trial import Unserved
from bi_compile.wrapping.hugging_face import padded_prompts, seeding

# Each reads a row's scores, and nothing else.
_OF_SCORES = {"Filter", "InfNanRemoveLogitsProcessor", "LogitNormalization"}
_OF_SCORES |= {"TypicalLogitsWarper", "EpsilonLogitsWarper"}
_OF_HISTORY = {
    "RepetitionPenaltyLogitsProcessor": "repetition_penalty",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
}
_MINIMA = "MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor"  # which do the same, if both come


class Rows(NamedTuple):
    """What is known of each row of logits."""

    seeds: Tensor
    positions: Tensor  # of the draws
    is_early: Tensor  # for a token that ends the row
    history: Tensor  # the tokens so far, behind NO_TOKEN


Stage = Callable[[Rows, Tensor], Tensor]


class Choice:
    """`processors` are those that `config` has made. It holds nothing of one call, so its graphs serve the next."""

    def __init__(self, processors: list[Any], config: Any, device: torch.device) -> None:
        self.samples, self.reads_history = bool(config.do_sample), any(_name_of(x) in _OF_HISTORY for x in processors)
        self.kept = [name for name in ("logits", "scores") if _is_returned(config, name)]
        place = [*(each is None or isinstance(each, seeding.Draw) for each in processors), True].index(True)
        before, after, self.last_filter = processors[:place], processors[place + 1 :], {}
        if self.samples and before and isinstance(before[-1], seeding.Filter) and "scores" not in self.kept:
            self.last_filter = before.pop().settings  # which the draw applies by itself
        before = [each for each in before if _name_of(each) != _MINIMA[1] or _MINIMA[0] not in map(_name_of, before)]
        self.widens = bool(self.kept) or any(_name_of(each) not in _MINIMA for each in before)
        self.before, self.after = ([_stage(each, config, device) for each in part] for part in (before, after))
        self.settings: dict[int, Settings] = {}  # for each number of rows
        stages = [[described for described, _ in part] for part in (self.before, self.after)]
        self.key = repr((self.samples, self.kept, stages, {name: float(x) for name, x in self.last_filter.items()}))

    def __call__(self, logits: Tensor, rows: Rows) -> list[Tensor]:
        """The tokens, and what `kept` names."""
        scores = logits = logits.float() if self.widens else logits
        for _, stage in self.before:
            scores = stage(rows, scores)
        tokens = self._draw(rows, scores) if self.samples else scores.argmax(1)
        for _, stage in self.after if "scores" in self.kept else ():
            scores = stage(rows, scores)
        return [tokens, *(scores if name == "scores" else logits for name in self.kept)]

    def _draw(self, rows: Rows, scores: Tensor) -> Tensor:
        if len(scores) not in self.settings:
            self.settings[len(scores)] = settings_for(scores, **self.last_filter)
        return draw(scores, rows.seeds, rows.positions, *self.settings[len(scores)][2:])[0]


def _stage(processor: Any, config: Any, device: torch.device) -> tuple[tuple[Any, ...], Stage]:
    """With all that tells it from another stage."""
    name = _name_of(processor)
    if name in _MINIMA:
        is_end = _among(ends := torch.as_tensor(config.eos_token_id).view(-1).tolist(), device)
        return (_MINIMA, *ends), lambda rows, x: x.masked_fill(rows.is_early[:, None].bool() & is_end(x), -torch.inf)
    if name == "SuppressTokensLogitsProcessor":  # whose `isin` waits for the device
        is_banned = _among(tokens := processor.suppress_tokens.tolist(), device)
        return (name, *tokens), lambda _, scores: scores.masked_fill(is_banned(scores), -torch.inf)
    if name in _OF_HISTORY and (value := getattr(config, _OF_HISTORY[name])) is not None:
        return (name, value), functools.partial(_with_history, getattr(sys.modules["transformers"], name)(value))
    if name == "EtaLogitsWarper":
        return (name, config.eta_cutoff), functools.partial(_unchecked, processor)
    if name in _OF_SCORES:
        settings = getattr(processor, "settings", vars(processor))
        return (name, {key: float(x) for key, x in settings.items()}), lambda _, scores: processor(None, scores)
    raise Unserved(f"the call has a {name}")


def _among(tokens: list[int], device: torch.device) -> Callable[[Tensor], Tensor]:
    """For scores, which of their columns are these tokens."""
    given = uploaded(np.array(tokens, np.int64), device)

    @functools.cache
    def marks(size: int) -> Tensor:
        places = given.where((given >= 0) & (given < size), size)
        return given.new_zeros(size + 1, dtype=torch.bool).index_fill_(0, places, True)[:size]

    return lambda scores: marks(scores.shape[1])


def _with_history(processor: Any, rows: Rows, scores: Tensor) -> Tensor:
    return padded_prompts.with_spare_token(processor, rows.history, rows.history == NO_TOKEN, scores)


class _Unchecked(TorchFunctionMode):
    """A distribution would wait for the device, to see that its logits have no NaN."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return True if func is eager.is_all_true else func(*args, **(kwargs or {}))


def _unchecked(processor: Any, _: Rows, scores: Tensor) -> Tensor:
    with _Unchecked():
        return processor(None, scores)


def _name_of(processor: Any) -> str:
    return type(getattr(processor, "processor", processor)).__name__


def _is_returned(config: Any, name: str) -> bool:
    return bool(config.return_dict_in_generate and getattr(config, f"output_{name}"))
