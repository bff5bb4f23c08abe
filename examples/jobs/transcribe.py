"""Whisper's transcripts and timestamps, of short and long recordings, that do not depend on the batch."""

import sys

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoProcessor, WhisperForConditionalGeneration

import bi_compile

name = sys.argv[1] if len(sys.argv) > 1 else "openai/whisper-tiny"
device = "cuda" if torch.cuda.is_available() else "cpu"
model, processor = WhisperForConditionalGeneration.from_pretrained(name).to(device), AutoProcessor.from_pretrained(name)
SETTINGS = {"return_timestamps": True, "return_token_timestamps": True, "return_segments": True, "max_new_tokens": 12}


def recording(seconds: int) -> dict:
    """A siren, in the place of speech. The processor gets one recording at a time."""
    sound = 0.1 * np.sin(np.cumsum(0.1 + 0.05 * np.sin(np.arange(16_000 * seconds) / (300 * seconds))))
    whole = {"truncation": False, "padding": "longest"} if seconds > 30 else {}
    return processor(sound, sampling_rate=16_000, return_attention_mask=True, return_tensors="pt", **whole)


def transcripts(rows: list[dict]) -> list[list]:
    batch = {key: pad_sequence([row[key].movedim(-1, 0) for row in rows]).movedim(0, -1)[:, 0] for key in rows[0]}
    result = model.generate(**{key: value.to(device) for key, value in batch.items()}, **SETTINGS, language="en")
    parts = (
        ([s["tokens"], s["token_timestamps"], s["result"]["scores"][1]] for s in row) for row in result["segments"]
    )
    return [[part.tolist() for segment in row for part in segment] for row in parts]


def changed() -> int:
    pairs = (pair for rows in BATCHES for pair in zip(rows, transcripts(rows), strict=True))
    return sum(transcripts([row]) != [batched] for row, batched in pairs)


BATCHES = [[recording(3), recording(11)], [recording(34), recording(47)]]
print(f"stock:   the tokens, times or scores of {changed()} of 4 transcripts change in a batch")
bi_compile.wrap(model)
print(f"wrapped: the tokens, times or scores of {changed()} of 4 transcripts change in a batch")
