"""Chooses the kernel of each attention call."""

import contextlib
import contextvars
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.attention import flashinfer_op
from bi_compile.kernels.attention.flashinfer_package import package

ENGINES = ("triton", "flashinfer")
_engine = contextvars.ContextVar("engine", default=ENGINES[0])
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def tracing_for(engine: str) -> Iterator[None]:
    if engine == "flashinfer":
        package()
    token = _engine.set(engine)
    try:
        yield
    finally:
        _engine.reset(token)


def goes_to_flashinfer(q: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """A mask that it cannot read is refused: the same model without a mask would get the other engine's bits."""
    if _engine.get() != "flashinfer":
        return False
    if reason := flashinfer_op.obstacle(q, v):
        _log.info("An attention call goes to bi_compile's kernel and not to FlashInfer, since %s.", reason)
        return False
    if mask is not None and (mask.dtype != torch.bool or mask.shape[1] != 1):
        raise flashinfer_op.EngineError(
            "The FlashInfer engine takes only a boolean mask that all heads share: no bias, and not the additive mask "
            "that nn.MultiheadAttention makes."
        )
    _log.info("An attention call goes to FlashInfer.")
    return True


class FlashInferAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None
    ) -> Tensor:
        ctx.shapes = q.shape, k.shape, v.shape
        return flashinfer_op.flashinfer_attention(q, k, v, mask, [], causal, scale)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """It raises only when it is run, since a model that is called without `no_grad` has it traced too."""
        refused = flashinfer_op.refused_gradient(gradients[0])
        return *(refused.expand(shape) for shape in ctx.shapes), None, None, None
