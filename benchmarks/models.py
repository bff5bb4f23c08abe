"""Hugging Face models with random weights, and the steps that are timed on them."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.timing import Step

Run = Callable[..., Any]  # a model, compiled or not

_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "head_dim": 128}
DECODERS = {
    "llama": ("llama", (4, 4096, 14336, 32, 8), {"vocab_size": 128256}),  # the 8B model's layers
    "llama-8b": ("llama", (32, 4096, 14336, 32, 8), {"vocab_size": 128256}),
    "qwen2.5": ("qwen2", (4, 3584, 18944, 28, 4), {"vocab_size": 152064, "head_dim": 128}),  # the 7B model's layers
    "qwen3.5": ("qwen3_5_text", (2, 4096, 12288, 16, 4), {"full_attention_interval": 2}),  # one of each of the 9B's
    "mamba2": ("mamba2", (4, 4096), {"chunk_size": 128}),  # stock torch 2.11 cannot compile chunks of 256
    "qwen3-moe": ("qwen3_moe", (4, 2048, 6144, 32, 4), _EXPERTS),  # those of Qwen3-30B-A3B
    "qwen3-1.7b": ("qwen3", (28, 2048, 6144, 16, 8), {"vocab_size": 151936, "tie_word_embeddings": True}),
    "gemma2-2b": ("gemma2", (26, 2304, 9216, 8, 4), {"attn_implementation": "eager"}),  # which has its soft cap
    "smollm2": ("llama", (30, 576, 1536, 9, 3), {"vocab_size": 49152, "tie_word_embeddings": True}),
}
ENCODERS = {
    "bert": ("bert", (), {}),
    "minilm": ("bert", (6, 384, 1536, 12), {}),
    "resnet": ("resnet", (), {}),
}
UNET = {  # the first two of Stable Diffusion 1.5's four levels, with one layer in a block in the place of two
    "block_out_channels": (320, 640),
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    "cross_attention_dim": 768,
    "layers_per_block": 1,
}


def _unet(dtype: torch.dtype, device: str, **changes: Any) -> Any:
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    with torch.device(device):
        return UNet2DConditionModel(**UNET | changes).type(dtype).eval()


def build(name: str, dtype: torch.dtype, device: str, **changes: Any) -> Any:
    if name == "unet":
        return _unet(dtype, device, **changes)
    kind, sizes, others = (DECODERS | ENCODERS)[name]
    config = transformers.AutoConfig.for_model(kind, **dict(zip(_SIZES, sizes, strict=False)) | others | changes)
    auto = transformers.AutoModelForCausalLM if name in DECODERS else transformers.AutoModel
    torch.manual_seed(0)
    with torch.device(device):
        return auto.from_config(config, dtype=dtype).eval()


def tokens(model: Any, batch: int, length: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), device=model.device)


def left_padded(ids: Tensor, padding: Tensor) -> dict[str, Tensor]:
    positions = torch.arange(ids.shape[1], device=ids.device) - padding.to(ids.device)[:, None]
    return {"input_ids": ids, "attention_mask": (positions >= 0).long(), "position_ids": positions.clamp(min=0)}


def static_cache(model: Any, batch: int, length: int) -> Any:
    cache, config = transformers.StaticCache(model.config, max_cache_len=length), model.config
    cache.early_initialization(batch, config.num_key_value_heads, config.head_dim, model.dtype, model.device)
    return cache


def decode(model: Any, run: Run, batch: int, length: int) -> Step:
    """The step that fills a static cache's last place."""
    cache, ids = static_cache(model, batch, length), tokens(model, batch, 1)
    for layer in cache.layers:
        layer.keys.normal_()
        layer.values.normal_()
    mask, positions = ids.new_ones(batch, length), torch.full_like(ids, length - 1)
    filled = [layer.cumulative_length for layer in cache.layers]
    last = [positions[0, 0]] * len(filled)

    def step() -> object:
        torch._foreach_copy_(filled, last)
        return run(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits

    return step


def decoded_bytes(model: Any, batch: int, length: int) -> int:
    """What a dense model's step must read: the weights but for an untied embedding table, and the cache."""
    config, weights = model.config, sum(each.nbytes for each in model.parameters())
    cached = 2 * config.num_hidden_layers * batch * config.num_key_value_heads * length * config.head_dim
    unread = 0 if config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    return weights - unread + cached * model.dtype.itemsize


def prefill(model: Any, run: Run, batch: int, length: int) -> Step:
    """Row i has 32 i pads on its left, and one row has no mask. As in `generate`, only the last token gets logits."""
    ids = tokens(model, batch, length)
    inputs = left_padded(ids, 32 * torch.arange(batch)) if batch > 1 else {"input_ids": ids}
    return lambda: run(**inputs, use_cache=False, logits_to_keep=1).logits


def train(model: Any, run: Run, batch: int, length: int) -> Step:
    """The forward and backward pass of the language-model loss."""
    ids = tokens(model, batch, length)
    model.train()

    @torch.enable_grad()
    def step() -> None:
        run(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    return step


def encode(model: Any, run: Run, batch: int, length: int) -> Step:
    """The rows are padded on the right, and their lengths fall evenly from all of `length` to half of it."""
    ids, lengths = tokens(model, batch, length), torch.linspace(length, length / 2, batch)
    mask = (torch.arange(length) < lengths[:, None]).to(ids)
    return lambda: run(input_ids=ids, attention_mask=mask).last_hidden_state


def classify(model: Any, run: Run, batch: int, length: int) -> Step:
    images = torch.randn(batch, 3, length, length, device=model.device, dtype=model.dtype)
    return lambda: run(pixel_values=images).pooler_output


def denoise(model: Any, run: Run, batch: int, length: int) -> Step:
    """Of latents of `length` x `length`, with prompts of 77 tokens."""
    shapes = (model.config.in_channels, length, length), (77, model.config.cross_attention_dim)
    latents, prompts = (torch.randn(batch, *shape, device=model.device, dtype=model.dtype) for shape in shapes)
    timesteps = torch.full((batch,), 500, device=model.device)
    return lambda: run(latents, timesteps, prompts, return_dict=False)[0]
