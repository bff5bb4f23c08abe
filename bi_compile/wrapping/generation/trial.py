"""Tries a model on the paged cache before it is trusted with it.

A model may mix tokens outside attention, count positions by itself, or ask for a mask of its own. Nothing is assumed
about that. Its logits in packed steps are compared with those of a plain call, and must have the same bits.
"""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bi_compile.eager import state
from bi_compile.kernels.attention.paged_op import NO_WINDOW
from bi_compile.wrapping.capture import HostWatch
from bi_compile.wrapping.compiler import Compiler
from bi_compile.wrapping.generation import inputs
from bi_compile.wrapping.generation.allocation import allocate_like
from bi_compile.wrapping.generation.pages import Pool
from bi_compile.wrapping.generation.scheduler import Chunk, Request
from bi_compile.wrapping.hugging_face import written_out
from bi_compile.wrapping.hugging_face.caches import cache_parameter
from bi_compile.wrapping.hugging_face.paged import LayerPages, PagedMask, pool_of

LENGTH, CUT = 5, 3  # of the trial's prompt, and of its first chunk
FAR = 1_000_003  # past any length at which a model changes its ways
_PLAIN_LAYERS = "DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"
_log = logging.getLogger(__name__)


class Unserved(Exception):
    """Says why a call takes transformers' own loop."""


class Layer(NamedTuple):
    k: Tensor  # like one token's key, on the meta device
    v: Tensor
    window: int


class Findings(NamedTuple):
    layers: list[Layer | None]
    has_tiles: bool
    can_be_captured: bool

    @property
    def window(self) -> int:
        """The widest that a layer has."""
        return max((each.window for each in self.layers if each and each.window < NO_WINDOW), default=NO_WINDOW)

    def bytes_of(self, pools: list[Pool], page: int) -> int:
        layers = filter(None, self.layers)
        return sum((k.nbytes + v.nbytes) * pools[pool_of(window)].pages * page for k, v, window in layers)

    def allocate(self, pools: list[Pool], page: int, device: torch.device) -> list[LayerPages | None]:
        likes = [x and _pages_like(x.k, x.v, pools[pool_of(x.window)].pages, page, x.k.device) for x in self.layers]
        tensors = iter(allocate_like([x for each in likes if each for x in (each.keys, each.values)], device))
        return [each and LayerPages(next(tensors), next(tensors)) for each in likes]


def _pages_like(k: Tensor, v: Tensor, pages: int, page: int, device: torch.device) -> LayerPages:
    return LayerPages(*(torch.empty(pages, page, *x.shape, dtype=x.dtype, device=device) for x in (k, v)))


def try_out(model: Any, compiler: Compiler, page: int, has_tiles: bool = False) -> Findings:
    """A model that writes its attention out gets tiles, unless our operator serves it."""
    devices = [model.device] * (model.device.type == "cuda")
    try:
        with (
            torch.random.fork_rng(devices, enabled=any(each.training for each in model.modules())),
            torch.inference_mode(False),  # in which a mode would see composite operators, and not their steps
            torch.no_grad(),
        ):
            return _try_out(model, compiler, page, has_tiles)
    except (torch.OutOfMemoryError, Warning):
        raise
    except Exception as error:
        reason = f"the model does not run on a paged cache: {type(error).__name__}: {error}"
        reason = str(error) if isinstance(error, Unserved) else reason
    if has_tiles or model.config.get_text_config()._attn_implementation != "eager":
        raise Unserved(reason)
    _log.debug("The model's own attention function gets gathered keys, since otherwise %s", reason)
    return try_out(model, compiler, page, has_tiles=True)


