"""Products and attention of DTensors."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.runtime.private.core import make_contiguous_strides_for
from bi_compile.passes.nodes import is_distributed


def linear_locally(linear: Callable[..., Tensor], x: Any, weight: Any, bias: Any) -> Tensor | None:
    """The sharding rule of `linear`, or None if an operand has to move.

    DTensor's own goes through views, whose backward pass torch 2.14 cannot trace with dynamic shapes.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not all(map(is_distributed, (x, weight, weight if bias is None else bias))) or weight.ndim != 2:
        return None
    whole, rows, columns, terms = Replicate(), Shard(0), Shard(x.ndim - 1), Partial()
    # From the placements of x, the weight and the bias to those of the result and of the three gradients.
    rules: dict[Any, Any] = {
        (whole, whole, whole): (whole, whole, whole, whole),
        (whole, rows, rows): (columns, terms, rows, rows),
        (columns, Shard(1), whole): (terms, columns, Shard(1), whole),
    } | {(Shard(dim), whole, whole): (Shard(dim), Shard(dim), terms, terms) for dim in range(x.ndim - 1)}
    of_bias = bias.placements if bias is not None else [rows if each == rows else whole for each in weight.placements]
    found = [rules.get(key) for key in zip(x.placements, weight.placements, of_bias, strict=True)]
    if None in found:
        return None
    placements, *of_gradients = zip(*found, strict=True)
    operands: list[Any] = [
        None if t is None else t.to_local(grad_placements=of)
        for t, of in zip((x, weight, bias), of_gradients, strict=True)
    ]
    ranks = math.prod(x.device_mesh.size(axis) for axis, each in enumerate(placements) if each == terms)
    if bias is not None and ranks > 1:  # each rank adds a share of the bias, and has its whole gradient
        operands[2] = operands[2].detach() / ranks + (operands[2] - operands[2].detach())
    shape = torch.Size((*x.shape[:-1], weight.shape[0]))
    return DTensor.from_local(
        linear(*operands), x.device_mesh, placements, shape=shape, stride=make_contiguous_strides_for(shape)
    )


def attend_locally(attend: Callable[..., Tensor], q: Any, k: Any, v: Any, mask: Any) -> Tensor:
    """The sharding rule of attention: each rank takes the batch rows and heads that it has of `q`, and whole keys."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh = q.device_mesh

    def stays(axis: int, placement: Any) -> bool:
        dim = placement.dim if placement.is_shard() else q.ndim
        return dim < q.ndim - 2 and all(x.ndim == q.ndim and x.shape[dim] % mesh.size(axis) == 0 for x in (q, k, v))

    placements: list[Any] = [each if stays(axis, each) else Replicate() for axis, each in enumerate(q.placements)]

    def local(x: Any) -> Tensor:
        x = x if is_distributed(x) else DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
        x = x if x.ndim == q.ndim else x.view(*[1] * (q.ndim - x.ndim), *x.shape)
        shared = [each.is_shard() and x.shape[each.dim] == 1 for each in placements]
        own = [Replicate() if whole else each for whole, each in zip(shared, placements, strict=True)]
        of_gradient = [Partial() if whole else each for whole, each in zip(shared, placements, strict=True)]
        return x.redistribute(mesh, own).to_local(grad_placements=of_gradient)

    return DTensor.from_local(
        attend(local(q), local(k), local(v), None if mask is None else local(mask)), mesh, placements
    )
