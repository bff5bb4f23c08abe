"""The fast loop's pages: sharing, windows, preemption and too little memory."""

import random

import pytest
import torch
from fast_loop import CAPPED, KEPT, OFTEN, SAMPLING, SINKS, assert_as_plain, assert_same_outputs, batch
from support import DEVICE, assert_same_bits, slow
from tiny_models import GROUPED, WINDOWED, build, llama, padded, prompt

from bi_compile import wrap
from bi_compile.kernels.attention.paged_op import NO_WINDOW
from bi_compile.wrapping.generation import loop, memory, served, trial
from bi_compile.wrapping.generation.choice import Choice
from bi_compile.wrapping.generation.pages import Pool
from bi_compile.wrapping.generation.runner import Runner
from bi_compile.wrapping.generation.scheduler import Limits, Scheduler
from bi_compile.wrapping.hugging_face import written_out


@pytest.mark.parametrize("seed", [0, 1, 2, 4, *map(slow, [3, *range(5, 40)])])
def test_any_arrivals_lengths_pages_and_memory(monkeypatch, steps, seed):
    """Requests arrive when the limits let them in."""
    kinds = [("llama", GROUPED), ("gemma3_text", WINDOWED), ("gemma2", CAPPED), ("gpt_oss", SINKS), ("gemma2", CAPPED)]
    kind, config = kinds[seed % 5]
    if seed % 5 == 4:  # on gathered keys
        monkeypatch.setattr(written_out, "is_ours", lambda *_: False)
    draw, model, shared = random.Random(seed), wrap(build(kind, torch.bfloat16, **config)), prompt(40)
    limits = Limits(draw.choice([5, 33, 500]), draw.choice([1, 3, 9]), draw.choice([1, 7, 16] if seed % 4 else [16]))
    monkeypatch.setitem(served.LIMITS, DEVICE, limits)
    monkeypatch.setattr(loop, "FIRST_ROUND", draw.choice([1, 100]))
    monkeypatch.setattr(loop, "RUNS_AHEAD", draw.choice([{DEVICE}, {DEVICE}, set()]))
    monkeypatch.setattr(memory, "ROUNDED_BYTES", 0)
    room = draw.choice([0, 150, 10_000]) * 512  # the bytes of so many tokens
    monkeypatch.setattr(memory, "free_bytes", lambda _: room)
    prompts = [torch.cat([shared[: draw.randrange(40)], prompt(draw.randint(1, 9))]) for _ in range(draw.randint(4, 9))]
    settings = KEPT | SAMPLING | {"max_new_tokens": draw.randint(1, 60), "eos_token_id": OFTEN[: draw.randint(1, 40)]}
    settings["repetition_penalty"] = draw.choice([1.0, 1.3])
    settings["no_repeat_ngram_size"] = draw.choice([0, 2])
    got = model.generate(**padded(prompts), **settings, seed=list(range(len(prompts))))
    assert steps and max(steps) <= limits.tokens
    for row, own in enumerate(prompts):
        alone = model.generate(own[None], **settings, seed=row, disable_compile=True)
        answer, count = got.sequences[row, -len(got.logits) :].tolist(), len(alone.logits)
        assert answer == alone.sequences[0, len(own) :].tolist() + [0] * (len(answer) - count)
        assert_same_bits([each[row] for each in got.logits[:count]], [each[0] for each in alone.logits])


@pytest.mark.parametrize("kind, config", [
    ("gemma3_text", WINDOWED), ("gpt_oss", SINKS), slow("mistral", GROUPED | {"sliding_window": 20})
])  # fmt: skip
def test_a_sliding_layer_keeps_only_its_window(monkeypatch, steps, kind, config):
    sizes, allocate = [], trial._pages_like
    monkeypatch.setattr(trial, "_pages_like", lambda *x: sizes.append(x[2] * x[3]) or allocate(*x))
    monkeypatch.setitem(served.LIMITS, DEVICE, Limits(32, 8, 4))
    model, system = wrap(build(kind, torch.bfloat16, **config)), prompt(200)
    inputs = padded([torch.cat([system, prompt(length)]) for length in (1, 70)])
    assert_as_plain(model, steps, inputs, max_new_tokens=25)
    assert sizes[-2] <= 128 and (kind == "mistral" or sizes[-1] > 295)
    assert sum(steps) == 2 * (200 + 1 + 70 + 2 * 24)


