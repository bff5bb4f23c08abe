"""The logits processors of transformers that take a prompt's left padding for tokens."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from bi_compile.adapters import scans
from bi_compile.errors import warn_once


def ignoring_pads(processors: list[Any], model: Any, arguments: dict[str, Any]) -> list[Any]:
    """`arguments` are those with which transformers built `processors`."""
    config, mask = arguments["generation_config"], (arguments.get("model_kwargs") or {}).get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return processors
    unseen = mask.shape[1] - (arguments["input_ids_seq_length"] or 0)  # given as embeddings, or in a cache
    is_pad, is_decoder = mask == 0, not model.config.is_encoder_decoder
    pads = ((~is_pad).int().argmax(1) - unseen).clamp(min=0) if is_decoder else None
    is_counted = config.min_new_tokens is None  # or else `min_length` has been derived from it
    for place, processor in enumerate(processors if is_pad.any() else ()):
        name, prompts = type(processor).__name__.removesuffix("LogitsProcessor"), arguments.get("encoder_input_ids")
        if name == "EncoderRepetitionPenalty" and (own := _of_rows(is_pad, processor.encoder_input_ids)) is not None:
            ids = processor.encoder_input_ids
            processor.encoder_input_ids = torch.where(own, ids.gather(1, (~own).int().argmax(1, keepdim=True)), ids)
        elif name == "EncoderNoRepeatNGram" and (own := _of_rows(is_pad, prompts)) is not None:
            unpadded = type(processor)(processor.ngram_size, prompts.masked_fill(own, -1))  # type: ignore[union-attr]
            processors[place] = _PadsAsSpareToken(unpadded, pads)
        elif pads is None:
            continue
        elif name == "NoRepeatNGram":
            processors[place] = _PadsAsSpareToken(processor, pads)
        elif name == "MinLength" and is_counted:
            processors[place] = _LongerByPads(processor, is_pad.sum(1))
        elif name == "RepetitionPenalty" and isinstance(getattr(processor, "prompt_ignore_length", None), Tensor):
            processor.prompt_ignore_length = pads  # newer releases count them, but as if none were unseen
        elif name == "RepetitionPenalty" and unseen >= 0:
            processors[place] = _PadsAsFirstToken(processor, pads[:, None])
    if is_decoder and is_pad.any():
        biases = config.sequence_bias.items() if isinstance(config.sequence_bias, dict) else config.sequence_bias or ()
        longest = max(map(len, [*(config.bad_words_ids or ()), *(each for each, _ in biases)]), default=0)
        counting = {"forced_bos_token_id": config.forced_bos_token_id is not None}
        counting["bad_words_ids or sequence_bias"] = longest > int(mask.sum(1).min())
        counting["prefill_chunk_size"] = config.prefill_chunk_size is not None and scans.serves(model)
        for name in filter(counting.get, counting):
            _warn_of(name, model)
    return processors


def check_min_length(model: Any, given: dict[str, Any]) -> None:
    """For `generate`'s keywords. transformers drops a `min_length` that a padded prompt of embeddings has reached."""
    if given.get("inputs_embeds") is None or not isinstance(mask := given.get("attention_mask"), Tensor):
        return
    configs = given.get("generation_config"), getattr(model, "generation_config", None)
    least = next(filter(None, [given.get("min_length"), *(getattr(each, "min_length", 0) for each in configs)]), 0)
    if least and not model.config.is_encoder_decoder and int(mask.sum(-1).min()) < least <= mask.shape[-1]:
        _warn_of("min_length", model)


def _warn_of(name: str, model: Any) -> None:
    warn_once(f"generate's {name} counts the padding of a prompt, so a row's tokens may depend on its batch.", model)


def _of_rows(is_pad: Tensor, prompts: Any) -> Tensor | None:
    """The mask has been repeated for beams, and `prompts` may not have been. None if it is not theirs."""
    if not isinstance(prompts, Tensor) or prompts.shape[1:] != is_pad.shape[1:]:
        return None
    return is_pad[:: len(is_pad) // len(prompts)].to(prompts.device)


def with_spare_token(processor: Any, input_ids: Tensor, is_pad: Tensor, scores: Tensor) -> Tensor:
    """Shows it the padding as one more token of the vocabulary, whose score is then dropped."""
    return processor(input_ids.masked_fill(is_pad, scores.shape[1]), torch.nn.functional.pad(scores, (0, 1)))[:, :-1]


@dataclasses.dataclass
class _PadsAsSpareToken:
    processor: Any
    pads: Tensor | None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        places = torch.arange(input_ids.shape[1], device=input_ids.device)
        is_pad = places < (0 if self.pads is None else self.pads.to(input_ids.device)[:, None])
        return with_spare_token(self.processor, input_ids, is_pad, scores)


@dataclasses.dataclass
class _LongerByPads:
    """For `min_length`."""

    processor: Any
    pads: Tensor

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        is_early = input_ids.shape[1] - self.pads.to(scores.device) < self.processor.min_length
        return torch.where(is_early[:, None], self.processor(input_ids[:, :0], scores), scores)


@dataclasses.dataclass
class _PadsAsFirstToken:
    """A token that is there anyway adds no penalty."""

    processor: Any
    starts: Tensor

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        places = torch.arange(input_ids.shape[1], device=input_ids.device).maximum(self.starts.to(input_ids.device))
        return self.processor(input_ids.gather(1, places) if len(places) == len(input_ids) else input_ids, scores)
