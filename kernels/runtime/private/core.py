"""PyTorch's private names for operators, tensors and tracing. Only this folder may use a private name of PyTorch's."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp import decompositions
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._guards import detect_fake_mode
from torch._higher_order_ops.flex_attention import flex_attention
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import canonicalize_dim, make_contiguous_strides_for, suggest_memory_format
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm as memory_order
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._triton import has_triton_package

Hook = tuple[Any, str, Any]  # an owner, the name of one of its attributes, and what replaces that
EXTENSION_FILE = torch._C.__file__
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)  # a build for CPUs lacks these two
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
# For a CPU and for the current GPU: `empty_strided(shape, strides, dtype)` without the dispatcher.
new_strided = [getattr(torch._C._dynamo.guards, f"_empty_strided_{device}") for device in ("cpu", "cuda")]
# `as_strided(x, shape, strides, offset)` without the dispatcher or autograd. The offset counts from that of x.
reinterpret: Any = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


@contextlib.contextmanager
def patched(hooks: Iterable[Hook]) -> Iterator[None]:
    """A hook whose target is missing is an error: without it, the guarantee could be lost in silence."""
    with contextlib.ExitStack() as undo:
        for owner, name, replacement in hooks:
            if not hasattr(owner, name):
                raise RuntimeError(f"bi_compile needs {name} of {owner}, which torch {torch.__version__} lacks.")
            own = vars(owner)
            undo.callback(*((setattr, owner, name, own[name]) if name in own else (delattr, owner, name)))  # type: ignore[call-arg]
            setattr(owner, name, replacement)
        yield


def schema(operator: OpOverload) -> torch.FunctionSchema:
    return operator._schema


def call_real_kernel(operator: OpOverload, *arguments: Any) -> Any:
    """For one of our operators, even on meta tensors."""
    return operator._op_dk(DispatchKey.CompositeExplicitAutograd, *arguments)


def set_python_kernels(operator: OpOverload, kernels: Mapping[DispatchKey, Callable[..., Any]]) -> None:
    operator.py_kernels.clear()
    operator.py_kernels.update(kernels)
    operator._dispatch_cache.clear()


def has_gradient_hooks(parameter: torch.Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def was_written(x: torch.Tensor) -> bool:
    return x._version > 0


def process_groups() -> Mapping[Any, str]:
    return torch.distributed.distributed_c10d._world.pg_names if torch.distributed.is_available() else {}


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """For AOTAutograd, a copy that takes its arguments as one list and has no other attribute."""
    bare = functools.partial(function)
    bare._boxed_call = True  # type: ignore[attr-defined]
    return bare


def local_tensor(x: torch.Tensor) -> Any:
    return getattr(x, "_local_tensor", x)


current_autograd_node: Callable[[], Any] = torch._C._current_autograd_node


def is_being_traced() -> bool:
    """Whether this thread is inside torch.compile's tracing or one of its backends."""
    return torch._guards.TracingContext.try_get() is not None


def saved_tensors_hook() -> Callable[..., Any] | None:
    """The innermost one that packs what autograd saves."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks else None
