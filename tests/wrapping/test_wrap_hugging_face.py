"""`wrap` on every road into a Hugging Face model."""

import copy
import random
from pathlib import Path

import pytest
import torch
import transformers
from support import DEVICE, assert_same_bits, changed, python, rewritten, slow
from tiny_models import (
    SIZES,
    TEXT,
    TEXTS,
    build,
    keep_the_cache,
    llama,
    padded,
    prompt,
    run_uncompiled,
    tokenizer,
    wrap,
)
from torch._dynamo.utils import counters

from bi_compile import InvarianceWarning, set_batch_invariant_mode, unwrap
from bi_compile.wrapping.hugging_face.caches import cache_parameter
from bi_compile.wrapping.regions import Region

bert = {"kind": "bert", "auto": transformers.AutoModel, **TEXT}


def generate(model, prompts, steps=6, side="left", **arguments):
    inputs = padded(prompts, side) | {"max_new_tokens": steps, "do_sample": False}
    return model.generate(**inputs, return_dict_in_generate=True, output_logits=True, output_scores=True, **arguments)


def logits(result, row=0):
    return torch.stack(result.logits, 1)[row]


def crowds(needle, count):
    """The needle at a random place in random batches of mixed lengths."""
    rng = random.Random(0)
    for _ in range(count):
        prompts = [prompt(rng.randint(2, 120)) for _ in range(rng.randint(0, 12))]
        place = rng.randint(0, len(prompts))
        yield [*prompts[:place], needle, *prompts[place:]], place


@pytest.mark.slow
def test_a_needle_has_one_completion_where_stock_has_several():
    model, needle = llama(torch.bfloat16, initializer_range=0.15, num_hidden_layers=2), prompt(70)
    model.lm_head.weight += 30 * torch.randn(128, device=DEVICE)  # a shared part brings the logits close to ties

    def completions():
        tokens, logprobs = set(), set()
        for prompts, place in crowds(needle, 12):
            result = generate(model, prompts, steps=100)
            tokens.add(tuple(result.sequences[place, -100:].tolist()))
            logprobs.add(logits(result, place).cpu().log_softmax(-1).numpy().tobytes())
        return len(tokens), len(logprobs)

    assert min(completions()) > 1
    wrap(model)
    assert completions() == (1, 1)


def test_a_needle_has_one_short_completion_through_inductor():
    """Without a cache, every step is one graph, if no batch has a single row."""
    model, needle = llama(hidden_size=32, intermediate_size=32, num_attention_heads=2), prompt(20)

    def completions():
        runs = (
            (generate(model, [*each, prompt(2)], steps=2, use_cache=False), place) for each, place in crowds(needle, 6)
        )
        return len({logits(result, place).cpu().numpy().tobytes() for result, place in runs})

    assert completions() > 1
    counters.clear()
    wrap(model)
    assert completions() == 1
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.slow
def test_caches_chunks_and_a_scoring_pass_agree(without_inductor):
    model, prompts = wrap(llama()), [prompt(9), prompt(30)]
    result = generate(model, prompts)
    for way in ({"cache_implementation": "static"}, {"prefill_chunk_size": 8}):
        assert_same_bits(generate(model, prompts, **way, disable_compile=True).logits, result.logits, way)
    mask = torch.nn.functional.pad(padded(prompts)["attention_mask"], (0, 6), value=1)
    assert_same_bits(model(result.sequences, mask).logits[0, -7:-1], logits(result))


def test_beam_scores_ignore_the_batch(without_inductor):
    model, prompts = wrap(llama(vocab_size=501)), [prompt(9), prompt(30), prompt(4)]
    alone, together = (generate(model, each, num_beams=3) for each in (prompts[2:], prompts))
    assert together.sequences[2, -6:].tolist() == alone.sequences[0, -6:].tolist()
    assert_same_bits(together.sequences_scores[2:], alone.sequences_scores)
    assert_same_bits(together.scores[0][6:], rewritten(lambda x: x.log_softmax(-1))(together.logits[0][6:]))


