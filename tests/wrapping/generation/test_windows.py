"""transformers' own loop keeps the phase past a sliding window."""

import warnings

import pytest
import torch
from support import DEVICE, assert_same_bits, slow
from tiny_models import TEXT, build, padded, prompt, wrap
from transformers.models.mistral.modeling_mistral import MistralAttention

from bi_compile import InvarianceWarning
from bi_compile.wrapping.hugging_face import windows

WINDOWED = TEXT | {"num_key_value_heads": 2, "head_dim": 32, "sliding_window": 40}


@pytest.mark.parametrize("compile, settings", [
    (False, {}),
    (False, {"cache_implementation": "static"}),
    (False, {"prefill_chunk_size": 70}),
    slow(True, {}),
])  # fmt: skip
@pytest.mark.parametrize("kind", ["mistral", "phimoe", slow("gemma3_text")])
def test_decode_equals_a_scoring_pass(monkeypatch, kind, compile, settings):
    monkeypatch.setattr(windows, "DEVICES", {DEVICE})
    if not compile:
        calls, attend = [], windows.attend
        monkeypatch.setattr(windows, "attend", lambda *arguments: calls.append(1) or attend(*arguments))
    model, inputs = wrap(build(kind, **WINDOWED), compile), padded([prompt(length) for length in (290, 36, 3)])
    kept = {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
    got = model.generate(**inputs, **kept, **settings, max_new_tokens=8)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 8), value=1)
    assert_same_bits(torch.stack(got.logits, 1), model(got.sequences, attention_mask=mask).logits[:, -9:-1])
    assert compile or calls


@pytest.mark.parametrize("compile", [False, True])
def test_a_model_that_withholds_its_positions_is_warned_of(monkeypatch, only_dynamo, compile):
    def forward(self, *args, position_ids=None, stock=MistralAttention.forward, **kwargs):
        return stock(self, *args, **kwargs)

    monkeypatch.setattr(windows, "DEVICES", {DEVICE})
    monkeypatch.setattr(MistralAttention, "forward", forward)
    inputs = padded([prompt(30), prompt(3)])
    for model in [wrap(build("mistral", **WINDOWED), compile) for _ in "ab"]:  # which share their graphs
        with warnings.catch_warnings(action="error", category=InvarianceWarning):
            model.generate(**inputs, max_new_tokens=4, disable_compile=True)
        with pytest.warns(InvarianceWarning, match="MistralAttention has passed its sliding window"):
            model.generate(**inputs, min_new_tokens=14, max_new_tokens=14, disable_compile=True)
