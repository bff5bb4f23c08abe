"""Lets PyTorch clip and update the parameters of a model of which only some are DTensors."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from bi_compile.kernels.runtime.private import parameter_lists

_meshes: set[DeviceMesh] = set()


def serve(mesh: DeviceMesh) -> None:
    if not _meshes:
        for places, ours in (parameter_lists.GROUPING, _grouped), (parameter_lists.TOTAL_NORM, _total_norm):
            for owner, name in places:
                stock = getattr(owner, name)
                setattr(owner, name, functools.wraps(stock)(functools.partial(ours, stock)))
    _meshes.add(mesh)


def _is_ours(x: object) -> bool:
    return isinstance(x, DTensor) and x.device_mesh in _meshes


def _grouped(stock: Callable[..., Any], lists: Any, with_indices: bool = False) -> dict[Any, Any]:
    """One call of a `foreach` operator cannot take DTensors and plain tensors."""
    if not any(map(_is_ours, lists[0])):
        return stock(lists, with_indices)
    groups = {}
    for is_ours in (True, False):
        if places := [place for place, x in enumerate(lists[0]) if _is_ours(x) is is_ours]:
            chosen = [[each[place] for place in places] if each else each for each in lists]
            for (device, dtype), (tensors, indices) in stock(chosen, with_indices).items():
                groups[device, (dtype, is_ours)] = tensors, [places[index] for index in indices]
    return groups


def _total_norm(
    stock: Callable[..., Tensor],
    tensors: Any,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """It has a single device's bits, since each gradient is gathered in its turn."""
    tensors = [tensors] if isinstance(tensors, Tensor) else [*tensors]
    if not any(map(_is_ours, tensors)):
        return stock(tensors, norm_type, error_if_nonfinite, foreach)
    norms = [stock([x.full_tensor() if isinstance(x, DTensor) else x], norm_type, False, foreach) for x in tensors]
    total = stock(norms, norm_type, error_if_nonfinite, foreach)
    return DTensor.from_local(total, tensors[0].device_mesh) if all(map(_is_ours, tensors)) else total
