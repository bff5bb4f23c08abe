"""Gives each prompt of lm-evaluation-harness the tokens, the stops and the length that it has in a batch of one."""

import collections
import contextvars
import copy
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bi_compile.eager import state
from bi_compile.wrapping.resuming import setting


class Prompt(str):
    """The harness sorts the requests and hands on only their texts, so the text carries what else we need."""

    seed: int
    has_max_length: bool  # which counts the prompt. Otherwise the harness adds the batch's width to its limit


batch: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("batch", default=None)  # the last one encoded


def with_seeds(stock: Callable[..., list[str]], lm: Any, requests: list[Any], *args: Any, **kwargs: Any) -> list[str]:
    """A task's `repeats` are one request that is listed several times, and each needs a seed of its own."""
    repeats: collections.Counter[int] = collections.Counter()
    seeded = [copy.copy(request) for request in requests]
    for request, twin in zip(requests, seeded, strict=True):
        text, settings, *rest = request.args
        key = json.dumps([torch.initial_seed(), text, request.doc_id, request.idx, repeats[id(request)]])
        repeats[id(request)] += 1
        prompt = Prompt(text)
        prompt.seed = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8])
        prompt.has_max_length = "max_length" in settings
        twin.arguments = prompt, settings, *rest
    with setting(batch, []):
        return stock(lm, seeded, *args, **kwargs)


def encode_each(
    stock: Callable[..., Any], lm: Any, strings: list[str], padding_side: str = "left", *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """The harness lets a batch's first text decide whether all get a token for their beginning."""
    if (prompts := batch.get()) is not None:
        prompts[:] = strings
    ids, masks = zip(*(stock(lm, [each], padding_side, *args, **kwargs) for each in strings), strict=True)
    padded = functools.partial(pad_sequence, batch_first=True, padding_side=padding_side)
    return padded([x[0] for x in ids], padding_value=lm.tokenizer.pad_token_id), padded([x[0] for x in masks])


def generate_as_alone(
    stock: Callable[..., Tensor], lm: Any, context: Tensor, max_length: int, stop: list[str], **settings: Any
) -> Tensor:
    prompts, mask = [each for each in batch.get() or () if isinstance(each, Prompt)], settings.get("attention_mask")
    if len(prompts) != len(context) or mask is None:  # a subclass has made the batch in its own way
        return stock(lm, context, max_length, stop, **settings)
    pads = (mask == 0).sum(1).tolist()
    answers: dict[int, Tensor] = {}
    for rows in _groups(lm, pads, prompts[0].has_max_length, settings):
        cut = min(pads[row] for row in rows)
        seeds = {"seed": [prompts[row].seed for row in rows]} if settings.get("do_sample") else {}
        given = seeds | settings | {"attention_mask": mask[rows, cut:]}
        limit = max_length if prompts[0].has_max_length else max_length - cut
        tokens = stock(lm, context[rows, cut:], limit, _Stops(stop) if len(rows) > 1 else stop, **given)
        if lm.backend == "causal":
            tokens = torch.cat([context[rows, :cut], tokens], 1)
        answers.update(zip(rows, tokens, strict=True))
    return pad_sequence([answers[row] for row in range(len(context))], True, lm.tokenizer.pad_token_id)


def _groups(lm: Any, pads: list[int], has_max_length: bool, settings: dict[str, Any]) -> list[list[int]]:
    """The rows that can share a call.

    Beams cannot be stopped by the row, and neither can a model without an end token. The harness counts an
    encoder-decoder's limit and stops from the width of the padded prompts, and `max_length` counts that too.
    """
    settings, rows = lm.model.generation_config.to_dict() | settings, range(len(pads))
    if (settings.get("num_beams") or 1) > 1 or settings.get("eos_token_id") is None:
        return [[row] for row in rows]
    if lm.backend != "causal" or has_max_length:
        return [[row for row in rows if pads[row] == pad] for pad in sorted(set(pads))]
    return [[*rows]]


class _Stops(list[str]):
    """Stop sequences that end each row by itself."""


def for_each_row(stock: Callable[..., Any]) -> Callable[..., Any]:
    """The harness's criteria let a row run on until all have stopped, and its cut does not always remove the excess."""

    @functools.wraps(stock)
    def criteria(tokenizer: Any, stop_sequences: list[str], initial_decoder_input_length: int, batch_size: int) -> Any:
        make = functools.partial(stock, tokenizer, stop_sequences, initial_decoder_input_length)
        if not isinstance(stop_sequences, _Stops):
            return make(batch_size)
        rows = [make(1) for _ in range(batch_size)]
        return type(rows[0])([_ByRow(rows)])

    return criteria


@dataclasses.dataclass
class _ByRow:
    criteria: list[Any]  # a list for each row

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        with state.suspended():
            rows = zip(self.criteria, input_ids.cpu().split(1), strict=True)
            return torch.tensor([any(each(ids, None) for each in own) for own, ids in rows], device=input_ids.device)
