"""Gives a call of `generate` to the fast loop. transformers still prepares it, and keeps it if it is not served."""

import dataclasses
import functools
import inspect
import logging
import sys
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bi_compile.eager import state
from bi_compile.kernels.runtime.private.eager import version_of
from bi_compile.wrapping.generation import drafting
from bi_compile.wrapping.generation.choosing import Chooser
from bi_compile.wrapping.generation.deferred_cache import deferred
from bi_compile.wrapping.generation.loop import Loop
from bi_compile.wrapping.generation.served import LIBRARY, Engine, engine_for, marks_images, samples_of, settings_of
from bi_compile.wrapping.generation.stopping import Stops
from bi_compile.wrapping.generation.transcript import Transcript
from bi_compile.wrapping.generation.trial import Unserved
from bi_compile.wrapping.hugging_face import seeding
from bi_compile.wrapping.hugging_face.caches import cache_parameter, given_cache
from bi_compile.wrapping.other_libraries import home, innermost

_MODES = "greedy_search", "sample", "assisted_generation"
# A configuration's `disable_compile` does not count. Trainers set it to be spared recompiling.
_ARGUMENTS = "logits_processor", "prefix_allowed_tokens_fn", "custom_generate", "disable_compile"
_SETTINGS = "output_attentions", "output_hidden_states", "is_assistant"
_OTHER_DRAFTS = "assistant_early_exit", "assistant_ensemble_weight", "use_mtp", "speculation_type"
_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", "cache", "past_key_values"}
_INPUTS |= {"synced_gpus", "tokenizer", "assistant_model"}  # which are no inputs, and have been seen to
_TOKEN_TYPES = "token_type_ids", "mm_token_type_ids"
_log = logging.getLogger(__name__)


def routed(entry: Any, args: Any, kwargs: dict[str, Any], mixes_adapters: bool) -> dict[str, Any]:
    """The keywords with which to call the library's `generate`, for which `entry` stands."""
    try:
        if mixes_adapters:
            raise Unserved("the call has adapter_names=")
        with seeding.not_drawing(), torch.no_grad():
            return kwargs | {"custom_generate": _call_for(entry, args, kwargs).decode}
    except Unserved as reason:
        _say_why(entry.module, reason)
        return kwargs


def _say_why(model: Any, reason: Exception) -> None:
    _log.info("The generate of a wrapped %s takes transformers' own loop: %s.", type(model).__name__, reason)


def _call_for(entry: Any, args: Any, kwargs: dict[str, Any]) -> "_Call":
    if home(method := innermost(entry.method, entry.module)) != LIBRARY or entry.hidden is not None:
        raise Unserved("the model has its own generate")
    model, names = (
        entry.module,
        [name for name in inspect.signature(method).parameters if name not in ("self", "kwargs")],
    )
    given = dict(zip(names, args, strict=False)) | kwargs
    if name := next(filter(given.get, _ARGUMENTS), None):
        raise Unserved(f"the call has {name}=")
    if given_cache(given) is not None:
        raise Unserved("the call has a cache of its own")
    others = {name: value for name, value in given.items() if name not in names}
    parts = (given.get(name) for name in ("synced_gpus", "assistant_model", "streamer"))
    helpers = model._extract_generation_mode_kwargs(None, others, *parts)
    config = model._prepare_generation_config(given.get("generation_config"), **others)[0]
    if (mode := config.get_generation_mode(helpers.get("assistant_model"))).value not in _MODES:
        raise Unserved(f"the call is a {mode.value.replace('_', ' ')}")
    if name := next((name for name in _SETTINGS + _OTHER_DRAFTS if getattr(config, name, None)), None):
        raise Unserved(f"the call has {name}=")
    if not config.use_cache or config.cache_implementation not in (None, "dynamic", "static"):
        raise Unserved("the call asks for another cache, or for none")
    if helpers["synced_gpus"] or "assistant_tokenizer" in helpers:
        raise Unserved("the call keeps in step with other GPUs, or with another tokenizer")
    engine = engine_for(entry)
    plain = getattr(type(model), sys.modules[LIBRARY].GENERATION_MODES_MAPPING[mode])
    return _Call(engine, _drafter(engine, config, helpers.get("assistant_model")), plain)


def _drafter(target: Engine, config: Any, assistant: Any) -> drafting.Drafter | None:
    if config.prompt_lookup_num_tokens is not None:
        if min(config.prompt_lookup_num_tokens, size := config.max_matching_ngram_size or 2) < 1:
            raise Unserved("the call looks up no tokens")
        return drafting.looking_up(config.prompt_lookup_num_tokens, size)
    if assistant is None:
        return None
    if type(entry := vars(assistant).get("generate")) is not type(vars(target.model).get("generate")):
        raise Unserved("the assistant is not wrapped")
    engine = engine_for(entry)
    if len({(each.device, each.config.get_text_config().vocab_size) for each in (assistant, target.model)}) > 1:
        raise Unserved("the assistant has another device or another vocabulary")
    return drafting.assisted_by(engine, int(assistant.generation_config.num_assistant_tokens or 20))


