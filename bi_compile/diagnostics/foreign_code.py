"""Notices a model that hands floats to NumPy or another array library, whose arithmetic no executor sees."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from bi_compile.errors import warn_once

_EXPORTS = Tensor.numpy, Tensor.__array__, Tensor.__dlpack__


def warn_of_foreign_code(cause: str, owner: object) -> None:
    message = f"The model runs code outside PyTorch's operators, which has no guarantee: {cause}"
    warn_once(message, owner, topic="foreign code")


class ExportWatch(TorchFunctionMode):
    """It slows every call down, so it is only for a model's first."""

    def __init__(self, owner: object) -> None:
        super().__init__()
        self.owner = owner

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(func is each for each in _EXPORTS) and args[0].is_floating_point():
            warn_of_foreign_code(f"it calls Tensor.{func.__name__}.", self.owner)
        return func(*args, **(kwargs or {}))
