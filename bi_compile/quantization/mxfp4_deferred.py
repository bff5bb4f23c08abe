"""Without its Hub kernel, transformers decodes gpt-oss as it loads it. This puts that off until the weights are needed.

Inference in our executors does not need them, and has the same bits either way. Any other use of a weight decodes the
model for good, which leaves just what transformers would have made.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers.integrations import moe, mxfp4
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from bi_compile.eager import state
from bi_compile.kernels.runtime.private import dynamo, eager
from bi_compile.kernels.runtime.private.core import tree_leaves
from bi_compile.quantization.mxfp4_experts import MXFP4, PROJECTIONS, project
from bi_compile.switches import is_ours, switch_over

_EXACT = torch.bfloat16, torch.float32  # which hold each weight
_NO_NUMBER = 255  # as a scale
_PARTS = "blocks", "scales"
_READ_NO_VALUE = {
    *("shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "layout", "is_sparse", "is_nested"),
    *("dtype", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex"),
    *("device", "is_cuda", "is_cpu", "is_meta", "requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf"),
    *("is_inference", "_version"),
}
_decoding = threading.RLock()


class Deferred(nn.Parameter):
    """It has the shape of the weight, and no memory. Like a lazy parameter, it becomes a plain one in place."""

    packed: dict[str, Tensor]  # by the names of its owner's buffers
    owner: "weakref.ref[nn.Module]"
    family: "list[weakref.ref[Deferred]]"  # those of its model. Decoded together, the layers keep sharing a graph

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """accelerate gives new values the class of the weight that they replace."""
        return nn.Parameter(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_property = function.__name__ in ("__get__", "__set__")
        if (function.__self__ if is_property else function).__name__ not in _READ_NO_VALUE:
            for each in tree_leaves((args, kwargs)):
                if type(each) is Deferred:
                    _decode(each.family)
        with eager.without_subclasses():
            return function(*args, **kwargs or {})

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """accelerate sends each weight to where it is."""
        probe = _probe(self)
        return self if probe.to(*args, **kwargs) is probe else super().to(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        _decode(self.family)
        return self.__deepcopy__(memo)


class DeferredExperts(GptOssExperts):
    """Its buffers hold the packed weights."""

    config: Any

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        is_grouped = getattr(self.config, "_experts_implementation", None) != "eager"
        is_served = is_ours() and not torch.is_grad_enabled() and is_grouped
        if _traced_stays_packed(is_served) if torch.compiler.is_dynamo_compiling() else _stays_packed(self, is_served):
            return moe.grouped_mm_experts_forward(_WithPackedWeights(self), *args, **kwargs)  # type: ignore[arg-type]
        return GptOssExperts.forward(self, *args, **kwargs)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """`torch.export` lists the buffers before it reads a weight, and expects to find them later."""
        if not torch.compiler.is_dynamo_compiling() and dynamo.has_begun_an_export():
            _decode_with(self)
        return GptOssExperts.named_modules(self, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        weights = _deferred_in(self)
        moved = {name: fn(_probe(x)) for name, x in weights.items()}
        if any(x.dtype not in _EXACT or x.is_meta for x in moved.values()):
            _decode_with(self)
            return GptOssExperts._apply(self, fn, recurse)
        try:
            for name in weights:
                self.register_parameter(name, None)
            super()._apply(fn, recurse)
        finally:
            for name, x in weights.items():
                self.register_parameter(name, x)
        with eager.without_subclasses():
            for name, x in weights.items():
                x.data, x.packed = _placeholder(moved[name], x.shape), {key: getattr(self, key) for key in x.packed}
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        _decode_with(self)
        return object.__reduce_ex__(self, protocol)


class _Packed(NamedTuple):
    blocks: Tensor
    scales: Tensor
    dtype: torch.dtype


class _WithPackedWeights:
    """For transformers' own `forward`, so that all but the products is computed as it is for decoded weights."""

    def __init__(self, experts: Any) -> None:
        self.experts = experts
        for name in _packed_in(experts):
            blocks, scales, bias = (getattr(experts, f"{name}_{part}") for part in (*_PARTS, "bias"))
            setattr(self, name, _Packed(blocks, scales, bias.dtype))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.experts, name)


class Defer(mxfp4.Mxfp4Dequantize):
    def convert(self, input_dict: Any, model: Any, full_layer_name: str, **rest: Any) -> dict[str, Tensor]:  # type: ignore[override]
        path, _, name = full_layer_name.rpartition(".")
        experts = model.get_submodule(path)
        decode: Any = functools.partial(super().convert, model=model, full_layer_name=full_layer_name, **rest)
        given = {key: tree_leaves(value)[0] for key, value in input_dict.items()}
        packed = {key: given[key] for part in _PARTS if (key := f"{name}_{part}") in given}
        if type(experts) in (GptOssExperts, DeferredExperts) and _can_stay(getattr(experts, name), *packed.values()):
            corner = decode({key: x[:1, :1, :1] for key, x in packed.items()})[full_layer_name]
            if corner.dtype == getattr(experts, f"{name}_bias").dtype and corner.dtype in _EXACT:
                return {full_layer_name: _defer(model, experts, getattr(experts, name).shape, corner, packed)}
        return decode(input_dict)


