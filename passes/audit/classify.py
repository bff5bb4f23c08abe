"""What a call of an operator does to the bits. One that is not known here is uncovered."""

import enum
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from bi_compile.kernels.attention.flex import PINNED
from bi_compile.kernels.runtime.library import NAMESPACE
from bi_compile.kernels.runtime.private.core import HigherOrderOperator, OpOverload, flex_attention, schema, tree_leaves
from bi_compile.passes.inductor import settings
from bi_compile.passes.nodes import by_name, flex_arguments, value


class Kind(enum.Enum):
    OURS = "one of our kernels"
    EXACT = "moves, selects or counts values, and rounds none"
    EXTREME = "a maximum or minimum, in which only the sign of a zero follows the order"
    POINTWISE = "computes each element from its own inputs, by one formula"
    RANDOM = "draws from the global generator"
    UNCOVERED = "anything else"


def _names(namespace: str, names: str) -> set[str]:
    return {f"{namespace}::{name}" for name in names.split()}


MOVES = _names(
    "aten",
    """_unsafe_view reshape view_copy as_strided_copy permute_copy expand_copy slice_copy select_copy squeeze_copy
    unsqueeze_copy t_copy transpose_copy alias_copy diagonal_copy unfold_copy split_copy split_with_sizes_copy
    unbind_copy narrow_copy lift_fresh_copy unsafe_split unsafe_split_with_sizes clone copy copy_ set set_ resize
    resize_ resize_as _resize_output cat stack repeat flip roll where tril triu embedding index _unsafe_index
    _unsafe_masked_index index_select gather take masked_select masked_scatter slice_scatter select_scatter
    masked_scatter_backward diagonal_scatter as_strided_scatter reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle channel_shuffle im2col
    _pin_memory complex empty empty_strided empty_like empty_permuted new_empty new_empty_strided
    _efficientzerotensor""",
) | _names("prims", "rev device_put _data_set inductor_force_stride_order copy_strided collapse_view")
SELECTIONS = _names(
    "aten",
    """argmax argmin any all nonzero nonzero_static count_nonzero searchsorted bucketize isin equal histc cummax cummin
    _unique _unique2 unique_dim unique_consecutive max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
    adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d""",
) | _names("prims", "_low_memory_max_pool_with_offsets _low_memory_max_pool_offsets_to_indices")
BOOKKEEPING = _names(
    "aten",
    """sym_size sym_stride sym_numel sym_storage_offset _local_scalar_dense _assert_async _assert_scalar
    _assert_tensor_metadata _functional_assert_async _functional_assert_scalar sym_constrain_range
    sym_constrain_range_for_size _print _linalg_check_errors""",
) | _names("prims", "_make_token _sink_tokens")
EXTREMES = _names("aten", "amax amin aminmax max min")
# These put a number of the program's into a tensor, which rounds it.
CONVERSIONS = _names("aten", "full full_like scalar_tensor fill constant_pad_nd _to_copy") | _names(
    "prims", "convert_element_type iota scalar_tensor"
)
DRAWS = _names("prims", "inductor_seed inductor_seeds inductor_lookup_seed inductor_random inductor_randint")
DISTRIBUTIONS = re.compile(
    r"\w+::(rand|bernoulli|binomial|cauchy|exponential|geometric|(log_)?normal|multinomial|poisson|uniform|rrelu"
    r"|_sample_dirichlet|_standard_gamma|(native|_fused)_dropout)\w*"
)
# Which of several equal values comes first follows the kernel, for integers too.
TIE_BREAKERS = _names("aten", "topk sort kthvalue median nanmedian mode")
WRITES = _names("aten", "index_put index_put_ _index_put_impl _unsafe_index_put put")
# These only run graphs, which are audited in their turn.
CONTROL_FLOW = {"cond", "while_loop", "while_loop_stack_output", "invoke_subgraph", "map_impl", "scan"}

# These call the operator among their arguments with a saved generator, so that a checkpoint draws the same again.
REPLAYS = {"run_and_save_rng_state", "run_with_rng_state", "graphsafe_run_with_rng_state"}
TRANSFERS = _names(
    "_c10d_functional",
    """wait_tensor wait_tensors _wrap_tensor_autograd all_gather_into_tensor all_gather_into_tensor_coalesced
    all_to_all_single broadcast gather scatter""",
) | _names("_dtensor", "shard_dim_alltoall")
SUMS_OVER_RANKS = _names("_c10d_functional", "all_reduce reduce_scatter_tensor")

# Eager code meets these. In a graph they have been decomposed, or they never enter one.
_OUTSIDE_GRAPHS = _names(
    "aten",
    """zeros ones zeros_like ones_like new_zeros new_ones new_full zero eye tril_indices triu_indices masked_fill
    repeat_interleave select_backward slice_backward diagonal_backward diag_embed block_diag rot90 _chunk_cat lift
    is_set_to is_pinned is_same_size record_stream _pack_padded_sequence _foreach_copy _foreach_zero _amp_update_scale
    _amp_foreach_non_finite_check_and_unscale neg isnan isinf signbit logical_not logical_and logical_or logical_xor
    bitwise_not bitwise_and bitwise_or bitwise_xor _use_cudnn_ctc_loss _has_same_storage_numel
    _new_zeros_with_same_feature_meta _conj_physical _nnz _dimI _dimV sparse_dim dense_dim is_coalesced
    _to_sparse _coalesced _sparse_coo_tensor_with_dims_and_tensors _indices _values index_fill conj_physical""",
) | _names("fsdp", "all_gather_copy_in split_with_sizes_copy chunk_cat copy")
# These run as a model is loaded. A block has one scale, so it must not reach from one row into the next.
_QUANTIZING_BLOCKS = _names("bitsandbytes", "quantize_4bit quantize_blockwise")


