"""Whisper's own loop lets the rows of a batch affect each other, unless the model is wrapped."""

import copy
import pickle

import pytest
import torch
import transformers
from support import DEVICE, assert_same_bits
from tiny_models import build, said, wrap
from torch.nn.functional import pad

import bi_compile

WINDOW, END = 100, 20
SHORT, LONG, MIXED = (30, 90, 61, 77), (150, 330, 240), (260, 40, 170)
WORDS = {"return_token_timestamps": True}
FALLBACK = {"temperature": (0.0, 0.4, 0.8), "compression_ratio_threshold": 0.6, "logprob_threshold": -1.0}


@pytest.fixture
def model():
    sizes = {"d_model": 32, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "encoder_layers": 1, "decoder_layers": 1}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_mel_bins": 8, "init_std": 0.3}
    sizes |= {"max_source_positions": WINDOW // 2, "max_target_positions": 64, "vocab_size": 77}
    tokens = {"pad_token_id": END, "bos_token_id": END, "eos_token_id": END, "decoder_start_token_id": 21}
    made = build("whisper", auto=transformers.AutoModelForSpeechSeq2Seq, **sizes, **tokens)
    made.generation_config = transformers.GenerationConfig(
        **tokens,
        no_timestamps_token_id=25,
        prev_sot_token_id=23,
        suppress_tokens=[21, 22, 23, 24],
        begin_suppress_tokens=[END],
        alignment_heads=[[0, 0], [0, 1]],
        exponential_decay_length_penalty=(1, 1.2),  # so that the rows end, and at different steps
        max_new_tokens=12,
    )
    torch.nn.init.normal_(made.proj_out.weight[END], std=0.3)  # that of the padding starts at 0
    return made


def recordings(lengths):
    """As the feature extractor gives them: a short one fills its window with silence, which the mask leaves out."""
    for length in lengths:
        rest = 0, max(WINDOW - length, 0)
        features = (torch.randn(1, 8, length) + 2 * torch.randn(1, 8, 1)).to(DEVICE)
        mask = torch.ones(1, length, dtype=torch.long, device=DEVICE)
        yield {"input_features": pad(features, rest, value=-0.5), "attention_mask": pad(mask, rest)}


def batched(rows, value=0.0):
    width = max(row["attention_mask"].shape[-1] for row in rows)
    fills = {"input_features": value, "attention_mask": 0}
    return {
        name: torch.cat([pad(row[name], (0, width - row[name].shape[-1]), value=fill) for row in rows])
        for name, fill in fills.items()
    }


def transcripts(model, batch, **settings):
    result = model.generate(**batch, return_timestamps=True, return_segments=True, **settings)
    for row, segments in enumerate(result["segments"]):
        length = sum(len(each["tokens"]) for each in segments)
        assert (result["sequences"][row, length:] == END).all()
        whole = [value[row, :length].tolist() for name, value in result.items() if name != "segments"]
        names = "start", "end", "tokens", "token_timestamps"
        yield whole, [each[name].tolist() for each in segments for name in names if name in each]


def changed_rows(model, rows, seed=None, **settings):
    seeds = [{"seed": each} if seed else {} for each in (seed, *(seed or rows))]
    together = transcripts(model, batched(rows), **settings, **seeds[0])
    alone = (next(transcripts(model, row, **settings, **own)) for row, own in zip(rows, seeds[1:], strict=True))
    return sum(a != b for a, b in zip(alone, together, strict=True))


@pytest.mark.parametrize("lengths, settings", [
    (SHORT, WORDS),
    (SHORT, WORDS | {"num_beams": 2}),
    (LONG, WORDS),
    (LONG, WORDS | {"condition_on_prev_tokens": True}),
    (MIXED, {}),
], ids=["words", "beams", "long", "earlier text", "short among long"])  # fmt: skip
def test_a_transcript_does_not_follow_its_batch(model, lengths, settings):
    rows = [*recordings(lengths)]
    with bi_compile.set_batch_invariant_mode():  # whose kernels leave only the loop to blame
        assert changed_rows(copy.deepcopy(model), rows, **settings) > 0
    with said() as messages:
        assert changed_rows(wrap(model, compile=False), rows, **settings) == 0
    assert messages == []


@pytest.mark.parametrize("settings", [FALLBACK | WORDS | {"no_speech_threshold": 0.01}, {"temperature": 0.7}])
def test_each_row_keeps_its_seed_when_others_have_left(model, settings):
    rows, model = [*recordings(LONG)], pickle.loads(pickle.dumps(wrap(model, compile=False)))
    with said() as messages:
        assert changed_rows(model, rows, seed=[4, 5, 6], **settings) == 0
    assert messages == []
    first, second = ([*transcripts(model, batched(rows), seed=seed, **settings)] for seed in (1, 2))
    assert first != second


def test_token_timestamps_leave_later_calls_their_bits(model):
    (row,), start = recordings([70]), torch.tensor([[21]], device=DEVICE)
    before = wrap(model, compile=False)(**row, decoder_input_ids=start).logits
    model.generate(**row, **WORDS)
    assert_same_bits(model(**row, decoder_input_ids=start).logits, before)


def test_what_cannot_be_corrected_is_said(model):
    wrap(model, compile=False)
    with said("padded to one length") as padding:
        model.generate(**batched([*recordings(LONG)], value=-0.5))
    with said("affect each other") as mixing:
        anything = {"prefix_allowed_tokens_fn": lambda *_: [*range(77)]}
        model.generate(**batched([*recordings(LONG)]), condition_on_prev_tokens=True, **anything)
    assert (len(padding), len(mixing)) == (1, 1)
