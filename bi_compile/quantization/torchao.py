"""The linear layers of torchao's tensors, which would decode a copy of the weight at each call, or call MSLK."""

import copy
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.quantized.op import without_a_copy
from bi_compile.kernels.quantized.weight import CODE_OF, FLOATS, NARROWEST_GROUP, Weight
from bi_compile.quantization import layers
from bi_compile.quantization.refusals import dynamic_scale_for_a_whole_tensor
from bi_compile.switches import switch_over, switched

_COMMON, _QUANTIZE = "torchao.quantization.quantize_.common", "_choose_quant_func_and_quantize_tensor"


def connect(workflows: ModuleType) -> None:
    products = dict.fromkeys(("Int8Tensor", "Float8Tensor", "IntxUnpackedToInt8Tensor"), _in_8_bits)
    for name, product in (products | {"Int4Tensor": _in_4_bits, "Int4TilePackedTo4dTensor": _in_tiles}).items():
        kind: Any = getattr(workflows, name, None)
        table = getattr(kind, "_TORCH_FN_TABLE", {}).get(kind, {})
        if (stock := table.get(torch.nn.functional.linear)) is not None:
            table[torch.nn.functional.linear] = switched(stock, functools.partial(_linear, product))
    for name, module in [*sys.modules.items()]:  # each has imported it by name
        if name.startswith("torchao.") and _QUANTIZE in vars(module):
            switch_over(module, _QUANTIZE, _quantize_activations)


def _quantize_activations(
    stock: Callable[..., Any], x: Tensor, settings: Any, scale: Any = None, *rest: Any, **named: Any
) -> Any:
    """For any product or convolution."""
    x = dynamic_scale_for_a_whole_tensor(x) if scale is None and _mixes_rows(settings, x) else x
    return stock(x, settings, *(() if scale is None and not rest else (scale, *rest)), **named)


def _linear(product: Callable[..., Tensor], stock: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
    """What we have no product for is left to torchao's own steps, and so to the audit."""
    given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
    x, weight, bias = given["input"], given["weight"], given.get("bias")
    if not hasattr(weight, "qdata") or hasattr(x, "qdata"):
        return stock(function, types, args, kwargs)
    return product(lambda rows: stock(function, types, (rows, weight, bias), {}), x, weight, bias)


def _in_tiles(stock: Callable[[Tensor], Tensor], x: Tensor, *_: Any) -> Tensor:
    """It calls an operator of PyTorch's, which has a rule, but no longer tells a decode step."""
    return without_a_copy(stock, x)


def _in_4_bits(stock: Callable[[Tensor], Tensor], x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    is_known = weight.ndim == 2 and weight.block_size[0] == 1 and weight.block_size[1] % NARROWEST_GROUP == 0
    if not is_known or x.dtype not in FLOATS or getattr(weight, "activation_dtype", x.dtype).itemsize == 1:
        return stock(x)
    packed = Weight(weight.qdata, weight.scale.t(), weight.zero_point.t())
    return layers.linear(_scaled(x, weight), packed, layers.format_of("int4", weight.shape, weight.block_size), bias)


def _scaled(x: Tensor, weight: Any) -> Tensor:
    return x if getattr(weight, "act_pre_scale", None) is None else (x * weight.act_pre_scale).to(x.dtype)


def _in_8_bits(stock: Callable[[Tensor], Tensor], x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    if not _has_a_format(weight) or x.dtype not in FLOATS or getattr(weight, "activation_quantization", None):
        return stock(x)
    x, settings = _scaled(x, weight), getattr(weight, "act_quant_kwargs", None)
    form = layers.format_of(CODE_OF[weight.qdata.dtype], weight.shape, weight.block_size)
    blocks = weight.shape[0] // weight.block_size[0], -1
    packed = Weight(weight.qdata, weight.scale.reshape(blocks))  # beside 8-bit rows, torchao reads no zero points
    if settings is None:
        points = getattr(weight, "zero_point", None)
        packed = packed if points is None else packed._replace(zeros=points.reshape(blocks).to(torch.int8))
        return layers.linear(x if hasattr(weight, "act_quant_kwargs") else layers.autocast(x), packed, form, bias)
    rows = _quantized(x.detach(), weight, settings)
    if getattr(settings, "mapping_type", None) is not None and settings.mapping_type.name == "ASYMMETRIC":
        return layers.linear(layers.straight_through(x, rows.dequantize(x.dtype)), packed, form, bias)
    codes = rows.qdata.reshape(-1, x.shape[-1]), rows.scale.reshape(-1, x.shape[-1] // rows.block_size[-1]).float()
    return layers.with_quantized_rows(x, lambda _: codes, rows.block_size[-1], packed, form, bias)


def _mixes_rows(settings: Any, x: Tensor) -> bool:
    """By the kind of its blocks, and not by their sizes for `x`, which may be one row."""
    blocks = settings.granularity
    if (kind := type(blocks).__name__) == "PerRow":
        return getattr(blocks, "dim", -1) % x.ndim != x.ndim - 1
    if kind == "PerBlock":
        return any(side != 1 for side in blocks.block_size[:-1])
    return kind not in ("PerToken", "PerGroup")


def _has_a_format(weight: Any) -> bool:
    if weight.ndim != 2 or weight.qdata.dtype not in CODE_OF or weight.scale.dtype not in FLOATS:
        return False
    return weight.block_size[1] == weight.shape[1] or weight.block_size[1] % NARROWEST_GROUP == 0


def _quantized(x: Tensor, weight: Any, settings: Any) -> Any:
    """By torchao's own formula, in PyTorch's operators."""
    common: Any = sys.modules[_COMMON]
    if hasattr(settings, "kernel_preference"):
        settings = copy.copy(settings)
        settings.kernel_preference = common.KernelPreference.TORCH
    static = getattr(weight, "act_quant_scale", None), getattr(weight, "act_quant_zero_point", None)
    return getattr(common, _QUANTIZE)(x, settings, *static)