def name_of(target: Any) -> str:
    """As a user would write it: `aten.linalg_eigh`."""
    if isinstance(target, OpOverload):
        return schema(target).name.replace("::", ".")
    return getattr(target, "__name__", str(target))


def kind_of(node: Node) -> Kind:
    if node.op != "call_function" or node.target is operator.getitem:
        return Kind.EXACT
    region = node.meta.get("custom", {}).get("nested_region_config")
    if isinstance(node.target, HigherOrderOperator) and settings.are_overridden(region):
        return Kind.UNCOVERED
    return classify(node.target, value(node.args), value(node.kwargs), value(node))


def classify(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any = None) -> Kind:
    """The tensors may be real or fake. `result` tells the type of what a factory or a conversion makes."""
    if isinstance(target, HigherOrderOperator):
        if target.name() in REPLAYS:
            replayed = next(each for each in args if isinstance(each, OpOverload))
            return Kind.RANDOM if draws(replayed) else Kind.UNCOVERED
        if target.name() == "with_effects" and isinstance(args[1], OpOverload) and args[1].name() in BOOKKEEPING:
            return Kind.EXACT
        if target.name().startswith("auto_functionalized") and args[0].namespace == NAMESPACE:
            return Kind.OURS
        if target is flex_attention and PINNED.items() <= flex_arguments(args).kernel_options.items():
            return Kind.OURS
        return Kind.EXACT if target.name() in CONTROL_FLOW else Kind.UNCOVERED
    values = [leaf for leaf in tree_leaves((result, args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if not isinstance(target, OpOverload):
        return Kind.UNCOVERED if values else Kind.EXACT
    if target.namespace == NAMESPACE:
        return Kind.OURS
    name, given = schema(target).name, by_name(target, args, kwargs)
    if target.namespace == "profiler" or name in TRANSFERS or (name in SUMS_OVER_RANKS and not _has_floats(values)):
        return Kind.EXACT
    if name in _QUANTIZING_BLOCKS:
        return Kind.EXACT if given.A.ndim < 2 or given.A.shape[-1] % given.blocksize == 0 else Kind.UNCOVERED
    if target.namespace == "c10d" and not _has_floats(values):
        return Kind.EXACT
    if name in SUMS_OVER_RANKS and given.reduce_op in ("max", "min"):
        return Kind.EXTREME
    return _kind_of_builtin(target, given, values) if target.namespace in ("aten", "prims") else Kind.UNCOVERED


def is_exact_for_any_operands(target: OpOverload) -> bool:
    """Then stock PyTorch has the bits of a graph, and eager code needs no look at the call."""
    name = schema(target).name
    if target.namespace == "c10d":
        return "reduce" not in name
    listed = MOVES, SELECTIONS, BOOKKEEPING, CONVERSIONS, TRANSFERS, _OUTSIDE_GRAPHS
    is_builtin_view = target.namespace in ("aten", "prims") and (
        target.is_view or torch.Tag.inplace_view in target.tags
    )
    return is_builtin_view or target.namespace == "profiler" or any(name.rstrip("_") in each for each in listed)


def _has_floats(values: list[torch.Tensor]) -> bool:
    return any(each.is_floating_point() or each.is_complex() for each in values)


def draws(target: OpOverload) -> bool:
    """Fused layers with a dropout have the tag too."""
    name = schema(target).name
    return name in DRAWS or (torch.Tag.nondeterministic_seeded in target.tags and bool(DISTRIBUTIONS.fullmatch(name)))


def _is_pointwise(target: OpOverload) -> bool:
    """A primitive has no tags, and goes by its ATen namesake."""
    if torch.Tag.pointwise in target.tags or schema(target).name == "aten::glu":
        return True
    namesake = getattr(torch.ops.aten, name_of(target).partition(".")[2], None) if target.namespace == "prims" else None
    return namesake is not None and any(torch.Tag.pointwise in getattr(namesake, o).tags for o in namesake.overloads())


def _kind_of_builtin(target: OpOverload, given: Any, values: list[torch.Tensor]) -> Kind:
    name = schema(target).name
    if draws(target):
        return Kind.RANDOM
    if name in TIE_BREAKERS:
        return Kind.EXACT if getattr(given, "stable", False) or len(schema(target).returns) == 1 else Kind.UNCOVERED
    if target.is_view or name in MOVES or name in SELECTIONS or name in BOOKKEEPING:
        return Kind.EXACT
    if not _has_floats(values):
        return Kind.EXACT
    if name in WRITES:
        return Kind.UNCOVERED if given.accumulate else Kind.EXACT
    if name in ("aten::scatter_reduce", "aten::index_reduce"):
        return Kind.EXTREME if given.reduce in ("amax", "amin") else Kind.UNCOVERED
    if name == "aten::scatter":
        return Kind.UNCOVERED if hasattr(given, "reduce") else Kind.EXACT
    if name in CONVERSIONS:
        return Kind.POINTWISE
    if _is_pointwise(target):
        # The CPU's eager kernels use one formula in their vector loop and another in its tail.
        if any(each.is_cuda for each in values):
            return Kind.POINTWISE
        from bi_compile.passes.inductor.lowerings import is_generated  # the eager executor seldom needs Inductor

        generated = is_generated(target) and not any(each.is_complex() for each in values)
        return Kind.POINTWISE if generated else Kind.UNCOVERED
    return Kind.EXTREME if name in EXTREMES else Kind.UNCOVERED
