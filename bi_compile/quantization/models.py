"""What `wrap` needs to know of a quantized model."""

from typing import Any

from torch import Tensor, nn

from bi_compile.quantization import bitsandbytes, block_fp8, compressed_tensors


def prepare(layer: nn.Module) -> None:
    bitsandbytes.prepare(layer)
    block_fp8.prepare(layer)
    compressed_tensors.prepare(layer)


def plain_parts(weight: Any) -> list[Tensor]:
    """The tensors that hold a quantized weight. Any other tensor stands for itself."""
    if (library := type(weight).__module__.partition(".")[0]) == "bitsandbytes":
        return [weight.as_subclass(Tensor)]
    if library == "bi_compile":
        return [*weight.packed.values()]
    if library == "torchao" and hasattr(weight, "__tensor_flatten__"):
        return [part for name in weight.__tensor_flatten__()[0] for part in plain_parts(getattr(weight, name))]
    return [weight]
