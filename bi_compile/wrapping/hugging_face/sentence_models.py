"""Which models are sentence-transformers', and which of their calls run without the guarantee."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from bi_compile.errors import warn_once

wrapped_pools: weakref.WeakSet[Any] = weakref.WeakSet()  # the queues of those whose workers have a wrapped model


def is_model(module: nn.Module) -> bool:
    return any(kind.__module__ == "sentence_transformers.base.model" for kind in type(module).__mro__)


def check_call(model: nn.Module, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
    """Of `encode` or `predict`."""
    if not is_model(model):
        return
    given = dict(zip(inspect.signature(method).parameters, args, strict=False)) | kwargs
    if (precision := given.get("precision")) in ("int8", "uint8"):
        warn_once(
            f"precision={precision!r} takes its ranges from all texts of the call, so a vector depends on the others. "
            "Encode in float32, and call quantize_embeddings with fixed ranges= or calibration_embeddings=.",
            model,
        )
    if given.get("pool") is not None and given["pool"]["input"] not in wrapped_pools:
        warn_once(
            "The pool was not started by a wrapped model, so its workers run stock kernels, without the guarantee. "
            "Call start_multi_process_pool after bi_compile.wrap.",
            model,
        )
    if (backend := getattr(model, "backend", "torch")) != "torch":
        warn_once(f"backend={backend!r} computes outside PyTorch, without the guarantee. Use backend='torch'.", model)
