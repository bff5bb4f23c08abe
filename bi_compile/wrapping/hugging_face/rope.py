"""Rotary embeddings. Some have fixed frequencies up to a length, and from there on follow the batch's longest row."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from bi_compile.eager import set_batch_invariant_mode
from bi_compile.errors import warn_once
from bi_compile.kernels.runtime.private import eager


def _parameters(module: Any, layer_type: str | None) -> Any:
    parameters = getattr(getattr(module, "config", None), "rope_parameters", None) or {}
    return parameters.get(layer_type) or parameters


def _kind(module: Any, layer_type: str | None) -> str:
    kinds = getattr(module, "rope_type", None)
    kind = kinds.get(layer_type) if isinstance(kinds, dict) else kinds
    if kind not in (None, "default") and "long_mscale" in _parameters(module, layer_type):  # PhiMoE's scale
        return "longrope"
    return kind if isinstance(kind, str) and ("dynamic" in kind or kind == "longrope") else ""


def follows_the_length(module: nn.Module) -> bool:
    kinds = getattr(module, "rope_type", None)
    return any(_kind(module, layer_type) for layer_type in (kinds if isinstance(kinds, dict) else [None]))


def delays_the_gpu(module: nn.Module) -> bool:
    """Whether it is a plain rotary embedding there. The GPU is idle while the host launches its many small kernels."""
    own = vars(module)
    is_plain = "rope_type" in own and "forward" not in own and not eager.has_hooks(module)
    return is_plain and any(x.is_cuda for x in eager.buffers_of(module))


def check_portable(module: nn.Module, model: nn.Module) -> None:
    """A rotary embedding computes its frequencies when it is built, and stock `pow` follows the machine."""
    own = {name: x for name, x in module.named_buffers(recurse=False) if name.endswith("inv_freq") and not x.is_meta}
    if not (own and "config" in vars(module) and [*inspect.signature(type(module)).parameters][:1] == ["config"]):
        return
    with set_batch_invariant_mode(portable=True, uncovered="warn"), next(iter(own.values())).device:
        portable = dict(type(module)(module.config).named_buffers())
    if not all(torch.equal(x, portable.get(name, x).to(x)) for name, x in own.items()):
        warn_once(
            f"Stock PyTorch has computed the frequencies of {type(module).__name__}, so they may have other bits on "
            "another machine. Load the model inside bi_compile.set_batch_invariant_mode(portable=True).",
            model,
        )


def check_length(module: Any, x: Tensor, position_ids: Tensor, layer_type: str | None = None, **_: object) -> None:
    """For the arguments of its `forward`."""
    if not (kind := _kind(module, layer_type)) or not position_ids.numel():
        return
    if kind == "longrope":
        limit = _parameters(module, layer_type)["original_max_position_embeddings"]
    else:  # frequencies that have grown before `wrap` are only put back by a sequence that is shorter than the limit
        grown = getattr(module, f"{layer_type}_max_seq_len_cached", module.max_seq_len_cached)
        limit = module.original_max_seq_len - bool(grown > module.original_max_seq_len)
    if position_ids.max() >= limit:
        raise ValueError(
            f"{type(module).__name__} has rope_type={kind!r}, a RoPE whose frequencies follow the longest sequence in "
            f"the batch once that has more than {limit} tokens, and this one has {int(position_ids.max()) + 1}. Keep "
            'below that, or load the model with a fixed RoPE, such as "default", "linear" or "yarn".'
        )
