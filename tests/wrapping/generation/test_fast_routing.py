"""Which calls and models the fast loop serves, and what becomes of a model's own way to prepare a step."""

import pytest
import torch
import transformers
from fast_loop import KEPT, Columns, Noting, assert_as_plain, assert_same_outputs, batch
from support import DEVICE, assert_same_bits, slow
from tiny_models import GROUPED, SIZES, WINDOWED, build, llama, padded, prompt

from bi_compile import unwrap, wrap
from bi_compile.wrapping.generation import served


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

    monkeypatch.setattr(served.decoding, "are_known", lambda _: True)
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
