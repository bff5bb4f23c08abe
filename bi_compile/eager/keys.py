"""The dispatch keys that the executor looks for in a call, as bits, and those that it switches off, as sets."""

from collections.abc import Callable
from typing import Any

from bi_compile.kernels.runtime.private import dispatcher
from bi_compile.kernels.runtime.private.dispatcher import OUR_KEYS, UPPER, bits_of

Kernel = Callable[..., Any]  # it is first given the call's keys

_DEVICES = bits_of("CPU", "CUDA") & ~bits_of("Dense")
OTHER_DEVICES = (bits_of("Dense") - 1) & ~_DEVICES  # the devices' bits are the lowest
META, SUBCLASS = bits_of("Meta") & ~bits_of("Dense"), bits_of("Python")
GPU_AUTOCAST = bits_of("AutocastCUDA")
LAYOUT_KEYS = "SparseCPU", "SparseCUDA", "SparseCsrCPU", "SparseCsrCUDA", "NestedTensorCPU", "NestedTensorCUDA"
LAYOUTS = bits_of(*LAYOUT_KEYS, "MkldnnCPU") & ~_DEVICES
_AUTOGRAD = dispatcher.key_set("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")
PLAIN = bits_of("CPU", "CUDA", "BackendSelect") | (_AUTOGRAD | OUR_KEYS).raw_repr()
ABOVE_RULES = _AUTOGRAD | dispatcher.key_set("AutocastCPU", "AutocastCUDA")
ABOVE_KERNELS = ABOVE_RULES | OUR_KEYS
BELOW_UPPER = dispatcher.below(UPPER)


def has_other_layouts(keys: Any) -> bool:
    return bool(keys.raw_repr() & LAYOUTS)
