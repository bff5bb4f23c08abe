"""The fast loop gives what transformers' own loop gives, bit for bit."""

import copy
import logging
import pickle
import random
import threading
import weakref

import pytest
import torch
import transformers
from support import DEVICE, assert_same_bits, slow
from tiny_models import GROUPED, SIZES, TEXT, WINDOWED, build, llama, padded, prompt, said, tokenizer

from bi_compile import unwrap, wrap
from bi_compile.kernels.attention.paged_op import NO_WINDOW
from bi_compile.wrapping.generation import loop, memory, served, trial
from bi_compile.wrapping.generation.choosing import Chooser
from bi_compile.wrapping.generation.pages import Pool
from bi_compile.wrapping.generation.runner import Runner
from bi_compile.wrapping.generation.scheduler import Limits, Scheduler

KEPT = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True, "pad_token_id": 0}
SAMPLING = {"do_sample": True, "temperature": 0.9, "top_k": 50, "top_p": 0.9}
OFTEN = list(range(3, 60))  # stop tokens
SINKS = WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
CAPPED = WINDOWED | {"attn_implementation": "eager", "attn_logit_softcapping": 0.05}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}


@pytest.fixture
def steps(monkeypatch):
    """The number of tokens in each step of the fast loop. Its pages hold NaN until they are written."""
    found, logits = [], Runner.logits

    def counting(self, chunks, drawn):
        found.append(sum(each.stop - each.start for each in chunks))
        return logits(self, chunks, drawn)

    def poisoned(*arguments, allocate=trial._pages_like):
        pages = allocate(*arguments)
        for each in (pages.keys, pages.values):
            each.fill_(torch.nan)
        return pages

    monkeypatch.setattr(trial, "_pages_like", poisoned)
    monkeypatch.setattr(Runner, "logits", counting)
    monkeypatch.setattr(loop, "RUNS_AHEAD", {DEVICE})
    return found


@pytest.fixture
def reasons(caplog):
    caplog.set_level(logging.INFO, "bi_compile")
    return lambda: "".join(each for each in caplog.messages if "own loop" in each)


def batch(*lengths):
    return padded([prompt(length) for length in lengths])


def assert_same_outputs(got, want):
    assert type(got) is type(want) and list(got) == list(want)
    assert got.sequences.tolist() == want.sequences.tolist()
    assert_same_bits([got.logits or (), got.scores or ()], [want.logits or (), want.scores or ()])


def assert_as_plain(model, steps, inputs, **settings):
    settings = inputs | KEPT | {"max_new_tokens": 8} | settings
    steps.clear()
    got = model.generate(**settings)
    assert steps
    assert_same_outputs(got, model.generate(**settings, disable_compile=True))
    bare = settings | {"return_dict_in_generate": False, "output_logits": False, "output_scores": False}
    assert model.generate(**bare).tolist() == got.sequences.tolist()
    return got