def _can_stay(empty: Tensor, *packed: Tensor) -> bool:
    """A shard of a weight, or anything else that is unusual, is left to transformers."""
    (experts, K, N), dtypes = empty.shape, {x.dtype for x in packed}
    shapes = [(experts, N, K / MXFP4.group, MXFP4.group // 2), (experts, N, K / MXFP4.group)]
    is_usual = type(empty) is nn.Parameter and [x.shape for x in packed] == shapes and dtypes == {torch.uint8}
    return is_usual and not packed[1].is_meta and bool(packed[1].max() < _NO_NUMBER)


def _defer(model: nn.Module, experts: nn.Module, shape: torch.Size, like: Tensor, packed: dict[str, Tensor]) -> Tensor:
    weight: Any = nn.Parameter.__new__(Deferred, _placeholder(like.detach(), shape))
    weight.family = next((x.family for x in model.parameters() if type(x) is Deferred), [])
    weight.family.append(weakref.ref(weight))
    weight.packed, weight.owner, experts.__class__ = packed, weakref.ref(experts), DeferredExperts
    for key in packed:
        experts.register_buffer(key, None, persistent=False)
    return weight


def fill_buffers(model: nn.Module) -> None:
    """After loading, in which transformers would replace them with empty ones."""
    for experts in model.modules():
        for key, x in (each for weight in _deferred_in(experts).values() for each in weight.packed.items()):
            setattr(experts, key, x)


def _decode(family: "list[weakref.ref[Deferred]]") -> None:
    """Out of memory, it leaves the rest as it is."""
    with _decoding, state.chosen(None), eager.without_subclasses():
        while family:
            if (weight := family[-1]()) is not None:
                with torch.inference_mode(weight.is_inference()):
                    decoded = mxfp4.convert_moe_packed_tensors(*weight.packed.values(), dtype=weight.dtype)
                    weight.data, weight.__class__ = decoded.to(weight.device), nn.Parameter  # type: ignore[assignment]
                packed, owner, _ = map(vars(weight).pop, ("packed", "owner", "family"))
                if (experts := owner()) is not None:
                    _drop_buffers(experts, packed)
            family.pop()


def _drop_buffers(experts: nn.Module, names: Iterable[str]) -> None:
    """A class that PyTorch has derived from ours, as for a parametrization, has to stay."""
    for name in names:
        if hasattr(experts, name):
            delattr(experts, name)
    if not _packed_in(experts) and type(experts) is DeferredExperts:
        experts.__class__ = GptOssExperts  # type: ignore[assignment]


def _decode_with(experts: nn.Module) -> None:
    for family in [x.family for x in _deferred_in(experts).values()]:
        _decode(family)
    with _decoding:  # the buffers that are left belong to weights that have been replaced
        _drop_buffers(experts, (f"{name}_{part}" for name in PROJECTIONS for part in _PARTS))


def _stays_packed(experts: nn.Module, is_served: bool) -> bool:
    """Else it is decoded now. The buffers do not stand for a weight that has been replaced."""
    weights, names = _deferred_in(experts), _packed_in(experts)
    dtypes = {name: x.dtype for name, x in weights.items() if x.owner() is experts}
    if is_served and names and dtypes == {name: getattr(experts, f"{name}_bias").dtype for name in names}:
        return True
    _decode_with(experts)
    return False


@torch.compiler.assume_constant_result
def _traced_stays_packed(is_served: bool) -> bool:
    experts = dynamo.traced_module("self")
    if stays := _stays_packed(experts, is_served):
        dynamo.guard_parameter_types("self", _packed_in(experts))
    return stays


def _packed_in(experts: nn.Module) -> list[str]:
    return [name for name in PROJECTIONS if hasattr(experts, f"{name}_blocks")]


def _deferred_in(experts: nn.Module) -> dict[str, Deferred]:
    return {name: x for name, x in experts.named_parameters(recurse=False) if type(x) is Deferred}


def _probe(weight: Tensor) -> Tensor:
    return torch.empty(0, dtype=weight.dtype, device=weight.device)


def _placeholder(like: Tensor, shape: torch.Size) -> Tensor:
    return like.new_full((), torch.nan).expand(shape)


def _grouped_mm(stock: Callable[..., Tensor], input: Tensor, weight: Any, offs: Tensor) -> Tensor:
    if isinstance(weight, _Packed):
        return project(input.to(weight.dtype), weight.blocks, weight.scales, offs)
    return stock(input, weight, offs=offs)


switch_over(moe, "_grouped_mm", _grouped_mm)
