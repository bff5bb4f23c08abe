"""The layers of bitsandbytes. Its operators have rules, in passes/rules/quantized.py."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bi_compile.eager import state
from bi_compile.kernels.quantized.weight import WHOLE, Format, Weight
from bi_compile.kernels.runtime.private.dynamo import mark_static_address
from bi_compile.kernels.runtime.private.eager import weights_of
from bi_compile.quantization import layers
from bi_compile.switches import switch_over


def connect(modules: Any) -> None:
    def forward(_: object, layer: Any, x: Tensor) -> Tensor:
        """The library's changes the layer: the dtype of its bias, and with AVX512-BF16 the layout of its weight."""
        modules.fix_4bit_weight_quant_state_from_module(layer)
        dtype = layer.compute_dtype or x.dtype
        bias = layer.bias if layer.bias is None else layer.bias.to(dtype)
        return modules.bnb.matmul_4bit(x.to(dtype), layer.weight, layer.weight.quant_state, bias=bias).to(x.dtype)

    switch_over(modules.Linear4bit, "forward", forward)
    switch_over(modules.Linear8bitLt, "forward", _in_8_bits)


def _in_8_bits(stock: Callable[..., Tensor], layer: Any, x: Tensor) -> Tensor:
    """The library's sets the layer's weight at each call, and on a CPU has another product in training."""
    if layer.state.threshold or layer.state.has_fp16_weights:
        return stock(layer, x)
    weight = Weight(layer.weight, _largest_weights(layer).unsqueeze(1) / 127)
    return layers.with_quantized_rows(x, _quantized, WHOLE, weight, Format("int8", 1, WHOLE), layer.bias)


def _largest_weights(layer: Any) -> Tensor:
    """The library's first call moves them."""
    return layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB


def _quantized(rows: Tensor) -> tuple[Tensor, Tensor]:
    codes, largest, _ = torch.ops.bitsandbytes.int8_vectorwise_quant.default(rows.half())
    return codes, largest.unsqueeze(1) / 127


def prepare(layer: nn.Module) -> None:
    """For `wrap`. A layer that has run stock gets its layout back, and graphs take its scales for the model's own."""
    weight: Any = next(iter(weights_of(layer)), None)
    if getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", False):
        restore = sys.modules["bitsandbytes.functional"]._convert_weight_packed_for_cpu_inverse
        with state.suspended():
            weight.data, weight.quant_state = restore(weight.data, weight.quant_state)
    if (own := getattr(weight, "quant_state", None)) is not None and own.absmax.ndim == 2:
        own.absmax = own.absmax.T.flatten().float()  # that inverse, which saving calls too, leaves them transposed
    for x in scales_of(layer):
        mark_static_address(x)


def scales_of(layer: Any) -> list[Tensor]:
    """The tensors that a layer reads, although it does not register them."""
    weight = next(iter(weights_of(layer)), None)
    if type(weight).__module__ != "bitsandbytes.nn.modules":
        return []
    if (own := getattr(weight, "quant_state", None)) is not None:
        return [own.absmax, *([own.offset, own.state2.absmax, own.state2.code] if own.nested else [])]
    scales = _largest_weights(layer) if hasattr(layer, "state") else getattr(weight, "SCB", None)
    return [] if scales is None else [scales]
