"""Gives attention its operands in the form that its kernels read fastest. No step changes a bit."""

import collections
import operator
from collections.abc import Hashable

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from bi_compile.kernels.attention.flashinfer_op import flashinfer_attention, page_table
from bi_compile.kernels.attention.mask_summary import additive_mask, summarize_mask
from bi_compile.kernels.attention.op import attention, attention_backward, attention_for_training
from bi_compile.kernels.runtime.private.core import OpOverload, schema
from bi_compile.passes.nodes import arguments, call_before, calls, identity, named, set_arguments, value

aten = torch.ops.aten
_OURS = (attention, attention_for_training, attention_backward)
_RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)


def undo_repeated_heads(graph: Graph) -> None:
    """Before: attention(q, repeat_kv(k), repeat_kv(v)). After: attention(q, k, v)."""
    for node in calls(graph, *_OURS, flashinfer_attention):
        k, v = _grouped_heads(named(node).k), _grouped_heads(named(node).v)
        if k is not None and v is not None and statically_known_true(value(k).shape[1] == value(v).shape[1]):
            set_arguments(node, k=call_before(node, aten.select.int, k, 2, 0))
            set_arguments(node, v=call_before(node, aten.select.int, v, 2, 0))


def _grouped_heads(node: Node) -> Node | None:
    """The [B, Hkv, group, S, D] tensor, constant along its groups, of which `node` is a copy with merged heads."""
    shape = value(node).shape
    while node.target in (*_RESHAPES, aten.clone.default, aten.alias.default) or _expands_nothing(node):
        node = node.all_input_nodes[0]
    source = value(node)
    if node.target is not aten.expand.default or source.ndim != 5:
        return None
    batch, heads, group, *rest = source.shape
    merged = sym_eq((batch, heads * group, *rest), tuple(shape))
    return node if statically_known_true(source.stride(2) == 0) and statically_known_true(merged) else None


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
