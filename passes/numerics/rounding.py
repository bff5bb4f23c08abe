"""Writes into the graph the roundings and signs that Inductor would otherwise leave to its fusions."""

from collections.abc import Collection

import torch
from torch.fx import Graph, GraphModule, Node

from bi_compile.kernels.pointwise.functions import FROM_LIBRARY, FUNCTIONS
from bi_compile.kernels.pointwise.op import no_constant_fold, round_to_dtype
from bi_compile.kernels.runtime.private.core import OpOverload, flex_attention, schema
from bi_compile.passes.audit.classify import Kind, kind_of, name_of
from bi_compile.passes.nodes import (
    add_before,
    all_nodes,
    call_before,
    flex_arguments,
    named,
    set_arguments,
    tensors,
    value,
)

aten = torch.ops.aten
convert = torch.ops.prims.convert_element_type.default
_WIDE = "bi_compile_stays_wide"
LOW_PRECISION = (torch.bfloat16, torch.float16)
CLAMPS = (aten.relu, aten.maximum, aten.minimum, aten.clamp_min, aten.clamp_max)
MAXIMA = (
    aten.cummax, aten.cummin, aten.max_pool2d_with_indices, aten.max_pool3d_with_indices, aten.adaptive_max_pool2d,
    aten.adaptive_max_pool3d, aten.fractional_max_pool2d, aten.fractional_max_pool3d,
    torch.ops.prims._low_memory_max_pool_with_offsets,
)  # fmt: skip
COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)


def spell_out_conversions(graph: Graph) -> None:
    """Before: a 16-bit operator converts its operands itself. After: nodes do, as eager PyTorch would.

    Inductor rounds a number to 16 bits or not, according to whether it is a constant or a symbolic size.
    """
    for node in list(graph.nodes):
        result = value(node)
        if node.target in (aten.full.default, aten.scalar_tensor.default) and result.dtype in LOW_PRECISION:
            node.update_kwarg("dtype", torch.float32)
            _narrow_afterwards(node)
        elif node.target is aten.scalar_tensor.default and not node.kwargs:
            if isinstance(value(node.args[0]), torch.SymInt):  # PyTorch's own, on a size's way to a float64
                node.update_kwarg("dtype", torch.float64)
        elif getattr(node.target, "overloadpacket", None) in COMPARISONS:
            if (common := torch.result_type(*value(node.args))) in LOW_PRECISION:
                if _is_number(other := named(node).other):
                    place = {"dtype": torch.float32, "device": result.device}
                    set_arguments(node, other=call_before(node, aten.full.default, [], other, **place))
                    node.target = node.target.overloadpacket.Tensor
                _convert_operands(node, common)
        elif _is_low(result) and node.target is not convert and torch.Tag.pointwise in getattr(node.target, "tags", ()):
            # A symbolic float arrives as a wider tensor without dimensions.
            scalars = [each for each in node.all_input_nodes if _is_wide_scalar(value(each))]
            _convert_operands(node, result.dtype, but=scalars)
            if scalars or any(map(_is_number, (*node.args, *node.kwargs.values()))):
                _convert_operands(node, torch.float32)
                _narrow_afterwards(node)


def round_every_result(graph: Graph) -> None:
    """Inductor keeps a 16-bit value in float32 until it is stored, and what it stores follows the shapes.

    A rounding shares its operand's fake tensor, so no pass that looks for aliases may follow this one.
    """
    for node in list(graph.nodes):
        node.meta.pop("low_precision_pointwise_barrier", None)  # Inductor's own mark misses decomposed operators
        if _is_low(value(node)) and not _is_view(node) and kind_of(node) is Kind.POINTWISE:
            _divert(node, add_before(node.next, value(node), round_to_dtype, node))


def round_converting_moves(graph: Graph) -> None:
    """Such as a `cat` of two dtypes. Inductor's passes may turn one of these into a write in place."""
    for node in list(graph.nodes):
        if _is_low(value(node)) and _converts_as_it_moves(node):
            _follow(node, round_to_dtype)


