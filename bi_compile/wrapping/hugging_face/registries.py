"""Our entries in transformers' tables of functions. Outside a wrapped model, each only calls the one before it."""

import contextlib
import functools
import math
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bi_compile.eager import state
from bi_compile.eager.backward import Marking
from bi_compile.kernels.runtime.private import eager
from bi_compile.wrapping.hugging_face import windows
from bi_compile.wrapping.hugging_face.paged import PagedMask
from bi_compile.wrapping.other_libraries import home

_STOCK_SDPA = "transformers.integrations.sdpa_attention"
_STOCK_MASKS, _DEPRECATION = "transformers.masking_utils", "transformers.utils.deprecation"
_SKIPS = "allow_is_causal_skip", "allow_is_bidirectional_skip"
_RECURRENT = "create_recurrent_attention_mask"  # which has no table: each model imports it
_LOSSES = "ForCausalLM", "ForConditionalGeneration", "ForMaskedLM"  # which read the logits of a whole vocabulary


def register() -> None:
    """Again if another library has replaced one."""
    masks = getattr(sys.modules.get("transformers.masking_utils"), "ALL_MASK_ATTENTION_FUNCTIONS", {})
    for name in ("sdpa", "eager") if masks else ():
        if not _is_ours(masks[name]):
            masks.register(name, _keeping_masks(masks[name]))  # type: ignore[union-attr]
    if (attentions := _attentions()) and not _is_ours(attentions["sdpa"]):
        attentions.register("sdpa", _with_our_caches(attentions["sdpa"]))
    if hasattr(attentions, "get_interface") and not _is_ours(attentions.get_interface):
        attentions.get_interface = _with_pages_for_eager(attentions.get_interface)
    for module in [each for name, each in sys.modules.copy().items() if name.startswith("transformers.models.")]:
        if _RECURRENT in vars(module) and not _is_ours(make := getattr(module, _RECURRENT)):
            setattr(module, _RECURRENT, _keeping_recurrent_masks(make))
    losses = getattr(sys.modules.get("transformers.loss.loss_utils"), "LOSS_MAPPING", {})
    for name in _LOSSES:
        if name in losses and not _is_ours(losses[name]):
            losses[name] = _as_a_graph(losses[name])


def has_stock_attention(name: str) -> bool:
    """Whether our entry is in place, with transformers' own function behind it."""
    attentions = _attentions()
    if name == "eager":
        return _is_ours(getattr(attentions, "get_interface", None)) and name not in attentions
    return name == "sdpa" and _is_ours(attentions[name]) and home(attentions[name].__wrapped__) == _STOCK_SDPA


def _attentions() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "ALL_ATTENTION_FUNCTIONS", None)


def _with_our_caches(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *rest: Any, **named: Any
    ) -> Any:
        if isinstance(attention_mask, PagedMask):
            return attention_mask.attend(module, query, key, value, *rest, **named)
        if not rest and (window := windows.slid_window(module, query, key, value, attention_mask, named)):
            return windows.attend(query, key, value, attention_mask, window, named)
        return stock(module, query, key, value, attention_mask, *rest, **named)

    return attend


def _with_pages_for_eager(stock: Callable[..., Any]) -> Callable[..., Any]:
    """The table has no entry for "eager". Each model brings its own function as the default."""

    def get_interface(attn_implementation: str, default: Any) -> Any:
        function = stock(attn_implementation, default)
        return functools.partial(_attend_eagerly, function) if attn_implementation == "eager" else function

    return get_interface


