"""From a Dynamo graph to compiled code: intercept, rewrite, audit, run our passes, and hand over to Inductor."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import Graph, GraphModule

from bi_compile.kernels.runtime.caches import source_digest, use_private_caches
from bi_compile.kernels.runtime.forking import end_threads_before_a_fork
from bi_compile.kernels.runtime.private import size_one
from bi_compile.kernels.runtime.private.inductor import CustomGraphPass
from bi_compile.passes import rules
from bi_compile.passes.audit.findings import Finding, audit, autocast_findings, dtensor_findings
from bi_compile.passes.audit.origins import mark_calls
from bi_compile.passes.idle_parameters import sparing_idle_parameters
from bi_compile.passes.inductor import driver
from bi_compile.passes.inductor.inlining import inline_kernels
from bi_compile.passes.inductor.math_library import foreign_math_library, kernel_options
from bi_compile.passes.inductor.notices import skip_cuda_notice
from bi_compile.passes.inductor.settings import pinned_settings
from bi_compile.passes.inductor.vector_width import vector_instructions
from bi_compile.passes.layouts import keep_traced_layouts
from bi_compile.passes.numerics import experts, rounding
from bi_compile.passes.numerics.duplicate_writes import let_the_last_write_win
from bi_compile.passes.numerics.portable import take_portable_kernels
from bi_compile.passes.optimize import activations, attention_inputs, group_norms, losses, materialize, merged_products
from bi_compile.passes.optimize.precompile import precompile
from bi_compile.passes.rules.engines import tracing_for
from bi_compile.passes.rules.flex import rewrite_flex_attention
from bi_compile.passes.rules.precision import rules_for, tf32_allowed

# These only save time. Any of them may be left out, and no bit changes. The merges choose which kernels are called.
JOINT_OPTIMIZATIONS = [attention_inputs.undo_repeated_heads, losses.sum_one_hot_rows]
MERGES = [
    attention_inputs.share_mask_summaries,
    attention_inputs.share_page_tables,
    attention_inputs.share_heads_in_products,
    attention_inputs.write_by_head,
    attention_inputs.store_upstream_by_head,
    group_norms.sum_groups_together,
    activations.fuse_into_products,
    merged_products.group_quantized_products,
    merged_products.group_sibling_products,
    Graph.eliminate_dead_code,
]
OPTIMIZATIONS = [
    precompile,
    attention_inputs.store_heads_as_traced,
    materialize.mark_sums_of_squares,
    materialize.realize_factors_of_rotated_norms,
    materialize.realize_costly_broadcasts,
    materialize.reuse_realized_inputs,
    materialize.spread_long_extremes,
    inline_kernels,
]
# These fix the bits. The second group, and then `finish`, also cover the nodes that an optimization adds.
FIRST_NUMERICS = [experts.read_experts_in_place, let_the_last_write_win, rounding.unsign_extreme_zeros]
LAST_NUMERICS = [rounding.spell_out_conversions, rounding.round_converting_moves, rounding.prevent_constant_folding]


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    settings: Mapping[str, Any],
    engine: str,
    declared: frozenset[str],
    report: Callable[[list[Finding]], None],
    portable: bool,
) -> Callable[..., Any]:
    """`report` is given what the audit finds in the forward or the backward graph, and raises to refuse it."""

    def is_clean(rewritten: GraphModule) -> bool:
        findings = audit(rewritten, declared, portable)
        report(findings)
        rounding.leave_modifiers_wide(rewritten)
        return not findings

    report(dtensor_findings(module) + (autocast_findings(module, inputs) if portable else []))
    use_private_caches()
    end_threads_before_a_fork()
    skip_cuda_notice()
    sparing = sparing_idle_parameters(module)
    prepare(module)
    machine = tf32_allowed(), rules.collectives.group_sizes(), kernel_options(), foreign_math_library()
    key = source_digest(), engine, sorted(declared), machine, vector_instructions(inputs), size_one.is_served()
    pinned = pinned_settings(Joint(key, portable), PostGrad(key, portable))
    with tracing_for(engine), rules_for(portable):
        return sparing(driver.compile_with_rules(module, inputs, {**settings, **pinned}, is_clean, finish))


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
    portable: bool = False

    def uuid(self) -> str:
        """Keeps our cache entries apart from all others."""
        steps = [each.__name__ for each in (*JOINT_OPTIMIZATIONS, *MERGES, *OPTIMIZATIONS)]
        return repr((self.inputs_of_the_rules, self.portable, steps))


class Joint(_Passes):
    """The passes over a forward and a backward graph together, before AOTAutograd decides what the first saves."""

    def __call__(self, graph: Graph) -> None:
        for step in JOINT_OPTIMIZATIONS:
            step(graph)


class PostGrad(_Passes):
    """The passes between the audit and code generation."""

    def __call__(self, graph: Graph) -> None:
        driver.note_passes()
        steps: Any = [
            *FIRST_NUMERICS,
            *MERGES,
            *[take_portable_kernels] * self.portable,
            *OPTIMIZATIONS,
            *LAST_NUMERICS,
        ]
        for step in [rounding.prevent_constant_folding] if rounding.stays_wide(graph) else steps:
            step(graph)


def finish(graph: Graph) -> None:
    """The pass after Inductor's own."""
    if not rounding.stays_wide(graph):
        rounding.round_every_result(graph)
