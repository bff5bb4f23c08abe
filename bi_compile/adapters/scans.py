"""Makes transformers' chunked scans count their chunks from a row's first real token.

The layers have zeroed a pad's keys and queries, so it adds nothing to the state and reads nothing from it. A row's
leading pads are moved to its end. There they get no decay either, like the zeros that fill the row's last chunk.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from wrapt import register_post_import_hook

from bi_compile.kernels.pointwise.op import realize
from bi_compile.switches import switch_over

files: set[str] = set()  # of the models whose scans are served


class _Rotation:
    """Of tensors of [batch, length, ...]."""

    def __init__(self, keys: Tensor, queries: Tensor, state: Tensor | None) -> None:
        is_real = (keys != 0).flatten(2).any(2) | (queries != 0).flatten(2).any(2)
        if state is not None:
            is_real = is_real | (state != 0).flatten(1).any(1, keepdim=True)
        self.pads, self.length = is_real.int().argmax(1, keepdim=True), keys.shape[1]
        self.places = torch.arange(self.length, device=keys.device)
        self.rows = torch.arange(keys.shape[0], device=keys.device)[:, None]

    def __call__(self, x: Tensor) -> Tensor:
        return _stored(self._moved(x))

    def of_decay(self, x: Tensor) -> Tensor:
        is_pad = self.places + self.pads >= self.length
        return _stored(self._moved(x).masked_fill(is_pad[(..., *[None] * (x.ndim - 2))], 0))

    def _moved(self, x: Tensor) -> Tensor:
        return x[self.rows, (self.places + self.pads) % self.length]

    def undo(self, x: Tensor) -> Tensor:
        return x[self.rows, (self.places + self.length - self.pads) % self.length]


def _stored(x: Tensor) -> Tensor:
    """Or Inductor would store the scan's large outer products, to spare their readers the indexing."""
    return realize(x) if torch.compiler.is_dynamo_compiling() else x


def _mamba(
    stock: Callable[..., Any], hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *,
    dt_bias: Tensor | None = None, dt_softplus: bool = False, dt_limit: Any = (0.0, math.inf), **rest: Any,
) -> Any:  # fmt: skip
    if not hidden_states.shape[1]:
        return stock(hidden_states, dt, A, B, C, **rest)
    dt = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    dt = (torch.nn.functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    rotate = _Rotation(B, C, rest.get("initial_states"))
    result = stock(rotate(hidden_states), rotate.of_decay(dt), A, rotate(B), rotate(C), **rest)
    return rotate.undo(result) if isinstance(result, Tensor) else (rotate.undo(result[0]), result[1])


def _delta_rule(
    stock: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **rest: Any
) -> Any:
    if not query.shape[1]:
        return stock(query, key, value, g=g, beta=beta, **rest)
    rotate = _Rotation(key, query, rest.get("initial_state"))
    output, state = stock(*map(rotate, (query, key, value)), g=rotate.of_decay(g), beta=rotate(beta), **rest)
    return rotate.undo(output), state


def _step_by_step(stock: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """In a graph, the first Mamba would take a tree of partial scans, whose shape follows the padded length."""
    return stock(*args, **named | {"use_associative_scan": False})


def serves(model: nn.Module) -> bool:
    return any(getattr(sys.modules.get(type(each).__module__), "__file__", None) in files for each in model.modules())


def _connect(name: str, ours: Callable[..., Any], module: Any) -> None:
    if hasattr(module, name):
        switch_over(module, name, ours)
        files.add(module.__file__)


for _name, _ours, _models in (
    ("mamba2_chunk_scan", _mamba, "mamba2 bamba falcon_h1 granitemoehybrid nemotron_h zamba2"),
    ("torch_chunk_gated_delta_rule", _delta_rule, "olmo_hybrid qwen3_5 qwen3_5_moe qwen3_next qwen4 qwen4_moe"),
    ("chunk_kimi_delta_attention", _delta_rule, "kimi_linear"),
):
    for _model in _models.split():
        _hook = functools.partial(_connect, _name, _ours)
        register_post_import_hook(_hook, f"transformers.models.{_model}.modeling_{_model}")
for _model in ("mamba", "falcon_mamba", "jamba", "zamba"):
    _hook = functools.partial(switch_over, name="mamba_selective_scan", ours=_step_by_step)
    register_post_import_hook(_hook, f"transformers.models.{_model}.modeling_{_model}")