def _attend_eagerly(function: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    if isinstance(mask := args[4] if len(args) > 4 else named.get("attention_mask"), PagedMask):
        named.pop("attention_mask", None)
        return mask.attend_by(function, *args[:4], *args[5:], **named)
    return function(*args, **named)


def _is_ours(function: object) -> bool:
    return getattr(function, "__globals__", None) is globals()


def _keeping_masks(make: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    """transformers drops the mask of a batch without padding, for which the blocks would need other graphs."""

    @functools.wraps(make)
    def make_mask(*args: Any, **kwargs: Any) -> Any:
        if isinstance(paged := kwargs.get("attention_mask"), PagedMask):
            return paged.of_kind(**kwargs)
        if torch.compiler.is_compiling() or (settings := state.current()) is None or settings.owner is state.PROCESS:
            return make(*args, **kwargs)
        has_room = kwargs.get(_SKIPS[0]) and kwargs.get("kv_length", 0) > kwargs.get("q_length", math.inf) > 1
        # Before the step, it is `generate` that asks. It drops a mask of ones, and its static cache has room.
        is_usual = (has_room and not settings.step) or kwargs.get("attention_mask") is not None
        skips = [name for name in _SKIPS if kwargs.get(name)] if is_usual else []
        may_reach_a_graph = settings.compiles or settings.step  # `generate` makes the masks for a static cache
        if skips and (may_reach_a_graph or _would_differ_without(settings.owner, _SKIPS[0] in skips)):
            kwargs |= dict.fromkeys(skips, False)
        is_plain = _is_plainly_causal(make, args, kwargs)
        is_exact = is_plain or (_compares_integers(make) and _compares_integers(kwargs.get("mask_function")))
        with contextlib.ExitStack() as stack:
            if is_exact:  # a GPU is idle until the first block
                stack.enter_context(state.suspended())
                stack.enter_context(eager.without_function_modes(Marking))
            mask = _causal_mask(**kwargs) if is_plain else make(*args, **kwargs)
        if mask is None or not (may_reach_a_graph and mask.is_cuda and mask.is_inference()):
            return mask
        with torch.inference_mode(False):  # so that it counts the writes to it, and its summary can be shared
            return mask.clone()

    return make_mask


def _keeping_recurrent_masks(make: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    """As transformers does in a trace. A recurrent layer only multiplies by it."""

    @functools.wraps(make)
    def make_mask(*args: Any, **kwargs: Any) -> Tensor | None:
        if (made := make(*args, **kwargs)) is not None or torch.compiler.is_compiling():
            return made
        mask, x, settings = kwargs.get("attention_mask"), kwargs.get("inputs_embeds"), state.current()
        if settings and settings.step and type(mask) is Tensor and mask.ndim == 2 and x is not None and x.shape[1] > 1:
            return mask[:, -x.shape[1] :].contiguous()
        return None

    return make_mask


def _is_plainly_causal(make: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether transformers would hide later keys and pads, and do nothing else."""
    stock, real = sys.modules[_STOCK_MASKS], kwargs.get("attention_mask", ...)
    if args or make is not stock.sdpa_mask or kwargs.get("mask_function") is not stock.causal_mask_function:
        return False
    sizes = [kwargs.get(name) for name in ("batch_size", "kv_length", "kv_offset", "q_length", "q_offset")]
    has_pads = type(real) is Tensor and real.dtype is torch.bool and real.device == kwargs.get("device")
    is_wanted = kwargs.get(_SKIPS[0]) is False and not kwargs.get(_SKIPS[1])
    return has_pads and is_wanted and all(type(each) is int for each in sizes) and [*real.shape, 0] == sizes[:3]


def _causal_mask(attention_mask: Tensor, q_length: int, kv_length: int, q_offset: int, **_: Any) -> Tensor:
    """In one launch, where transformers takes thirteen."""
    return attention_mask[:, None, None].expand(-1, 1, q_length, kv_length).tril(q_offset)


def _compares_integers(function: Any) -> bool:
    """As transformers' own mask functions do, unless their closures hold someone else's code or floats."""
    if type(function) is tuple:
        return all(map(_compares_integers, function))
    if type(function) in (int, Tensor):
        return type(function) is int or function.dtype in (torch.bool, torch.int32, torch.int64)
    inner = function.__wrapped__ if home(function) == _DEPRECATION else function
    is_stock = isinstance(inner, types.FunctionType) and home(inner) == _STOCK_MASKS
    return is_stock and all(_compares_integers(cell.cell_contents) for cell in inner.__closure__ or ())


def _would_differ_without(model: Any, is_causal: bool) -> bool:
    """Without a mask, a layer goes by its own `is_causal`. A model must compute the same before its first graph."""
    parts = model.modules() if isinstance(model, torch.nn.Module) else ()
    return any(vars(part).get("is_causal", is_causal) != is_causal for part in parts)


def _as_a_graph(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Step by step, it would write the logits out several times in float32."""

    @functools.wraps(loss)
    def compute_loss(*args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling() or (step := getattr(state.current(), "step", None)) is None:
            return loss(*args, **kwargs)
        return step.run_part(torch.nn.CrossEntropyLoss, _for_one_vocabulary, (loss, *args), kwargs)

    return compute_loss


def _for_one_vocabulary(loss: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Makes its size a constant of the graph. Otherwise a GPU divides by it, and reads the logits one by one."""
    logits = args[0] if args else kwargs.get("logits")
    if isinstance(logits, Tensor) and logits.ndim:
        operator.index(logits.shape[-1])
    with _CopyingLabels():
        return loss(*args, **kwargs)


class _CopyingLabels(TorchFunctionMode):
    """One row of shifted labels is contiguous already, so asking would cost a graph for that batch size."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous and not args[0].is_floating_point():
            return args[0].clone(memory_format=torch.contiguous_format)
        return func(*args, **(kwargs or {}))
