"""Gives one model's call to a graph that exists, to a new one, or else to the eager executor."""

import contextlib
import logging
import re
import traceback
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import nn

from bi_compile.diagnostics import executors
from bi_compile.diagnostics.foreign_code import ExportWatch, warn_of_foreign_code
from bi_compile.diagnostics.remarks import wrapped_model
from bi_compile.eager import state
from bi_compile.eager.backward import Marking, spare_compiled_nodes
from bi_compile.errors import UncoveredOpError
from bi_compile.kernels.runtime.private import dynamo, eager
from bi_compile.kernels.runtime.waits import waiting
from bi_compile.wrapping import single_rows
from bi_compile.wrapping.budget import Budget, Price
from bi_compile.wrapping.capture import as_before_any_capture
from bi_compile.wrapping.forms import Forms
from bi_compile.wrapping.hugging_face.decoding import are_known
from bi_compile.wrapping.regions import MISS, Region, Trace
from bi_compile.wrapping.resuming import setting
from bi_compile.wrapping.single_rows import Call

_FOREIGN_CODE = re.compile(r"(?i)third-party C/C\+\+|numpy|data_?ptr|ctypes")  # in Dynamo's reason for a break
_MODES = Marking, ExportWatch  # which Dynamo would trace
Prepared = contextlib.AbstractContextManager[Call]  # it gives a call as a graph should see it
_log = logging.getLogger(__name__)


class Site(NamedTuple):
    """A call that could be a graph."""

    region: Region
    form: Hashable
    price: Price
    may_compile: bool
    is_rare: bool  # its graph would serve no other call, and is made only if the eager executor may give other bits
    has_positions: bool  # whether the model was given some for each row


class Graphs:
    """`insists` is whether the user has asked to compile. Otherwise no difference from an eager call may show."""

    def __init__(self, name: str, insists: bool) -> None:
        self.insists, self.forms, self.budget = insists, Forms(name), Budget()
        self.captures: dict[Hashable, dict[Hashable, bool]] = {}  # whether a decode step can be a CUDA graph
        self.agreeing: set[Hashable] = set()  # the forms for which a trace has found that, and has made no graph

    def could_serve(self, site: Site) -> bool:
        if site.region.disagreement and not self.insists and site.region.has_graphs():
            return False
        return self._may_compile(site) or site.region.has_graphs()

    def _may_compile(self, site: Site) -> bool:
        can_wait = site.is_rare and not site.region.disagreement and site.form in self.agreeing
        return site.may_compile and site.form not in self.forms.given_up and not can_wait

    def run(
        self, site: Site, owner: object, usual: Prepared, eagerly: Callable[[], Any], better: Prepared | None = None
    ) -> Any:
        """`better` is tried first, until it has failed to compile for a sound call of this form."""
        ways = (usual,) if better is None or site.form in self.forms.only_as_usual else (better, usual)
        result, failure, is_worse = MISS, None, False
        for prepared in ways if self.could_serve(site) else ():
            try:
                if (result := self._run_graph(site, owner, prepared)) is not MISS:
                    break
            except Exception as error:
                if not (dynamo.is_from_compiling(error) or (isinstance(error, UncoveredOpError) and not self.insists)):
                    if _may_be_a_check(error):
                        eagerly()
                    raise
                if prepared is better:
                    _log.debug("%s is traced again, in the usual way: %s", site.region.name, error)
                    is_worse = True
                else:
                    failure = str(error).strip(), dynamo.is_from_tracing(error)  # nothing has run
        if result is MISS:
            with self.budget.charging():
                result = eagerly()  # a model's own error arrives from here
        if is_worse:
            self.forms.only_as_usual.add(site.form)
        if failure:
            self._give_up(site, owner, *failure)
        return result

    def _run_graph(self, site: Site, owner: object, prepared: Prepared) -> Any:
        first_node = eager.next_node_number()
        with setting(wrapped_model, owner), eager.without_function_modes(_MODES), state.suspended(), prepared as call:
            with as_before_any_capture():
                result = site.region.run_existing(*call)
            if result is MISS and self._may_compile(site):
                result = self._compile_and_run(site, owner, call)
            if eager.next_node_number() != first_node:
                spare_compiled_nodes(result, first_node)
        return result

    def _compile_and_run(self, site: Site, owner: object, call: Call) -> Any:
        region = site.region
        trace = Trace(
            must_agree=not self.insists,
            only_asks=site.is_rare,
            for_size_one=region.dynamic is not False,
            batch_of=single_rows.batch_dimensions(call, owner, site.has_positions),
        )
        with waiting(f"Compiling {region.name}"):
            try:
                result = region.compile_and_run(trace, *call)
            except Exception as error:
                if trace.is_needless:
                    self.agreeing.add(site.form)
                    if region.is_block:  # With the user's code it does not speak for the others, which must agree too
                        self.insists &= isinstance(owner, nn.Module) and are_known([*owner.modules()])
                    return MISS
                if not (trace.for_size_one and dynamo.is_from_compiling(error)) or dynamo.is_graph_break(error):
                    raise
                _log.debug("%s is traced again, and not for size 1 too: %s", region.name, error)
                trace = Trace(trace.must_agree)
                result = region.compile_and_run(trace, *call)
        if trace.has_run:
            self.budget.seconds = 0
            site.price.note_compilation()
            if region.dynamic is not False and not region.options.get("triton.cudagraphs"):  # a graph for each shape
                self.forms.count_graph(site.form, trace.fixed_sizes, region.reason_to_recompile)
        return result

    def _give_up(self, site: Site, owner: object, reason: str, is_expected: bool) -> None:
        if site.region.disagreement and not self.insists:
            reason, is_expected = f"{site.region.disagreement}, and so a graph may give other bits.", not self.agreeing
        self.forms.give_up(site.form, reason, is_expected)
        if _FOREIGN_CODE.search(reason.partition("from user code")[0]):
            warn_of_foreign_code(reason, owner)


def _may_be_a_check(error: Exception) -> bool:
    """A graph turns the model's checks of values into plain RuntimeErrors. Eager code has their own type and words."""
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return type(error) is RuntimeError and executors.run_graph.__code__ in codes
