"""A Hugging Face Llama with four layers of the 8B model's size, random weights, bfloat16."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.timing import Step

CONFIG = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


@functools.cache
def model() -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**CONFIG)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def tokens(batch: int, length: int) -> Tensor:
    return torch.randint(CONFIG["vocab_size"], (batch, length), device="cuda")


def left_padded(ids: Tensor, padding: Tensor) -> dict[str, Tensor]:
    positions = torch.arange(ids.shape[1], device="cuda") - padding[:, None]
    return {"input_ids": ids, "attention_mask": (positions >= 0).long(), "position_ids": positions.clamp(min=0)}


def static_cache(batch: int, length: int) -> Any:
    cache = transformers.StaticCache(model().config, max_cache_len=length)
    cache.early_initialization(batch, CONFIG["num_key_value_heads"], 128, torch.bfloat16, torch.device("cuda"))
    return cache


def decode(backend: str, batch: int, length: int = 1024) -> Step:
    """The step that fills a static cache's last place."""
    run, cache = torch.compile(model(), backend=backend, fullgraph=True, dynamic=False), static_cache(batch, length)
    for layer in cache.layers:
        layer.keys.normal_()
        layer.values.normal_()
    ids, mask = tokens(batch, 1), torch.ones(batch, length, dtype=torch.long, device="cuda")
    positions, filled = torch.full_like(ids, length - 1), [layer.cumulative_length for layer in cache.layers]

    def step() -> object:
        torch._foreach_copy_(filled, [positions[0, 0]] * len(filled))
        return run(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits

    return step


def prefill(backend: str, batch: int = 8, length: int = 512) -> Step:
    """Row i has 32 i pads on its left. As in `generate`, only the last position gets logits."""
    run = torch.compile(model(), backend=backend, fullgraph=True, dynamic=False)
    inputs = left_padded(tokens(batch, length), 32 * torch.arange(batch, device="cuda"))
    return lambda: run(**inputs, use_cache=False, logits_to_keep=1).logits


ROWS: dict[str, Callable[[str], Step]] = {
    "decode, batch 1, KV 1024": functools.partial(decode, batch=1),
    "decode, batch 32, KV 1024": functools.partial(decode, batch=32),
    "padded prefill, 8 x 512": prefill,
}


def _last_logits(backend: str, inputs: dict[str, Tensor], **arguments: Any) -> Tensor:
    run = torch.compile(model(), backend=backend, fullgraph=True, dynamic=False)
    return run(**inputs, **{"use_cache": False} | arguments, logits_to_keep=1).logits[-1, -1]


def _sample(batch: int = 1, padding: int = 0) -> dict[str, Tensor]:
    """The same 300 tokens, as the last row."""
    ids = tokens(batch, padding + 300)
    ids[-1, padding:] = torch.arange(300) * 401
    return left_padded(ids, torch.full((batch,), padding, device="cuda"))


def _decoded(backend: str) -> Tensor:
    inputs, arguments = _sample(), {"past_key_values": static_cache(1, 1024), "use_cache": True}
    mask = torch.nn.functional.pad(inputs.pop("attention_mask"), (0, 1024 - 300))
    for part in (slice(0, 299), slice(299, 300)):
        step = {name: x[:, part].clone() for name, x in inputs.items()}
        logits = _last_logits(backend, step, attention_mask=mask, **arguments)
    return logits


# One sample's last logits, computed in four ways.
WAYS: dict[str, Callable[[str], Tensor]] = {
    "alone": lambda backend: _last_logits(backend, _sample()),
    "in a batch of 32": lambda backend: _last_logits(backend, _sample(batch=32)),
    "after 37 pads": lambda backend: _last_logits(backend, _sample(padding=37)),
    "decoded from a static cache": _decoded,
}