@pytest.mark.parametrize("settings", [
    {},
    SAMPLING | {"seed": [5, 2**64 - 1, 7], "num_return_sequences": 2, "eos_token_id": OFTEN},
    {"eos_token_id": list(range(3, 480)), "min_length": 9, "no_repeat_ngram_size": 1, "max_new_tokens": 12},
    {"eos_token_id": list(range(3, 480)), "min_new_tokens": 4, "suppress_tokens": [490], "renormalize_logits": True},
    SAMPLING | {"seed": 3, "top_k": 2, "repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "max_new_tokens": 20},
    SAMPLING | {"seed": 3, "typical_p": 0.7, "eta_cutoff": 0.002, "min_p": 0.1, "renormalize_logits": True},
    {"max_new_tokens": None, "max_length": 43},
], ids=["greedy", "stops", "min_length", "min_new_tokens", "history", "warpers", "max_length"])  # fmt: skip
def test_settings(steps, settings):
    assert_as_plain(wrap(llama(torch.bfloat16)), steps, batch(1, 40, 7), **settings)


@pytest.mark.parametrize("kind, config", [
    ("gemma3_text", WINDOWED),
    ("gpt_oss", SINKS),
    ("gemma2", CAPPED),
    ("gpt2", {"vocab_size": 500, "n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 78, "eos_token_id": None}),
    slow("qwen2_moe", GROUPED | {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}),
    slow("qwen3_moe", GROUPED | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
    slow("deepseek_v3", TEXT | LATENT | {"num_key_value_heads": 4}),
])  # fmt: skip
def test_models(steps, kind, config):
    model, inputs = wrap(build(kind, torch.bfloat16, **config)), batch(3, 70, 18)
    got = assert_as_plain(model, steps, inputs)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 8), value=1)
    assert_same_bits(model(got.sequences, attention_mask=mask).logits[:, -9:-1].float(), torch.stack(got.logits, 1))


@pytest.mark.parametrize("seed", [0, 1, 2, *map(slow, range(3, 40))])
def test_any_arrivals_lengths_pages_and_memory(monkeypatch, steps, seed):
    """Requests arrive when the limits let them in."""
    kind, config = [("llama", GROUPED), ("gemma3_text", WINDOWED), ("gemma2", CAPPED)][seed % 3]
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
    settings = WINDOWED | {"sliding_window": 4, "tie_word_embeddings": False}
    model, assistant = (wrap(build("gemma3_text", torch.bfloat16, **settings)) for _ in "ab")
    inputs, drawn, choose = batch(70) | KEPT | {"max_new_tokens": 12}, [], Chooser.choose
    monkeypatch.setattr(Chooser, "choose", lambda self, x, *rest: drawn.append(x.clone()) or choose(self, x, *rest))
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
    def run(self, chunks, drawn, logits=Runner.logits):
        if len(chunks) > most:
            raise torch.OutOfMemoryError
        return logits(self, chunks, drawn)

    monkeypatch.setattr(Runner, "logits", run)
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


class Columns(transformers.generation.BaseStreamer):
    def __init__(self):
        self.calls = []

    def put(self, value):
        self.calls.append(value.tolist())

    def end(self):
        self.calls.append("end")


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


class Noting(transformers.StoppingCriteria):
    def __init__(self, stops):
        self.stops, self.calls = stops, []

    def __call__(self, input_ids, scores, **_):
        self.calls.append((input_ids.tolist(), input_ids.device, scores))
        return self.stops(input_ids)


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


def test_equal_prompts_share_their_window_wherever_they_stand(monkeypatch, steps):
    monkeypatch.setitem(served.LIMITS, DEVICE, Limits(16, 2, 4))
    model, prompts = wrap(build("gemma3_text", torch.bfloat16, **WINDOWED)), [prompt(121) for _ in range(3)]
    model.generate(**padded(prompts * 2), max_new_tokens=1)
    assert sum(steps) == 3 * 121 + 3


def test_criteria_of_transformers_take_the_place_of_the_settings(steps):
    model, inputs = wrap(llama(torch.bfloat16)), batch(3, 12)
    criteria = [transformers.MaxLengthCriteria(23), transformers.EosTokenCriteria(torch.tensor(2))]
    got = assert_as_plain(model, steps, inputs, stopping_criteria=criteria)
    assert len(got.logits) == 11
    criteria[1] = transformers.EosTokenCriteria(got.sequences[:, 13])
    got = assert_as_plain(model, steps, inputs, stopping_criteria=criteria, eos_token_id=2, min_new_tokens=5)
    assert len(got.logits) == 2


def test_a_static_cache_is_served_and_returned(steps):
    model, settings = wrap(llama(torch.bfloat16)), batch(4, 11) | {"cache_implementation": "static"}
    got = assert_as_plain(model, steps, settings)[-1]
    want = model.generate(**settings, **KEPT, max_new_tokens=8, disable_compile=True)[-1]
    assert got.get_seq_length() == 18 and type(got) is type(want)
    assert_same_bits(*(each.layers[0].keys[:, :, 7:] for each in (got, want)))


def test_the_returned_cache_can_be_continued_copied_and_pickled(steps):
    model, settings = wrap(llama(torch.bfloat16)), batch(4, 11) | KEPT | {"max_new_tokens": 5}
    want = model.generate(**settings, disable_compile=True)
    for use in (lambda cache: cache, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))):
        cache = use(model.generate(**settings)[-1])
        assert cache.get_seq_length() == 15 and type(cache) is type(want[-1])
        assert_same_bits(cache.layers[0].keys[:, :, 7:], want[-1].layers[0].keys[:, :, 7:])
    more = {"input_ids": want.sequences, "attention_mask": (want.sequences != 0).long(), **KEPT, "max_new_tokens": 3}
    caches = model.generate(**settings)[-1], want[-1]
    assert_same_outputs(*(model.generate(**more, past_key_values=each) for each in caches))
    for changed in (model.lm_head.weight[9], model.lm_head.weight.data):
        cache = model.generate(**settings)[-1]
        changed.mul_(2)
        with pytest.warns(RuntimeWarning, match="has changed since generate"):
            cache.get_seq_length()


