"""When a row of the fast loop stops, and what streamers and criteria see."""

import pytest
import torch
import transformers
from fast_loop import KEPT, OFTEN, SAMPLING, Columns, Noting, assert_as_plain, assert_same_outputs, batch
from support import DEVICE
from tiny_models import build, llama, tokenizer

from bi_compile import wrap
from bi_compile.kernels.attention.paged_op import NO_WINDOW
from bi_compile.wrapping.generation import memory, served
from bi_compile.wrapping.generation.pages import Pool
from bi_compile.wrapping.generation.scheduler import Limits


@pytest.mark.parametrize("end", [None, 499], ids=["rows go on", "rows are padded"])
def test_stop_strings_and_a_streamer(steps, end):
    model, inputs, streamers = wrap(llama(torch.bfloat16)), batch(3, 12, 5), [Columns(), Columns()]
    settings = SAMPLING | {"seed": [1, 2, 3], "eos_token_id": end, "pad_token_id": 0, "max_new_tokens": 30}
    answers = model.generate(**inputs, **settings)[:, 12:].tolist()
    (words := tokenizer()).add_tokens(["abcdef"])  # from which transformers learns how tokens are joined
    settings |= {"tokenizer": words, "stop_strings": [str(answers[row][3 * row + 1]) for row in range(3)]}
    assert 1 < len(assert_as_plain(model, steps, inputs, **settings).logits) < 30
    for streamer, is_plain in zip(streamers, (False, True), strict=True):
        model.generate(**inputs, **settings, streamer=streamer, disable_compile=is_plain)
    assert streamers[0].calls == streamers[1].calls


@pytest.mark.parametrize("pages", [20, 5], ids=["together", "in turns"])
@pytest.mark.parametrize("stops", [lambda ids: ids[:, -1] % 5 == 1, lambda ids: ids.shape[1] > 17], ids=["rows", "all"])
def test_the_callers_stopping_criteria_see_what_they_see_in_the_plain_loop(monkeypatch, steps, pages, stops):
    monkeypatch.setitem(served.LIMITS, DEVICE, Limits(9, 4, 16))
    monkeypatch.setattr(memory, "pools_for", lambda *_: [Pool(pages, NO_WINDOW)])
    model, settings = wrap(llama(torch.bfloat16)), batch(3, 12, 5, 8) | KEPT | SAMPLING | {"seed": [1, 2, 3, 4]}
    settings |= {"eos_token_id": OFTEN[:30], "max_new_tokens": 40, "output_scores": False}
    criteria, streamers = [Noting(stops), Noting(stops)], [Columns(), Columns()]
    got, want = (
        model.generate(**settings, stopping_criteria=[each], streamer=streamer, disable_compile=is_plain)
        for each, streamer, is_plain in zip(criteria, streamers, (False, True), strict=True)
    )
    assert steps and 3 < len(got.logits) < 40
    assert_same_outputs(got, want)
    assert criteria[0].calls == criteria[1].calls and streamers[0].calls == streamers[1].calls


def test_no_row_passes_the_callers_stop_at_the_last_position(monkeypatch, steps, reasons):
    monkeypatch.setitem(served.LIMITS, DEVICE, Limits(9, 4, 16))
    model = wrap(build("gpt2", n_embd=128, n_layer=1, n_head=4, n_positions=24))
    settings = {"stopping_criteria": [Noting(lambda ids: ids.shape[1] > 24)], "max_new_tokens": 99, "pad_token_id": 0}
    assert model.generate(**batch(20, 20, 20, 20), **settings).shape == (4, 25) and sum(steps) == 4 * 24
    assert model.generate(**batch(*[20] * 5), **settings).shape == (5, 25) and "more than the 4 rows" in reasons()


def test_criteria_of_transformers_take_the_place_of_the_settings(steps):
    model, inputs = wrap(llama(torch.bfloat16)), batch(3, 12)
    criteria = [transformers.MaxLengthCriteria(23), transformers.EosTokenCriteria(torch.tensor(2))]
    got = assert_as_plain(model, steps, inputs, stopping_criteria=criteria)
    assert len(got.logits) == 11
    criteria[1] = transformers.EosTokenCriteria(got.sequences[:, 13])
    got = assert_as_plain(model, steps, inputs, stopping_criteria=criteria, eos_token_id=2, min_new_tokens=5)
    assert len(got.logits) == 2
