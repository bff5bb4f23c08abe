"""The layers of compressed-tensors, which would decompress the whole model at its first call."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bi_compile.eager import state
from bi_compile.kernels.quantized.weight import CODE_OF, NARROWEST_GROUP, WHOLE, Format, Weight
from bi_compile.kernels.runtime.private import dynamo
from bi_compile.quantization import layers
from bi_compile.quantization.refusals import dynamic_scale_for_a_whole_tensor
from bi_compile.switches import is_ours, switch_over
from bi_compile.wrapping.other_libraries import SAVED_FORWARDS, home

MODELS = "compressed_tensors.compressors.model_compressors.model_compressor"
_LAYERS = "compressed_tensors.quantization.lifecycle.forward"
_STOCK, _SCHEME, _ADOPTED = "_bi_compile_stock_forward", "_bi_compile_scheme", "_bi_compile_adopted"
_UNPACKED = "naive-quantized", "int-quantized", "float-quantized"


class Scheme(NamedTuple):
    """What a layer's `quantization_scheme` means here."""

    form: Format
    has_zeros: bool
    rows: torch.dtype | None  # of the input, if it is quantized in a way that the tensor cores can take
    group: int | None  # of the input's dynamic scales. None if its scale is static


def connect_model(module: Any) -> None:
    switch_over(module, "as_single_threaded", lambda _: contextlib.nullcontext())  # which Dynamo cannot trace
    switch_over(module.ModelCompressor, "decompress_model", _at_the_first_call)


def connect_activations(module: types.ModuleType) -> None:
    switch_over(module, "compute_dynamic_scales_and_zp", _dynamic_scales)


def _at_the_first_call(stock: Callable[..., None], compressor: Any, model: nn.Module) -> None:
    """A user's own call of `decompress_model` is served."""
    if torch.compiler.is_dynamo_compiling():
        _adopt_traced_model()
        if not getattr(model, _ADOPTED):  # Dynamo guards on this, and so traces again for a model that lacks it
            raise RuntimeError("bi_compile did not find the model that compressed-tensors wants to decompress")
    elif sys._getframe(2).f_code.co_name == "ct_decompress_hook":
        _adopt_once(model)
    else:
        with state.chosen(None):
            stock(compressor, model)


@torch.compiler.assume_constant_result
def _adopt_traced_model() -> None:
    """Dynamo runs this as it traces, before it reaches a layer."""
    _adopt_once(dynamo.traced_module("model"))


def _adopt_once(model: nn.Module) -> None:
    if not vars(model).get(_ADOPTED):
        for layer in model.modules():
            prepare(layer)
        vars(model)[_ADOPTED] = True


def _dynamic_scales(stock: Callable[..., Any], value: Tensor, args: Any, *rest: Any, **named: Any) -> Any:
    """Those of a layer's rows, and those of attention and its cache."""
    return stock(dynamic_scale_for_a_whole_tensor(value) if args.strategy == "tensor" else value, args, *rest, **named)


def prepare(layer: Any) -> None:
    """A linear layer gets our `forward`. Any other is decompressed, as the library would do."""
    _end_idle_offloading(layer)
    attributes = vars(layer)
    if (status := attributes.get("quantization_status")) not in ("compressed", "decompressed"):
        return
    homes = {home(getattr(attributes.get(name), "__func__", None)): name for name in (*SAVED_FORWARDS, "forward")}
    place = homes.get(__name__) or homes.get(_LAYERS)
    if type(layer) is not nn.Linear or attributes["quantization_scheme"].weights is None:
        if status == "compressed":
            with state.chosen(None):
                sys.modules[MODELS].decompress_module(layer)
    elif place is not None:
        attributes[_SCHEME] = _scheme_of(layer) if status == "compressed" else None
        if __name__ not in homes:
            attributes[_STOCK], attributes[place] = attributes[place], types.MethodType(forward, layer)
    elif status == "compressed":
        raise _unknown("layers that are offloaded, or whose forward has been replaced")


def _end_idle_offloading(layer: nn.Module) -> None:
    """As it decompresses a model, the library has each tensor moved to where it is, by code that cannot be traced."""
    held = vars(layer)["_parameters"]
    if type(held).__module__.startswith("compressed_tensors.") and held.onload_device == held.offload_device:
        sys.modules["compressed_tensors.offload.module"].remove_module_offload(layer)


