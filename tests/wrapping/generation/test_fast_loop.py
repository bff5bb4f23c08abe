"""The fast loop gives what transformers' own loop gives, bit for bit."""

import copy
import pickle
import threading
import weakref

import pytest
import torch
import transformers
from fast_loop import CAPPED, KEPT, OFTEN, SAMPLING, SINKS, Columns, assert_as_plain, assert_same_outputs, batch
from support import DEVICE, assert_same_bits, slow
from tiny_models import GROUPED, TEXT, WINDOWED, build, llama, prompt, said

from bi_compile import unwrap, wrap
from bi_compile.wrapping.generation import trial

LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}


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
