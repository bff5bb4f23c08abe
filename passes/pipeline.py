"""From a Dynamo graph to compiled code: intercept, rewrite, audit, finish, and hand over to Inductor."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule

from bi_compile.kernels import library
from bi_compile.kernels.caches import use_private_caches
from bi_compile.kernels.cpu.forking import end_threads_before_a_fork
from bi_compile.passes import rules
from bi_compile.passes.anchoring import anchor_products, places_of_weights
from bi_compile.passes.arithmetic import hide_constants, round_every_result, spell_out_conversions, unsign_extreme_zeros
from bi_compile.passes.attention_inputs import share_mask_summaries, share_page_tables, undo_repeated_heads
from bi_compile.passes.audit import Finding, audit, dtensor_findings
from bi_compile.passes.engines import tracing_for
from bi_compile.passes.flex import leave_modifiers_wide, rewrite_flex_attention, stays_wide
from bi_compile.passes.idle_parameters import sparing_idle_parameters
from bi_compile.passes.inductor import driver
from bi_compile.passes.inductor.inlining import inline_kernels
from bi_compile.passes.inductor.math_library import foreign_math_library, kernel_options
from bi_compile.passes.inductor.notices import skip_cuda_notice
from bi_compile.passes.inductor.settings import pinned_settings
from bi_compile.passes.layouts import keep_traced_layouts
from bi_compile.passes.merged_products import group_sibling_products, read_experts_in_place
from bi_compile.passes.origins import mark_calls
from bi_compile.passes.overwrites import let_the_last_write_win
from bi_compile.passes.precision import tf32_allowed
from bi_compile.passes.rehearsal import rehearse
from bi_compile.passes.savings import mark_sums_of_squares, read_what_is_stored, store_costly_broadcasts


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    settings: Mapping[str, Any],
    engine: str,
    declared: frozenset[str],
    report: Callable[[list[Finding]], None],
) -> Callable[..., Any]:
    """`report` is given what the audit finds in the forward or the backward graph, and raises to refuse it."""

    def is_clean(rewritten: GraphModule) -> bool:
        findings = audit(rewritten, declared)
        report(findings)
        leave_modifiers_wide(rewritten)
        return not findings

    report(dtensor_findings(module))
    use_private_caches()
    end_threads_before_a_fork()
    skip_cuda_notice()
    sparing = sparing_idle_parameters(module)
    prepare(module)
    parameters = places_of_weights(module, inputs)
    machine = tf32_allowed(), rules.collectives.group_sizes(), kernel_options(), foreign_math_library()
    key = source_digest(), engine, sorted(declared), parameters, machine
    pinned = pinned_settings(Joint(key, frozenset(parameters)), Finish(key))
    with tracing_for(engine):
        return sparing(driver.compile_with_rules(module, inputs, {**settings, **pinned}, is_clean))


def rewritten_graph(module: GraphModule, inputs: Sequence[Any], engine: str) -> GraphModule:
    """The forward graph as the audit would see it. Nothing is compiled."""
    rewritten: list[GraphModule] = []
    mark_calls(module)
    prepare(module)
    with tracing_for(engine):
        driver.rewrite_only(module, inputs, rewritten.append)
    return rewritten[0]


def prepare(module: GraphModule) -> None:
    """The passes over the Dynamo graph."""
    keep_traced_layouts(module)
    rewrite_flex_attention(module)


@dataclasses.dataclass
class _Passes(CustomGraphPass):
    inputs_of_the_rules: object

    def uuid(self) -> str:
        """Keeps our cache entries apart from all others."""
        return repr(self.inputs_of_the_rules)


@dataclasses.dataclass
class Joint(_Passes):
    """The passes over a forward and a backward graph together, before it is settled what the first saves."""

    parameters: frozenset[int] = frozenset()  # their places among the inputs

    def __call__(self, graph: Graph) -> None:
        undo_repeated_heads(graph)
        anchor_products(graph, self.parameters)


class Finish(_Passes):
    """The passes between the audit and code generation."""

    def __call__(self, graph: Graph) -> None:
        driver.note_last_pass()
        if stays_wide(graph):
            hide_constants(graph)
            return
        share_mask_summaries(graph)
        share_page_tables(graph)
        read_experts_in_place(graph)
        group_sibling_products(graph)
        graph.eliminate_dead_code()
        rehearse(graph)
        let_the_last_write_win(graph)
        mark_sums_of_squares(graph)
        store_costly_broadcasts(graph)
        read_what_is_stored(graph)
        unsign_extreme_zeros(graph)
        inline_kernels(graph)
        spell_out_conversions(graph)
        round_every_result(graph)
        hide_constants(graph)


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256()
    for folder in (Path(__file__).parent, Path(library.__file__).parent):
        for path in sorted(folder.resolve().rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
