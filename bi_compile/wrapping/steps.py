"""One call of a model that runs in the eager executor, except for its repeated blocks."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bi_compile.kernels.attention import shared_masks
from bi_compile.kernels.runtime.private import dispatcher, eager
from bi_compile.wrapping import fully_sharded
from bi_compile.wrapping.blocks import kind_of, repeated_blocks
from bi_compile.wrapping.budget import Price
from bi_compile.wrapping.forms import with_usual_strides
from bi_compile.wrapping.graphs import Graphs, Site
from bi_compile.wrapping.hugging_face import blocks as layers
from bi_compile.wrapping.hugging_face import preallocated
from bi_compile.wrapping.resuming import setting
from bi_compile.wrapping.single_rows import Call

MOST_GRAPHS = 4  # for the blocks of one kind in one step, as for full and sliding attention, with and without RoPE
SiteFor = Callable[[type], Site | None]


class Kind:
    """Blocks of one class, with weights of the same shapes."""

    def __init__(self, example: nn.Module) -> None:
        self.example, self.price, self.heads = example, Price(example), preallocated.heads_of(example)


class Plan:
    """How the calls of one module are cut into graphs. `is_block` is whether it is a block itself."""

    has_run = False

    def __init__(self, module: nn.Module, is_block: bool) -> None:
        self.module, self.is_block = module, is_block
        found = [module] if is_block else repeated_blocks(module) or fully_sharded.innermost_units(module)
        self.kinds: dict[Any, Kind] = {}
        self.blocks: dict[int, tuple[Kind, int | None]] = {}  # by their ids, with their places in a cache
        for block in found:
            if (key := (type(block), kind_of(block))) not in self.kinds:
                self.kinds[key] = Kind(block)
            self.blocks[id(block)] = self.kinds[key], layers.number_of(block)

    @functools.cached_property
    def price(self) -> Price:
        """As one graph."""
        return Price(self.module)


def _share_memory(given: Any) -> bool:
    """A graph that writes to one of its inputs has no guard on whether another is a view of it."""
    floats = {id(x): x for x in given if type(x) is Tensor and x.is_floating_point() and x.layout is torch.strided}
    return any(itertools.starmap(dispatcher.aliases, itertools.combinations(floats.values(), 2)))


class Step:
    """`site_for` takes the class of a part that is no block. It gives None for one that is to run eagerly."""

    def __init__(self, plan: Plan, sites: dict[Kind, Site], site_for: SiteFor, graphs: Graphs, owner: object) -> None:
        self.blocks, self.sites, self.site_for, self.graphs, self.owner = plan.blocks, sites, site_for, graphs, owner
        self.masks: shared_masks.SharedMasks | None = shared_masks.SharedMasks()
        self.ran_eagerly: set[int] = set()
        self.compilations: collections.Counter[Kind] = collections.Counter()

    def end(self) -> None:
        """A backward pass may keep it for long."""
        self.masks = None

    def run_block(self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        def eagerly() -> Any:
            self.ran_eagerly.add(id(block))
            return forward(*args, **kwargs)

        if id(block) in self.ran_eagerly and dispatcher.in_backward_pass():  # a checkpoint must save the same again
            return eagerly()
        kind, number = self.blocks[id(block)]
        given = *args, *kwargs.values()
        caches = [] if number is None else layers.caches_among(given)
        if _share_memory((*given, *layers.held_for(caches, number))) or layers.must_grow(caches, number):
            return eagerly()
        site, call = self.sites[kind], (forward, args, kwargs)
        before, usual, better = site.region.compilations, self._prepared(block, call, caches, number, None), None
        if kind.heads and len(caches) == 1 and args and preallocated.suits(caches[0], number, args[0]):
            better = self._prepared(block, call, caches, number, kind.heads)
        result = self.graphs.run(site, self.owner, usual, eagerly, better)
        if site.region.compilations != before:
            self.compilations[kind] += 1
            if self.compilations[kind] > MOST_GRAPHS:
                reason = f"each {site.region.name} needs a graph of its own: {site.region.reason_to_recompile()}"
                self.graphs.forms.give_up(site.form, reason)
        return result

    def run_part(self, kind: type, part: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """As a graph, which all parts of that kind share."""
        if eager.is_in_checkpoint() or (site := self.site_for(kind)) is None:
            return part(*args, **kwargs)
        prepared = contextlib.nullcontext((part, *with_usual_strides(args, kwargs)))
        return self.graphs.run(site, self.owner, prepared, lambda: part(*args, **kwargs))

    @contextlib.contextmanager
    def _prepared(
        self, block: nn.Module, call: Call, caches: list[Any], number: Any, heads: preallocated.Heads | None
    ) -> Iterator[Call]:
        forward, args, kwargs = call
        call = forward, *with_usual_strides(args, kwargs)
        for x in (*args, *kwargs.values()):
            if type(x) is Tensor and x.is_cuda and x.ndim == 4 and x.shape[1] == 1 and self.masks is not None:
                self.masks.add(x)
        with setting(shared_masks.current, self.masks), contextlib.ExitStack() as stack:
            if heads:
                call = stack.enter_context(preallocated.preallocating(call, caches[0], number, heads))
            elif caches:
                stack.enter_context(layers.showing_own_layer(caches, number))
            yield stack.enter_context(layers.recording_outputs(call)) if layers.has_recording_hooks(block) else call
