"""Values that look random, and are the same on every machine and in every release. PyTorch's draws are not."""

import hashlib
import math
from collections.abc import Container, Sequence

import torch
from torch import Tensor, nn


def noise(name: str, shape: Sequence[int], bound: float) -> Tensor:
    """Between -bound and bound, in float32. Each is an integer times one scale, which any machine rounds alike."""
    count = math.prod(shape)
    data = bytearray(hashlib.shake_128(name.encode()).digest(count or 1))  # frombuffer takes no empty buffer
    return torch.frombuffer(data, dtype=torch.int8)[:count].view(shape).float().mul_(bound / 128)


def replace_weights(model: nn.Module, names: Container[str] | None = None) -> None:
    """All, or those of `names`. A layer keeps about the size of its input, so that nothing overflows or vanishes."""
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and (names is None or name in names):
            values = noise(name, weight.shape, 1 / math.sqrt(max(math.prod(weight.shape[1:]), 64)))
            is_gain = weight.ndim == 1 and not name.endswith("bias")
            weight.detach().copy_(values.add_(is_gain).to(weight.dtype))
