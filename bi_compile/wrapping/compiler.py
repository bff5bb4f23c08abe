"""Runs a call as graphs of the backend, or in the eager executor: never on stock kernels."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from bi_compile.adapters import scans
from bi_compile.diagnostics import chunked_scans, executors
from bi_compile.diagnostics.foreign_code import ExportWatch
from bi_compile.eager import state
from bi_compile.eager.backward import run_with_gradients, running_with_gradients
from bi_compile.errors import said_to
from bi_compile.kernels.runtime.library import is_capturing
from bi_compile.kernels.runtime.private import dispatcher, eager, fallbacks
from bi_compile.kernels.runtime.private.core import tree_leaves
from bi_compile.options import CHOICES, Options
from bi_compile.wrapping.blocks import repeated_blocks
from bi_compile.wrapping.budget import Price
from bi_compile.wrapping.forms import form_of, with_usual_strides
from bi_compile.wrapping.graphs import Graphs, Site
from bi_compile.wrapping.hugging_face import inputs, registries
from bi_compile.wrapping.regions import region_of
from bi_compile.wrapping.resuming import resumed
from bi_compile.wrapping.single_rows import Call, single_batch
from bi_compile.wrapping.steps import Plan, Step

_FIXED = {"backend": "batch_invariant", "fullgraph": True, "disable": False}
_CUDA_GRAPHS = "triton.cudagraphs"

# For hooks and loops, which hold the user's callbacks. The model inside them runs as its own settings say.
AROUND_THE_MODEL: dict[str, Any] = {"uncovered": "warn", "compiles": True}


class Compiler:
    """One set of `wrap`'s arguments, for one model."""

    compile: bool | None = None  # which the pickles of 0.1.0 lack
    _model: "weakref.ref[Any] | None" = None
    watches: Sequence["weakref.ref[Any]"] = ()  # those on the `forward` methods of the model

    def __init__(
        self,
        *,
        compile: bool | None = None,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        dynamic: bool | None = True,
        **rest: Any,
    ) -> None:
        for name, value in rest.items():
            if name not in _FIXED:
                raise TypeError(f"wrap has no argument {name!r}. It takes compile, mode, options and dynamic.")
            if value != _FIXED[name]:
                raise ValueError(f"wrap needs {name}={_FIXED[name]!r}: with {value!r} the guarantee would not hold.")
        if not isinstance(compile, bool | None):
            raise TypeError(f"wrap takes compile=None, compile=True or compile=False, not {compile!r}.")
        self.options, self.dynamic, self.compile = Options.parse(mode, options).spelled_out(), dynamic, compile

    def __getstate__(self) -> dict[str, Any]:
        return {"options": self.options, "dynamic": self.dynamic, "compile": self.compile}

    @property
    def owner(self) -> object:
        """Whose warnings these are. A layer may outlive its model, and does not keep it."""
        model = self._model and self._model()
        return self if model is None else model

    @owner.setter
    def owner(self, model: object) -> None:
        self._model = weakref.ref(model)

    def settings(self, **others: Any) -> state.Settings:
        self._check_caller()
        ours: dict[str, Any] = {name: self.options[name] for name in CHOICES if name in self.options}
        ours |= {"owner": self.owner, "compiles": self.compile is not False}
        return state.Settings(**ours | others)

    def is_running_eagerly(self) -> bool:
        """Whether this call is a part of one that compiles nothing, except perhaps its repeated blocks."""
        settings = state.current()
        return settings is not None and not settings.compiles and settings.owner is self.owner

    def is_block(self, module: nn.Module) -> bool:
        return id(module) in self._blocks

    def run_eagerly(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], **settings: Any) -> Any:
        """Unless `compiles` is False, the layers that it calls may be graphs."""
        _refuse_any_tracer()
        chosen = self.settings(**settings)
        return resumed(run_with_gradients(chosen, function, args, kwargs), lambda: running_with_gradients(chosen))

    def run_without_graphs(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], **settings: Any
    ) -> Any:
        if self._scan is not None:
            chunked_scans.warn_of_left_padding(self._scan, args, kwargs, self.owner)
        elif self._has_served_scans:
            chunked_scans.warn_of_gaps(kwargs, self.owner)
        return self.run_eagerly(function, args, kwargs, compiles=False, **settings)

    def run(
        self, plan: Plan, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], cuda_graphs: bool | None
    ) -> Any:
        """`cuda_graphs` is by default what the options say. True does not overrule them, and False does."""
        self._check_caller()
        if not plan.has_run and eager.IS_REPLICA not in vars(plan.module):
            plan.has_run = True
            registries.register()
            with ExportWatch(self.owner):
                return self.run(plan, function, args, kwargs, cuda_graphs)
        eagerly = functools.partial(self.run_without_graphs, function, args, kwargs)
        if self._has_no_use_for_graphs() or (not self.compile and self._would_show(plan.module, args, kwargs)):
            return eagerly()
        if executors.is_eager_asked_for():
            return eagerly(uncovered="error")
        _refuse_any_tracer()
        options, form, call = self._options_for(cuda_graphs), form_of(function, args, kwargs), (function, args, kwargs)
        if not plan.blocks or options.get(_CUDA_GRAPHS):  # which must hold the whole call
            site = self._site(plan.module, plan.price, form, options, call, is_block=False)
            whole = function.method if plan.is_block else function  # type: ignore[attr-defined]
            prepared = contextlib.nullcontext((whole, *with_usual_strides(args, kwargs)))
            in_blocks = functools.partial(self.run, plan, function, args, kwargs, cuda_graphs=False)
            return self.graphs.run(site, self.owner, prepared, in_blocks if plan.blocks else eagerly)
        sites = {
            kind: self._site(kind.example, kind.price, hash((form, key)), options, call, is_block=True)
            for key, kind in plan.kinds.items()
        }
        if not any(map(self.graphs.could_serve, sites.values())):
            with self.graphs.budget.charging():
                return eagerly()
        first = next(iter(sites.values()))

        def site_for(part: type) -> Site | None:
            if cuda_graphs is False and part is not nn.CrossEntropyLoss:  # `generate` hides the host's time itself
                return None
            return first._replace(region=region_of(part, options, self.dynamic, is_block=False), form=(form, part))

        step = Step(plan, sites, site_for, self.graphs, self.owner)
        try:
            return eagerly(step=step)
        finally:
            step.end()

    def allows_replays(self) -> bool:
        """Of decode steps, under a CUDA graph of our own."""
        return self.options.get(_CUDA_GRAPHS, True) and not (fallbacks.eager_switch() or executors.is_eager_asked_for())

    def _check_caller(self) -> None:
        if not self.options.get("portable"):  # which the pickles of 0.1.0 lack
            state.refuse_if_portable("A wrapped model", "wrap")

    def _has_no_use_for_graphs(self) -> bool:
        # A graph has no guard on global hooks, and would run without one that is newer than itself.
        if self.compile is False or fallbacks.eager_switch() or eager.has_global_hooks():
            return True
        return dispatcher.is_transforming() or dispatcher.in_forward_differentiation()

    def _would_show(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether a switch to graphs, which follows the clock, would keep a run from being repeated.

        A graph draws other random numbers, and may add a tensor's gradients in another order.
        """
        if "random" in said_to(self.owner):
            return True
        if not torch.is_grad_enabled():
            return False
        given = (each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor))
        weights = (each for part in module.modules() for each in eager.weights_of(part))
        return any(each.requires_grad for each in itertools.chain(given, weights))

    def _site(
        self, module: nn.Module, price: Price, form: Any, options: dict[str, Any], call: Call, is_block: bool
    ) -> Site:
        region, (_, args, kwargs) = region_of(type(module), options, self.dynamic, is_block), call
        is_rare, has_positions = inputs.starts_with_one_token(kwargs), kwargs.get("position_ids") is not None
        is_alone = region.leaves_out_one_row and single_batch(call) == 0 and not self._would_show(module, args, kwargs)
        can_wait = not self.compile or ((is_rare or is_alone) and not region.disagreement and region.has_graphs())
        is_paid = price.is_met_by(self.graphs.budget.seconds)
        may_compile = (is_paid or not can_wait) and not is_capturing()
        return Site(region, form, price, may_compile, is_rare and not is_paid, has_positions)

    def _options_for(self, cuda_graphs: bool | None) -> dict[str, Any]:
        if cuda_graphs:
            return {_CUDA_GRAPHS: True} | self.options
        return self.options if cuda_graphs is None else {n: v for n, v in self.options.items() if n != _CUDA_GRAPHS}

    @functools.cached_property
    def graphs(self) -> Graphs:
        return Graphs(type(self.owner).__name__, insists=self.compile is True)

    @functools.cached_property
    def _scan(self) -> str | None:
        return chunked_scans.find_in_layers(self.owner)

    @functools.cached_property
    def _has_served_scans(self) -> bool:
        return isinstance(self.owner, nn.Module) and scans.serves(self.owner)

    @functools.cached_property
    def _blocks(self) -> set[int]:
        return set(map(id, repeated_blocks(self.owner))) if isinstance(self.owner, nn.Module) else set()


def _refuse_any_tracer() -> None:
    if fallbacks.is_recording():
        raise RuntimeError(
            "Under a tracer such as torch.jit.trace or torch.export, a wrapped model would give a program that runs "
            "stock kernels, and lose its batch invariance. Call bi_compile.unwrap(model) first."
        )
