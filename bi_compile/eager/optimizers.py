"""The fused optimizers, whose stock kernels have other last bits on each kind of CPU. Each update is one kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bi_compile.eager.fusion import fused_function
from bi_compile.passes.rules.precision import widened

aten = torch.ops.aten


def _adam(
    weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, peak: Tensor | None, step: Tensor,
    *, lr: Any, beta1: float, beta2: float, weight_decay: float, eps: float, decoupled: bool, **_: object,
) -> Sequence[Tensor | None]:  # fmt: skip
    if decoupled:
        weight = weight * (1 - lr * weight_decay)
    elif weight_decay:
        gradient = gradient + weight * weight_decay
    mean, square = mean + (gradient - mean) * (1 - beta1), square * beta2 + gradient * gradient * (1 - beta2)
    peak = None if peak is None else torch.maximum(peak, square)
    first, second = (-torch.expm1(step * (math.log(beta) if beta else -math.inf)) for beta in (beta1, beta2))
    spread = (square if peak is None else peak).sqrt() / second.sqrt() + eps
    return weight - lr / first * mean / spread, mean, square, peak


def _sgd(
    weight: Tensor, gradient: Tensor, velocity: Tensor | None,
    *, lr: Any, weight_decay: float, momentum: float, dampening: float, nesterov: bool, is_first_step: bool,
) -> Sequence[Tensor | None]:  # fmt: skip
    gradient = gradient + weight * weight_decay if weight_decay else gradient
    if velocity is not None:
        velocity = gradient * 1 if is_first_step else velocity * momentum + gradient * (1 - dampening)
        gradient = gradient + velocity * momentum if nesterov else velocity
    return weight - gradient * lr, velocity


def _adagrad(
    weight: Tensor, gradient: Tensor, squares: Tensor, step: Tensor,
    *, lr: Any, lr_decay: float, weight_decay: float, eps: float,
) -> Sequence[Tensor | None]:  # fmt: skip
    gradient = gradient + weight * weight_decay if weight_decay else gradient
    squares = squares + gradient * gradient
    return weight - lr / (1 + (step - 1) * lr_decay) * gradient / (squares.sqrt() + eps), squares


def _stepping(formula: Callable[..., Sequence[Tensor | None]]) -> Callable[..., None]:
    """`formula` gives the new weight and state. A gradient scaler may ask to unscale the gradient, or to skip."""

    @fused_function
    def update(
        *tensors: Any,
        maximize: bool,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
        **settings: Any,
    ) -> list[Tensor]:
        weight, gradient, *rest = (None if x is None else widened(x) for x in tensors)
        assert gradient is not None
        unscaled = gradient if grad_scale is None else gradient / grad_scale
        weight, *rest = formula(weight, -unscaled if maximize else unscaled, *rest, **settings)
        new = weight, None if grad_scale is None else unscaled, *rest
        pairs = [(x.to(old.dtype), old) for x, old in zip(new, tensors, strict=False) if x is not None]
        return [x if found_inf is None else torch.where(found_inf == 1, old, x) for x, old in pairs]

    def step(weights: Sequence[Tensor], *others: Sequence[Tensor], **settings: Any) -> None:
        for place, weight in enumerate(weights):
            gradient, *rest = (each[place] if each else None for each in others)
            targets = weight, None if settings.get("grad_scale") is None else gradient, *rest
            results = update(weight, gradient, *rest, **settings)
            for target, result in zip((each for each in targets if each is not None), results, strict=False):
                target.copy_(result)

    return step


IN_PLACE: dict[Any, Callable[..., None]] = {
    getattr(packet, overload): _stepping(formula)
    for packet, formula in (
        (aten._fused_adam_, functools.partial(_adam, decoupled=False)),
        (aten._fused_adamw_, functools.partial(_adam, decoupled=True)),
        (aten._fused_sgd_, _sgd),
        (aten._fused_adagrad_, _adagrad),
    )
    for overload in packet.overloads()
}