def _unknown(what: str) -> ValueError:
    return ValueError(
        f"bi_compile has no product for compressed-tensors' {what}. Load the model with "
        "quantization_config=CompressedTensorsConfig(dequantize=True), which decompresses it."
    )


def _scheme_of(layer: Any) -> Scheme:
    scheme, N, K = layer.quantization_scheme, layer.out_features, layer.in_features
    weights, rows, layout = scheme.weights, scheme.input_activations, getattr(scheme.format, "value", scheme.format)
    if layout == "pack-quantized" and weights.num_bits in (4, 8) and K * weights.num_bits % 32 == 0:
        code = f"uint{weights.num_bits}"
    elif layout in _UNPACKED and layer.weight.dtype in CODE_OF:
        code = CODE_OF[layer.weight.dtype]
    else:
        raise _unknown(f"format {layout!r} with {weights.num_bits}-bit weights in rows of {K}")
    blocks = {"tensor": (N, K), "channel": (1, K), "group": (1, weights.group_size), "block": weights.block_structure}
    if (
        weights.strategy not in blocks
        or (form := layers.format_of(code, (N, K), blocks[weights.strategy])).group % NARROWEST_GROUP
    ):
        raise _unknown(f"weights with the strategy {weights.strategy!r} and groups of {weights.group_size}")
    if getattr(layer, "weight_g_idx", None) is not None:
        raise _unknown('weights with actorder="group"')
    if weights.type == "float" and not weights.symmetric:
        raise _unknown("fp8 weights with zero points")
    dtype, group = None, None
    if rows is not None and rows.num_bits == 8 and rows.symmetric and rows.scale_dtype is None:
        group = {"token": WHOLE, "group": rows.group_size}.get(rows.strategy) if rows.dynamic else None
        dtype = rows.pytorch_dtype() if group or (rows.strategy == "tensor" and not rows.dynamic) else None
    return Scheme(form, not weights.symmetric, dtype, group)


@functools.wraps(nn.Linear.forward)  # which the library puts back when it clears a layer's quantization
def forward(self: Any, input: Tensor) -> Tensor:
    if not is_ours() or (status := getattr(self, "quantization_status", None)) not in ("compressed", "decompressed"):
        return getattr(self, _STOCK)(input)
    scheme, input = (
        (getattr(self, _SCHEME) or _scheme_of(self)) if status == "compressed" else None,
        layers.autocast(input),
    )
    if scheme is None:
        out = torch.nn.functional.linear(_rounded(self, input, "input"), self.weight, self.bias)
    elif scheme.rows is not None and getattr(self, "quantization_enabled", True):
        quantize = functools.partial(_quantized, scheme.rows, scheme.group or self.input_scale)
        out = layers.with_quantized_rows(input, quantize, scheme.group or WHOLE, *_weight(self, scheme), self.bias)
    else:
        out = layers.linear(_rounded(self, input, "input"), *_weight(self, scheme), self.bias)
    return _rounded(self, out, "output")


def _weight(layer: Any, scheme: Scheme) -> tuple[Weight, Format]:
    codes = layer.weight_packed if scheme.form.code.startswith("uint") else layer.weight
    scales = layer.weight_scale.reshape(-(-layer.out_features // scheme.form.height), -1)
    zeros = layer.weight_zero_point.reshape(-1, scales.shape[1]) if scheme.has_zeros else None
    return Weight(codes, scales, zeros), scheme.form


def _rounded(layer: Any, x: Tensor, name: str) -> Tensor:
    settings = getattr(layer.quantization_scheme, f"{name}_activations")
    if settings is None or not getattr(layer, "quantization_enabled", True):
        return x
    return layers.straight_through(x, sys.modules[_LAYERS].forward_quantize(layer, x.detach(), name, settings))


def _quantized(dtype: torch.dtype, group_or_scale: int | Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The library's formula, with its roundings. Its own `quantize` starts a Triton kernel."""
    if isinstance(group_or_scale, Tensor):
        scales = group_or_scale.detach().reshape(1, 1)
        codes = x / scales
    else:
        groups = layers.in_groups(x, group_or_scale)
        scales = groups.abs().amax(2) / (127.5 if dtype == torch.int8 else 448)
        scales = torch.where(scales == 0, torch.finfo(x.dtype).eps, scales)
        codes = (groups / scales.unsqueeze(2)).flatten(1)[:, : x.shape[1]]
    codes = codes.float().clamp(-128, 127).round() if dtype == torch.int8 else codes.float().clamp(-448, 448)
    return codes.to(dtype), scales.float()
