"""What keeps a covered call from having the same bits on every machine. One that is not known here is not portable."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.pointwise.functions import FROM_LIBRARY, FUNCTIONS
from bi_compile.kernels.runtime.library import NAMESPACE, PORTABLE
from bi_compile.kernels.runtime.private.core import OpOverload, flex_attention, schema, tree_leaves
from bi_compile.passes.audit.classify import CONVERSIONS, Kind, name_of
from bi_compile.passes.nodes import by_name

LIBRARY = "It comes from a math library, whose last bits follow the machine."
WIDE = "In float64 it has other bits on each machine. Compute it in float32."
TF32 = 'TF32 exists only on a GPU. Call torch.set_float32_matmul_precision("highest").'
EIGHT_BITS = "fp8 tensor cores exist only on a GPU. Quantize the weights alone, or quantize to int8."
FLEX = "A GPU runs it on tensor cores. Call scaled_dot_product_attention."
AUTOCAST = "Autocast casts other operators on a GPU than on a CPU. Convert the model to the dtype that you want."
UNKNOWN = "It is not known to have one result on every machine."

# Each is exact, or one correctly rounded step.
_ARITHMETIC = """add sub mul div true_divide reciprocal sqrt rsqrt neg abs sign sgn signbit floor ceil trunc round
fmod copysign nextafter frexp maximum minimum fmax fmin clamp clamp_min clamp_max relu eq ne lt le gt ge isnan isinf
isfinite isposinf isneginf logical_and logical_or logical_xor logical_not masked_fill"""
_SAME_IN_EVERY_TYPE = set(_ARITHMETIC.split())
_OURS = """exact_sum exact_scatter_sum add_rows group_means squared_distances top_k draw scan substitute dequantize
additive_mask summarize_mask write_pages merge_block_lists put_beside_masks refuse realize round_to_dtype
no_constant_fold fence"""
_SAME_ON_EVERY_DEVICE = {f"{NAMESPACE}.{name}" for name in _OURS.split()}


def obstacle(kind: Kind, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, str] | None:
    """A name and a reason. What only a GPU would compute otherwise is left to a CPU."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if target is flex_attention:
        return name_of(target), FLEX
    if not isinstance(target, OpOverload) or kind not in (Kind.OURS, Kind.POINTWISE):
        return None
    if kind is Kind.OURS:
        return _in_a_kernel(target, by_name(target, args, kwargs), tensors)
    name, is_wide = name_of(target), _has_float64(tensors)
    if schema(target).name in CONVERSIONS:
        return None
    if any(x.is_complex() for x in tensors):
        return name, UNKNOWN
    function = name.partition(".")[2].removesuffix("_")
    if reason := in_functions([function], is_wide):
        return name, reason
    return None if function in _SAME_IN_EVERY_TYPE or function in FUNCTIONS else (name, UNKNOWN)


def in_functions(functions: Iterable[str], is_wide: bool) -> str | None:
    """The reason, for pointwise steps in float64 or in float32."""
    inexact = set(functions) - _SAME_IN_EVERY_TYPE
    return LIBRARY if inexact & {*FROM_LIBRARY} else WIDE if is_wide and inexact & {*FUNCTIONS} else None


def _in_a_kernel(target: OpOverload, given: Any, tensors: list[Tensor]) -> tuple[str, str] | None:
    name, first = name_of(target), tensors[0]
    if name == f"{NAMESPACE}.special_function":
        return f"torch.special.{given.name}", LIBRARY
    if getattr(given, "kind", None) == "logcumsumexp":
        return "aten.logcumsumexp", LIBRARY
    if target not in PORTABLE:
        return None if name in _SAME_ON_EVERY_DEVICE or target in PORTABLE.values() else (name, UNKNOWN)
    words = name.partition(".")[2].replace("_", " ")
    if first.dtype == torch.float64 and (first.is_cuda or "attention" in words):
        return f"A float64 {'attention' if 'attention' in words else 'product'}", WIDE
    if getattr(given, "tf32", False):
        return "A product in TF32", TF32
    if first.is_cuda and first.is_floating_point() and first.itemsize == 1:
        return "A product in fp8", EIGHT_BITS
    return None


def _has_float64(tensors: list[Tensor]) -> bool:
    """One without dimensions does not widen others that are floats."""
    floats = [x for x in tensors if x.is_floating_point()]
    return any(x.dtype == torch.float64 for x in [x for x in floats if x.ndim] or floats)