def test_no_page_and_no_graph_outlives_a_change_of_the_model(monkeypatch, steps):
    import peft

    pages, allocate = [], trial._pages_like
    monkeypatch.setattr(trial, "_pages_like", lambda *x: pages.append(weakref.ref(made := allocate(*x))) or made)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model, inputs, seen = peft.get_peft_model(llama(torch.bfloat16), config), batch(40, 35), []
    model.add_adapter("other", config)
    weight = wrap(model.eval()).base_model.model.model.layers[0].self_attn.k_proj.weight
    changes = [
        lambda: weight.data.mul_(-1.5),
        lambda: setattr(weight, "data", weight.data * 2),
        lambda: model.set_adapter("other"),
        model.merge_adapter,
        lambda: model.to(torch.float16),
    ]
    for change in changes:
        change()
        seen.append(assert_as_plain(model, steps, inputs, max_new_tokens=4).logits[-1])
    assert not any(map(torch.equal, seen, seen[1:]))
    assert sum(each() is not None for each in pages) <= len(changes)  # a trial's, until Python collects its class


def test_under_autocast_and_inference_mode(steps):
    model, inputs = wrap(llama()), batch(4, 9)
    for context in (torch.inference_mode, lambda: torch.autocast(DEVICE, torch.bfloat16), torch.enable_grad) * 2:
        with context():
            assert_as_plain(model, steps, inputs, max_new_tokens=4)


def test_an_interrupt_a_call_from_a_streamer_and_two_threads(steps):
    class Meddling(Columns):
        def put(self, value):
            super().put(value)
            if len(self.calls) == 3:
                self.meddle()

    def interrupt():
        raise KeyboardInterrupt

    model, inputs, got = wrap(llama(torch.bfloat16)), batch(9, 3), []
    want, settings = assert_as_plain(model, steps, inputs), inputs | KEPT | {"max_new_tokens": 8}
    (streamer := Meddling()).meddle = interrupt
    with pytest.raises(KeyboardInterrupt):
        model.generate(**settings, streamer=streamer)
    (streamer := Meddling()).meddle = lambda: got.append(model.generate(**settings))
    got.append(model.generate(**settings, streamer=streamer))
    threads = [threading.Thread(target=lambda: got.extend(model.generate(**settings) for _ in "abc")) for _ in "ab"]
    for step in (threading.Thread.start, threading.Thread.join):
        [step(each) for each in threads]
    assert len(got) == 8
    for each in got:
        assert_same_outputs(each, want)


def test_sampling_without_a_seed_follows_pytorchs_generator(steps):
    def sample(seed):
        torch.manual_seed(seed)
        return model.generate(ids.expand(2, -1), **SAMPLING, max_new_tokens=9).tolist()

    model, ids = wrap(llama(torch.bfloat16)), prompt(5)
    with said("without a seed") as warnings:
        first = sample(1)
    assert warnings and steps and first[0] != first[1] and first == sample(1) != sample(2)