@dataclasses.dataclass
class _Call:
    engine: Engine
    drafter: drafting.Drafter | None
    plain: Any  # transformers' loop

    def decode(self, model: Any, input_ids: Tensor, inputs_tensor: Tensor, **given: Any) -> Any:
        try:
            with seeding.not_drawing():
                return self._run(input_ids, **given)
        except Unserved as reason:
            _say_why(model, reason)
        return self.plain(model, input_ids, **given | ({"inputs_tensor": inputs_tensor} if self.drafter else {}))

    def _run(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        streamer: Any = None,
        **inputs: Any,
    ) -> Any:
        config = generation_config
        for name in inputs.keys() - _INPUTS:
            marks_nothing = name in _TOKEN_TYPES and marks_images(self.engine.model) and _is_zero(inputs[name])
            if _is_given(inputs[name]) and not marks_nothing:
                raise Unserved(f"the call gives the model {name}=")
        if not input_ids.numel() or (self.drafter and len(input_ids) > 1):
            raise Unserved("the call has no prompt, or drafts for several")
        if input_ids.dtype not in (torch.int32, torch.int64):
            raise Unserved(f"the prompts are of {input_ids.dtype}")
        with state.suspended():
            prompts, pads = input_ids.long().cpu().numpy(), _pads(input_ids, inputs)
        if not 0 <= prompts.min() <= prompts.max() < self.engine.model.get_input_embeddings().weight.shape[0]:
            raise Unserved("a prompt has a token outside the vocabulary")
        stops = Stops(stopping_criteria, config, input_ids, self.engine.limits.rows)
        transcript = Transcript(prompts, pads, stops.pad)
        chooser = Chooser(logits_processor, config, transcript, self.engine.model.device)
        try:
            Loop(self.engine, chooser, stops, streamer, self.drafter).run()
        except torch.OutOfMemoryError:
            if transcript.steps:
                raise
            raise Unserved("the pages of one request do not fit in memory") from None
        if streamer is not None:
            streamer.end()
        sequences = torch.from_numpy(np.ascontiguousarray(transcript.sequences())).to(input_ids.device)
        if not config.return_dict_in_generate:
            return sequences
        kept = {
            name: tuple(x.to(input_ids.device) for x in each[: transcript.steps])
            for name, each in chooser.keeps.items()
        }
        output = sys.modules[LIBRARY].GenerateDecoderOnlyOutput
        cache = deferred(given_cache(inputs), _filling(self.engine, sequences.clone(), pads))
        return output(sequences=sequences, **kept, **{dataclasses.fields(output)[-1].name: cache})


def _is_given(value: Any) -> bool:
    return bool(value) if type(value) is dict else value is not None


def _is_zero(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.any()


def _pads(input_ids: Tensor, inputs: dict[str, Any]) -> np.ndarray:
    """The length of each prompt's left padding."""
    mask, positions, columns = inputs.get("attention_mask"), inputs.get("position_ids"), np.arange(input_ids.shape[1])
    is_real = np.ones(input_ids.shape, bool) if mask is None else (mask != 0).cpu().numpy()
    pads = is_real.argmax(1)
    if is_real.shape != input_ids.shape or (is_real != (columns >= pads[:, None])).any():
        raise Unserved("a prompt has padding elsewhere than on its left")
    if positions is None or positions.shape not in (input_ids.shape, (1, len(columns))):
        raise Unserved("the model has a scheme of its own for positions")
    if ((positions.cpu().numpy() != columns - pads[:, None]) & is_real).any():
        raise Unserved("the positions do not count the tokens from 0")
    return pads


def _filling(engine: Engine, sequences: Tensor, pads: np.ndarray) -> Any:
    """One plain call gives the keys that the steps had, if the model is still as it was."""
    model, device = engine.model, engine.model.device.type

    def now() -> list[Any]:
        versions = [x.is_inference() or (id(x), version_of(x)) for x in model.parameters()]
        return [settings_of(model, model.modules()), versions, samples_of(model.parameters())]

    def fill(cache: Any) -> None:
        with autocast(), torch.no_grad():
            if now() != then:
                message = (
                    "The model has changed since generate. The cache that it returned has the keys of the new one."
                )
                warnings.warn(message, RuntimeWarning, stacklevel=4)
            positions = torch.from_numpy(np.arange(sequences.shape[1] - 1) - pads[:, None]).to(model.device)
            given = {"input_ids": sequences[:, :-1].to(model.device), "attention_mask": (positions >= 0).long()}
            given |= {"position_ids": positions.clamp(min=0), cache_parameter(model): cache}
            engine.compiler.run_without_graphs(model, (), given | {"use_cache": True, "logits_to_keep": 1})

    then = now()
    autocast = functools.partial(
        torch.autocast, device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    )
    return fill
