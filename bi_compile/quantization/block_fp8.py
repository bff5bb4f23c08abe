"""Our products in the place of the kernels that transformers' fp8 layers and experts would fetch from the Hub."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.quantized.weight import CODE_OF, WHOLE, Weight
from bi_compile.quantization import layers
from bi_compile.switches import switch_over

FP4_BLOCK = 1, 32  # of experts that lie two to an int8


def connect(module: ModuleType) -> None:
    switch_over(module, "fp8_linear", _linear)
    switch_over(module, "load_finegrained_fp8_kernel", lambda _: _Kernels)
    switch_over(module.FP8Experts, "_apply_gate", _apply_gate)


def prepare(layer: Any) -> None:
    if type(layer).__name__ == "FP8Experts" and getattr(layer, "activation_scheme", None) == "static":
        raise _unknown("experts with static scales for their activations")


def _apply_gate(stock: Callable[..., Tensor], experts: Any, gate_up: Tensor) -> Tensor:
    """A checkpoint's gate and up projections have blocks of their own, but transformers joins them."""
    is_fp8 = experts.gate_up_proj.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    if is_fp8 and experts.block_size is not None and experts.intermediate_dim % experts.block_size[0]:
        raise _unknown(f"gated experts of {experts.intermediate_dim} features, which fill no whole blocks")
    return stock(experts, gate_up)


def _unknown(what: str) -> ValueError:
    return ValueError(
        f"bi_compile has no product for fp8 {what}. Load the model with "
        "quantization_config=FineGrainedFP8Config(dequantize=True), which decodes it."
    )


def _linear(
    _: object, input: Tensor, weight: Tensor, weight_scale_inv: Tensor, block_size: Sequence[int] | None = None,
    bias: Tensor | None = None, activation_scale: Tensor | None = None, allow_deepgemm: bool = True,
) -> Tensor:  # fmt: skip
    return _product(input, weight, weight_scale_inv, block_size, bias, activation_scale)


class _Kernels:
    @staticmethod
    def grouped_matmul(
        x: Tensor, weight: Tensor, scales: Tensor, *, offsets: Tensor, tokens_per_expert: Tensor, block_size: Any
    ) -> Tensor:
        return _product(x, weight, scales, block_size, routes=offsets, route="grouped")

    @staticmethod
    def batched_matmul(x: Tensor, weight: Tensor, scales: Tensor, *, block_size: Any, expert_ids: Tensor) -> Tensor:
        return _product(x, weight, scales, block_size, routes=expert_ids, route="gather")


def _product(
    x: Tensor, codes: Tensor, scales: Tensor, block: Sequence[int] | None,
    bias: Tensor | None = None, static: Tensor | None = None, **routing: Any,
) -> Tensor:  # fmt: skip
    shape = codes.shape[-2], x.shape[-1]
    if codes.dtype == torch.int8:
        return layers.linear(x, Weight(codes, scales), layers.format_of("e2m1", shape, FP4_BLOCK), bias, **routing)
    if block is None:  # one scale for a matrix, or one for each of an expert's two halves
        scales = scales.reshape(*codes.shape[:-2], -1, 1)
        block = shape[0] // scales.shape[-2], WHOLE
    form = layers.format_of(CODE_OF[codes.dtype], shape, block)
    weight = Weight(codes, scales[..., : -(-shape[0] // form.height), :])  # `_apply_gate` refuses any with more
    group = form.group if static is None else WHOLE
    return layers.with_quantized_rows(
        x, functools.partial(_quantized, group, static), group, weight, form, bias, **routing
    )


def _quantized(group: int, static: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
    groups, largest = layers.in_groups(x.float(), group), torch.finfo(torch.float8_e4m3fn).max
    if static is None:
        scales = (groups.abs().amax(2) / largest).clamp(min=torch.finfo(torch.float32).tiny)
    else:
        scales = static.detach().float().reshape(1, 1)
    codes = (groups / scales.unsqueeze(2)).clamp(-largest, largest).to(torch.float8_e4m3fn)
    return codes.flatten(1)[:, : x.shape[1]], scales