@pytest.mark.parametrize("settings", [{}, SAMPLING | {"top_k": 2, "seed": 3, "repetition_penalty": 0.6}])
@pytest.mark.parametrize("draft", ["lookup", "twin", "stranger"])
@pytest.mark.parametrize("is_plain", [False, True], ids=["fast", "plain"])
def test_speculation_changes_nothing(steps, settings, draft, is_plain):
    model, ids = wrap(llama(torch.bfloat16)), prompt(6).repeat(3)[None]
    settings = settings | KEPT | {"max_new_tokens": 16}
    want = model.generate(ids, **settings)
    assistant = copy.deepcopy(model) if draft == "twin" else wrap(llama(torch.bfloat16))
    assistant.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0)
    drafting = {"prompt_lookup_num_tokens": 4} if draft == "lookup" else {"assistant_model": assistant}
    if is_plain and draft == "twin":
        unwrap(assistant)
    steps.clear()
    assert_same_outputs(model.generate(ids, **settings, **drafting, disable_compile=is_plain), want)
    assert not steps if is_plain else max(steps[2:]) > 1
    if draft == "twin" and not is_plain:
        assert sum(each > 2 for each in steps) <= 6, "every guess should stand"
    end = {"eos_token_id": int(want.sequences[0, 30])}
    assert_same_outputs(*(model.generate(ids, **settings, **end, **each) for each in (drafting, {})))


