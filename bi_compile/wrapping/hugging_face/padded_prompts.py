"""The logits processors of transformers that take a prompt's left padding for tokens."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from bi_compile.errors import warn_once


def ignoring_pads(processors: list[Any], model: Any, arguments: dict[str, Any]) -> list[Any]:
    """`arguments` are those with which transformers built `processors`."""
    config, mask = arguments["generation_config"], (arguments.get("model_kwargs") or {}).get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return processors
    counting = {
        "encoder_no_repeat_ngram_size": config.encoder_no_repeat_ngram_size,
        "encoder_repetition_penalty": config.encoder_repetition_penalty not in (None, 1),
    }
    if not model.config.is_encoder_decoder:
        counting["no_repeat_ngram_size"] = config.no_repeat_ngram_size
        counting["min_length"] = config.min_length and config.min_new_tokens is None
        counting["forced_bos_token_id"] = config.forced_bos_token_id is not None
        biases = config.sequence_bias.items() if isinstance(config.sequence_bias, dict) else config.sequence_bias or ()
        sequences = [*(config.bad_words_ids or ()), *(each for each, _ in biases)]
        counting["bad_words_ids or sequence_bias"] = max(map(len, sequences), default=0) > int(mask.sum(1).min())
        unseen = mask.shape[1] - (arguments["input_ids_seq_length"] or 0)  # given as embeddings, or in a cache
        pads = ((mask != 0).int().argmax(1) - unseen).clamp(min=0)
        for place, processor in enumerate(processors):
            if type(processor).__name__ != "RepetitionPenaltyLogitsProcessor":
                continue
            if isinstance(getattr(processor, "prompt_ignore_length", None), Tensor):
                processor.prompt_ignore_length = pads  # newer releases count them, but as if none were unseen
            elif unseen >= 0:
                processors[place] = _PadsAsFirstToken(processor, pads[:, None])
    if any(counting.values()) and not mask.all():
        for name in filter(counting.get, counting):
            message = f"generate's {name} counts the padding of a prompt, so a row's tokens may depend on its batch."
            warn_once(message, model)
    return processors


@dataclasses.dataclass
class _PadsAsFirstToken:
    """A token that is there anyway adds no penalty."""

    processor: Any
    starts: Tensor

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        places = torch.arange(input_ids.shape[1], device=input_ids.device).maximum(self.starts.to(input_ids.device))
        return self.processor(input_ids.gather(1, places) if len(places) == len(input_ids) else input_ids, scores)
