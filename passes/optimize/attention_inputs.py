"""Gives attention its operands in the form that its kernels read fastest. No step changes a bit."""

import collections
import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from bi_compile.kernels.attention.flashinfer_op import flashinfer_attention, page_table
from bi_compile.kernels.attention.mask_summary import additive_mask, summarize_mask
from bi_compile.kernels.attention.op import attention, attention_backward, attention_by_head, attention_for_training
from bi_compile.kernels.matmul.anchored_op import anchored_matmul
from bi_compile.kernels.runtime.private.core import OpOverload, schema
from bi_compile.passes.inductor.inlining import inline_before
from bi_compile.passes.nodes import (
    COPIES,
    arguments,
    call_before,
    calls,
    identity,
    named,
    set_arguments,
    size_hint,
    value,
)

aten = torch.ops.aten
_REPEATS = aten.expand.default, aten.unsqueeze.default, aten.select.int  # what `undo_repeated_heads` leaves
_OURS = (attention, attention_for_training, attention_backward)


def undo_repeated_heads(graph: Graph) -> None:
    """Before: attention(q, repeat_kv(k), repeat_kv(v)). After: attention(q, k, v)."""
    for node in calls(graph, *_OURS, flashinfer_attention):
        k, v = _grouped_heads(named(node).k), _grouped_heads(named(node).v)
        if k is not None and v is not None and statically_known_true(value(k).shape[1] == value(v).shape[1]):
            set_arguments(node, k=call_before(node, aten.select.int, k, 2, 0))
            set_arguments(node, v=call_before(node, aten.select.int, v, 2, 0))


def _grouped_heads(node: Node) -> Node | None:
    """The [B, Hkv, group, S, D] tensor, constant along its groups, of which `node` is a copy with merged heads."""
    source, is_transposed = _repeated_matrices(node)
    if source is None or is_transposed:
        return None
    batch, heads, group, *rest = value(source).shape
    return source if _are_equal((batch, heads * group, *rest), value(node).shape) else None


def share_heads_in_products(graph: Graph) -> None:
    """Before: q @ repeat_kv(k).mT, or weights @ repeat_kv(v). After: a group's heads are the rows of one product."""
    for node in calls(graph, anchored_matmul):
        a, b, bias, *settings = node.args
        source, is_transposed = _repeated_matrices(b)
        if source is None or bias is not None or value(b).ndim != 3:
            continue
        if size_hint(value(source).shape[2]) and size_hint(value(a).shape[1]):  # not 0, and not a size from the data
            product = functools.partial(_product_by_groups, is_transposed, settings)
            node.replace_all_uses_with(inline_before(node, product, a, source))


def _product_by_groups(is_transposed: bool, settings: list[Any], a: Tensor, repeated: Tensor) -> Tensor:
    b, (batch, rows, depth) = repeated[:, :, 0].flatten(0, 1), a.shape
    grouped = a.reshape(b.shape[0], repeated.shape[2] * rows, depth)
    out = anchored_matmul(grouped, b.mT if is_transposed else b, None, *settings)
    return out.view(batch, rows, out.shape[2])


def _repeated_matrices(node: Node) -> tuple[Node | None, bool]:
    """The tensor of repeated heads whose matrices `node` has in their order, if any, and whether it transposes them."""
    is_transposed = False
    while node.target in (*COPIES, aten.permute.default) or _expands_nothing(node):
        before, rank = node.all_input_nodes[0], value(node).ndim
        if node.target is aten.permute.default and node.args[1] == [*range(rank - 2), rank - 1, rank - 2]:
            is_transposed = not is_transposed
        elif node.target is aten.permute.default or not _are_equal(value(node).shape[-2:], value(before).shape[-2:]):
            break
        node = before
    is_expanded = node.target is aten.expand.default and value(node).ndim == 5
    return node if is_expanded and statically_known_true(value(node).stride(2) == 0) else None, is_transposed


def _are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return statically_known_true(sym_eq(tuple(first), tuple(second)))


def _expands_nothing(node: Node) -> bool:
    if node.target is not aten.expand.default:
        return False
    return statically_known_true(value(node).numel() == value(node.args[0]).numel())


