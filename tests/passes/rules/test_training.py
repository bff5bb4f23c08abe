"""Training: the forward pass has the bits of inference, and a sample's gradient those of the sample alone."""

import pytest
import torch
from cases import FAMILIES, WITHOUT_BACKWARD
from support import DEVICE, assert_close_to, assert_same_bits, changed, compiled, compiled_on_gpu, dtypes, mixed
from tiny_models import TEXT, build, llama, padded, prompt, wrap
from torch.nn.functional import embedding
from torch.utils.checkpoint import checkpoint

import bi_compile
from bi_compile.kernels.reduce.op import exact_sum

PADDING = 37
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 32}
MODELS = {
    "gemma2": DECODER | {"attn_implementation": "eager"},
    "qwen3_moe": DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}


@torch.enable_grad()
def backward(model, inputs, run=None):
    """The logits, and the gradients of the embedded tokens and of the weights."""
    embedded = model.get_input_embeddings()(inputs["input_ids"]).detach().requires_grad_()
    mask = inputs["attention_mask"]
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    model.zero_grad()
    logits = (model if run is None else run)(
        inputs_embeds=embedded, attention_mask=mask, position_ids=positions, use_cache=False
    ).logits
    logits.backward(torch.linspace(-1, 2, logits.shape[-1]).to(logits) * mask[..., None])
    weights = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
    return logits.detach(), embedded.grad, weights


@pytest.mark.parametrize("family", FAMILIES)
def test_a_row_has_the_bits_of_inference_and_its_own_gradient(family):
    cases = [case for name, case in FAMILIES[family].items() if name not in WITHOUT_BACKWARD]
    x, w = mixed(19, 6, 40), mixed(40, 40)
    run = compiled_on_gpu(lambda copies: [case(x, w) for x, case in zip(copies, cases, strict=True)], dynamic=False)

    @torch.enable_grad()
    def trained(x):
        copies = [x.clone().requires_grad_() for _ in cases]
        results = run(copies)
        live = [result for result in results if result.requires_grad]
        upstream = [result.detach().nan_to_num(0, 0, 0) for result in live]
        return results, torch.autograd.grad(live, copies, upstream, materialize_grads=True)

    results, gradients = trained(x)
    assert_same_bits(results, run([x.clone() for _ in cases]), "inference")
    assert_same_bits([each[11:12] for each in gradients], trained(x[11:12])[1], "alone")


@pytest.mark.parametrize("kind", MODELS)
@dtypes(torch.bfloat16, torch.float32)
def test_a_model_has_right_gradients_that_ignore_batch_and_padding(kind, dtype):
    model, rows = build(kind, dtype, **MODELS[kind]).train(), [prompt(90), prompt(90 - PADDING), prompt(70)]
    run = compiled_on_gpu(model, dynamic=False)
    together = backward(model, padded(rows), run)
    alone = backward(model, padded(rows[1:2]), run)
    assert_same_bits([x[1:2, PADDING:] for x in together[:2]], alone[:2], "alone")
    assert_same_bits(backward(model, padded(rows), run), together, "again")
    if dtype == torch.float32:
        exact = build(kind, torch.float64, **MODELS[kind] | {"experts_implementation": "eager"}).train()
        exact.load_state_dict(model.state_dict())
        assert_close_to(alone[2], backward(exact, padded(rows[1:2]))[2], 100)


@pytest.mark.slow
def test_checkpointing_autocast_and_lora_keep_the_bits(inductor_on_gpu):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    model, inputs = wrap(peft.get_peft_model(llama(), settings)), padded([prompt(40), prompt(9)])

    @torch.enable_grad()
    def step():
        model.zero_grad()
        out = model.train()(**inputs, labels=inputs["input_ids"], use_cache=False)
        out.loss.backward()
        return out.logits, [each.grad for each in model.parameters() if each.requires_grad]

    with torch.autocast(DEVICE, torch.bfloat16):
        want, plain = model.eval()(**inputs).logits, step()
        model.gradient_checkpointing_enable()
        assert_same_bits(step(), plain)
    assert_same_bits(plain[0], want)
    assert want.dtype == torch.bfloat16 and all(each.any() for each in plain[1])


def test_a_checkpoint_draws_its_dropout_again():
    def layer(v):
        q = torch.zeros_like(v)
        return torch.nn.functional.scaled_dot_product_attention(q, q, v * 1, dropout_p=0.5)

    v = torch.eye(32, device=DEVICE).repeat(2, 2, 1, 1).requires_grad_()
    with torch.enable_grad(), pytest.warns(bi_compile.InvarianceWarning, match="random"):
        weights = compiled(lambda v: checkpoint(layer, v, use_reentrant=False))(v)
        weights.backward(v.detach())
    assert_same_bits(v.grad, weights.mT)
    assert 0.4 < (weights == 0).float().mean() < 0.6


@pytest.mark.parametrize("rows", [5, 4000], ids=["small table", "large table"])
def test_an_embeddings_gradient_is_an_exact_sum(rows):
    table, ids, upstream = mixed(rows, 8).requires_grad_(), torch.arange(300, device=DEVICE) % 3 + 1, mixed(300, 8)
    with torch.enable_grad():
        compiled(embedding)(ids, table, 1).backward(upstream)
    want = torch.zeros_like(table)
    want[2:4] = exact_sum(upstream.view(100, 3, 8), [0], False, "any")[0, 1:]
    assert_same_bits(table.grad, want)
    assert changed(upstream.view(100, 3, 8).sum(0)[1:], want[2:4]) > 0


@torch.enable_grad()
def test_only_a_parameter_that_feeds_no_used_result_has_no_gradient():
    def heads(x, shared, first, second, added, written):
        trunk = x * shared
        trunk[:2].add_(added)
        trunk[2:] = written
        return trunk * first, trunk * second

    for used in ([0], [1], [0, 1]):
        found = []
        for fn in (compiled(heads), heads):
            weights = [torch.full((1,), 2.0 + i, device=DEVICE, requires_grad=True) for i in range(5)]
            results = fn(torch.ones(3, device=DEVICE), *weights)
            sum(results[i].sum() for i in used).backward()
            found.append([None if each.grad is None else each.grad.item() for each in weights])
        assert found[0] == found[1]


@torch.enable_grad()
def test_an_idle_parameter_with_a_hook_gets_zeros():
    used, idle = (torch.ones(3, device=DEVICE, requires_grad=True) for _ in range(2))
    idle.register_hook(lambda gradient: gradient + 1)
    compiled(lambda a, b: (a * 2, b * 3))(used, idle)[0].sum().backward()
    assert idle.grad.tolist() == [1, 1, 1]


@torch.enable_grad()
def test_a_frozen_model_can_be_asked_for_input_gradients(without_inductor):
    model, inputs = wrap(llama().requires_grad_(False)), padded([prompt(9)])
    want = model(**inputs).logits
    model.enable_input_require_grads()
    got = model(**inputs).logits
    assert got.requires_grad and not want.requires_grad
    assert_same_bits(got, want)
