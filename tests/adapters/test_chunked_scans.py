"""Left padding in the models whose recurrences work in chunks."""

import pytest
import torch
import transformers
from support import assert_same_bits, changed, compiled
from tiny_models import TEXT, build, padded, prompt, said, wrap

import bi_compile

SMALL = TEXT | {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
HYBRID = SMALL | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
DELTA = HYBRID | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 4}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
EXPERTS |= {"shared_expert_intermediate_size": 32}
STATES = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
MODELS = {
    "mamba2": TEXT | {"hidden_size": 32, "state_size": 8, "num_heads": 4, "head_dim": 16, "n_groups": 2}
    | {"chunk_size": 16, "time_step_limit": (0.01, 100.0)},
    "qwen3_5_text": DELTA,
    "bamba": SMALL | STATES | {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "falcon_h1": SMALL | STATES | {"mamba_d_ssm": 64},
    "granitemoehybrid": HYBRID | STATES | {"num_local_experts": 2, "shared_intermediate_size": 32},
    "nemotron_h": SMALL | {"layers_block_type": ["mamba", "attention"], "num_hidden_layers": 2, "head_dim": 16}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 16},
    "zamba2": SMALL | {"layers_block_type": ["mamba", "hybrid"], "num_hidden_layers": 2, "n_mamba_heads": 4}
    | {"mamba_d_state": 8, "chunk_size": 16},
    "olmo_hybrid": DELTA,
    "qwen3_5_moe_text": DELTA | EXPERTS,
    "qwen3_next": DELTA | EXPERTS,
    "qwen4_text": DELTA,
    "qwen4_moe_text": DELTA | EXPERTS,
    "kimi_linear": HYBRID | {"linear_head_dim": 8, "linear_num_heads": 2, "mlp_layer_types": ["dense"] * 2},
}  # fmt: skip
MAIN = ["mamba2", "qwen3_5_text"]
GREEDY = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}


def lasting(kind, dtype=torch.float32):
    """Its state decays slowly and counts for much, as a trained model's does."""
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks it")
    model = build(kind, dtype, **MODELS[kind], initializer_range=0.2)
    for name, parameter in model.named_parameters():
        if name.endswith(("A_log", "dt_bias", "conv1d.bias")):
            parameter.uniform_(-3, 0)
    return model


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
