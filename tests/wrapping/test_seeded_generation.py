"""`generate(do_sample=True, seed=...)` on a wrapped model."""

import pytest
import torch
import transformers
from support import assert_same_bits
from tiny_models import build, llama, padded, prompt, wrap

from bi_compile import InvarianceWarning, sample

SETTINGS = {"temperature": 0.3, "top_k": 40, "top_p": 0.9, "min_p": 0.05}


def generate(model, inputs, steps=5, **arguments):
    recording = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
    return model.generate(**inputs, max_new_tokens=steps, **{"do_sample": True} | SETTINGS | arguments, **recording)


def completions(*args, **kwargs):
    result = generate(*args, **kwargs)
    return result.sequences[:, -len(result.logits) :].tolist()


def test_a_request_draws_what_sample_draws_wherever_it_stands(without_inductor):
    model, prompts = wrap(llama()), [prompt(9), prompt(30), prompt(4)]
    result = generate(model, padded(prompts), seed=[1, 2, 3])
    tokens = result.sequences[:, 30:]
    for step, logits in enumerate(result.logits):
        position = [9 + step, 30 + step, 4 + step]
        assert tokens[:, step].tolist() == sample(logits, seed=[1, 2, 3], position=position, **SETTINGS).tolist()
    assert model.compute_transition_scores(result.sequences, result.scores, normalize_logits=True).isfinite().all()

    alone = generate(model, padded(prompts[2:]), seed=3)
    assert alone.sequences[0, 4:].tolist() == tokens[2].tolist()
    assert_same_bits([each[0] for each in alone.scores], [each[2] for each in result.scores])
    resumed = {"input_ids": alone.sequences[:, :6].clone()}
    assert completions(model, resumed, steps=3, seed=torch.tensor([3])) == tokens[2:, 2:].tolist()
    assert completions(model, padded(prompts), seed=[1, 2, 3], renormalize_logits=True) == tokens.tolist()

    several = completions(model, padded(prompts), seed=[1, 2, 3], num_return_sequences=3)
    assert several[::3] == tokens.tolist()
    assert len(set(map(tuple, several))) == 9
    assert completions(model, padded(prompts[2:]), seed=3, num_return_sequences=2) == several[6:8]


def test_a_prompt_of_embeddings_counts_too(only_dynamo):
    model = wrap(llama())
    for inputs in (padded([prompt(7), prompt(7)]), padded([prompt(3), prompt(7)])):
        want = completions(model, inputs, seed=[4, 5])
        inputs["inputs_embeds"] = model.model.embed_tokens.weight[inputs.pop("input_ids")]
        assert completions(model, inputs, seed=[4, 5]) == want


def test_an_encoder_decoder_counts_the_decoders_tokens(only_dynamo):
    sizes = {"d_model": 32, "d_ff": 32, "num_layers": 1, "num_heads": 1, "decoder_start_token_id": 0}
    model = wrap(build("t5", auto=transformers.AutoModelForSeq2SeqLM, vocab_size=500, **sizes))
    result = generate(model, padded([prompt(3), prompt(8)], "right"), steps=1, seed=[8, 9], temperature=5.0)
    want = sample(result.logits[0], seed=[8, 9], position=1, **SETTINGS | {"temperature": 5.0})
    assert result.sequences[:, 1].tolist() == want.tolist()


def test_what_a_seed_cannot_serve_is_named(only_dynamo):
    model, inputs = wrap(llama()), padded([prompt(5)])
    for wrong, words in (
        ({"seed": [1, 2]}, "seed must be one number or 1"),
        ({"seed": 1, "num_beams": 2}, "beam sample"),
    ):
        with pytest.raises(ValueError, match=words):
            generate(model, inputs, **wrong)


def test_sampling_without_a_seed_warns_once(only_dynamo):
    model, inputs = wrap(llama()), padded([prompt(5)])
    with pytest.warns(InvarianceWarning, match="without a seed") as caught:
        for _ in range(2):
            generate(model, inputs, steps=1)
    assert [each.category for each in caught].count(InvarianceWarning) == 1