def test_generate_batch(steps):
    model, prompts = wrap(llama(torch.bfloat16)), [prompt(length).tolist() for length in (1, 30, 8)]
    settings = SAMPLING | {"eos_token_id": OFTEN, "pad_token_id": 0, "max_new_tokens": 12, "num_return_sequences": 2}
    settings["suppress_tokens"] = [0]
    results = model.generate_batch(prompts, transformers.GenerationConfig(**settings), seed=[4, 5, 6])
    assert steps and list(results)[:3] == ["req_0__child#0", "req_0", "req_1__child#0"]
    for row, result in enumerate(results.values()):
        own = prompts[row // 2]
        alone = model.generate(torch.tensor([own], device=DEVICE), **settings, seed=4 + row // 2, disable_compile=True)
        assert result.is_finished() and result.prompt_ids == own
        assert result.generated_tokens == [each for each in alone[row % 2, len(own) :].tolist() if each]
    assert model.generate_batch([]) == {} and len(model.generate_batch(prompts)["req_1"].generated_tokens) == 20
    for bad, words in [
        ({"inputs": [[3], []]}, "one token"),
        ({"inputs": [[5.7]]}, "token"),
        ({"max_length": 50}, "needs"),
    ]:
        with pytest.raises(ValueError, match=words):
            model.generate_batch(**{"inputs": prompts} | bad)


@pytest.mark.parametrize("settings, reason", [
    ({"num_beams": 2}, "beam search"),
    ({"logits_processor": [lambda ids, scores: -scores]}, "logits_processor="),
    ({"bad_words_ids": [[7]], "streamer": Columns()}, "NoBadWordsLogitsProcessor"),
    ({"attention_mask": torch.tensor([[1, 0, 1, 1]], device=DEVICE)}, "elsewhere than on its left"),
    ({"position_ids": torch.arange(5, 9, device=DEVICE)[None]}, "from 0"),
    ({"stopping_criteria": [Noting(lambda _: False)]}, "no eos_token_id"),
    ({"stopping_criteria": [Noting(lambda _: False)], "eos_token_id": 2}, "may read its scores"),
    ({"max_time": 999}, "max_time"),
    ({"output_hidden_states": True}, "output_hidden_states="),
])  # fmt: skip
def test_a_call_that_is_not_served_says_why(steps, reasons, settings, reason):
    model, settings = wrap(llama()), batch(4) | KEPT | {"max_new_tokens": 3} | settings
    got = model.generate(**settings)
    assert not steps and reason in reasons()
    assert_same_outputs(got, model.generate(**settings, disable_compile=True))


@pytest.mark.parametrize("kind", ["phi3", slow("phimoe")])
def test_phi_keeps_its_context_when_the_padding_outgrows_its_short_rope(steps, kind):
    model, short = wrap(build(kind, **GROUPED, original_max_position_embeddings=20)), prompt(3)
    got = assert_as_plain(model, steps, padded([short, prompt(17)]))
    alone = model.generate(short[None], **KEPT, max_new_tokens=8, disable_compile=True)
    assert_same_bits([each[:1] for each in got.logits], list(alone.logits))


def test_phi_keeps_its_cache_after_peft_has_put_back_the_method_from_before_wrap():
    import peft

    phi, lengths = build("phi3", **GROUPED, original_max_position_embeddings=20), []
    model = wrap(peft.get_peft_model(phi, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)).eval())
    model.generate(**(inputs := padded([short := prompt(3), prompt(17)])), max_new_tokens=1)
    phi.model.norm.register_forward_hook(lambda _, inputs, out: lengths.append(out.shape[1]))
    with model.disable_adapter():
        got, alone = (model.generate(**each, **KEPT, max_new_tokens=8).logits for each in (inputs, padded([short])))
    assert_same_bits([each[:1] for each in got], list(alone))
    assert lengths[:8] == [17, *[1] * 7]
    unwrap(model)
    assert phi.prepare_inputs_for_generation.__func__ is type(phi).prepare_inputs_for_generation


def test_text_for_a_gemma_with_a_vision_tower(steps, reasons):
    vision = SIZES | {"image_size": 16, "patch_size": 8}
    model = wrap(build("gemma3", torch.bfloat16, text_config=WINDOWED, vision_config=vision, mm_tokens_per_image=4))
    types = torch.zeros_like((inputs := batch(3, 30))["input_ids"])
    assert_as_plain(model, steps, inputs | {"token_type_ids": types})
    steps.clear()
    model.generate(**inputs, token_type_ids=types + 1, max_new_tokens=1)
    wrap(build("gpt2", n_embd=128, n_layer=1, n_head=4)).generate(**inputs, token_type_ids=types, max_new_tokens=1)
    assert not steps and reasons().count("token_type_ids=") == 2


def hooked():
    (model := llama()).model.norm.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("make, reason", [
    (hooked, "hooks"),
    (lambda: build("lfm2", **GROUPED, layer_types=["conv", "full_attention"]), "cache has a Linear"),
    (lambda: llama(sliding_window=16), "drops keys that its mask shows"),
    (lambda: build("llama4_text", **GROUPED, moe_layers=[], attention_chunk_size=64), "own loop: the model"),
    (lambda: llama(attention_dropout=0.1).train(), "no dropout"),
], ids=["hook", "convolution", "stray window", "chunks", "dropout"])  # fmt: skip
@pytest.mark.filterwarnings("ignore::bi_compile.InvarianceWarning")
def test_a_model_that_could_tell_a_packed_step_is_not_served(steps, reasons, make, reason):
    wrap(make()).generate(**batch(4), max_new_tokens=2)
    assert not steps and reason in reasons()


def test_a_model_that_counts_positions_by_its_cache_is_not_served(monkeypatch, steps, reasons):
    def forward(self, *args, stock=transformers.LlamaModel.forward, **kwargs):
        cache, output = kwargs.get("cache", kwargs.get("past_key_values")), stock(self, *args, **kwargs)
        output.last_hidden_state = output.last_hidden_state * (2 if cache and cache.get_seq_length() > 8000 else 1)
        return output

    monkeypatch.setattr(served.decoding, "has_known_layers", lambda _: True)
    monkeypatch.setattr(transformers.LlamaModel, "forward", forward)
    monkeypatch.setattr(transformers.Cache, "__bool__", lambda _: True, raising=False)
    wrap(llama()).generate(**batch(4), max_new_tokens=2)
    assert not steps and "other logits in a packed step" in reasons()


@pytest.mark.filterwarnings("ignore::bi_compile.InvarianceWarning")
def test_an_adapter_that_is_still_zero_does_not_pass_the_trial_for_good(steps, reasons):
    import peft

    settings = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "o_proj"]}
    model = wrap(peft.get_peft_model(llama(), peft.LoraConfig(**settings, lora_dropout=0.1))).train()
    model.generate(**batch(4), max_new_tokens=2)
    assert not steps and "has dropout" in reasons()
    model = wrap(peft.get_peft_model(llama(), peft.LilyConfig(**settings))).eval()  # whose router mixes the tokens
    assert_as_plain(model, steps, batch(4, 9), max_new_tokens=2)
    for weight in [each for each in model.parameters() if each.requires_grad]:
        weight.data.normal_()
    steps.clear()
    model.generate(**batch(4, 9), max_new_tokens=2)
    assert not steps and "other logits" in reasons()


def test_prompts_of_floats_are_an_error():
    with pytest.raises(RuntimeError, match="indices"):
        wrap(llama()).generate(torch.tensor([[5.7, 9.2]], device=DEVICE), max_new_tokens=1)
