"""`generate(seed=...)`: our filters in the place of transformers' warpers, and our draw in that of its multinomial."""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bi_compile.errors import warn_once
from bi_compile.kernels.runtime.private import eager
from bi_compile.kernels.sampling.op import draw, filtered
from bi_compile.sampling import for_each_row, settings_for
from bi_compile.wrapping.resuming import setting

_WARPERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}
_OTHER_LOOP = "a generation loop other than transformers' own"
SEQUENCE_STEP = 2**32  # between the positions of the sequences that one prompt returns


@dataclasses.dataclass
class Request:
    """One call of `generate`."""

    seed: Any
    assistant: Any
    was_seen: bool = False
    is_speculative: bool = False  # then the loop draws for several positions, and asks for all at once
    drawn: list[Tensor] = dataclasses.field(default_factory=list)  # until `generate` asks for them

    def take_tokens(self, rows: int) -> Tensor:
        """As `torch.multinomial` would return them."""
        tokens, self.drawn = torch.cat(self.drawn)[:, None], []
        return tokens[-rows:]

    def check_served(self) -> None:
        if not self.was_seen or self.drawn:
            _refuse(_OTHER_LOOP)


current_request: contextvars.ContextVar[Request | None] = contextvars.ContextVar("request", default=None)
is_in_a_trainer = contextvars.ContextVar("is_in_a_trainer", default=False)  # whose seed repeats the rollouts


class _Drawing(TorchFunctionMode):
    """Answers the loop's `multinomial` with the tokens that we have drawn."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func is torch.multinomial or func is Tensor.multinomial) and (request := current_request.get()) is not None:
            if func is torch.multinomial and request.drawn:
                return request.take_tokens(len(args[0] if args else kwargs["input"]))
            request.check_served()  # a loop that yields would hand out unseeded tokens long before its end
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def drawing(request: Request) -> Iterator[None]:
    with setting(current_request, request), not_drawing(), _Drawing():
        yield


def not_drawing() -> contextlib.AbstractContextManager[Any]:
    """For the model's own call. Dynamo would trace the mode, and need other graphs with it than without."""
    return eager.without_function_modes(_Drawing)


def with_our_draw(processors: list[Any], model: Any, arguments: dict[str, Any]) -> list[Any]:
    """`arguments` are those with which transformers built `processors`."""
    request, config = current_request.get(), arguments["generation_config"]
    if request is not None:
        request.was_seen = True
    if not config.do_sample or config.is_assistant:  # which is handed its target's processors
        return processors
    if request is None:
        if not is_in_a_trainer.get():
            warn_once(
                "generate samples without a seed, so a row's tokens depend on its place in the batch. "
                "Pass seed= to generate itself.",
                model,
            )
        return processors
    if (mode := config.get_generation_mode(request.assistant).value) not in ("sample", "assisted_generation"):
        _refuse(mode.replace("_", " "))
    if getattr(config, "assistant_ensemble_weight", None) is not None:
        _refuse("assistant_ensemble_weight")
    request.is_speculative = mode != "sample"
    drawing = Draw(request, config.num_return_sequences or 1, _uncounted(model, arguments))
    return with_our_filters(processors, config, drawing)


def with_our_filters(processors: list[Any], config: Any, drawing: Any) -> list[Any]:
    ours = type(processors)()
    for replaced, run in itertools.groupby(processors, lambda each: type(each).__name__ in _WARPERS):
        ours.extend((_merged if replaced else list)(run))
    last = len(ours) - bool(config.renormalize_logits)  # which shifts the scores, and so rounds them
    ours.insert(last, drawing)
    return ours


def with_exact_drafts(generator: Any) -> Any:
    """For transformers' candidate generator. Without the drafts' logits, its loop keeps those that equal our draws."""
    request, get_candidates = current_request.get(), generator.get_candidates

    def get_drafts(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        drafts, _ = get_candidates(*args, **kwargs)
        request.drawn.clear()  # type: ignore[union-attr]
        return drafts, None

    if request is not None and request.is_speculative:
        generator.get_candidates = get_drafts
    return generator


@dataclasses.dataclass
class Filter:
    settings: dict[str, Any]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return filtered(scores, settings_for(scores, **self.settings))


def _merged(warpers: Iterable[Any]) -> list[Filter]:
    """As few filters as keep the order of the warpers, among which a user may have put their own."""
    order = list(_WARPERS.values())
    filters: list[dict[str, Any]] = []
    for warper in warpers:
        name = _WARPERS[type(warper).__name__]
        if getattr(warper, "min_tokens_to_keep", 1) != 1 or getattr(warper, "filter_value", -torch.inf) != -torch.inf:
            _refuse(f"a {type(warper).__name__} with its own min_tokens_to_keep or filter_value")
        if not filters or order.index(name) <= max(map(order.index, filters[-1])):
            filters.append({})
        filters[-1][name] = getattr(warper, name)
    return [Filter(settings) for settings in filters]


@dataclasses.dataclass
class Draw:
    request: Request
    sequences: int  # for each prompt
    uncounted: Tensor | int
    keys: tuple[Tensor, Tensor] | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.request.drawn and not self.request.is_speculative:
            _refuse(_OTHER_LOOP)
        if self.keys is None:
            seeds = for_each_row("seed", self.request.seed, len(scores) // self.sequences, scores.device)
            offsets = torch.arange(len(scores), device=scores.device) % self.sequences * SEQUENCE_STEP
            self.keys = seeds.repeat_interleave(self.sequences), offsets + self.uncounted
        settings = settings_for(scores)._replace(seed=self.keys[0], position=self.keys[1] + input_ids.shape[1])
        self.request.drawn.append(draw(scores, *settings)[0])
        return scores


def _uncounted(model: Any, arguments: dict[str, Any]) -> Tensor | int:
    """Each row's real tokens less the length of `input_ids`, which has pads, and lacks a prompt of embeddings."""
    inputs, length = arguments.get("model_kwargs") or {}, arguments["input_ids_seq_length"]
    mask = inputs.get("decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return (mask != 0).sum(1) - length
    if model.config.is_encoder_decoder:
        return 0
    given = length if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"].shape[1]
    dropped = getattr(arguments["generation_config"], "_mask_length", None)  # a mask of ones
    return (dropped or given) - length


def _refuse(reason: str) -> None:
    raise ValueError(f"generate(seed=...) draws one token for each row and step, and cannot serve {reason}.")
