"""What lm-evaluation-harness does around a model, on tiny random ones. In each case the stock harness fails."""

import logging
import types

import peft
import pytest
import tokenizers
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM
from tiny_models import build, llama, said, wrap

from bi_compile import is_batch_invariant_mode_enabled, unwrap
from bi_compile.wrapping import harness

TEXTS = ["5 6 7 8 9 10 11 12 13", "20 21", "30 31 32 33", "40 41"]
BART = {"vocab_size": 500, "d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 0, "init_std": 0.3}


def harness_for(model=None, **arguments):
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    vocabulary = {word: token for token, word in enumerate([*special.values(), *map(str, range(3, 500))])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    return HFLM(model or llama(eos_token_id=2, initializer_range=0.3), tokenizer=words, max_length=64, **arguments)


def generated(lm, batch_size, texts=TEXTS, repeats=1, **settings):
    lm.batch_size_per_gpu, settings = batch_size, {"max_gen_toks": 8} | settings
    requests = [Instance("generate_until", {}, (text, settings), 0, ("task", i, 1)) for i, text in enumerate(texts)]
    return lm.generate_until([each for each in requests for _ in range(repeats)])


def assert_wrap_gives_the_texts_of_a_batch_of_one(lm, *texts, **settings):
    alone = generated(lm, 1, *texts, **settings)
    assert generated(lm, 4, *texts, **settings) != alone
    wrap(lm.model, compile=False)
    with said() as messages:
        assert [generated(lm, size, *texts, **settings) for size in (1, 4, "auto")] == [alone] * 3
    assert not messages


@pytest.mark.parametrize("end", [2, None])
@pytest.mark.parametrize("disable_compile", [False, True])
def test_a_row_does_not_run_past_its_stop(end, disable_compile, caplog):
    lm = harness_for(llama(eos_token_id=end, initializer_range=0.3))
    first, second, third = generated(lm, 1)[1].split()[1:4]
    until = [f"{first} {second} {third}", f" {second}"]
    with caplog.at_level(logging.INFO, "bi_compile"):
        assert_wrap_gives_the_texts_of_a_batch_of_one(lm, until=until, disable_compile=disable_compile)
    assert ("takes transformers' own loop" in caplog.text) == (disable_compile or end is None)


def test_max_length_does_not_count_the_padding():
    assert_wrap_gives_the_texts_of_a_batch_of_one(harness_for(), max_length=14)


def test_a_text_gets_its_first_token_whatever_the_longest_begins_with():
    assert_wrap_gives_the_texts_of_a_batch_of_one(harness_for(), [f"<s> {TEXTS[0]}", *TEXTS[1:]])


def test_beams_stop_as_they_do_alone():
    assert_wrap_gives_the_texts_of_a_batch_of_one(harness_for(), num_beams=3, until=["7 "], max_gen_toks=16)


def test_an_encoder_decoder_gets_no_left_padding_and_its_own_limit():
    model = build("bart", auto=transformers.AutoModelForSeq2SeqLM, **BART)
    assert_wrap_gives_the_texts_of_a_batch_of_one(harness_for(model))


def test_samples_follow_the_seed_of_the_harness_and_repeats_differ():
    lm, settings = harness_for(wrap(llama(eos_token_id=2), compile=False)), {"repeats": 2, "temperature": 1.0}
    alone = generated(lm, 1, TEXTS * 2, **settings)
    assert len(set(alone)) == 16
    assert generated(lm, 3, TEXTS * 2, **settings) == alone
    assert generated(lm, 4, TEXTS[:2], **settings) == alone[:4]
    torch.manual_seed(1)
    assert not set(generated(lm, 4, **settings)) & set(alone)


def test_a_seed_of_the_task_goes_to_generate_as_it_is():
    lm = harness_for(wrap(llama(eos_token_id=2), compile=False))
    ids = lm.tok_batch_encode(TEXTS[1:2])[0].to(lm.device)
    want = lm.model.generate(ids, do_sample=True, seed=7, max_new_tokens=8)[0, ids.shape[1] :]
    assert generated(lm, 4, temperature=1.0, seed=7)[1] == lm.tok_decode(want)


def scored(lm):
    return lm.loglikelihood([Instance("loglikelihood", {}, (text, " 7 8"), 0) for text in TEXTS])


@pytest.mark.parametrize("kind", ["compiled", "adapter", "autocast"])
def test_other_forms_of_the_model_keep_their_answers(kind):
    model = llama(eos_token_id=2)
    if kind == "adapter":
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    lm = harness_for(model, mixed_precision_dtype="bfloat16" if kind == "autocast" else None)

    def answers(batch_size):
        return generated(lm, batch_size, temperature=1.0), scored(lm)

    assert answers(1) != answers(4)
    with said() as messages:
        wrap(lm.model, compile=False)
        alone = answers(1)
        wrap(lm.model, compile=kind == "compiled")
        assert answers(4) == alone
    assert not messages


def test_only_the_log_softmax_around_a_wrapped_model_is_ours(monkeypatch):
    def log_softmax(*args, stock=torch.nn.functional.log_softmax, **kwargs):
        seen.append(is_batch_invariant_mode_enabled())
        return stock(*args, **kwargs)

    lm, seen = harness_for(batch_size=4), []
    monkeypatch.setattr(torch.nn.functional, "log_softmax", log_softmax)
    for change in (lambda model: wrap(model, compile=False), unwrap):
        change(lm.model)
        scored(lm)
    assert seen == [True, False]


def test_auto_on_a_cpu_tries_no_batch_and_keeps_the_logits_small(monkeypatch):
    lm, sizes = harness_for(wrap(llama().cpu(), compile=False), batch_size="auto"), []
    monkeypatch.setattr(harness, "MOST_LOGITS", 2 * 12 * 500)
    lm.model.register_forward_hook(lambda _, __, output: sizes.append(len(output.logits)))
    scored(lm)
    assert sizes == [2, 2]


def test_the_cache_of_a_stock_run_is_not_read(tmp_path):
    lm, path = harness_for(), str(tmp_path / "answers.db")
    stock = scored(CachingLM(lm, path))
    wrap(lm.model, compile=False)
    assert scored(CachingLM(lm, path)) == scored(lm) != stock


def test_a_release_with_other_methods_gets_a_warning():
    kind = type("HFLM", (), {"loglikelihood": lambda _: 1, "generate_until": lambda _: 2, "model": wrap(llama())})
    harness._switch_the_model(types.SimpleNamespace(HFLM=kind))
    with said("does not know this release") as messages:
        assert kind().loglikelihood() == 1
    assert len(messages) == 1
