"""FSDP2's hooks cannot be traced. So each unit is a graph, and the code around units is compiled a call at a time."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from bi_compile.errors import warn_once
from bi_compile.wrapping.rerouting import Rerouting, has_floats

# These read a tensor's attributes, or move its values.
_EXACT = {
    *("__get__", "__set__", "__len__", "__bool__", "__int__", "__float__", "__repr__", "__format__", "__hash__"),
    *("size", "dim", "numel", "stride", "item", "tolist", "data_ptr", "element_size", "untyped_storage", "_is_view"),
    *("is_floating_point", "is_complex", "is_contiguous", "register_hook", "requires_grad_", "retain_grad", "detach"),
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute", "t"),
    *(
        "split",
        "chunk",
        "unbind",
        "narrow",
        "__iter__",
        "cat",
        "stack",
        "clone",
        "contiguous",
        "to",
        "float",
        "type_as",
    ),
    *("get_device", "ndimension", "nelement", "storage_offset", "is_pinned", "is_inference", "record_stream"),
    *("empty_like", "zeros_like", "ones_like", "new_empty", "new_zeros", "new_ones"),
}


def is_unit(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def units_inside(module: nn.Module) -> list[nn.Module]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    return [each for each in module.modules() if each is not module and is_unit(each)]


class CallByCall(Rerouting):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        slices = name == "__getitem__" and len(tensors) == 1
        if torch.compiler.is_dynamo_compiling() or name in _EXACT or slices or not tensors:
            return func(*args, **kwargs)
        if not has_floats(tensors) and not has_floats(result := func(*args, **kwargs)):
            return result
        if name in ("matmul", "__matmul__", "bmm", "einsum") and all(x.is_cuda and x.ndim > 2 for x in tensors):
            warn_once(
                "A batched product runs between FSDP units. If it is attention written by hand, left padding changes "
                "its bits. Apply fully_shard to whole layers, and not to their parts."
            )
        return self.compiler.run(func, args, kwargs)
