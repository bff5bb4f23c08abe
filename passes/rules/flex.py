"""FlexAttention. A GPU runs Inductor's template with everything pinned that reaches the bits; the rest is composed."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bi_compile.kernels.attention.flex import PINNED, in_use, merge_block_lists
from bi_compile.kernels.pointwise.op import realize
from bi_compile.kernels.runtime.private.core import TransformGetItemToIndex, flex_attention
from bi_compile.passes.nodes import graphs
from bi_compile.passes.rules.attention import repeated_heads
from bi_compile.passes.rules.precision import uses_tf32, widened

Modifier = Callable[..., Tensor]
_KEPT = ("OUTPUT_LOGSUMEXP", "OUTPUT_MAX", "WRITE_DQ")
_SMALLEST_TILE = 16


def rewrite_flex_attention(module: GraphModule) -> None:
    """For a Dynamo graph, since no table reaches an operator that takes functions."""
    for graph in graphs(module):
        for node in graph.find_nodes(op="call_function", target=flex_attention):
            node.target = _flex
            graph.owning_module.recompile()  # type: ignore[union-attr]


def _flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Modifier,
    blocks: tuple[Any, ...],
    scale: float,
    options: dict[str, Any],
    score_buffers: tuple[Any, ...] = (),
    mask_buffers: tuple[Any, ...] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """`blocks` is `BlockMask.as_tuple()`. The results are the output, and its logsumexp and maximum in base 2."""
    lists = [each for each in blocks[2:6] if each is not None]
    counts, listed = merge_block_lists(lists[::2], lists[1::2])
    height, width, mask_mod = blocks[-3:]
    if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    if tile := _tile(q, v, int(height), int(width)):
        score_mod, score_buffers = _loading_wide(score_mod, score_buffers, q.itemsize)
        mask_mod, mask_buffers = _loading_wide(mask_mod, mask_buffers, q.itemsize)
        blocks = (*blocks[:2], counts, listed, None, None, *blocks[6:-1], mask_mod)
        options = {name: options[name] for name in _KEPT} | PINNED | tile
        return flex_attention(q, k, v, score_mod, blocks, scale, options, score_buffers, mask_buffers)

    with torch.autocast(q.device.type, enabled=False):
        scores = widened(q) @ widened(repeated_heads(k, q.shape[1])).mT * scale
        places = [torch.arange(size, device=q.device) for size in scores.shape]
        visible = _over_places(lambda *place: mask_mod(*place, *mask_buffers), 0)(*places)
        visible = visible & _is_listed(counts, listed, places[2] // height, places[3] // width)
        scores = _over_places(lambda *place: score_mod(*place, *score_buffers), 1)(scores, *places)
        scores = torch.where(visible, widened(scores), -math.inf)
        attended = torch.ops.aten._safe_softmax(scores, -1).to(v.dtype) @ repeated_heads(v, q.shape[1])
        out = _in_layout_of(q, attended)
        return out, scores.logsumexp(-1).float() / math.log(2), scores.amax(-1).float() / math.log(2)


def _tile(q: Tensor, v: Tensor, height: int, width: int) -> dict[str, Any] | None:
    """The template's tile, from the type, the head sizes and the mask's block size alone. None if it has none."""
    smallest, largest = sorted((int(q.shape[-1]), int(v.shape[-1])))
    row_bytes = largest * q.itemsize
    rows, keys = math.gcd(height, 64), math.gcd(width, 64 if row_bytes <= 256 and q.itemsize == 2 else 32)
    if not q.is_cuda or q.itemsize not in (2, 4) or row_bytes > 512 or min(smallest, rows, keys) < _SMALLEST_TILE:
        return None
    precision = "'tf32'" if uses_tf32(q) else "'bf16x6'" if q.itemsize == 4 else "'ieee'"
    return {"BLOCK_M": rows, "BLOCK_N": keys, "num_stages": 2 if q.itemsize == 2 else 1, "FLOAT32_PRECISION": precision}


def _loading_wide(function: Modifier, buffers: tuple[Any, ...], itemsize: int) -> tuple[Modifier, tuple[Any, ...]]:
    """Triton regroups the terms of a product if anything that flows into it was loaded in a narrower type."""
    narrow = {place: x.dtype for place, x in enumerate(buffers) if isinstance(x, Tensor) and x.itemsize < itemsize}

    def narrowing(*arguments: Any) -> Tensor:
        numbered = enumerate(arguments, len(buffers) - len(arguments))
        return function(*(x.to(narrow[place]) if place in narrow else x for place, x in numbered))

    wide = tuple(_realized_wide(x) if place in narrow else x for place, x in enumerate(buffers))
    return (narrowing, wide) if narrow else (function, buffers)


def _realized_wide(x: Tensor) -> Tensor:
    distinct = x[tuple(slice(1 if statically_known_true(step == 0) else None) for step in x.stride())]
    return realize(distinct.float()).expand(x.shape)


def _is_listed(counts: Tensor, listed: Tensor, block_rows: Tensor, block_columns: Tensor) -> Tensor:
    found = ((listed.unsqueeze(-1) == block_columns) & in_use(counts, listed).unsqueeze(-1)).any(-2)
    return found[:, :, block_rows]


def _over_places(function: Modifier, scores: int) -> Modifier:
    """Maps a function of `scores` scores and of one (batch, head, query, key) over all of those."""
    for axis in reversed(range(4)):
        function = torch.vmap(function, (*[0] * scores, *(0 if each == axis else None for each in range(4))))
    mapped = function

    def apply(*arguments: Tensor) -> Tensor:
        with TransformGetItemToIndex():
            return mapped(*arguments)

    return apply


def _in_layout_of(q: Tensor, out: Tensor) -> Tensor:
    """The program may `view` the result in a way that only the stock operator's strides allow."""
    order = [*sorted(range(3), key=lambda dim: -q.stride()[dim]), 3]
    return out.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])
