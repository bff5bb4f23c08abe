"""Left padding in the models whose recurrences work in chunks."""

import pytest
import torch
from recurrent_models import MODELS, lasting
from support import assert_same_bits, changed, compiled
from tiny_models import build, padded, prompt, said, wrap

import bi_compile
from bi_compile.wrapping.hugging_face.caches import cache_parameter

MAIN = ["mamba2", "qwen3_5_text"]
GREEDY = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}


def logits(model, prompts, **settings):
    return torch.stack(model.generate(**padded(prompts), **GREEDY, **settings).logits, 1)


@pytest.mark.parametrize(
    "kind", [each if each in MAIN else pytest.param(each, marks=pytest.mark.slow) for each in MODELS]
)
def test_a_request_has_its_logits_alone_in_a_left_padded_batch(kind):
    model, prompts = lasting(kind), [prompt(length) for length in (70, 141, 1, 64)]
    stock = logits(model, prompts)
    with said() as messages:
        together = logits(wrap(model, compile=False), prompts)
        assert_same_bits(torch.cat([logits(model, [each]) for each in prompts]), together)
    assert not messages
    assert (together - stock).norm() < 1e-4 * stock.norm()
    assert changed(logits(bi_compile.unwrap(model), prompts[:1]), stock[:1]) > 0


@pytest.mark.parametrize("kind", MAIN)
def test_a_row_without_pads_keeps_the_bits_of_the_librarys_steps(kind, monkeypatch):
    model, prompts = wrap(lasting(kind, torch.bfloat16), compile=False), [prompt(70), prompt(141)]
    ours = logits(model, prompts)
    monkeypatch.setattr("bi_compile.switches.is_ours", lambda: False)
    assert_same_bits(logits(model, prompts)[1], ours[1])


@pytest.mark.parametrize("kind", MAIN)
def test_an_inputs_gradient_ignores_left_padding(kind):
    def gradient(rows):
        batch = padded(rows)
        x = model.get_input_embeddings()(batch.pop("input_ids")).detach().requires_grad_()
        with torch.enable_grad():
            model(inputs_embeds=x, **batch, use_cache=False).logits[0, -70:, 7].sum().backward()
        return x.grad[0, -70:]

    model, prompts = wrap(lasting(kind), compile=False), [prompt(70), prompt(141)]
    assert_same_bits(gradient(prompts[:1]), gradient(prompts))


def test_a_prefill_in_chunks_is_named_if_they_count_pads():
    model, prompts = wrap(lasting("qwen3_5_text"), compile=False), [prompt(7), prompt(10)]
    with said("prefill_chunk_size") as messages:
        logits(model, prompts[:1], prefill_chunk_size=4)
        assert not messages
        logits(model, prompts, prefill_chunk_size=4)
    assert len(messages) == 1


@pytest.mark.parametrize("road", [lambda model: wrap(model, compile=False), compiled], ids=["wrap", "compile"])
def test_a_bias_that_lets_pads_reach_the_scan_is_named(road, only_dynamo):
    with said("chunked scan") as messages:
        road(build("mamba2", **MODELS["mamba2"], use_bias=True))(**padded([prompt(7), prompt(10)]), use_cache=False)
    assert len(messages) == 1


@pytest.mark.parametrize("kind", MAIN)
@pytest.mark.parametrize("second", [(4, 4), (2, 4)])
def test_a_second_turn_is_named_if_it_leaves_a_gap(kind, second):
    model, first = wrap(lasting(kind), compile=False), padded([prompt(7), prompt(10)])
    name, turn = cache_parameter(model) or "cache_params", padded([*map(prompt, second)])
    if kind != "mamba2":  # whose mask is for the new tokens alone
        turn["attention_mask"] = torch.cat([first["attention_mask"], turn["attention_mask"]], 1)
    with said("between a row's tokens") as messages:
        model(**turn, **{name: model(**first, use_cache=True)[name]}, use_cache=True)
    assert len(messages) == (second[0] < second[1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", MAIN)
def test_graphs_for_any_size_have_the_eager_bits(kind):
    model, prompts = lasting(kind), [prompt(30), prompt(71)]
    want = logits(wrap(model, compile=False), prompts[:1])
    assert_same_bits(logits(wrap(model), prompts)[:1], want)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MAIN)
def test_a_graph_has_the_bits_of_the_mode(kind):
    model, prompts = lasting(kind), [prompt(30), prompt(71)]
    batch = padded(prompts) | {"use_cache": False}
    batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    with said() as messages:
        got = compiled(model, dynamic=False)(**batch).logits[:1, -30:]
    assert not messages
    with bi_compile.set_batch_invariant_mode():
        assert_same_bits(got, model(prompts[0][None], use_cache=False).logits)


def test_a_graph_of_the_first_mamba_takes_the_steps_of_the_eager_executor(with_our_pointwise):
    model = build("mamba", vocab_size=500, hidden_size=32, num_hidden_layers=1, state_size=8, initializer_range=0.5)
    batch = padded([prompt(5), prompt(8)]) | {"use_cache": False}
    want = wrap(model, compile=False)(**batch).logits
    assert_same_bits(wrap(model, dynamic=False)(**batch).logits, want)