def _try_out(model: Any, compiler: Compiler, page: int, has_tiles: bool) -> Findings:
    layers: list[Any] = []
    found: dict[int, Layer] = {}
    pages, width, kept = 1 + 2 * LENGTH, LENGTH, _windows_of_the_usual_cache(model)

    class Allocating(PagedMask):
        def of_kind(self, *args: Any, **named: Any) -> PagedMask:
            mask: Any = super().of_kind(*args, **named)
            mask.function = named["mask_function"]  # a model may make one that no layer uses
            return mask

        def attend_by(self, function: Any, module: Any, *given: Any, **named: Any) -> Any:
            if not has_tiles:
                own = functools.partial(function, module, **named)
                settings = written_out.settings_of(module, given[0], named)
                if len(given) > 3 or not written_out.is_ours(own, [*given], page, *settings):
                    raise Unserved("our operator would take other steps")
            return super().attend_by(function, module, *given, **named)

        def pages_for(self, number: int, k: Tensor, v: Tensor) -> LayerPages:
            if "function" in vars(self):
                _check_mask(vars(self)["function"], self.window)
            if kept.get(number, NO_WINDOW) < self.window:
                raise Unserved("the model's cache drops keys that its mask shows")
            if found.setdefault(number, Layer(k[0].to("meta"), v[0].to("meta"), self.window)).window != self.window:
                raise Unserved("a layer of the model has two windows")
            layers.extend([None] * (number + 1 - len(layers)))
            layers[number] = layers[number] or _pages_like(k[0], v[0], pages, page, k.device)
            return layers[number]

    def run(**given: Any) -> Tensor:
        return compiler.run_without_graphs(model, (), given).logits[0]

    def step(chunks: list[Chunk], kind: type[PagedMask], context: Any, **others: Any) -> Tensor:
        sizes = inputs.Sizes.of(chunks, width, 1, has_tiles)
        buffer = inputs.uploaded(inputs.packed(chunks, sizes, page), model.device)
        given = inputs.arguments(buffer, sizes, page, layers, kind, compiler.options["attention"])
        with context:
            return run(**given | others)

    tokens = np.arange(7, 7 + 2 * LENGTH).reshape(2, -1) % model.get_input_embeddings().weight.shape[0]
    other, own = (Request(0, tokens[row], 0, 0, 0, 0, pages=[[*range(1 + row, pages, 2)]]) for row in range(2))
    want = run(input_ids=inputs.uploaded(tokens[1:], model.device), use_cache=False, return_dict=True)
    misleading = {cache_parameter(model): _misleading_cache(), "use_cache": True}
    first = step([Chunk(other, 0, 2, 2), Chunk(own, 0, 0, CUT)], Allocating, contextlib.nullcontext(), **misleading)
    second = step([Chunk(other, 2, 3, 3), Chunk(own, CUT, CUT, LENGTH)], PagedMask, watch := _Watch())
    if watch.draws:  # which moves no bit behind an adapter that is still zero
        raise Unserved("the model has dropout, or draws other random numbers")
    if not any(layers) or not torch.equal(*(x.flatten().view(torch.uint8) for x in (torch.cat([first, second]), want))):
        raise Unserved("the model gives other logits in a packed step than in a plain call")
    return Findings(
        [*map(found.get, range(len(layers)))], has_tiles, model.device.type == "cuda" and not watch.needs_host
    )


class _Watch(HostWatch):
    draws = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.draws |= torch.Tag.nondeterministic_seeded in operator.tags
        return super().__torch_dispatch__(operator, types, args, kwargs)


def _windows_of_the_usual_cache(model: Any) -> dict[int, int]:
    layers = sys.modules["transformers.cache_utils"].DynamicCache(config=model.config).layers
    if others := [name for each in layers if (name := type(each).__name__) not in _PLAIN_LAYERS]:
        raise Unserved(f"the model's cache has a {others[0]}")
    return {number: each.sliding_window for number, each in enumerate(layers) if hasattr(each, "sliding_window")}


def _check_mask(mask_function: Callable[..., Tensor], window: int) -> None:
    with state.suspended():
        middles = [1, FAR] if window == NO_WINDOW else [1, window, 2 * window, FAR]
        keys = torch.tensor([middle + step for middle in middles for step in (-1, 0, 1)], device="cpu")
        queries, zero = keys[:, None], keys[0]
        if not torch.equal(mask_function(zero, zero, queries, keys), (keys <= queries) & (keys > queries - window)):
            raise Unserved("the model's mask is neither causal nor a sliding window")


def _misleading_cache() -> Any:
    """A step has no cache of transformers', so a model must not need one's length or its contents."""

    class Misleading(sys.modules["transformers.cache_utils"].DynamicCache):  # type: ignore[misc, name-defined]
        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
            return keys, values

        def get_seq_length(self, *_: Any, **__: Any) -> int:
            return FAR

    return Misleading()
