"""Calls a transformers model: on a batch, token by token, and under CUDA graphs."""

import inspect
from typing import Any

import torch
from torch import Tensor

from bi_compile.checking.results import Comparison, Difference, Selection, difference, snapshot
from bi_compile.checking.trials import NotApplicable
from bi_compile.diagnostics.executors import probing
from bi_compile.kernels.runtime.private.inductor import counters
from bi_compile.wrapping import hugging_face, wrap
from bi_compile.wrapping.hugging_face import caches

Inputs = dict[str, Tensor]
DECODE_STEPS = 4


class Scores:
    """The model's logits, hidden states or embeddings, without its cache."""

    def __init__(self, model: Any) -> None:
        self.__self__, self.config = model, model.config  # as `verify` looks for them

    def __call__(self, **inputs: Tensor) -> Inputs:
        outputs = self.__self__(**arguments(self.__self__, inputs))
        return {name: value for name, value in outputs.items() if isinstance(value, Tensor)}


def arguments(model: Any, inputs: Inputs) -> dict[str, Any]:
    """Stock PyTorch gets the positions that a wrapped model would, so that it is not failed for their meaning."""
    caching = {"use_cache": _has_phases(model)} if "use_cache" in inspect.signature(model.forward).parameters else {}
    return caches.with_cache(model, hugging_face.Inputs(model).with_positions((), inputs | caching)[1])


def _has_phases(model: Any) -> bool:
    """A recurrent model has one algorithm for a prompt and another for a step."""
    takes_cache = bool(caches.cache_parameter(model))
    return model.can_generate() and takes_cache and not getattr(model, "_is_stateful", False)


def between_phases(model: Any, inputs: Inputs) -> Difference:
    """The last logits of the longest sample, from one pass and from steps on a cache."""
    if not _has_phases(model):
        raise NotApplicable("the model does not decode from a cache of keys and values")
    row = int(inputs["attention_mask"].sum(1).argmax()) if "attention_mask" in inputs else 0
    sample = {name: values[row : row + 1] for name, values in inputs.items()}
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    window = getattr(model.config.get_text_config(decoder=True), "sliding_window", None)
    tokens = sample[name][:, :window]
    if (length := tokens.shape[1]) < 2:
        raise NotApplicable("no prompt has two tokens")

    def run(start: int, end: int, **cache: Any) -> Any:
        mask = {} if model.config.is_encoder_decoder else {"attention_mask": torch.ones_like(tokens[:, :end])}
        return model(**arguments(model, sample | {name: tokens[:, start:end]} | mask | cache))

    start = min(max(length - DECODE_STEPS, 2), length - 1)
    outputs, steps, cache = run(0, start), [], caches.cache_parameter(model)
    for place in range(start, length):
        outputs = run(place, place + 1, **{cache: outputs[cache]})
        steps.append(outputs.logits)
    return difference(run(0, length).logits[:, start:], torch.cat(steps, 1))


def under_cuda_graphs(model: Any, inputs: Inputs) -> Difference:
    """A replay, on other values than those of the capture, against a call without graphs."""
    if model.device.type != "cuda":
        raise NotApplicable("the model is not on a GPU")
    scores, skips = Scores(model), counters["inductor"]["cudagraph_skips"]
    with probing(eager=False) as probe:
        plain = snapshot(scores(**inputs))
    if not probe.graphs:
        raise NotApplicable("no part of the model is a graph, and all runs in the eager executor")
    wrap(model, compile=True, mode="reduce-overhead")
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        scores(**{name: values.flip(0) for name, values in inputs.items()})
    torch.compiler.cudagraph_mark_step_begin()
    replayed = snapshot(scores(**inputs))
    wrap(model, compile=True)
    if counters["inductor"]["cudagraph_skips"] > skips:
        raise NotApplicable("Inductor does not capture this model")
    return Comparison(Selection(0, 0, [], []))(plain, replayed)
