"""Seeded sampling in which a row's token does not depend on its place in the batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from bi_compile.kernels.runtime.library import is_capturing
from bi_compile.kernels.runtime.private.fallbacks import is_recording
from bi_compile.kernels.sampling.op import INDEX_BITS, Settings, draw

Integers = int | Sequence[int] | Tensor
Numbers = float | Sequence[float] | Tensor


class Range(NamedTuple):
    dtype: torch.dtype
    highest: float
    words: str


_RANGES = {
    "seed": Range(torch.long, 2**64 - 1, "an integer from 0 to 2**64 - 1"),
    "position": Range(torch.long, 2**63 - 1, "an integer from 0 to 2**63 - 1"),
    "top_k": Range(torch.long, 2**63 - 1, "an integer from 0 (off) to 2**63 - 1"),
    "temperature": Range(torch.float32, torch.finfo(torch.float32).max, "a finite number from 0 (greedy) up"),
    "top_p": Range(torch.float32, 1, "a number from 0 to 1 (off)"),
    "min_p": Range(torch.float32, 1, "a number from 0 (off) to 1"),
}
_OFF, _KEPT_ROWS = {"top_k": 0, "temperature": 1, "top_p": 1, "min_p": 0}, 1024
_kept: dict[tuple[str, torch.device], Tensor] = {}


def sample(
    logits: Tensor,
    *,
    seed: Integers,
    position: Integers,
    temperature: Numbers = 1.0,
    top_k: Integers = 0,
    top_p: Numbers = 1.0,
    min_p: Numbers = 0.0,
) -> Tensor:
    """Draw one token for each row of `logits`, which is [batch, vocabulary]. The result is int64 [batch].

    A token follows from its row's logits, settings, seed and position alone. Each keyword is a number, or one value
    for each row. The defaults are off, and `temperature=0` is greedy. The filters act in the order of the keywords.
    """
    settings = settings_for(logits, seed, position, top_k, temperature, top_p, min_p)
    return draw(logits.detach(), *settings)[0]


def settings_for(
    logits: Tensor,
    seed: Integers = 0,
    position: Integers = 0,
    top_k: Integers = 0,
    temperature: Numbers = 1.0,
    top_p: Numbers = 1.0,
    min_p: Numbers = 0.0,
) -> Settings:
    if not isinstance(logits, Tensor):
        kind = f"{type(logits).__module__}.{type(logits).__name__}".removeprefix("builtins.")
        raise TypeError(f"logits must be a torch.Tensor, not a {kind}. Convert them with torch.as_tensor.")
    if not logits.is_floating_point():
        raise TypeError(f"logits must be a floating-point tensor, not {logits.dtype}")
    if logits.ndim != 2 or not 0 < logits.shape[1] <= 2**INDEX_BITS:
        raise ValueError(f"logits must be [batch, vocabulary], with 1 to 2**24 tokens, not {list(logits.shape)}")
    given = zip(Settings._fields, (seed, position, top_k, temperature, top_p, min_p), strict=True)
    return Settings(*(_setting(name, value, logits) for name, value in given))


def _setting(name: str, value: Any, logits: Tensor) -> Tensor:
    """A filter that is off costs a GPU no launch. Its tensor is kept for good, since a CUDA graph may read it."""
    rows, device = logits.shape[0], logits.device
    if not torch.compiler.is_compiling() and type(logits) is Tensor and logits.is_cuda and rows <= _KEPT_ROWS:
        is_off = type(value) in (int, float) and _checked(name, value) == _OFF.get(name)
        if is_off and ((name, device) in _kept or not (is_capturing() or is_recording())):
            if (name, device) not in _kept:  # a copy is done when it returns, whichever stream reads it
                row = for_each_row(name, value, _KEPT_ROWS, torch.device("cpu"))
                _kept.setdefault((name, device), row.to(device))
            return _kept[name, device][:rows]
    return for_each_row(name, value, rows, device)


def for_each_row(name: str, value: Any, rows: int, device: torch.device) -> Tensor:
    """Values on a GPU or in a graph are not checked, since that would wait for the device."""
    dtype = _RANGES[name].dtype
    if not isinstance(value, Tensor | int | float) and hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        value = torch.tensor([_checked(name, each) for each in value], dtype=dtype)
    elif not isinstance(value, Tensor):
        return torch.full((rows,), _checked(name, value), dtype=dtype, device=device)
    elif value.dtype == torch.bool or value.is_complex() or (value.is_floating_point() and dtype == torch.long):
        raise TypeError(f"{name} must be {_RANGES[name].words}, not a tensor of {value.dtype}")
    elif not torch.compiler.is_compiling() and value.is_cpu and value.numel():
        for extreme in value.aminmax() if value.is_signed() else [max(value.flatten().tolist())]:
            _checked(name, extreme)
    if value.ndim and value.shape != (rows,):
        raise ValueError(f"{name} must be one number or {rows}, one for each row, not of shape {list(value.shape)}")
    return value.detach().to(device, dtype).expand(rows)


def _checked(name: str, number: Any) -> Any:
    dtype, highest, words = _RANGES[name]
    number = number if isinstance(number, int | float) or not hasattr(number, "item") else number.item()
    if isinstance(number, bool) or not isinstance(number, int if dtype == torch.long else int | float):
        raise TypeError(f"{name} must be {words}, not {number!r}")
    if not 0 <= number <= highest:
        raise ValueError(f"{name} must be {words}, not {number}")
    if dtype != torch.long:
        return number * 1.0  # PyTorch would take a whole number for an int64 first
    if number >= 2**31:
        return (guard_scalar(number) + 2**63) % 2**64 - 2**63  # a constant, since a graph may hold a symbol in 32 bits
    return number