def test_an_assistant_with_a_window_can_take_its_guesses_back(monkeypatch, steps):
    monkeypatch.setitem(served.LIMITS, DEVICE, Limits(8, 8, 1))
    monkeypatch.setattr("bi_compile.wrapping.generation.runner.MOST_CAPTURED", 0)  # a replay would not be seen
    settings = WINDOWED | {"sliding_window": 4, "tie_word_embeddings": False}
    model, assistant = (wrap(build("gemma3_text", torch.bfloat16, **settings)) for _ in "ab")
    inputs, drawn, choose = batch(70) | KEPT | {"max_new_tokens": 12}, [], Choice.__call__
    monkeypatch.setattr(Choice, "__call__", lambda *x: drawn.append(x[1].clone()) or choose(*x))
    assistant.generation_config.num_assistant_tokens = 5
    assert_same_outputs(
        model.generate(**inputs, assistant_model=assistant), model.generate(**inputs, disable_compile=True)
    )
    assert len(drawn) > 20 and not any(each.isnan().any() for each in drawn)


def test_a_preempted_request_loses_nothing(monkeypatch, steps):
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self, request: preempted.append(1) or preempt(self, request))
    monkeypatch.setattr(memory, "pools_for", lambda engine, *_: [Pool(1 + 128 // engine.limits.page, NO_WINDOW)])
    assert_as_plain(wrap(llama(torch.bfloat16)), steps, batch(5, 30), **SAMPLING, seed=[1, 2], max_new_tokens=70)
    assert preempted


def test_too_little_memory_for_a_step_makes_the_steps_smaller(monkeypatch, steps, reasons):
    def run(self, chunks, *rest, results=Runner.results):
        if len(chunks) > most:
            raise torch.OutOfMemoryError
        return results(self, chunks, *rest)

    monkeypatch.setattr(Runner, "results", run)
    model, most = wrap(llama(torch.bfloat16)), 2
    want = assert_as_plain(model, steps, inputs := batch(4, 9, 2, 6), **SAMPLING, seed=1)
    most = 0
    assert_same_outputs(model.generate(**inputs, **KEPT, **SAMPLING, seed=1, max_new_tokens=8), want)
    assert "do not fit in memory" in reasons()


def test_pads_finished_rows_and_shared_prefixes_are_not_computed(steps):
    model, system = wrap(llama(torch.bfloat16)), prompt(64)
    inputs = padded([torch.cat([system, prompt(length)]) for length in (1, 20)])
    model.generate(**inputs, **SAMPLING, seed=[1, 2], num_return_sequences=4, max_new_tokens=2)
    assert steps[0] <= 64 + 4 * (1 + 20) and steps[1:] == [8]
    first = model.generate(**inputs, max_new_tokens=1)[:, -1].tolist()
    steps.clear()
    model.generate(**inputs, max_new_tokens=5, eos_token_id=first[0], pad_token_id=0)
    assert steps[1:] == [2, 1, 1, 1]


def test_equal_prompts_share_their_window_wherever_they_stand(monkeypatch, steps):
    monkeypatch.setitem(served.LIMITS, DEVICE, Limits(16, 2, 4))
    model, prompts = wrap(build("gemma3_text", torch.bfloat16, **WINDOWED)), [prompt(121) for _ in range(3)]
    model.generate(**padded(prompts * 2), max_new_tokens=1)
    assert sum(steps) == 3 * 121 + 3