def prevent_constant_folding(graph: Graph) -> None:
    """Before: `atan(x)` on a GPU. After: `atan(no_constant_fold(x))`. Our own functions need none of this.

    The GPU's compilers work out a library's function of a constant with other last bits than its instructions give,
    and a size is a constant only where shapes are static. Inductor moves some work on CPU tensors to the GPU too.
    """
    if not any(x.is_cuda for x in tensors(*graph.nodes)):
        return
    for node in list(graph.nodes):
        if _is_approximated(node):
            for operand in filter(tensors, node.all_input_nodes):
                node.replace_input_with(operand, call_before(node, no_constant_fold, operand))


def unsign_extreme_zeros(graph: Graph) -> None:
    """The maximum of 0 and -0 follows the order and the instruction. Adding 0 makes it 0."""
    for node in list(graph.nodes):
        if kind_of(node) is Kind.EXTREME or getattr(node.target, "overloadpacket", None) in (*CLAMPS, *MAXIMA):
            waits = [user for user in node.users if name_of(user.target) == "_c10d_functional.wait_tensor"]
            for result in waits or ([node] if isinstance(value(node), torch.Tensor) else list(node.users)):
                if isinstance(value(result), torch.Tensor) and value(result).is_floating_point():
                    _follow(result, aten.add.Tensor, 0.0)


def leave_modifiers_wide(module: GraphModule) -> None:
    """FlexAttention gives score and mask functions its float32 accumulator, though they were traced in 16 bits."""
    for node in (node for node in all_nodes(module) if node.target is flex_attention):
        given = flex_arguments(node.args)
        for function in (given.score_mod, given.mask_mod):
            for inner in getattr(node.graph.owning_module, function.target).graph.nodes:
                inner.meta.pop("low_precision_pointwise_barrier", None)
                inner.meta[_WIDE] = True


def stays_wide(graph: Graph) -> bool:
    return _WIDE in graph.output_node().meta


def _follow(node: Node, operator: object, *arguments: object) -> None:
    _divert(node, call_before(node.next, operator, node, *arguments))


def _divert(node: Node, follower: Node) -> None:
    node.replace_all_uses_with(follower, lambda user: user is not follower)


def _is_approximated(node: Node) -> bool:
    target, result = node.target, value(node)
    if not isinstance(target, OpOverload) or not isinstance(result, torch.Tensor) or not result.is_floating_point():
        return False
    name = target.overloadpacket.__name__
    return name in FROM_LIBRARY or (name in FUNCTIONS and result.dtype == torch.float64)


def _is_low(result: object) -> bool:
    return isinstance(result, torch.Tensor) and result.dtype in LOW_PRECISION


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False)


def _is_wide_scalar(operand: object) -> bool:
    return isinstance(operand, torch.Tensor) and operand.ndim == 0 and operand.dtype in (torch.float32, torch.float64)


def _is_number(argument: object) -> bool:
    number = value(argument)
    return isinstance(number, int | float | torch.SymInt | torch.SymFloat) and not isinstance(number, bool)


def _converts_as_it_moves(node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or _is_view(node) or kind_of(node) is not Kind.EXACT:
        return False
    sources = [x for x in tensors(node.all_input_nodes) if x.is_floating_point() or node.target is aten.copy.default]
    return not schema(node.target).is_mutable and any(x.dtype != value(node).dtype for x in sources)


def _convert_operands(node: Node, dtype: torch.dtype, but: Collection[Node] = ()) -> None:
    for operand in node.all_input_nodes:
        if operand not in but and getattr(value(operand), "dtype", dtype) not in (dtype, torch.bool):
            node.replace_input_with(operand, call_before(node, convert, operand, dtype))


def _narrow_afterwards(node: Node) -> None:
    """For a node that now gives float32 in place of its 16-bit value."""
    narrow = value(node)
    with narrow.fake_mode:
        node.meta["val"] = narrow.float()
    _follow(node, convert, narrow.dtype)
