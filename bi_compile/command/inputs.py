"""The batches on which a model is checked: tokenized prompts, or random tokens, images and sounds."""

import inspect
from pathlib import Path
from typing import Any

import torch
from bs4 import UnicodeDammit
from torch import Tensor

from bi_compile.command import WrongCall
from bi_compile.command.scoring import Inputs

PROMPTS = [
    "Why is the sky blue? Answer in one short sentence.",
    "Plan a three-day walk along a rocky coast for two people who dislike hills, and list what they should carry. "
    "They will sleep in inns, one of them cannot eat fish, and the forecast says that it will rain on the second day.",
    "What is 17 times 23?",
    "Translate into French: the library opens at nine, but the reading room stays shut until noon.",
]
RANDOM_LENGTHS = (13, 90, 6, 41)
LARGEST_BATCH = 8
LONGEST_RECURRENCE = 8  # its steps are unrolled


def read_prompts(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise WrongCall(f"cannot read {path}: {error.strerror}.") from None
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text or text.startswith("{\\rtf"):
        raise WrongCall(f"{path} is not plain text. Save it as UTF-8.")
    lines = text.replace("\r", "\n").split("\n")
    if not (prompts := [line for line in lines if line.strip()]):
        raise WrongCall(f"{path} has no prompts.")
    return prompts


def batches_for(model: Any, tokenizer: Any, prompts: list[str] | None) -> list[Inputs]:
    torch.manual_seed(0)
    takes = inspect.signature(model.forward).parameters
    reads_text = "input_ids" in takes and (model.main_input_name == "input_ids" or not model.config.is_encoder_decoder)
    if prompts and not (reads_text and tokenizer):
        raise WrongCall("--prompts needs a model that reads text, and its tokenizer, which must load.")
    batches = _texts(model, tokenizer, prompts or []) if reads_text else [{}]
    for batch in batches:
        size = len(batch.get("input_ids", PROMPTS))
        if not reads_text or (not model.can_generate() and "pixel_values" in takes):
            batch |= _signals(model, "pixel_values" if reads_text else model.main_input_name, size)
        has_own_head = "For" in type(model).__name__ and not model.can_generate()  # and so its own decoder input
        if model.config.is_encoder_decoder and "decoder_input_ids" in takes and not has_own_head:
            batch["decoder_input_ids"] = _random_tokens(model, size, 7)
    return [{name: values.to(model.device) for name, values in batch.items()} for batch in batches]


def _texts(model: Any, tokenizer: Any, prompts: list[str]) -> list[Inputs]:
    """Batches of at least four prompts, filled up with ours. A decoder's are padded on the left."""
    config = model.config.get_text_config()
    longest = min(
        getattr(config, "max_position_embeddings", None) or 2**20, getattr(tokenizer, "model_max_length", 2**20)
    )
    if getattr(model, "_is_stateful", False):
        longest = LONGEST_RECURRENCE
    if tokenizer is None:
        rows = [
            _random_tokens(model, length if length + 16 <= longest else max(longest // 2 + length % 2, 2))
            for length in RANDOM_LENGTHS
        ]
    else:
        prompts = prompts + PROMPTS[len(prompts) :]
        encoded = tokenizer(prompts, truncation=True, max_length=longest)["input_ids"]
        rows = [torch.tensor(tokens) for tokens in encoded if tokens]
    pads = (getattr(source, "pad_token_id", None) for source in (config, tokenizer))
    pad = next((token for token in pads if token is not None and token >= 0), 0)
    config.pad_token_id = pad  # by which a classifier finds its last token
    side = "left" if model.can_generate() and not model.config.is_encoder_decoder else "right"

    def padded(rows: list[Tensor], value: int) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)

    count = -(-len(rows) // LARGEST_BATCH)
    groups = [rows[start::count] for start in range(count)]
    return [{"input_ids": padded(g, pad), "attention_mask": padded([*map(torch.ones_like, g)], 0)} for g in groups]


def _random_tokens(model: Any, *shape: int) -> Tensor:
    """From the middle of the vocabulary, since special tokens lie at its ends."""
    size = model.config.get_text_config(decoder=True).vocab_size
    return torch.randint(size // 4, max(size // 2, 1), shape)


def _signals(model: Any, name: str, size: int) -> Inputs:
    config = model.config
    for part in ("vision_config", "audio_config", "encoder"):
        config = getattr(config, part, None) or config
    if name == "pixel_values":
        side = getattr(config, "image_size", None) or 224
        shape = (getattr(config, "num_channels", 3), *(side if isinstance(side, list | tuple) else (side, side)))
    elif name == "input_features" and hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        shape = (config.num_mel_bins, 2 * config.max_source_positions)
    elif name == "input_values" and hasattr(config, "num_mel_bins") and hasattr(config, "max_length"):
        shape = (config.max_length, config.num_mel_bins)
    elif name == "input_values":
        shape = (16_000,)
    else:
        raise WrongCall(f"no {name} can be made for {type(model).__name__}. Call bi_compile.verify with your own.")
    return {name: torch.randn(size, *shape).to(model.dtype)}


def left_out(model: Any, batches: list[Inputs], random_weights: bool) -> list[str]:
    """What a reader would take to be checked, and is not."""
    omissions = {
        "The model's images are not part of the check.": (
            hasattr(model.config, "vision_config") and "pixel_values" not in batches[0]
        ),
        "The random weights are not quantized, so the model's quantized kernels are not part of the check.": (
            random_weights and getattr(model.config, "quantization_config", None)
        ),
    }
    return [words for words, applies in omissions.items() if applies]