@pytest.mark.slow
def test_an_encoder_decoder_compiles_its_encoder_too(without_inductor):
    sizes = {"d_model": 128, "d_ff": 320, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
    model = build("t5", auto=transformers.AutoModelForSeq2SeqLM, vocab_size=500, **sizes)
    prompts = [prompt(3), prompt(60)]

    def both():
        return (logits(generate(model, each, side="right", min_new_tokens=6)) for each in (prompts[:1], prompts))

    assert changed(*both()) > 0
    wrap(model)
    assert_same_bits(*both())
    scored = model(**padded(prompts, "right"), decoder_input_ids=torch.zeros(2, 1, dtype=torch.long, device=DEVICE))
    assert_same_bits(scored.logits[0], next(both())[:1])
    assert scored.past_key_values.get_seq_length() == 1


def test_a_decoder_inside_another_module_gets_its_positions(without_inductor):
    class Embedder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder = llama().model

        def forward(self, input_ids, attention_mask):
            return self.decoder(input_ids, attention_mask, use_cache=False).last_hidden_state[:, -1]

    model, prompts = wrap(Embedder()), [prompt(5), prompt(40)]
    assert_same_bits(model(**padded(prompts))[0], model(**padded(prompts[:1]))[0])


def test_clip_text_features(without_inductor):
    text = TEXT | {"eos_token_id": 499}
    model = build("clip", auto=transformers.AutoModel, text_config=text, vision_config=SIZES)
    prompts = [torch.cat([prompt(length) % 400 + 3, prompt(1) * 0 + 499]) for length in (4, 50, 9)]

    def both():
        return (model.get_text_features(**padded(each, "right")).pooler_output[0] for each in (prompts[:1], prompts))

    assert changed(*both()) > 0
    wrap(model)
    assert_same_bits(*both())


def test_a_pipeline(without_inductor):
    model = build(**bert)
    pipe = transformers.pipeline("feature-extraction", model=model, tokenizer=tokenizer(), device=DEVICE)

    def both():
        return (pipe(texts, batch_size=3, return_tensors=True)[0][0, :4] for texts in (TEXTS[:1], TEXTS))

    assert changed(*both()) > 0
    wrap(pipe.model)
    assert_same_bits(*both())


@pytest.mark.slow
def test_sentence_transformers(without_inductor, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    build("bert", auto=transformers.AutoModelForSequenceClassification, **TEXT, num_labels=1).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    encoder, ranker = library.SentenceTransformer(str(tmp_path)), library.CrossEncoder(str(tmp_path))

    def results(texts):
        embeddings = encoder.encode(texts, normalize_embeddings=True, convert_to_tensor=True)
        return embeddings[0], ranker.predict([(text, text) for text in texts], convert_to_tensor=True)[0]

    assert changed(results(TEXTS[:1])[0], results(TEXTS)[0]) > 0
    wrap(encoder), wrap(ranker)
    assert_same_bits(results(TEXTS), results(TEXTS[:1]))


@pytest.mark.slow
def test_200_random_shapes_take_two_graphs_for_a_decoder(without_inductor):
    counters.clear()
    model = wrap(llama())
    for prompts, _ in crowds(prompt(2), 200):
        generate(model, prompts, steps=3)
    assert counters["stats"]["unique_graphs"] == 2


def test_200_random_shapes_take_one_graph_for_an_encoder(only_dynamo):
    model = wrap(build(**bert))
    for prompts, _ in crowds(prompt(2), 200):
        model(**padded(prompts, "right"))
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.slow
def test_a_second_process_starts_from_the_warm_cache():
    program = """
import torch, tiny_models as tiny
torch.manual_seed(0)
with torch.no_grad():
    logits = tiny.wrap(tiny.llama())(**tiny.padded([tiny.prompt(5), tiny.prompt(9)])).logits
print(logits.view(torch.int32).sum().item(), torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""
    first, second = (python(program, Path(__file__).parents[1]) for _ in range(2))
    assert second == [first[0], "1"]


def test_hidden_states_can_be_asked_for(only_dynamo):
    model, inputs = llama(), padded([prompt(8)])
    got = wrap(copy.deepcopy(model))(**inputs, output_hidden_states=True).hidden_states
    torch.testing.assert_close(got, model(**inputs, output_hidden_states=True).hidden_states)


def test_a_model_that_has_recorded_before_wrap_records_each_layer_once(monkeypatch):
    run_uncompiled(monkeypatch)
    model, inputs = llama(), padded([prompt(8)]) | {"output_hidden_states": True}
    assert len(model(**inputs).hidden_states) == len(wrap(model)(**inputs).hidden_states) == 2


def test_saving_and_copying(without_inductor, tmp_path):
    model, inputs = wrap(llama()), padded([prompt(3), prompt(8)])
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert_same_bits(loaded.state_dict(), model.state_dict())
    assert_same_bits(copy.deepcopy(model)(**inputs).logits, model(**inputs).logits)
    assert changed(model(**inputs).logits, unwrap(model)(**inputs).logits) > 0


def test_what_would_void_the_guarantee_is_refused_by_name():
    model = llama()
    model.config._attn_implementation = "flash_attention_2"
    with pytest.raises(ValueError, match="flash_attention_2"):
        wrap(model)
    model = wrap(llama())
    model.set_attn_implementation("flex_attention")
    with pytest.raises(ValueError, match="flex_attention"):
        model(**padded([prompt(3)]))
    model = build("mixtral", **TEXT, num_key_value_heads=2, num_local_experts=2)
    model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match="experts_implementation='eager'"):
        wrap(model)


@pytest.mark.parametrize("is_decoder, settings", [
    (True, {"no_repeat_ngram_size": 1, "min_length": 5, "eos_token_id": 7}),
    (True, {"encoder_no_repeat_ngram_size": 1}),
    (True, {"encoder_repetition_penalty": 2.0}),
    (False, {"encoder_no_repeat_ngram_size": 1}),
    (False, {"encoder_repetition_penalty": 2.0}),
])  # fmt: skip
def test_settings_that_read_the_prompt_ignore_its_padding(is_decoder, settings):
    sizes = {"vocab_size": 500, "d_model": 32, "d_ff": 32, "num_layers": 1, "decoder_start_token_id": 1}
    model = llama() if is_decoder else build("t5", auto=transformers.AutoModelForSeq2SeqLM, **sizes)
    prompts, side = [prompt(3), prompt(9)], "left" if is_decoder else "right"
    wrap(model, compile=False)
    results = (generate(model, each, 2, side, disable_compile=True, **settings) for each in (prompts[:1], prompts))
    assert_same_bits(*(torch.stack(each.scores, 1)[0] for each in results))


def test_what_counts_the_padding_is_corrected_or_named(only_dynamo):
    model, prompts = wrap(llama()), [prompt(3), prompt(9)]
    result = generate(model, prompts, steps=1, repetition_penalty=2.0)
    assert (result.scores[0] != result.logits[0])[0].nonzero()[:, 0].tolist() == sorted(set(prompts[0].tolist()))
    with pytest.warns(InvarianceWarning, match="forced_bos_token_id counts the padding"):
        generate(model, prompts, steps=1, forced_bos_token_id=2)
    ids, mask = (padded(prompts)[name] for name in ("input_ids", "attention_mask"))
    with pytest.warns(InvarianceWarning, match="min_length counts the padding"):
        model.generate(inputs_embeds=model.model.embed_tokens(ids), attention_mask=mask, min_length=5, max_new_tokens=1)
    sizes = {"num_key_value_heads": 2, "num_local_experts": 2, "intermediate_size_mlp": 32, "no_rope_layers": [0]}
    with pytest.warns(InvarianceWarning, match="attn_temperature_tuning.*8192"):
        wrap(build("llama4_text", **TEXT, **sizes))


def test_a_log_message_does_not_break_the_graph(only_dynamo):
    logger = transformers.logging.get_logger("transformers.tests")

    class Talks(torch.nn.Module):
        def forward(self, x):
            logger.warning_once("padding the input")
            return x + 1

    assert wrap(Talks())(torch.zeros(1)).item() == 1


@pytest.mark.gpu
def test_a_static_cache_decodes_under_cuda_graphs_with_a_users_hook_too():
    model, prompts = wrap(llama(torch.bfloat16)), [prompt(9), prompt(30)]
    model.lm_head.register_forward_hook(lambda module, inputs, output: output * 2)
    want = generate(model, prompts).logits
    counters.clear()
    for _ in range(2):
        assert_same_bits(generate(model, prompts, cache_implementation="static").logits, want)
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert any(torch._inductor.cudagraph_trees.get_manager(0).roots.values())


def kept(model, **arguments):
    asking = {"output_hidden_states": True, "output_attentions": True, "cache_implementation": "static"}
    result = generate(
        model, [torch.arange(3, 9, device=DEVICE), torch.arange(3, 6, device=DEVICE)], **asking | arguments
    )
    return result.logits, result.hidden_states, result.attentions


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_what_generate_keeps_outlasts_the_replays_of_a_cuda_graph(mode):
    model = llama(torch.bfloat16, attn_implementation="eager")
    model.lm_head.register_forward_hook(lambda *_: None)  # so that Dynamo makes the whole step one graph
    want = kept(wrap(model), disable_compile=True)
    first, second = kept(wrap(model, mode=mode)), kept(model)
    assert_same_bits([first, second], [want, want])
    assert any(torch._inductor.cudagraph_trees.get_manager(0).roots.values())


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_generate_copies_what_a_replay_overwrites_and_nothing_else(monkeypatch, mode):
    @set_batch_invariant_mode()
    def run(region, _, function, args, kwargs):
        if not region.options.get("triton.cudagraphs") or getattr(function, "__self__", None) is not model:
            return function(*args, **kwargs)
        for tensor in pool:
            tensor.fill_(torch.nan)
        output = function(*args, **kwargs)
        pool.extend([output.logits, *(output.hidden_states or ()), *(output.attentions or ())])
        return output

    keep_the_cache(monkeypatch)
    model, pool, config = llama(attn_implementation="eager"), [], transformers.CompileConfig()
    config._compile_all_devices = True
    monkeypatch.setattr(Region, "compile_and_run", run)
    monkeypatch.setattr("bi_compile.wrapping.hugging_face.decoding.can_be_replayed", lambda *_: False)
    want = kept(wrap(model), disable_compile=True)
    assert_same_bits(kept(wrap(model, mode=mode), compile_config=config), want)
    assert len(pool) == 5 * 4
    call = model.get_compiled_call(config)
    inputs = {"input_ids": prompt(1)[None], cache_parameter(model): transformers.DynamicCache()}
    assert call(**inputs, return_dict=True).logits is pool[-1]
    assert call(**inputs).logits is not pool[-1]


@pytest.mark.parametrize("kind", ["xlm", "flaubert"])
@pytest.mark.parametrize("traced", [False, slow(True)])
def test_a_model_that_is_given_its_cached_tokens_again_generates(request, monkeypatch, kind, traced):
    request.getfixturevalue("only_dynamo") if traced else run_uncompiled(monkeypatch)
    auto = transformers.AutoModelForCausalLM if kind == "xlm" else transformers.AutoModelForMaskedLM
    model = build(kind, auto=auto, vocab_size=500, emb_dim=32, n_layers=1, n_heads=2, causal=True)
    prompts = [prompt(7), prompt(7)]
    want = generate(model, prompts, steps=3).logits
    torch.testing.assert_close(generate(wrap(model), prompts, steps=3).logits, want)


def test_the_manager_of_continuous_batching_is_refused_before_it_starts():
    model, ids = wrap(llama()), prompt(4)[None]
    for start in (
        lambda: model.generate(ids, max_new_tokens=2, cache_implementation="paged"),
        lambda: model.continuous_batching_context_manager().__enter__(),
        copy.deepcopy(model).init_continuous_batching,
    ):
        with pytest.raises(ValueError, match="cannot serve continuous batching"):
            start()
    assert model.config._attn_implementation == "sdpa"
    assert "init_continuous_batching" not in vars(unwrap(model))


@pytest.mark.slow
def test_a_manager_that_is_older_than_wrap_fails_its_requests():
    model, sizes = llama(), {"num_blocks": 4, "max_batch_tokens": 16, "use_cuda_graph": False}
    manager = model.init_continuous_batching(
        transformers.GenerationConfig(max_new_tokens=2, eos_token_id=1), transformers.ContinuousBatchingConfig(**sizes)
    )
    if model.config._attn_implementation != "sdpa":
        pytest.skip("this release has switched to an attention that wrap refuses")
    wrap(model)
    manager.start()
    manager.add_request([3, 4, 5])
    result = manager.get_result(timeout=60)
    manager.stop(timeout=10)
    assert "cannot serve continuous batching" in result.error


def test_a_penalty_ignores_the_pads_of_a_prompt_that_is_given_as_embeddings(only_dynamo):
    model, mask = wrap(llama()), torch.tensor([[0, 0, 1, 1]], device=DEVICE)
    config, scores = transformers.GenerationConfig(repetition_penalty=2.0), torch.ones(1, 5, device=DEVICE)
    processors = model._get_logits_processor(config, 0, model_kwargs={"attention_mask": mask})
    assert processors(torch.tensor([[3, 4]], device=DEVICE), scores).tolist() == [[1, 1, 1, 0.5, 0.5]]


@pytest.mark.parametrize("setting", [{"forced_bos_token_id": 1}, {"bad_words_ids": [[5, 7]]}], ids=str)
def test_a_setting_that_looks_at_a_short_prompts_length_is_warned_about(only_dynamo, setting):
    with pytest.warns(InvarianceWarning, match=next(iter(setting))):
        generate(wrap(llama()), [prompt(1), prompt(4)], steps=1, **setting)


def test_a_model_may_override_how_its_processors_are_built(only_dynamo):
    class Overriding(transformers.LlamaForCausalLM):
        def _get_logits_processor(self, *args, **kwargs):
            return super()._get_logits_processor(*args, **kwargs)

    model = wrap(Overriding(llama().config).to(DEVICE).eval())
    assert generate(model, [prompt(3)], steps=1).sequences.shape == (1, 4)


def test_paligemma_counts_positions_from_one():
    vision = {"model_type": "siglip_vision_model", "image_size": 14, **SIZES}
    text = {"model_type": "gemma", "num_key_value_heads": 4, **TEXT}
    model = build("paligemma", auto=transformers.AutoModelForImageTextToText, text_config=text, vision_config=vision)
    _, filled = wrap(model).forward.inputs.with_positions((), padded([prompt(2), prompt(3)]))
    assert filled["position_ids"].tolist() == [[1, 1, 2], [1, 2, 3]]
