"""Products and attention of DTensors.

Where operands do not fit together, DTensor picks what to move by its size, and so by the batch. A product that it
then splits over ranks has other bits than one that it leaves whole.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from bi_compile.passes.nodes import graphs

# For each product, the places of its two factors among the arguments, and the dimension of each that is summed.
_FACTORS = {name: ((0, -1), (1, -2)) for name in ("matmul", "mm", "bmm", "mv", "dot")}
_FACTORS |= {name: ((1, -1), (2, -2)) for name in ("addmm", "baddbmm", "addmv")} | {"linear": ((0, -1), (1, -1))}


def is_distributed(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def unsettled_products(module: GraphModule) -> list[Node]:
    """Those of a Dynamo graph that are split over ranks only after DTensor has moved a factor."""
    found = []
    for node in (node for graph in graphs(module) for node in graph.nodes):
        name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
        result = node.meta.get("example_value")
        if node.op.startswith("call_") and name in (*_FACTORS, "einsum", "tensordot") and is_distributed(result):
            split = [axis for axis, placement in enumerate(result.placements) if placement.is_partial()]
            if any(_is_moved(node, name, axis) for axis in split):
                found.append(node)
    return found


def _is_moved(node: Node, name: str, axis: int) -> bool:
    if name not in _FACTORS or len(node.args) <= _FACTORS[name][1][0]:
        return True
    for place, summed in _FACTORS[name]:
        factor = node.args[place].meta["example_value"]  # type: ignore[union-attr]
        placement = factor.placements[axis]
        if placement.is_shard() and placement.dim % factor.ndim != summed % factor.ndim:
            return True
    return False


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