def share_mask_summaries(graph: Graph) -> None:
    """Before: each layer's GPU attention summarizes its mask. After: each mask is summarized once, in the graph.

    An input that only one call reads is left to that call, which may share its summary with other graphs.
    """
    prepared: dict[Hashable, tuple[Node, Node]] = {}
    readers = collections.Counter(identity(named(node).mask) for node in calls(graph, *_OURS))
    for node in calls(graph, *_OURS):
        q, mask = value(named(node).q), named(node).mask
        if mask is None or not q.is_cuda or (readers[identity(mask)] == 1 and _is_input(mask)):
            continue
        key = (identity(mask), q.dtype)
        if key not in prepared:
            if value(mask).dtype == torch.bool:
                mask = call_before(node, additive_mask, mask, q.dtype)
            prepared[key] = mask, call_before(node, summarize_mask, mask)
        set_arguments(node, mask=prepared[key][0], summary=prepared[key][1])


def _is_input(node: Node) -> bool:
    """Or a view of one, and the graph writes to neither."""
    if any(schema(user.target).is_mutable for user in node.users if isinstance(user.target, OpOverload)):
        return False
    return _is_input(node.all_input_nodes[0]) if getattr(node.target, "is_view", False) else node.op == "placeholder"


def write_by_head(graph: Graph) -> None:
    """Before: a GPU's result is copied into the layout of a query whose heads lie apart. After: it is written so."""
    for node in calls(graph, attention):
        last, order = node, [0, 1, 2, 3]
        while len(last.users) == 1 and (last := next(iter(last.users))).target is aten.permute.default:
            order = [order[dim] for dim in last.args[1]]
        is_copy = last.target is aten.clone.default and last.kwargs == {"memory_format": torch.contiguous_format}
        if is_copy and order == [0, 2, 1, 3] and value(node).is_cuda:
            last.replace_all_uses_with(call_before(node, attention_by_head, *node.args))


def store_upstream_by_head(graph: Graph) -> None:
    """Before: a GPU's backward call copies its numbers for each query into that order. After: they are written so."""
    for node in calls(graph, attention_backward):
        for name in ("seeds", "lse", "projections"):
            if (x := arguments(node, name)[0]) is not None and value(x).is_cuda:
                set_arguments(node, **{name: inline_before(node, _with_its_strides, x)})


def store_heads_as_traced(graph: Graph) -> None:
    """Before: rotated queries and keys are written head after head. After: token after token, as they are read."""
    for node in calls(graph, attention, attention_by_head, attention_for_training):
        for name in ("q", "k"):
            heads = given = arguments(node, name)[0]
            while heads.target in _REPEATS and len(heads.args[0].users) == 1:
                heads = heads.args[0]
            is_rotated = heads.target is aten.add.Tensor and value(heads).is_cuda
            is_alone = all(user is node or user.op == "output" for user in given.users)  # which saves it for later
            if is_rotated and is_alone and _are_equal(*((*x.shape, *x.stride()) for x in value((heads, given)))):
                readers, stored = [*given.users], inline_before(node, _with_its_strides, heads)
                for reader in readers:
                    reader.replace_input_with(given, stored)
    graph.eliminate_dead_code()  # a view that is left would fix the other order


def _with_its_strides(x: Tensor) -> Tensor:
    return torch.ops.prims.inductor_force_stride_order(x, x.stride())


def share_page_tables(graph: Graph) -> None:
    """Before: each layer's FlashInfer call makes a table from its mask. After: each is made once, in the graph."""
    prepared: dict[Hashable, list[Node]] = {}
    for node in calls(graph, flashinfer_attention):
        q, k, mask, causal = arguments(node, "q", "k", "mask", "causal")
        key = (identity(mask), causal, str((value(q).shape, value(k).shape, value(q).device)))
        if key not in prepared:
            table = call_before(node, page_table, q, k, mask, causal)
            prepared[key] = [call_before(node, operator.getitem, table, part) for part in range(len(value(table)))]
        set_arguments(node, mask=None, table=prepared[key])
