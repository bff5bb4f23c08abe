"""Gives the sums of a large group norm on a GPU to one operator. No bit changes.

Inductor would split each of five reductions two or three ways, and read a channels-last image across its channels.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from bi_compile.kernels.reduce.groups_op import group_means
from bi_compile.kernels.reduce.op import TERMS_IN_INT64, exact_sum
from bi_compile.kernels.reduce.rows_op import NARROW_FLOATS
from bi_compile.passes.inductor.inlining import inline_before
from bi_compile.passes.nodes import COPIES, call_before, calls, named, size_hint, value
from bi_compile.passes.optimize.materialize import is_only_read
from bi_compile.passes.rules.convolutions import stored_channels_last

aten, prims = torch.ops.aten, torch.ops.prims
DEVICE = "cuda"  # a CPU runs the operator's definition, which is slow
LEAST_TERMS = 8192  # of a group. Inductor holds a shorter one in registers


def sum_groups_together(graph: Graph) -> None:
    for center in filter(_is_mean_of_groups, calls(graph, exact_sum)):
        grouped = named(center).x
        deviations = [user for user in grouped.users if _is(user, aten.sub.Tensor, grouped, center)]
        squares = [user for each in deviations for user in each.users if _is(user, aten.mul.Tensor, each, each)]
        later = [[*filter(_is_mean_of_groups, (u for x in each for u in x.users))] for each in (squares, deviations)]
        if not all(later) or (image := _image(grouped)) is None:
            continue
        stored = inline_before(min(image.users) if is_only_read(image) else center, stored_channels_last, image)
        means = call_before(center, group_means, stored, value(grouped).shape[1])
        for place, sums in enumerate([[center], *later]):
            mean = call_before(center, aten.select.int, means, 0, place)
            for each in sums:
                each.replace_all_uses_with(mean)


def _is(node: Node, operator: Any, *operands: Node) -> bool:
    return node.target is operator and node.args == operands and not node.kwargs


def _is_mean_of_groups(node: Node) -> bool:
    if node.target is not exact_sum or not named(node).mean or [*named(node).dims] != [2, 3]:
        return False
    x = value(named(node).x)
    terms = size_hint(x.shape[2] * x.shape[3]) if x.ndim == 4 and isinstance(x.shape[1], int) else 0
    is_long = LEAST_TERMS < terms <= TERMS_IN_INT64
    return is_long and x.device.type == DEVICE and x.dtype == torch.float32 and named(node).terms != "weights"


def _image(grouped: Node) -> Node | None:
    """The tensor of [batch, channels, ...] with the same elements in the same order, before it was widened."""
    node, image, (batch, groups, width, _) = grouped, None, value(grouped).shape
    while node.target in (*COPIES, prims.convert_element_type.default) and value(node).dtype == torch.float32:
        node = node.all_input_nodes[0]
        x = value(node)
        if (
            x.dtype in NARROW_FLOATS
            and x.ndim > 2
            and statically_known_true(sym_eq(x.shape[:2], (batch, groups * width)))
        ):
            image = node
    return image
