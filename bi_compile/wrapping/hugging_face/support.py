"""Which models are transformers', and which of their settings are refused."""

import sys
from typing import Any, NoReturn

from torch import nn

from bi_compile.errors import warn_once
from bi_compile.wrapping.hugging_face import diffusion

# What each switch may be set to, and the call that sets it.
_IMPLEMENTATIONS = {
    "_attn_implementation": (("sdpa", "eager"), 'model.set_attn_implementation("sdpa")'),
    "_experts_implementation": (("grouped_mm", "batched_mm", "auto"), 'model.set_experts_implementation("grouped_mm")'),
}


def is_model(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def mixes_adapters(kwargs: dict[str, Any]) -> bool:
    """PEFT's layers sort the rows by adapter in Python, so each list of names would need graphs of its own."""
    return kwargs.get("adapter_names") is not None


def check_supported(module: nn.Module, model: nn.Module) -> None:
    """Refuses by name what would void the guarantee, in a part of `model`."""
    if getattr(module, "attn_temperature_tuning", False) and not getattr(module, "use_rope", True):
        warn_once(
            f"With attn_temperature_tuning, the model counts left padding as positions, so a batch that is padded to "
            f"{module.floor_scale} tokens or more is not invariant.",
            model,
        )
    check_switches(module)
    diffusion.check_supported(module, model)


def check_switches(module: nn.Module) -> None:
    """They can be set after `wrap` too."""
    has_experts = hasattr(module, "num_experts") and hasattr(module, "down_proj")
    for switch, (allowed, remedy) in _IMPLEMENTATIONS.items():
        applies = has_experts if "experts" in switch else is_model(module)
        chosen = getattr(getattr(module, "config", None), switch, None) if applies else None
        if chosen is not None and chosen not in allowed:
            raise ValueError(f"bi_compile cannot see into {switch[1:]}={chosen!r}. Call {remedy}.")


def refuse_continuous_batching() -> NoReturn:
    raise ValueError(
        'A wrapped model cannot serve continuous batching by transformers\' manager or cache_implementation="paged". '
        "Call generate or generate_batch, which have a paged cache of their own, or bi_compile.unwrap(model)."
    )
